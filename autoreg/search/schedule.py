"""What to train next, as pure functions of the trials' curves and the budget. On a curve, lower is better.

Trials that can be paused run in brackets. A bracket is a list of rungs, and a rung ends at a number of epochs or, under
a timeout, at a share of the time. So a wider model pays for its width only when time is short.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from autoreg.search import constants as c
from autoreg.search.budget import Budget


@dataclass(frozen=True, kw_only=True, slots=True)
class Standing:
    """How far a trial has come."""

    number: int
    curve: Sequence[float]
    objective: float
    """The best so far. Infinite without a usable model."""
    stopped: bool = False
    """Whether it ended by itself."""
    protected: bool = False
    """An earlier call's winner is never pruned."""

    @property
    def outlook(self) -> float:
        return self.objective if self.stopped else _outlook(self.curve, self.objective)


class Baseline(NamedTuple):
    """How far the user's own training has come, on its first fold."""

    epochs: int
    best_epoch: int
    seconds: float
    patience: int | None


class Rung(NamedTuple):
    epochs: int
    share: float
    """Of the time left."""
    then: Literal["halve", "check", "keep leaders", "end"]
    keep: int = 0
    """How many trials a halving keeps."""
    optional: bool = False
    """Whether it is skipped once trials or time have run out. In the others, the baseline gets what is left."""


class Allowance(NamedTuple):
    """What the baseline gets in one rung."""

    epochs: int
    seconds: float
    limit: float = math.inf
    """The seconds after which it is broken off. If there is one, only the first fold trains."""


def bracket_size(budget: Budget, seconds: float, *, is_first: bool) -> int:
    """How many trials to start in the search time left. The first bracket starts however little that is."""
    size, workers = float(budget.one_by_one or c.BRACKET), budget.workers
    if budget.timed:
        fitting = budget.affordable_epochs(seconds) / (c.TRIAL_LENGTH * budget.usual_epochs)
        size = max(workers * is_first, min(size, fitting) // workers * workers)
    elif budget.n_trials is None and budget.baseline_epochs is None and budget.heavy:
        size = min(size, c.HEAVY_BRACKET)
    while size > 1 and _planned_epochs(budget, int(size), is_first) > budget.epochs_left:
        size -= 1
    size *= budget.epochs_left >= budget.usual_epochs
    in_memory = max(1, c.STATE_BYTES // max(1, budget.state_bytes * budget.folds) - c.SPARE_STATES)
    return int(max(0, min(size, in_memory, (budget.n_trials or math.inf) - budget.trials_begun)))


def _planned_epochs(budget: Budget, size: int, is_first: bool) -> int:
    total = reached = 0
    for rung in () if budget.one_by_one else _halvings(budget, size, is_first):
        total, reached, size = total + size * (rung.epochs - reached), rung.epochs, rung.keep
    return total + size * (budget.finishing_epochs - reached)


def epochs_for_each(budget: Budget, rung: Rung, trials: Sequence[Standing]) -> dict[int, int]:
    """By number, how far each trial may train. If epochs are short, the most promising gets enough to finish."""
    left, ends = budget.epochs_left, {}
    for place, each in enumerate(sorted(trials, key=lambda each: each.outlook)):
        done = len(each.curve)
        share = min(left, max(left / (len(trials) - place), budget.finishing_epochs - done))
        ends[each.number] = rung.epochs if each.protected else int(min(rung.epochs, done + share))
        left -= 0 if each.protected else max(0, ends[each.number] - done)
    return ends


def rungs(budget: Budget, size: int, *, is_first: bool) -> list[Rung]:
    """The rungs of a bracket of so many trials."""
    cap, early = budget.max_epochs, _checks(budget) if budget.one_by_one else _halvings(budget, size, is_first)
    beyond = (c.TRAIN_ON_TIMED if budget.timed else c.TRAIN_ON) if budget.may_train_on else ()
    late = [Rung(cap, 1, "keep leaders"), *(Rung(n * cap, c.TRAIN_ON_SHARE, "keep leaders", 0, True) for n in beyond)]
    return [*early, *late[:-1], late[-1]._replace(then="end")]


def _halvings(budget: Budget, size: int, is_first: bool) -> list[Rung]:
    last = max(c.FEWEST_KEPT, min(budget.cores, int(size * c.KEPT_SHARE)))
    if is_first:  # a blend wants several different finalists, and those of the first bracket differ most
        last = max(last, budget.ensemble, min(c.FINALISTS, int(size * c.KEPT_SHARE)) * (budget.teachers > 1))
    count, found = math.ceil(math.log(max(1, size) / last, 1 / c.KEPT_SHARE) - c.RUNG_SLACK), []
    for number, later in enumerate(reversed(range(count)), 1):
        epochs = max(number, round(c.LAST_CUT * budget.usual_epochs * c.KEPT_SHARE**later))
        size = max(last, math.ceil(size * c.KEPT_SHARE) if later else 0)
        found.append(Rung(min(epochs, budget.max_epochs), c.CUTS_SHARE / (later + 2), "halve", size))
    return found


def _checks(budget: Budget) -> list[Rung]:
    ends = [1]
    while ends[-1] < budget.max_epochs:
        ends.append(min(budget.max_epochs, max(ends[-1] + 1, round(c.CHECK_GROWTH * ends[-1]))))
    return [Rung(epochs, 1, "check", optional=True) for epochs in ends]


def beaten(trials: Sequence[Standing], keep: int) -> list[int]:
    """The numbers of those still training that are neither among the `keep` most promising nor the best so far."""
    order = sorted(trials, key=lambda each: each.outlook)
    best = min(order, key=lambda each: each.objective, default=None)
    return [each.number for each in order[keep:] if not (each.stopped or each is best or each.protected)]


def has_fallen_behind(trial: Standing, others: Iterable[Sequence[float]], budget: Budget) -> bool:
    """Whether to prune a trial that is judged by itself, at a check."""
    if trial.stopped or trial.protected or len(trial.curve) >= budget.max_epochs:
        return False
    has_schedule = budget.has_epochs and not budget.may_train_on
    return should_stop(trial.curve, others, length=budget.usual_epochs, annealed=has_schedule)


def completed(rung: Rung, trials: Sequence[Standing], budget: Budget, best_objective: float) -> list[int]:
    """The numbers of those that have trained enough after this rung. `best_objective` is that of earlier trials."""
    if rung.then in ("halve", "check"):
        return [each.number for each in sorted(trials, key=lambda each: each.outlook) if each.stopped]
    bar = min([best_objective, *(each.objective for each in trials)])
    return [
        each.number
        for each in trials
        if rung.then == "end" or each.stopped or each.outlook > bar or len(each.curve) < budget.max_epochs
    ]


def seconds_for_each(budget: Budget, seconds: float, runs: int, *, taken: float) -> float:
    """What each run gets of a rung's seconds, once the baseline has `taken` its own."""
    return min(seconds, max(0.0, seconds * budget.workers - taken) / max(1, runs)) if budget.timed else math.inf


def baseline_allowance(
    budget: Budget, baseline: Baseline, rung: Rung, seconds: float, *, until_deadline: float, in_step: bool
) -> Allowance:
    """The baseline's part in a rung of so many seconds. If `in_step`, it goes by the rung's epochs."""
    if in_step or not budget.timed:
        return Allowance(c.BASELINE_LEAD * rung.epochs, seconds)
    needs = baseline_needs(budget, baseline, likely=True)
    if baseline.seconds + needs <= c.BASELINE_LIMIT * budget.seconds * budget.workers and needs < until_deadline:
        share = max(min(1, c.BASELINE_SHARE * budget.workers) * seconds, c.BASELINE_MARGIN * needs * rung.share)
        return Allowance(budget.max_epochs, min(share, seconds))
    return Allowance(0 if baseline.epochs else 1, c.BASELINE_GLANCE * seconds, c.BASELINE_GLANCE_LIMIT * seconds)


def baseline_needs(budget: Budget, baseline: Baseline, *, likely: bool = False) -> float:
    """The fewest further seconds in which the baseline can finish, or with `likely`, those that it will need."""
    if not budget.has_epochs:
        return budget.guessed_epoch_seconds * budget.max_epochs * budget.folds
    each = baseline.seconds / baseline.epochs if baseline.epochs else c.GUESS_MARGIN * budget.guessed_epoch_seconds
    expected_best = budget.usual_epochs * (likely and baseline.best_epoch >= baseline.epochs - c.STILL_IMPROVING)
    end = max(baseline.best_epoch, 1, expected_best) + (baseline.patience or budget.max_epochs)
    return each * (min(budget.max_epochs, end) - baseline.epochs) * budget.folds


def has_converged(budget: Budget, best_objectives: Sequence[float]) -> bool:
    """Whether a search that was given no budget should end, from the best objective after each of its brackets."""
    if budget.one_by_one:
        return budget.trials_begun > (c.HEAVY_BRACKET if budget.heavy else c.MOST_ONE_BY_ONE)
    stalled = len(best_objectives) > 1 and not best_objectives[-2] - best_objectives[-1] > c.WORTHWHILE_GAIN * abs(
        best_objectives[-1]
    )
    return budget.heavy or stalled or len(best_objectives) >= c.MOST_BRACKETS


def finalists_kept(budget: Budget) -> int:
    return budget.ensemble if budget.heavy else max(c.FINALISTS, budget.ensemble)


def further_folds(budget: Budget, folds: int, validation_rows: int) -> int:
    """On how many more of the split's folds the finalists should be checked."""
    if not budget.is_thorough or budget.folds == folds or validation_rows >= c.ENOUGH_VALIDATION_ROWS:
        return 0
    return folds - 1 if budget.timed else min(folds - 1, c.CHECKED_FOLDS)


def must_check_now(budget: Budget, finalists: Sequence[float], seconds: float) -> bool:
    """Whether another bracket would leave no time to check finalists that each took so many seconds.

    If it is too late for that already, the time goes on distilling or else on more trials.
    """
    has_use_for_time = budget.teachers > 1 or rivals_for_fold(budget, finalists, seconds) > 0
    return has_use_for_time and budget.side_by_side(finalists) * c.CHECKED_FOLDS > c.CHECK_SHARE * seconds


def rivals_for_fold(budget: Budget, finalists: Sequence[float], seconds: float) -> int:
    """How many of the finalists, best first, have time for one more fold. Zero if too few do."""
    counts = range(len(finalists), 0, -1)
    count = next((n for n in counts if budget.side_by_side(finalists[:n]) <= c.FOLD_SHARE * seconds), 0)
    return count if count >= min(c.FEWEST_RIVALS, len(finalists)) else 0


def should_stop(curve: Sequence[float], others: Iterable[Sequence[float]], *, length: float, annealed: bool) -> bool:
    """Whether a running trial is too far behind the other trials' curves to be worth more.

    `length` is the number of points in a full training, and `annealed` says whether the rate falls during it.
    """
    earliest = c.ANNEALED_EARLIEST_STOP if annealed else c.EARLIEST_STOP
    if len(curve) < max(min(2, length - 2), earliest * length, 1) or len(curve) == length:
        return False
    upto = math.ceil(len(curve) / (c.ANNEALED_LAG if annealed else c.LAG))
    marks = sorted(filter(math.isfinite, (best_of(each[:upto]) for each in others)))
    bar = marks[min(c.LEADERS, math.ceil(len(marks) * c.KEPT_SHARE)) - 1] if marks else math.inf
    return _outlook(curve, best_of(curve)) > bar


def best_of(curve: Iterable[float]) -> float:
    return min(filter(math.isfinite, curve), default=math.inf)


def noise_of(curve: Sequence[float]) -> float:
    """How much of a run's objective may be luck, from how its curve wavers in its last third."""
    late = np.array([each for each in curve[2 * len(curve) // 3 :] if math.isfinite(each)])
    # A second difference of independent noise has a median size of 1.65 deviations, and is blind to a steady trend.
    return float(np.median(np.abs(np.diff(late, 2)))) / 1.65 if len(late) > 2 else 0.0


def _outlook(curve: Sequence[float], objective: float) -> float:
    """The objective that a trial is heading for: a curve that is still falling is credited with its recent fall."""
    if len(curve) * c.RECENT_SHARE < 1 or not math.isfinite(objective):
        return objective
    fall = best_of(curve[: int((1 - c.RECENT_SHARE) * len(curve))]) - objective
    return objective - max(0.0, min(fall, c.MOST_CREDIT * abs(objective)))
