"""What each parameter did: its U-curve, and its importance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autoreg.data.vetting import measures
from autoreg.finalize.record import Record
from autoreg.report.document import show
from autoreg.report.look import BLUE, INK, ORANGE, Json, as_text
from autoreg.report.plot import Plot, compact, line, named_axis, panel, points, with_unit
from autoreg.report.plots.outcomes import KIND_COLORS, MARKERS, TrialOutcome, TrialOutcomes, numbered

_BINS = 10
_MIN_TRIALS_TO_RANK = 8
_TICK_GAP = 0.24
"""The least distance between ticks, as a share of the axis."""


@dataclass(frozen=True)
class Scale:
    """Where a parameter's values lie along an axis."""

    choices: list[str] | None
    """For a list of values, which are spaced evenly since many hold both 0 and values spread by ratio."""
    log: bool = False
    ordered: bool = True

    @classmethod
    def of(cls, distribution: BaseDistribution, marked: Sequence[Any]) -> "Scale":
        if not isinstance(distribution, CategoricalDistribution):
            return cls(None, getattr(distribution, "log", False))
        values: list[Any] = [*distribution.choices, *marked]
        ordered = all(isinstance(value, Real) for value in values)
        return cls(list(dict.fromkeys(map(show, sorted(values) if ordered else values))), ordered=ordered)

    def place(self, value: Any) -> float:
        """NaN for a value that has no place, such as None among numbers or 0 on a log scale."""
        if self.choices is not None:
            return self.choices.index(show(value))
        return float(value) if isinstance(value, Real) and (not self.log or float(value) > 0) else math.nan

    def groups(self, places: np.ndarray, most: int) -> np.ndarray:
        """A group's number for each place, from left to right. Over `most` distinct numbers share even bins."""
        if not self.ordered or len(np.unique(places)) <= most:
            return np.unique(places, return_inverse=True)[1]
        spread = np.log(places) if self.log else places
        return np.unique(np.digitize(spread, np.histogram_bin_edges(spread, most)[1:-1]), return_inverse=True)[1]

    def axis(self, places: np.ndarray) -> Json:
        """A few ticks at values that were tried, since plotly's own crowd a small logarithmic axis."""
        ticks = np.unique(places[np.isfinite(places)])
        if self.ordered:
            spread = np.log(ticks) if self.log else ticks
            kept = [0]
            for at in range(1, len(ticks)):
                kept += [at] * bool(spread[at] - spread[kept[-1]] > _TICK_GAP * np.ptp(spread))
            ticks = ticks[kept]
        texts = [f"{tick:.3g}" if self.choices is None else self.choices[int(tick)] for tick in ticks]
        return {"type": "log" if self.log else "linear", "tickvals": ticks.tolist(), "ticktext": [*map(as_text, texts)]}


def effects(record: Record, outcomes: TrialOutcomes) -> Plot:
    title, varied = "What each parameter did", varied_parameters(outcomes.scored)
    if not varied:
        return Plot(title, "No parameter took more than one value.")
    window = outcomes.window()
    panels = [_effect(record, outcomes, name, distribution, window) for name, distribution in varied.items()]
    note = (
        f"Each mark is a trial's best validation score, and the line joins the best at each value. "
        f"{outcomes.direction} Dashed orange is the untuned value, and solid blue the chosen one. Other settings vary "
        "too, and pruned trials (crosses) trained less, so autoreg.sweep gives a cleaner curve for one parameter."
    )
    return Plot(title, note + outcomes.left_out(window), panels)


def importances(outcomes: TrialOutcomes) -> Plot:
    title, shares = "Which parameters mattered", importance_shares(outcomes)
    if len(outcomes.scored) < _MIN_TRIALS_TO_RANK:
        return Plot(title, f"Ranking parameters takes at least {_MIN_TRIALS_TO_RANK} trials with a score.")
    if not any(shares.values()):
        return Plot(title, "No parameter explains more of the scores than chance would.")
    bars = {"type": "bar", "orientation": "h", "x": compact(shares.values()), "marker": {"color": BLUE}}
    axes = {"xaxis": {"tickformat": ".0%"}, "yaxis": named_axis(list(shares)) | {"autorange": "reversed"}}
    note = (
        f"How much of the ranking of {len(outcomes.scored):,} trials each parameter explains by itself. Parameters "
        "that changed together are each given the credit, and with few trials this is a rough guide."
    )
    height = 110 + 22 * len(shares)
    return Plot(title, note, [panel("", "share of the variance in rank", "", [bars], height=height, **axes)])


def varied_parameters(outcomes: Sequence[TrialOutcome]) -> dict[str, BaseDistribution]:
    distributions = {name: each for outcome in outcomes for name, each in outcome.trial.distributions.items()}
    return {
        name: distribution
        for name, distribution in distributions.items()
        if len({each.trial.params[name] for each in outcomes if name in each.trial.params}) > 1
    }


def explained_share(groups: np.ndarray, costs: np.ndarray) -> float:
    """The share of the variance of the costs' ranks that lies between groups, beyond what chance puts there.

    This is epsilon squared. Ranks keep one diverged trial from deciding it.
    """
    ranks, sizes = measures.ranks(costs), np.bincount(groups)
    if ranks.var() == 0 or len(sizes) >= len(costs):
        return 0.0
    within = ranks - (np.bincount(groups, ranks) / sizes)[groups]
    return max(0.0, float(1 - within @ within / (len(costs) - len(sizes)) / ranks.var(ddof=1)))


def importance_shares(outcomes: TrialOutcomes) -> dict[str, float]:
    """Largest first. Optuna's evaluators read only completed trials, which under halving are the good few, and treat
    a list of numbers as having no order."""
    shares = {}
    for name, distribution in varied_parameters(outcomes.scored).items():
        scale = Scale.of(distribution, [])
        _, places, scores = _tried(outcomes, name, scale)
        groups = scale.groups(places, most=min(_BINS, round(len(places) ** 0.5)))
        shares[name] = explained_share(groups, scores)
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def _tried(outcomes: TrialOutcomes, name: str, scale: Scale) -> tuple[list[TrialOutcome], np.ndarray, np.ndarray]:
    """The scored trials that have this parameter, their places on its scale, and their scores."""
    tried = [each for each in outcomes.scored if name in each.trial.params]
    places = [scale.place(each.trial.params[name]) for each in tried]
    return tried, np.array(places, float), np.array([each.score for each in tried])


def _effect(
    record: Record, outcomes: TrialOutcomes, name: str, distribution: BaseDistribution, window: list[float]
) -> Json:
    own, chosen = record.own_params.get(name), record.best_params.get(name)
    scale = Scale.of(distribution, [own, chosen])
    tried, places, scores = _tried(outcomes, name, scale)
    pruned = np.array([each.pruned for each in tried])
    groups = scale.groups(places, _BINS)
    order = np.lexsort((outcomes.sign * scores, groups))
    best = order[np.unique(groups[order], return_index=True)[1]]  # the first of each group
    traces = [
        line("chosen value", [scale.place(chosen)] * 2, window, BLUE, width=2),
        line("your value", [scale.place(own)] * 2, window, ORANGE, width=2, dash="dash"),
    ]
    for kind, among in (("pruned", pruned), ("completed", ~pruned)):
        marks = points(kind, places[among], scores[among], KIND_COLORS[kind], **MARKERS[kind] | {"size": 5})
        traces.append(numbered(marks, [tried[at] for at in np.flatnonzero(among)]))
    if scale.ordered:
        traces.append(line("best at each value", places[best], scores[best], INK, width=1.5))
    heading = f"{name}: {show(own)}, kept" if show(own) == show(chosen) else f"{name}: {show(own)} → {show(chosen)}"
    ticks = scale.axis(np.append(places, [scale.place(own), scale.place(chosen)]))
    more = {"xaxis": ticks, "yaxis": {"range": window}, "height": 200, "showlegend": False}
    return panel(heading, name, with_unit(record.objective), traces, **more)
