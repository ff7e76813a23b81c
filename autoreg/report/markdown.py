"""A `Document`'s words and tables as Markdown, in which all of its text stays text."""

import re
from collections.abc import Iterable

from autoreg.core.finding import Finding
from autoreg.report.document import Block, Document, Table, describe_action, show

_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_LINK_START = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?=@)", re.IGNORECASE)
_WORD_JOINER = "\u2060"


def to_markdown(document: Document) -> str:
    parts = [f"### {escape(document.lead[0])}", *map(escape, document.lead[1:])]
    for section in document.sections:
        parts += [f"#### {escape(section.title)}", *map(_block, section.blocks)] if section.blocks else []
    return "\n\n".join(parts)


def escape(value: object) -> str:
    """One line with no markup. GitHub's dialect links an address even if escaped, so an unseen character parts it."""
    text = " ".join("".join(each if each.isprintable() else " " for each in show(value)).split())
    return _PUNCTUATION.sub(r"\\\g<0>", _LINK_START.sub(_WORD_JOINER, text))


def _block(block: Block) -> str:
    if isinstance(block, Table):
        return "\n".join([_row(block.columns), "|" + ":--|" * len(block.columns), *map(_row, block.rows)])
    if isinstance(block, Finding):
        actions = [f"{number}. {escape(describe_action(each))}" for number, each in enumerate(block.actions, 1)]
        heading = f"**{escape(block.severity)}: {escape(block.code)}.** {escape(block.evidence)}"
        return "\n".join([heading, "", *actions]).rstrip()
    return "\n".join(f"- {escape(point)}" for point in block) if isinstance(block, list) else escape(block)


def _row(cells: Iterable[object]) -> str:
    return f"| {'&emsp; | '.join(map(escape, cells))} |"  # the dashboard leaves no space between columns
