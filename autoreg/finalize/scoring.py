"""Score the chosen model and the baseline on the test rows, which played no part in tuning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoreg.core.estimate import UNKNOWN, Estimate
from autoreg.core.intervals import Scored
from autoreg.core.metrics import companion_metric
from autoreg.data.inputs import Rows
from autoreg.finalize.decision import Decision, best_constant, judge_decision
from autoreg.finalize.tails import POWERS, Errors, allowing_for_tails
from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.training.context import Context


@dataclass(frozen=True)
class Scores:
    """All in the metric's natural units, on the test rows, before the refit."""

    metric: str
    greater_is_better: bool
    score: Estimate
    baseline: Estimate
    gain: Estimate
    """Paired by row. Positive is better. NaN unless the baseline finished its training."""
    doubt: str | None
    """Why no gain is claimed: it was not measured, or neither model beats a guess."""
    guess: Estimate | None
    """For predicting the class shares or the mean, or for the best constant decision."""
    gain_over_guess: Estimate | None
    naive: Estimate | None
    """For repeating the last value known, where rows are in time order."""
    companion: str | None
    """A more familiar metric."""
    companion_score: Estimate | None
    companion_baseline: Estimate | None
    rows: int
    decision: Decision | None = None

    def meets(self, goal: float) -> bool:
        """A goal is not met by a decision that misses a floor, or that a constant one would match."""
        is_reached = self.score.value >= goal if self.greater_is_better else self.score.value <= goal
        return is_reached and not (self.decision and self.decision.shortfall)

    @property
    def gain_is_real(self) -> bool:
        return self.gain.low > 0 and not self.doubt


@dataclass(frozen=True)
class Tested:
    """The chosen model's outputs on the test rows, before the refit."""

    y: np.ndarray
    outputs: np.ndarray
    threshold: float | None


def try_on_test_rows(context: Context, members: Sequence[Candidate]) -> Tested:
    rows = context.problem.split.test
    outputs = {each: context.learner.outputs(each.run, rows) for each in dict.fromkeys(members)}
    return Tested(
        context.problem.y[rows], np.mean([outputs[each] for each in members], axis=0), _threshold(context, members)
    )


def _validated(members: Sequence[Candidate]) -> tuple[Rows, np.ndarray] | None:
    """The validation rows of every fold that all members have, and the members' mean outputs on them."""
    folds: list[tuple[Run, ...]] = [
        runs
        for runs in zip(*(each.runs for each in members), strict=False)
        if all(run.best_epoch and run.outputs is not None for run in runs)
    ]
    if not folds:
        return None
    outputs = [np.mean([run.outputs for run in runs], axis=0) for runs in folds]  # type: ignore[arg-type]
    return np.concatenate([runs[0].spec.fold.val for runs in folds]), np.concatenate(outputs)


def _threshold(context: Context, members: Sequence[Candidate]) -> float | None:
    if not context.metric.has_threshold or (validated := _validated(members)) is None:
        return None
    rows, outputs = validated
    return context.metric.best_threshold(context.problem.y[rows], outputs, context.problem.weights(rows))


def _estimate(context: Context, scored: Scored, tested: Tested, members: Sequence[Candidate]) -> Estimate:
    """A score on the test rows. The `members`' validation rows only help to tell how heavy the errors' tail is."""
    problem, metric = context.problem, scored.metric
    if problem.target.kind != "regression" or metric.name not in POWERS:
        return scored.estimate()
    y, outputs = tested.y, tested.outputs
    if validated := _validated(members):
        y, outputs = np.concatenate([y, problem.y[validated[0]]]), np.concatenate([outputs, validated[1]])
    return allowing_for_tails(scored.estimate(), metric.name, Errors(y, outputs, len(tested.y)), problem.y)


def score(
    context: Context,
    tested: Tested,
    baseline: Candidate,
    *,
    finished: bool,
    interrupted: bool = False,
    members: Sequence[Candidate] = (),
) -> Scores:
    """`members` made the `tested` outputs. `finished` is whether the baseline trained to its end."""
    rows, metric = context.problem.split.test, context.metric
    other = companion_metric(metric)

    def beside(each: Tested, made_by: Sequence[Candidate]) -> Estimate | None:
        if other is None:
            return None
        return _estimate(context, context.scored(rows, each.outputs, other, each.threshold), each, made_by)

    ours = context.scored(rows, tested.outputs, threshold=tested.threshold)
    guess = over_guess = None
    if metric.target.kind != "custom" and (scored := best_constant(context)):
        guessed = Tested(tested.y, context.guess(rows), None)
        guess, over_guess = _estimate(context, scored, guessed, ()), ours.gain_over(scored)
    scores = Scores(
        metric=metric.label,
        greater_is_better=metric.greater_is_better,
        score=_estimate(context, ours, tested, members),
        baseline=UNKNOWN,
        gain=UNKNOWN,
        doubt=_why_unfinished(baseline, finished=finished, interrupted=interrupted),
        guess=guess,
        gain_over_guess=over_guess,
        naive=_naive(context, rows),
        companion=other.label if other else None,
        companion_score=beside(tested, members),
        companion_baseline=None,
        rows=len(rows),
        decision=judge_decision(context, tested.outputs, tested.threshold),
    )
    if not baseline.run.best_epoch or baseline.error:
        return scores
    untuned = try_on_test_rows(context, [baseline])
    theirs = context.scored(rows, untuned.outputs, threshold=untuned.threshold)
    scores = replace(
        scores, baseline=_estimate(context, theirs, untuned, [baseline]), companion_baseline=beside(untuned, [baseline])
    )
    if scores.doubt:  # a lead over half a training says nothing about the user's settings
        return scores
    gain = ours.gain_over(theirs)
    if math.isnan(gain.value):
        return replace(scores, doubt=f"{metric.label} is undefined for these test rows or these predictions")
    if over_guess and not over_guess.low > 0 and gain.low > 0:
        return replace(scores, gain=gain, doubt="the model does no better than a guess that ignores the inputs")
    return replace(scores, gain=gain)


def _why_unfinished(baseline: Candidate, *, finished: bool, interrupted: bool) -> str | None:
    if baseline.error or (baseline.run.epochs and not baseline.run.best_epoch):
        return f"your own settings gave no model ({baseline.error or 'the loss became NaN or infinite'})"
    if finished and baseline.run.best_epoch:
        return None
    cause = "interruption" if interrupted else "timeout"
    return f"the baseline was cut short by the {cause} after {baseline.epochs} epoch{'s' * (baseline.epochs != 1)}"


def _naive(context: Context, rows: Rows) -> Estimate | None:
    """Predict each row by the latest target that is known by then, in its own group if there are groups."""
    problem, split, target = context.problem, context.problem.split, context.problem.target
    if not split.in_order or not (
        target.kind == "regression" or (target.kind == "classes" and context.metric.on_labels)
    ):
        return None
    groups = (
        np.zeros(len(problem.y), int) if problem.groups is None else np.unique(problem.groups, return_inverse=True)[1]
    )
    moment = groups * (span := int(split.units.max()) + 1 + split.gap_steps) + split.units
    order = np.argsort(moment, kind="stable")
    before = order[np.searchsorted(moment[order], moment[rows] - split.gap_steps) - 1]
    known = (moment[before] // span == groups[rows]) & (moment[before] < moment[rows])
    outputs = np.array(context.guess(rows))
    outputs[known] = (
        problem.y[before[known]] if target.kind == "regression" else np.eye(target.n_outputs)[problem.y[before[known]]]
    )
    return _estimate(context, context.scored(rows, outputs), Tested(problem.y[rows], outputs, None), ())
