"""Score against size, for a search with `prefer`."""

from autoreg.finalize.record import Record
from autoreg.report.look import BLUE, GREEN, INK, ORANGE, Json
from autoreg.report.plot import Plot, band, padded, panel, points, with_unit
from autoreg.report.plots.outcomes import MARKERS
from autoreg.search.preference import SizedTrial

_MARGIN = 1.3
"""The band reaches so many times beyond the smallest and the largest model."""
_WIDE = 5
"""Sizes that differ by more than this factor get a log scale."""


def score_against_size(record: Record) -> Plot:
    if (trade := record.trade) is None:
        return Plot("Score against size", 'Sizes are measured only when tune is given prefer="smallest" or "fastest".')

    def marks(name: str, trials: list[SizedTrial], color: str, style: Json) -> Json:
        scores = [trade.sign * each.objective for each in trials]
        return points(name, [each.size for each in trials], scores, color, **style) | {
            "customdata": [each.number for each in trials],
            "hovertemplate": "trial %{customdata}: %{y:.4g} at %{x:.3s}<extra></extra>",
        }

    sizes, ends = [each.size for each in trade.trials], [trade.sign * trade.best.objective, trade.sign * trade.limit]
    across = [min(sizes) / _MARGIN, max(sizes) * _MARGIN]
    traces = [
        band(f"within {100 * trade.within:g}% of the best", across, [min(ends)] * 2, [max(ends)] * 2),
        marks("completed", [each for each in trade.trials if each != trade.untuned], GREEN, MARKERS["completed"]),
        marks("untuned", [trade.untuned] if trade.untuned else [], ORANGE, MARKERS["untuned"]),
        marks("best", [trade.best], INK, {"symbol": "circle-open", "size": 18}),
        marks("chosen", [trade.chosen], BLUE, MARKERS["chosen"]),
    ]
    window = padded([*ends, *(trade.sign * each.objective for each in trade.trials)])
    scale = {"type": "log", "dtick": "D2"} if 0 < _WIDE * min(sizes) < max(sizes) else {}  # ticks at 1, 2 and 5
    axes = {"xaxis": scale | {"tickformat": "~s"}, "yaxis": {"range": window}}
    note = f"Each finished trial's validation score. {'Lower' if trade.sign > 0 else 'Higher'} is better."
    return Plot(
        "Score against size" if trade.prefer == "smallest" else "Score against time to predict",
        f"{note} The {trade.prefer} model in the band was chosen.",
        [panel("", trade.unit, with_unit(record.objective), [each for each in traces if each["x"]], **axes)],
    )
