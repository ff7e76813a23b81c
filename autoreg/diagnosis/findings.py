"""The list that `diagnose` and `diagnose_history` return, and that a result holds."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from autoreg.core.finding import Finding, listed
from autoreg.diagnosis.curves import Curve
from autoreg.diagnosis.hypothesis import RemedyEffect
from autoreg.diagnosis.ranking import rank
from autoreg.diagnosis.registry import Checked
from autoreg.report.display import Displayable
from autoreg.report.document import Document, Section
from autoreg.report.look import COLORS
from autoreg.report.plot import Plot, line
from autoreg.report.terminal import describe_findings, width


class Findings(list[Finding], Displayable):
    """Findings, causes before symptoms. Print it for a summary."""

    def __init__(
        self,
        findings: Iterable[Finding] = (),
        *,
        notes: Sequence[str] = (),
        curves: Sequence[Curve] | None = None,
        doubt: str | None = None,
        checks: Iterable[str] = (),
    ) -> None:
        super().__init__(findings)
        self.notes = list(notes)
        self.curves = {f"{curve.name.lower()} loss": curve.raw.tolist() for curve in curves or () if len(curve.raw)}
        self.doubt = doubt
        """Why finding nothing would not mean that training is healthy."""
        self.checks = list(dict.fromkeys(checks))
        """The codes that were looked for."""

    @classmethod
    def of(cls, checked: Iterable[Checked], outcomes: Mapping[str, RemedyEffect] = {}, **more: Any) -> Self:
        checked = list(checked)
        return cls(rank(checked, outcomes), checks=(code for code, _ in checked), **more)

    @property
    def healthy(self) -> bool:
        """Whether the checks ran in full and found no harm."""
        return not self.doubt and all(finding.severity == "info" for finding in self)

    @property
    def headline(self) -> str:
        if faults := list(dict.fromkeys(finding.code for finding in self if finding.severity != "info")):
            return f"Found {listed(faults)}." + (f" There may be more: {self.doubt}." if self.doubt else "")
        return f"No verdict: {self.doubt}." if self.doubt else "Training looks healthy."

    def document(self) -> Document:
        found = {code for finding in self for code in (finding.code, *finding.explains)}
        passed = [code.replace("_", " ") for code in self.checks if code not in found]
        sections = [
            Section("Findings", list(self)),
            Section("Checks that found nothing", [passed] if passed else []),
            Section("Curves", [self._figure()] if self.curves else []),
        ]
        return Document("Diagnosis", [self.headline, *self.notes], sections)

    def _figure(self) -> Plot:
        if not any(math.isfinite(loss) for losses in self.curves.values() for loss in losses):
            return Plot("Loss as you train", "No epoch had a finite loss, so there is nothing to draw.")
        lines = [
            line(name, range(1, len(losses) + 1), losses, color)
            for (name, losses), color in zip(self.curves.items(), COLORS, strict=False)
        ]
        return Plot.single("Loss as you train", "epoch", "loss", lines)

    def __repr__(self) -> str:
        notes = [textwrap.fill(note, width()) for note in self.notes]
        return "\n".join([self.headline, *describe_findings(self), *notes])
