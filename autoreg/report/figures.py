"""The plots of a result, by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from autoreg.core.errors import InputError, did_you_mean
from autoreg.finalize.tuned import Tuned
from autoreg.report.plot import Plot
from autoreg.report.plots import columns, errors, parameters, search, size, training
from autoreg.report.plots.outcomes import TrialOutcomes

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

PLOTS: dict[str, Callable[[Tuned], Plot]] = {
    "curves": lambda result: training.curves(result.record),
    "trials": lambda result: search.trials(result.record, TrialOutcomes.of(result.study)),
    "effects": lambda result: parameters.effects(result.record, TrialOutcomes.of(result.study)),
    "importances": lambda result: parameters.importances(TrialOutcomes.of(result.study)),
    "history": lambda result: search.history(result.record, TrialOutcomes.of(result.study)),
    "size": lambda result: size.score_against_size(result.record),
    "patience": lambda result: training.patience(result.record),
    "errors": errors.of_result,
    "columns": columns.of_result,
}
_UNMEASURED = Plot(
    "How much data is needed",
    "No learning curve was measured, and a loaded result has no data. Call result.data_needs() before saving.",
)


def plot_result(result: Tuned, name: str) -> "Figure":
    """Where there is nothing to draw, such as importances after one trial, the figure says why."""
    if name not in (names := [*PLOTS, "data_needs"]):
        raise InputError(f"There is no plot {name!r}. {did_you_mean(name, names)}")
    return (PLOTS[name](result) if name in PLOTS else _UNMEASURED).figure()
