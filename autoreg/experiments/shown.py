"""What the results of experiments share: a table, each variant's curves, and the ways to show them."""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.estimate import Estimate
from autoreg.finalize.record import Curves
from autoreg.report.document import Displayable, Document, Section, Table
from autoreg.report.look import COLORS, as_text
from autoreg.report.plot import Plot
from autoreg.report.terminal import show, width

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Shown(Displayable):
    table: pd.DataFrame
    """One row for each variant, named by the first column."""
    curves: list[list[Curves]]
    """For each row of the table, the losses by epoch with each seed."""
    metric: str
    greater_is_better: bool
    loss: str
    """What the curves measure."""
    finished: bool
    """False if the timeout cut training short, so that some variants may have trained for longer than others."""
    notes: list[str]
    seconds: float

    title: ClassVar[str]

    def lead(self) -> list[str]:
        """The answer, most important first."""
        cut = "The timeout cut training short, so the scores are provisional and no difference is claimed."
        return self._findings() if self.finished else [cut, "Pass a longer timeout, or try fewer variants."]

    def _findings(self) -> list[str]:
        raise NotImplementedError

    def _cells(self, row: dict[str, Any]) -> dict[str, Any]:
        """What is printed of one row of the table, by heading."""
        raise NotImplementedError

    def _plot_scores(self) -> Plot:
        raise NotImplementedError

    def plot(self, name: str = "scores") -> "Figure":
        """One of "scores", with intervals; "curves", the losses by epoch; and "gap", between those losses."""
        if name not in (names := ("scores", "curves", "gap")):
            raise InputError(f"There is no plot {name!r}. {did_you_mean(name, names)}")
        return (self._plot_scores() if name == "scores" else self._plot_curves(gap=name == "gap")).figure()

    def document(self) -> Document:
        has_curves = any(len(each.train_loss) > 1 for seeds in self.curves for each in seeds)
        sections = [
            Section("Scores", [self._plot_scores(), self._printed()]),
            Section("Training", [self._plot_curves(gap=False), self._plot_curves(gap=True)] if has_curves else []),
            Section("Notes", self.notes),
        ]
        return Document(self.title, self.lead(), sections)

    def __repr__(self) -> str:
        printed = self._printed()
        rows = [printed.columns, *([show(cell) for cell in row] for row in printed.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        notes = [textwrap.fill(note, width()) for note in self.notes]
        return "\n".join([textwrap.fill(" ".join(self.lead()), width()), "", *lines, *([""] if notes else []), *notes])

    @property
    def _labels(self) -> list[str]:
        return [show(label) for label in self.table.iloc[:, 0]]

    def _printed(self) -> Table:
        rows = [self._cells(row) for row in self.table.to_dict("records")]
        return Table(list(rows[0]), [["-" if cell == "nan" else cell for cell in row.values()] for row in rows])

    def _plot_curves(self, *, gap: bool) -> Plot:
        """The first seed's: curves that stop at different epochs have no mean."""
        title = "Validation less training loss" if gap else "Validation loss (solid) and training loss (dotted)"
        traces = []
        for number, (label, seeds) in enumerate(zip(self._labels, self.curves, strict=True)):
            for curves in seeds[:1]:
                line = {"color": COLORS[number % len(COLORS)]}
                style = {"x0": 1, "dx": 1, "mode": "lines", "name": as_text(label), "legendgroup": str(number)}
                gaps = [val - train for val, train in zip(curves.val_loss, curves.train_loss, strict=False)]
                traces.append(style | {"y": gaps if gap else curves.val_loss, "line": line})
                if not gap:
                    traces.append(style | {"y": curves.train_loss, "line": line | {"dash": "dot"}, "showlegend": False})
        return Plot.single(title, "epoch", self.loss, traces)


def estimate_in(row: dict[str, Any], value: str, prefix: str = "") -> str:
    return f"{Estimate(row[value], row[prefix + 'low'], row[prefix + 'high']):.3g}" if row["seeds"] else "-"
