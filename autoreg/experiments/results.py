"""What the results of experiments share: a table, each variant's curves, and the ways to show them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.estimate import Estimate
from autoreg.finalize.record import Curves
from autoreg.report.display import Displayable
from autoreg.report.document import Document, Section, Table, show
from autoreg.report.look import Json, distinct_colors
from autoreg.report.plot import PANEL_HEIGHT, Plot, line, padded
from autoreg.report.plots.training import loss_axis

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExperimentResult(Displayable):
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
        return self._conclusions() if self.finished else [cut, "Pass a longer timeout, or try fewer variants."]

    def _conclusions(self) -> list[str]:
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

    @property
    def _labels(self) -> list[str]:
        return [show(label) for label in self.table.iloc[:, 0]]

    def _off_the_scale(self) -> str:
        """For the caption of a figure that leaves out the rows that diverged."""
        names = [label for label, diverged in zip(self._labels, self.table.diverged, strict=True) if diverged]
        return f"Diverged, and not drawn to scale: {', '.join(names)}." if names else ""

    def _printed(self) -> Table:
        rows = [self._cells(row) for row in self.table.to_dict("records")]
        return Table(list(rows[0]), [["-" if cell == "nan" else cell for cell in row.values()] for row in rows])

    def _plot_curves(self, *, gap: bool) -> Plot:
        """The first seed's: curves that stop at different epochs have no mean."""
        title = "Validation less training loss" if gap else "Validation loss (solid) and training loss (dotted)"
        traces: list[Json] = []
        colors = distinct_colors(len(self.curves))
        for label, seeds, color in zip(self._labels, self.curves, colors, strict=True):
            for run in seeds[:1]:
                epochs, group = range(1, len(run.val_loss) + 1), {"legendgroup": label}
                gaps = [val - train for val, train in zip(run.val_loss, run.train_loss, strict=False)]
                traces.append(line(label, epochs, gaps if gap else run.val_loss, color) | group)
                traces += [] if gap else [line("", epochs, run.train_loss, color, dash="dot") | group]
        axis = loss_axis([run for seeds in self.curves for run in seeds[:1]])
        if gap:  # a gap as large as the largest loss on that axis is a diverged run's
            most = 10 ** axis["range"][1] if "type" in axis else max(map(abs, axis["range"]))
            axis = {
                "range": padded([0, *(y for each in traces for y in each["y"] if y is not None and abs(y) <= most)])
            }
        return Plot.single(title, "epoch", self.loss, traces, yaxis=axis, height=PANEL_HEIGHT + 10 * len(colors))


def estimate_in(row: dict[str, Any], value: str, prefix: str = "") -> str:
    return f"{Estimate(row[value], row[prefix + 'low'], row[prefix + 'high']):.3g}" if row["seeds"] else "-"
