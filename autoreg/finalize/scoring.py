"""Score the chosen model and the baseline on the test rows, which played no part in tuning."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from autoreg.core.estimate import UNKNOWN, Estimate
from autoreg.core.intervals import Scored
from autoreg.core.metrics import companion_metric
from autoreg.data.inputs import Rows
from autoreg.finalize.decision import Decision, best_constant, measure_decision
from autoreg.finalize.predictor import Predictor
from autoreg.finalize.tails import POWERS, Errors, allowing_for_tails
from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.training.context import Context


@dataclass(frozen=True)
class Scores:
    """All in the metric's natural units, on the test rows, and before the refit unless they say otherwise."""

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
    returned: Estimate | None = None
    """The score of the returned model, if it was refitted and did not learn from the test rows."""
    returned_decision: Decision | None = None
    """Likewise its decision, at the same threshold."""
    gain_sources: dict[str, Estimate] = field(default_factory=dict)
    """What each step from the baseline to the returned model gained over the step before. NaN if not measured."""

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
    final: Sequence[Run] | None = None,
) -> Scores:
    """`members` made the `tested` outputs, and `final` makes the returned model if that is another.

    `finished` is whether the baseline trained to its end.
    """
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
    returned = returned_decision = None
    if final and not np.isin(rows, context.problem.split.refit).any():
        outputs = _returned_outputs(context, final)
        returned = context.scored(rows, outputs, threshold=tested.threshold)
        returned_decision = measure_decision(context, outputs, tested.threshold)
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
        returned=_estimate(context, returned, replace(tested, outputs=outputs), members) if returned else None,
        decision=measure_decision(context, tested.outputs, tested.threshold),
        returned_decision=returned_decision,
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
    scores = replace(scores, gain_sources=_gain_sources(context, members, final, theirs, ours, returned))
    if over_guess and not over_guess.low > 0 and gain.low > 0:
        return replace(scores, gain=gain, doubt="the model does no better than a guess that ignores the inputs")
    return replace(scores, gain=gain)


def _returned_outputs(context: Context, final: Sequence[Run]) -> np.ndarray:
    problem, rows = context.problem, context.problem.split.test
    if problem.refit_preprocessor is problem.preprocessor:
        return np.mean([context.learner.outputs(run, rows) for run in final], axis=0)
    with warnings.catch_warnings(action="ignore"):  # about unfamiliar values, which is for the user's own calls
        return Predictor.of(problem, context.learner.export(final), None, refitted=True).outputs(
            problem.table.iloc[rows]
        )


def _gain_sources(
    context: Context,
    members: Sequence[Candidate],
    final: Sequence[Run] | None,
    baseline: Scored,
    tuned: Scored,
    returned: Scored | None,
) -> dict[str, Estimate]:
    """The settings alone are the winner's own weights at its best epoch, so they cost no further training."""
    rows, unaveraged = context.problem.split.test, context.learner.extensions.unaveraged
    sources = {"settings": tuned.gain_over(baseline)}
    if members and ((is_averaged := unaveraged and not members[0].run.spec.plain) or members[1:]):
        winner = members[0].run
        outputs = (unaveraged if unaveraged and is_averaged else context.learner.outputs)(winner, rows)
        alone = context.scored(rows, outputs, threshold=_threshold(context, members[:1]))
        name = "averaging and calibration" if is_averaged and winner.best_inverse_temperature != 1 else "averaging"
        sources = {"settings": alone.gain_over(baseline), name: tuned.gain_over(alone)}
    if final:
        name = "refitting and distilling" if final[0].spec.distillation_set else "refitting"
        sources[name] = returned.gain_over(tuned) if returned else UNKNOWN
    return sources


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
