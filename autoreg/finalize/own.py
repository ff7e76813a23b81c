"""The scores and the record of a search over the user's own training code."""

import math
from typing import Any

from autoreg.core.estimate import UNKNOWN, Estimate, figure
from autoreg.finalize.record import Curves, Record, record_of, replay_patiences, study_notes
from autoreg.finalize.scoring import Scores
from autoreg.learners.own.runner import Outcome
from autoreg.learners.own.session import Point
from autoreg.learners.own.settings import Discovery
from autoreg.search.own_loop import OwnSearch
from autoreg.search.own_space import LoggedMetric

_WORTH_STOPPING = 0.01
"""The share of the score by which an earlier log must be better for a note to say so."""


def own_scores(search: OwnSearch) -> Scores:
    metric, finished = search.metric, math.isfinite(search.baseline.objective)
    ended = "did not finish, so nothing else was tried" if search.baseline.outcome.stopped else "diverged"
    score, baseline = (
        _scored_row(each.outcome, metric).get(metric.name, math.nan) for each in (search.winner, search.baseline)
    )
    return Scores(
        metric=metric.name,
        greater_is_better=metric.sign < 0,
        score=Estimate.without_interval(score),
        baseline=Estimate.without_interval(baseline if finished else math.nan),
        gain=Estimate.without_interval(metric.sign * baseline - metric.sign * score) if finished else UNKNOWN,
        doubt=None if finished else f"your own training {ended}",
        guess=None,
        gain_over_guess=None,
        naive=None,
        companion=None,
        companion_score=None,
        companion_baseline=None,
        rows=0,
    )


def own_record(search: OwnSearch) -> Record:
    metric, winner, baseline = search.metric, search.winner, search.baseline
    before, after = _scored_row(baseline.outcome, metric), _scored_row(winner.outcome, metric)
    loss = "val_loss" if baseline.outcome.curve("val_loss") else metric.name
    objectives, own = metric.objectives(winner.outcome), search.study.space.own_params
    return record_of(
        search,
        search.runner.name,
        search.discovery.n_parameters({}),
        task="your own training code",
        split=f"{figure(search.spent / max(1, search.length), 3)} times the logs of one training",
        objective=metric.name,
        loss=loss,
        has_epochs=True,
        best_params=winner.params,
        own_params=own,
        changes={name: _advice(name, v, search.discovery) for name, v in winner.params.items() if v != own[name]},
        techniques=[],
        notes=_notes(search),
        winner=winner.number,
        tuned=_curves(winner.outcome, metric, loss),
        untuned=_curves(baseline.outcome, metric, loss),
        stopping=replay_patiences(objectives, metric.sign) if math.isfinite(winner.objective) else [],
        refitted=False,
        score_basis=_basis(winner.outcome, metric, has_test=any(name.startswith("test_") for name in after)),
        logged={name: (before.get(name, math.nan), value) for name, value in after.items() if name != metric.name},
    )


def _rows(outcome: Outcome, metric: LoggedMetric) -> list[Point]:
    """One for each log of the metric. Training losses that were logged apart join the next, and others the last."""
    rows: list[Point] = []
    waiting: Point = {}
    for point in outcome.points:
        if metric.name in point:
            rows.append(waiting | point)
            waiting = {}
            continue
        for name, value in point.items():
            (waiting if name.startswith("train") or not rows else rows[-1])[name] = value
    return rows


def _scored_row(outcome: Outcome, metric: LoggedMetric) -> Point:
    """A name that was logged only once, such as a test score at the end, belongs to the whole run."""
    if (place := outcome.scored_log(metric.name, metric.sign)) is None:
        return {}
    rows = _rows(outcome, metric)
    return rows[place] | {name: value for name, value in rows[-1].items() if len(outcome.curve(name)) == 1}


def _curves(outcome: Outcome, metric: LoggedMetric, loss: str) -> Curves:
    rows, place = _rows(outcome, metric), outcome.scored_log(metric.name, metric.sign)
    train, val = ([row.get(name, math.nan) for row in rows] for name in ("train_loss", loss))
    return Curves(train, val, 0 if place is None else place + 1, None if outcome.stopped else "done")


def _basis(outcome: Outcome, metric: LoggedMetric, *, has_test: bool) -> str:
    unseen = outcome.kept is None or outcome.stopped
    which = f"the best {metric.name} that your code logged" if unseen else f"the {metric.name} of the final weights"
    test = (
        "Names that start with test_ had no say in it." if has_test else "For one, log a name that starts with test_."
    )
    return (
        f"This is {which}, from one run of each. It chose the winner, so it flatters the winner and is no test score. "
        + test
    )


def _advice(name: str, value: Any, discovery: Discovery) -> str:
    if name in discovery.suggested:
        return f"put {value!r} in place of the call of suggest"
    if name.startswith("dropout_"):
        return f"dropout of {value:g} at the {name.removeprefix('dropout_')} layers"
    return {
        "lr_scale": f"multiply the learning rate by {value:g}, throughout its schedule",
        "weight_decay": f"weight_decay={value:g} in the optimiser; groups that you spared stay spared",
        "width": f"make the hidden layers {value:g} times as wide",
        "depth": f"{'add' if value > 0 else 'remove'} {abs(value)} hidden layer{'s' * (abs(value) != 1)}",
    }[name]


def _notes(search: OwnSearch) -> list[str]:
    metric, winner = search.metric, search.winner
    notes = ["Interrupted: these are the best settings found so far."] * search.interrupted + study_notes(search.study)
    notes += search.runner.notes
    curve = metric.objectives(winner.outcome)
    best = min(filter(math.isfinite, curve), default=math.inf)
    if math.isfinite(winner.objective) and winner.objective - best > _WORTH_STOPPING * abs(best):
        notes.append(
            f"The winner's {metric.name} was better at log {curve.index(best) + 1} ({figure(metric.sign * best)}). "
            "If your code puts its best weights back when it ends, trials are judged by those."
        )
    lowest = search.study.winner()
    if lowest not in (None, winner.number) and search.options.prefer is None:
        notes.append(f"Trial {lowest} scored better than the winner, but similar trials suggest that it was lucky.")
    if winner.lost_model:
        notes.append("The winner is from an earlier call and was not trained again, so there is no model.")
    if search.executor.trouble:
        notes.append(f"Not every worker could be used ({search.executor.trouble[:200]}).")
    return notes
