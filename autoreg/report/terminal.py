"""A `Document`, and findings, as plain text for a terminal."""

import shutil
import textwrap
from collections.abc import Sequence

from autoreg.core.finding import Finding
from autoreg.report.commands import for_reader
from autoreg.report.document import Block, Document, Table, describe_action, show

_NARROWEST, _WIDEST = 60, 110
_FINDINGS_SHOWN = 3


def width() -> int:
    return min(_WIDEST, max(_NARROWEST, shutil.get_terminal_size((_WIDEST, 0)).columns))


def to_text(document: Document) -> str:
    """To fit one screen, only the first findings are shown, each with its first action."""
    lines = [line for sentence in document.lead for line in wrapped(sentence, 0)]
    for section in document.sections:
        findings = [block for block in section.blocks if isinstance(block, Finding)]
        body = [line for block in section.blocks for line in _lines(block)]
        body += describe_findings(findings[:_FINDINGS_SHOWN], actions=1)
        if len(findings) > _FINDINGS_SHOWN:
            body += wrapped(f"...and {len(findings) - _FINDINGS_SHOWN} more in result.findings")
        lines += ["", section.title, *body] if body else []
    return "\n".join(lines)


def _lines(block: Block) -> list[str]:
    if isinstance(block, Table):
        rows = [[show(cell) for cell in row] for row in (block.columns, *block.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        block = ["  ".join(map(str.ljust, row, widths)) for row in rows]
    texts = [block] if isinstance(block, str) else block if isinstance(block, list) else []
    return [line for text in texts for line in wrapped(text)]


def describe_findings(findings: Sequence[Finding], *, actions: int | None = None) -> list[str]:
    lines = []
    for finding in findings:
        lines += wrapped(f"{finding.severity}: {finding.code}. {finding.evidence}")
        for action in finding.actions[:actions]:
            lines += wrapped(f"-> {describe_action(action)}", indent=4)
    return lines


def wrapped(text: str, indent: int = 2, hanging: int = 2) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in for_reader(text))
    return textwrap.wrap(printable, width(), initial_indent=" " * indent, subsequent_indent=" " * (indent + hanging))
