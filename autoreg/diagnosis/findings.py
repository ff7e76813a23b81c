"""The list that `diagnose` and `diagnose_history` return."""

import textwrap
from collections.abc import Iterable, Sequence

from autoreg.core.finding import Finding, listed
from autoreg.diagnosis.curves import Curve
from autoreg.report.display import Displayable
from autoreg.report.document import Document, Section
from autoreg.report.look import COLORS, as_text
from autoreg.report.plot import Plot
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
    ) -> None:
        super().__init__(findings)
        self.notes = list(notes)
        self.curves = {f"{curve.name.lower()} loss": curve.raw.tolist() for curve in curves or () if len(curve.raw)}
        self.doubt = doubt
        """Why finding nothing would not mean that training is healthy."""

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
        sections = [Section("Findings", list(self)), Section("Curves", [self._figure()] if self.curves else [])]
        return Document("Diagnosis", [self.headline, *self.notes], sections)

    def _figure(self) -> Plot:
        data = [
            {"type": "scatter", "name": as_text(name), "x0": 1, "dx": 1, "y": losses, "line": {"color": color}}
            for (name, losses), color in zip(self.curves.items(), COLORS, strict=False)
        ]
        return Plot.single("Loss as you train", "epoch", "loss", data)

    def __repr__(self) -> str:
        notes = [textwrap.fill(note, width()) for note in self.notes]
        return "\n".join([self.headline, *describe_findings(self), *notes])
