"""Score the chosen model and the baseline on the test rows, which chose nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoreg.data.inputs import Rows
from autoreg.estimate import UNKNOWN, Estimate
from autoreg.learners.protocol import Run
from autoreg.metrics import companion_metric
from autoreg.search.candidate import Candidate
from autoreg.workbench import Workbench

_THRESHOLD_ROWS = 5000


@dataclass(frozen=True)
class Scores:
    """All in the metric's natural units, on the test rows, before the refit."""

    metric: str
    greater_is_better: bool
    score: Estimate
    baseline: Estimate
    gain: Estimate
    """Paired by row. Positive is better."""
    doubt: str | None
    """Why no gain is claimed, whatever the figures say."""
    guess: Estimate | None
    """For predicting the class shares, or the mean."""
    gain_over_guess: Estimate | None
    naive: Estimate | None
    """For repeating the last value known, where rows are in time order."""
    companion: str | None
    """A more familiar metric."""
    companion_score: Estimate | None
    companion_baseline: Estimate | None
    rows: int


@dataclass(frozen=True)
class Tested:
    """The chosen model's outputs on the test rows, before the refit."""

    y: np.ndarray
    outputs: np.ndarray
    threshold: float | None


def try_on_test_rows(bench: Workbench, members: Sequence[Candidate]) -> Tested:
    rows = bench.problem.split.test
    outputs = {each: bench.learner.outputs(each.run, rows) for each in dict.fromkeys(members)}
    return Tested(
        bench.problem.y[rows], np.mean([outputs[each] for each in members], axis=0), _threshold(bench, members)
    )


def _threshold(bench: Workbench, members: Sequence[Candidate]) -> float | None:
    """Tuned on the validation rows of every fold that all members have."""
    if not bench.metric.has_threshold:
        return None
    folds: list[tuple[Run, ...]] = [
        runs for runs in zip(*(each.runs for each in members), strict=False) if all(r.best_epoch for r in runs)
    ]
    rows = np.concatenate([runs[0].fold.val for runs in folds])
    outputs = np.concatenate([np.mean([run.outputs for run in runs], axis=0) for runs in folds])  # type: ignore[arg-type]
    every = slice(None, None, 1 + len(rows) // _THRESHOLD_ROWS)
    return bench.metric.best_threshold(bench.problem.y[rows[every]], outputs[every], bench.problem.weights(rows[every]))


def score(bench: Workbench, tested: Tested, baseline: Candidate, *, finished: bool) -> Scores:
    rows, metric = bench.problem.split.test, bench.metric
    other = companion_metric(metric)

    def beside(each: Tested) -> Estimate | None:
        return bench.scored(rows, each.outputs, other, each.threshold).estimate() if other else None

    ours = bench.scored(rows, tested.outputs, threshold=tested.threshold)
    guess = None if metric.target.kind == "custom" else bench.scored(rows, bench.guess(rows))
    over_guess = ours.gain_over(guess) if guess else None
    scores = Scores(
        metric=metric.label,
        greater_is_better=metric.greater_is_better,
        score=ours.estimate(),
        baseline=UNKNOWN,
        gain=Estimate(0.0, -math.inf, math.inf),
        doubt=f"your own settings gave no model ({baseline.error or 'the loss became NaN or infinite'})",
        guess=guess.estimate() if guess else None,
        gain_over_guess=over_guess,
        naive=_naive(bench, rows),
        companion=other.label if other else None,
        companion_score=beside(tested),
        companion_baseline=None,
        rows=len(rows),
    )
    if not baseline.run.best_epoch or baseline.error:
        return (
            scores
            if baseline.run.epochs or baseline.error
            else replace(scores, doubt="the baseline had no time to train")
        )
    untuned = try_on_test_rows(bench, [baseline])
    theirs = bench.scored(rows, untuned.outputs, threshold=untuned.threshold)
    gain, doubt = ours.gain_over(theirs), None
    if not finished:
        cause = "timeout" if bench.options.timeout else "interruption"
        doubt = f"the baseline was cut short by the {cause} after {baseline.epochs} epoch{'s' * (baseline.epochs != 1)}"
    elif over_guess and not over_guess.low > 0 and gain.low > 0:
        doubt = "the model does no better than a guess that ignores the inputs"
    if doubt:
        half = (gain.high - gain.low) / 2
        gain = replace(gain, value=min(gain.value, 0.0), low=min(gain.low, -half), high=max(gain.high, 0.0))
    return replace(scores, baseline=theirs.estimate(), gain=gain, doubt=doubt, companion_baseline=beside(untuned))


def _naive(bench: Workbench, rows: Rows) -> Estimate | None:
    """Predict each row by the latest target that is known by then, in its own group if there are groups."""
    problem, split, target = bench.problem, bench.problem.split, bench.problem.target
    if not split.in_order or not (target.kind == "regression" or (target.kind == "classes" and bench.metric.on_labels)):
        return None
    groups = (
        np.zeros(len(problem.y), int) if problem.groups is None else np.unique(problem.groups, return_inverse=True)[1]
    )
    moment = groups * (span := int(split.units.max()) + 1 + split.gap_steps) + split.units
    order = np.argsort(moment, kind="stable")
    before = order[np.searchsorted(moment[order], moment[rows] - split.gap_steps) - 1]
    known = (moment[before] // span == groups[rows]) & (moment[before] < moment[rows])
    outputs = np.array(bench.guess(rows))
    outputs[known] = (
        problem.y[before[known]] if target.kind == "regression" else np.eye(target.n_outputs)[problem.y[before[known]]]
    )
    return bench.scored(rows, outputs).estimate()
