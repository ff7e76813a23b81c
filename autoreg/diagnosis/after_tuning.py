"""What tuning could not cure, from the trials that it has run already. It trains nothing, and has milliseconds."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from autoreg.core.estimate import Estimate
from autoreg.core.finding import Finding
from autoreg.core.metrics import Metric
from autoreg.data.inputs import Rows
from autoreg.diagnosis import evidence, fit_rules, model_rules
from autoreg.diagnosis.verdicts import Remedy, Suspicion, conclude
from autoreg.finalize.record import Record
from autoreg.finalize.scoring import Scores
from autoreg.search.candidate import Candidate
from autoreg.search.loop import Search
from autoreg.search.space import Axis
from autoreg.training.context import Context

_SAMPLE_ROWS, _FEWEST_ROWS = 400, 50
_DEFAULT_EDGES = ("weight_decay", "width", "lr", "C", "alpha", "dropout_linear")


def explain(context: Context, search: Search, scores: Scores, record: Record, *, deadline: float) -> list[Finding]:
    """`deadline` counts only under a timeout: without one, the same call must give the same findings."""
    deadline = math.inf if context.options.timeout is None else deadline
    winner = next(each for each in search.finalists if each.number == record.winner)
    suspicions = [no_gain(scores), *_boundaries(context, search, winner)]
    checks = _checks(context, winner, scores, deadline)
    try:
        while time.monotonic() < deadline and (found := next(checks, None)) is not None:
            suspicions += found
    except Exception as error:  # the checks run the user's code in new ways, and must not cost them a tuned model
        warnings.warn(f"Some checks of the tuned model failed: {type(error).__name__}: {error}", stacklevel=2)
    return conclude(suspicions)


def _checks(
    context: Context, winner: Candidate, scores: Scores, deadline: float
) -> Iterator[Sequence[Suspicion | None]]:
    """The cheapest and weightiest first."""
    problem, run, evaluator = context.problem, winner.run, context.evaluator
    yield list(evidence.copies(problem))
    runs = [each for each in winner.runs if each.outputs is not None]
    if run.outputs is None:
        return
    rows, outputs = (
        np.concatenate([each.spec.fold.val for each in runs]),
        np.concatenate([each.outputs for each in runs]),
    )
    loss = evaluator.score(evaluator.loss, rows, outputs)
    guess = math.inf if problem.target.kind == "custom" else evaluator.score(evaluator.loss, rows, context.guess(rows))
    if 0 < 0.95 * guess < loss and not _is_rushed(context, winner):
        yield [_no_signal(context, rows, outputs, guess)]
    yield evidence.class_suspicions(context, rows, outputs, len(rows))
    # What follows reads rows and runs the model, and neither can be interrupted.
    affordable = (deadline - time.monotonic()) / max(3 * context.learner.traits.seconds_per_row, 1e-12)
    if affordable < _FEWEST_ROWS:
        return
    inspector, most = context.inspector(), int(min(_SAMPLE_ROWS, affordable))
    sampler = evidence.RowSamples(problem, inspector, most)
    if loss < 0.6 * guess:  # with a leak, it would do better than that
        yield [evidence.leak(sampler)]
    yield model_rules.model_suspicions(inspector.model_info(), problem.target, problem.y[sampler.train])
    yield [evidence.scale(sampler)]
    trained = evidence.some(run.spec.fold.train, min(most, max(_FEWEST_ROWS, len(run.spec.fold.val))))
    fit = evidence.fit_of(context, evaluator.loss, run, trained, context.learner.outputs(run, trained))
    goal, score = context.options.goal, scores.score
    short = goal is not None and (score.high < goal if scores.greater_is_better else score.low > goal)
    yield [fit_rules.needs_more_data(fit, short_of_goal=short)]
    yield [evidence.shift(sampler, fit, run)]


def _no_signal(context: Context, rows: Rows, outputs: np.ndarray, guess: float) -> Suspicion | None:
    def gain(metric: Metric) -> Estimate:
        return context.scored(rows, outputs, metric).gain_over(context.scored(rows, context.guess(rows), metric))

    objective = context.evaluator.objective
    if evidence.labels_beat_chance(context.problem, rows, outputs) or (objective.scorer and gain(objective).low > 0):
        return None
    found = gain(context.evaluator.loss)
    sure = len(rows) >= 100 and found.high < 0.04 * guess
    return fit_rules.no_signal([found], guess, len(rows), "not even the best trial", sure=sure)


def _is_rushed(context: Context, winner: Candidate) -> bool:
    """A model that had no time to learn says nothing about the data."""
    run = winner.run
    return run.cut or (
        context.learner.traits.has_epochs and not run.stop and run.best_epoch >= run.epochs and run.epochs < 10
    )


def no_gain(scores: Scores) -> Suspicion | None:
    gain = scores.gain
    if scores.gain_is_real:
        return None
    keep, longer = Remedy("Keep your own settings."), Remedy("Give the search more time or trials.")
    if scores.doubt:
        return Suspicion("no_gain", f"No gain is claimed: {scores.doubt}.", [longer], "info")
    if gain.low == gain.high == 0:
        return Suspicion("no_gain", "No trial beat your own settings.", [keep, longer], "info")
    reading = "a loss" if gain.high < 0 else "within noise"
    evidence = f"On {scores.rows:,} test rows, the gain in {scores.metric} is {gain:.3g}, which is {reading}."
    either = Remedy("Either model will do, and the tuned one is the likelier to be better. More test rows would tell.")
    return Suspicion("no_gain", evidence, [either if gain.value > 0 else keep, longer], "info")


def _boundaries(context: Context, search: Search, winner: Candidate) -> Iterator[Suspicion]:
    if winner.is_baseline or search.study.count < 4:
        return
    leaders = [each for each in search.finalists[:3] if not each.is_baseline]
    for name, axis in search.study.space.axes.items():
        if not axis.given and (name.rpartition("__")[2] not in _DEFAULT_EDGES or len(leaders) < 3):
            continue
        parameter, value = context.learner.tunables.parameters.get(name), winner.params.get(name)
        # Of the many default ranges, some would end near the winner by chance, so all the leaders must agree.
        edges = {_edge(axis, each.params.get(name)) for each in ([winner] if axis.given else leaders)}
        if parameter is None or len(edges) > 1 or (edge := edges.pop()) is None:
            continue
        side, end = edge
        if end in (0, *(parameter.bounds or ())) or (not axis.given and end == parameter.own):
            continue
        yield Suspicion(
            "search_boundary",
            f"The best {name}, {value:g}, is at the {side} end of its range, {end:g}.",
            [Remedy(f"Search {name} {'above' if side == 'upper' else 'below'} {end:g} too, through space=.")],
            "info",
        )


def _edge(axis: Axis, value: object) -> tuple[str, float] | None:
    """The end of a range of numbers that a value lies at."""
    each = axis.distribution
    values: Any = axis.ladder or (each.low, each.high)
    if not all(isinstance(one, Real) and not isinstance(one, bool) for one in (*values, value)):
        return None
    low, high = min(values), max(values)
    if axis.ladder:
        at_low, at_high = (value == end and len(values) > 2 for end in (low, high))
    else:
        place = axis.place(value) or 0.0
        at_low, at_high = place <= 0.15 and low < high, place >= 0.85
    return ("lower", low) if at_low else ("upper", high) if at_high else None
