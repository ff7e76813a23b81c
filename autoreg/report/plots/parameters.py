"""What each parameter did: its U-curve, and its importance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autoreg.record import Record
from autoreg.report.look import BLUE, GREEN, GREY, INK, ORANGE, Json, as_text
from autoreg.report.plot import Plot, compact, line, panel, points, with_unit
from autoreg.report.plots.outcomes import Outcome, Outcomes, numbered
from autoreg.report.terminal import show
from autoreg.search.studies import _quiet_optuna

_BINS = 10
_MIN_TRIALS_TO_RANK = 8
_BEST_SHARE = 0.25


@dataclass(frozen=True)
class Scale:
    """Where a parameter's values lie along an axis."""

    choices: list[str] | None
    """For a list of values, which are spaced evenly since many hold both 0 and values spread by ratio."""
    log: bool = False

    @classmethod
    def of(cls, distribution: BaseDistribution, marked: Sequence[Any]) -> "Scale":
        if not isinstance(distribution, CategoricalDistribution):
            return cls(None, getattr(distribution, "log", False))
        values = [*distribution.choices, *marked]
        values = sorted(values) if all(isinstance(value, Real) for value in values) else values  # type: ignore[type-var]
        return cls(list(dict.fromkeys(map(show, values))))

    def place(self, value: Any) -> float:
        """NaN for a value that has no place, such as None among numbers or 0 on a log scale."""
        if self.choices is not None:
            return self.choices.index(show(value))
        return float(value) if isinstance(value, int | float) and (not self.log or value > 0) else math.nan

    @property
    def axis(self) -> Json:
        if self.choices is None:
            return {"type": "log", "dtick": "D2", "minorloglabels": "complete"} if self.log else {}
        return {"tickvals": list(range(len(self.choices))), "ticktext": [as_text(each) for each in self.choices]}


def effects(record: Record, outcomes: Outcomes) -> Plot:
    title, varied = "What each parameter did", varied_parameters(outcomes.scored)
    if not varied:
        return Plot(title, "No parameter took more than one value.")
    window = outcomes.window()
    panels = [_effect(record, outcomes, name, distribution, window) for name, distribution in varied.items()]
    note = (
        f"Each mark is a trial's best validation score, and the line joins the best at each value. "
        f"{outcomes.direction} Dashed orange is your value, and solid blue the chosen one. Other settings vary too, "
        "and pruned trials (crosses) trained less, so autoreg.sweep gives a cleaner curve for one parameter."
    )
    return Plot(title, note + outcomes.left_out(window), panels)


def importances(outcomes: Outcomes) -> Plot:
    title, shares = "Which parameters mattered", importance_shares(outcomes)
    if not shares:
        return Plot(title, f"Ranking parameters takes at least {_MIN_TRIALS_TO_RANK} trials whose scores differ.")
    bars = {"type": "bar", "orientation": "h", "x": compact(shares.values()), "y": [as_text(name) for name in shares]}
    bars |= {"marker": {"color": BLUE}, "hovertemplate": "%{y}: %{x:.0%}<extra></extra>"}
    axes = {"xaxis": {"tickformat": ".0%"}, "yaxis": {"type": "category", "autorange": "reversed"}}
    note = (
        f"How much each parameter's values in the best quarter of the {len(outcomes.scored):,} scored trials differ "
        "from those in all of them, by Optuna's PED-ANOVA. With few trials it is a rough guide."
    )
    height = 110 + 22 * len(shares)
    return Plot(title, note, [panel("", "share of importance", "", [bars], height=height, **axes)])


def varied_parameters(outcomes: Sequence[Outcome]) -> dict[str, BaseDistribution]:
    distributions = {name: each for outcome in outcomes for name, each in outcome.trial.distributions.items()}
    return {
        name: distribution
        for name, distribution in distributions.items()
        if len({each.trial.params[name] for each in outcomes if name in each.trial.params}) > 1
    }


def best_by_value(places: np.ndarray, costs: np.ndarray, scale: Scale) -> np.ndarray:
    """The index of the best trial at each value, from left to right. Many values are grouped into even bins."""
    groups = places
    if scale.choices is None and len(np.unique(places)) > _BINS:
        spread = np.log(places) if scale.log else places
        groups = np.digitize(spread, np.histogram_bin_edges(spread, _BINS)[1:-1])
    order = np.lexsort((costs, groups))
    return order[np.unique(groups[order], return_index=True)[1]]


def importance_shares(outcomes: Outcomes) -> dict[str, float]:
    """Largest first. Optuna reads only completed trials, and most are pruned, so it is given each as completed."""
    scored, varied = outcomes.scored, varied_parameters(outcomes.scored)
    costs = [outcomes.sign * each.score for each in scored]
    if (
        not varied
        or len(scored) < _MIN_TRIALS_TO_RANK
        or np.quantile(costs, _BEST_SHARE, method="higher") == max(costs)
    ):
        return {}
    with _quiet_optuna():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for each, cost in zip(scored, costs, strict=True):
        if varied.keys() <= each.trial.params.keys():
            params = {name: each.trial.params[name] for name in varied}
            study.add_trial(optuna.trial.create_trial(value=cost, params=params, distributions=varied))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _effect(record: Record, outcomes: Outcomes, name: str, distribution: BaseDistribution, window: list[float]) -> Json:
    tried = [each for each in outcomes.scored if name in each.trial.params]
    own, chosen = record.own_params.get(name), record.best_params.get(name)
    scale = Scale.of(distribution, [own, chosen])
    places = np.array([scale.place(each.trial.params[name]) for each in tried])
    scores, pruned = np.array([each.score for each in tried]), np.array([each.pruned for each in tried])
    best = best_by_value(places, outcomes.sign * scores, scale)
    traces = [
        line("chosen value", [scale.place(chosen)] * 2, window, BLUE, width=2),
        line("your value", [scale.place(own)] * 2, window, ORANGE, width=2, dash="dash"),
    ]
    for kind, among, color, symbol in (
        ("pruned", pruned, GREY, "x-thin-open"),
        ("completed", ~pruned, GREEN, "circle"),
    ):
        marks = points(kind, places[among], scores[among], color, symbol=symbol, size=5)
        traces.append(numbered(marks, [tried[at] for at in np.flatnonzero(among)]))
    traces.append(line("best at each value", places[best], scores[best], INK, width=1.5))
    heading = f"{name}: {show(own)}, kept" if show(own) == show(chosen) else f"{name}: {show(own)} → {show(chosen)}"
    more = {"xaxis": scale.axis, "yaxis": {"range": window}, "height": 200, "showlegend": False}
    return panel(heading, name, with_unit(record.objective), traces, **more)
