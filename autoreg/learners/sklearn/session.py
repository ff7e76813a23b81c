"""Train one run of an estimator, rung by rung: on more iterations where it has them, and otherwise on more rows."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from autoreg.core.randomness import derive, seed_all
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.learners.identity import describe_code
from autoreg.learners.runs import Run
from autoreg.learners.sklearn.boosters import patience_of, rounds_kept, validation_arguments
from autoreg.learners.sklearn.examples import Prepared
from autoreg.learners.sklearn.fitted import (
    as_outputs,
    fit_margin_inverse_temperature,
    fit_smoothing,
    gives_margins,
    respond,
    smoothed,
)
from autoreg.learners.sklearn.growth import Growth
from autoreg.learners.sklearn.structure import take_apart, weight_argument
from autoreg.learners.sklearn.timing import Pace

if TYPE_CHECKING:
    from autoreg.learners.sklearn.learner import SklearnLearner

FEWEST_ROWS = 600
"""On fewer, a fit saves little time and says little about the settings that suit all rows."""
_WORTHWHILE_GAIN = 0.002
_FEWEST_TREES, _FEWEST_ROUNDS = 16, 2


@dataclass(frozen=True)
class Member:
    """A fitted estimator, in the parts that `take_apart` gives."""

    head: Any
    last: Any
    seen: list[int]
    rows: int
    iterations: int = 0
    """0 unless it was grown."""
    converged: bool = True
    inverse_temperature: float | None = None
    smoothing: float = 0.0


@dataclass
class State:
    pace: Pace | None = None
    """By iterations, of the last step alone; or else by rows, of all steps."""
    head_seconds: float = 0.0
    now: Member | None = None
    best: Member | None = None
    inverse_temperature: float | None = None
    smoothing: float = 0.0
    """Both are handed down to a refit, which has no validation rows to find its own."""
    last_loss: float = math.inf


class Session:
    def __init__(self, learner: "SklearnLearner", run: Run) -> None:
        self.opened = time.monotonic()
        self.learner, self.examples, self.run, self.exhausted = learner, learner.examples, run, False
        self.progress: State = run.state or State()
        self.head, self.last = take_apart(learner.configure(run))
        growth = learner.growth
        self.growth = growth if growth and (growth.seamless or not run.spec.plain) else None
        self.count_is_open = learner.count_is_open(run)
        self._val_outputs = run.outputs

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> float:
        rungs_left = 0 if self.run.spec.plain else max(0, self.learner.traits.max_epochs - 1 - epoch)
        self.exhausted = rungs_left == 0
        with warnings.catch_warnings(action="ignore"):
            trained: tuple[Member, Prepared] | None
            if self.growth:
                trained = self._grow(self.growth, self._iterations(self.growth, epoch, rungs_left), hurry)
            else:
                trained = self._fit_share(max(FEWEST_ROWS, len(self.run.spec.fold.train) // 3**rungs_left), hurry)
            loss = self._assess(*trained) if trained else self.run.train_loss[-1]
        if not self.count_is_open:
            self.run.best_epoch = 0  # a smaller rung only previews this one, so it must not stand as the result
        return loss

    def outputs(self, rows: Rows) -> np.ndarray:
        assert self.progress.now is not None
        if rows is self.run.spec.fold.val and self._val_outputs is not None:
            return self._val_outputs
        return self.learner.member_outputs(self.progress.now, rows)

    def end_epoch(self, val_loss: float, *, best: bool) -> None:
        progress, before = self.progress, self.progress.last_loss
        progress.best, progress.last_loss = progress.now if best else progress.best, val_loss
        if self.count_is_open and val_loss > (1 - _WORTHWHILE_GAIN) * before:
            # Rungs are far apart, so one without gain marks the turn, unless a metric of labels is still rising.
            self.exhausted |= not best or val_loss < before

    def state(self) -> State:
        return replace(self.progress, now=self.progress.best) if self.exhausted else self.progress

    def _iterations(self, growth: Growth, epoch: int, rungs_left: int) -> int:
        if self.count_is_open:
            return growth.count_at(self.last, epoch)
        return math.ceil(growth.own_count(self.last) / 4 ** (rungs_left / max(1, self.learner.traits.max_epochs - 1)))

    def _grow(self, growth: Growth, total: int, hurry: Callable[[], float]) -> tuple[Member, Prepared]:
        """In one call where that will surely end in time, and otherwise in pieces."""
        progress, now = self.progress, self.progress.now
        size = now.rows if now else self._rows_to_grow_on(growth, total, hurry)
        rows = self.examples.share_of(self.run.spec.fold.train, size)
        self.run.cut |= len(rows) < len(self.run.spec.fold.train)
        have, last = (now.iterations, now.last) if now else (0, clone(self.last))
        if self.count_is_open and now and now is progress.best:
            last = growth.fork(last)
        data = self._prepare(rows)
        while have < total:
            pace, seconds = progress.pace or self.learner.trial_fit.iteration_pace(len(rows)), self._seconds_left(hurry)
            if have and pace.seconds_for(1) > seconds:  # an iteration cannot be interrupted
                self.run.cut = self.exhausted = True
                break
            if progress.pace is None and not growth.overfits:  # the probe's trees may be far quicker than this trial's
                seconds /= 5
            in_time = pace.seconds_for(total - have) <= seconds
            reach = total if in_time else min(total, have + max(1, int(pace.amount_in(0.7 * seconds))))
            start = time.monotonic()
            stopped = growth.grow(last, have, reach, data.x, data.y, self._fit_arguments(data))
            reach = max(have + 1, rounds_kept(last)) if stopped and patience_of(last) else reach
            if progress.pace is None or reach - have >= progress.pace.amount:  # fixed costs distort a small piece
                progress.pace = Pace(reach - have, time.monotonic() - start)
            have = reach
            if stopped:
                self.exhausted, have = True, reach if self.count_is_open else growth.own_count(self.last)
                last.set_params(**{growth.count: have})
                break
            if hurry() >= 1:
                self.run.cut |= have < total
                break
        return Member(data.head, last, data.seen, len(rows), have), data

    def _rows_to_grow_on(self, growth: Growth, total: int, hurry: Callable[[], float]) -> int:
        """All, unless too few iterations would then fit in the time. Single iterations on fewer rows show that."""
        trial_fit, rows = self.learner.trial_fit, self.run.spec.fold.train
        # A forest of a few trees is worse than a larger one on fewer rows. Its trees grow side by side.
        least = min(total, _FEWEST_ROUNDS if growth.overfits else max(2, _FEWEST_TREES // self.learner.threads))
        pace = Pace(trial_fit.rows, trial_fit.iteration_pace(trial_fit.rows).seconds, 1.0 if growth.overfits else 1.3)
        size = 0
        while len(rows) > max(FEWEST_ROWS, size):
            if pace.seconds_for(len(rows)) <= (seconds := self._seconds_left(hurry) / least):
                break
            # The first size is always timed, since fixed costs make the probe's pace too slow.
            wanted = int(min(len(rows), 4 * pace.amount, max(FEWEST_ROWS, pace.amount_in(seconds))))
            if not seconds or wanted < 1.5 * size:
                return wanted
            data, start = self._prepare(self.examples.share_of(rows, size := wanted)), time.monotonic()
            growth.grow(clone(self.last), 0, 1, data.x, data.y, self._fit_arguments(data))
            pace = pace.then(size, time.monotonic() - start)
        return len(rows)

    def _fit_share(self, wanted: int, hurry: Callable[[], float]) -> tuple[Member, Prepared] | None:
        """A fit cannot be interrupted, so where time is short, smaller fits first show whether it would end in time."""
        progress, rows, trained = self.progress, self.run.spec.fold.train, None
        wanted, have = min(wanted, len(rows)), progress.now.rows if progress.now else 0
        while have < wanted:
            pace, size = progress.pace or self.learner.trial_fit.row_pace(), wanted
            if pace.seconds_for(wanted) > (seconds := self._seconds_left(hurry)):
                size = int(min(wanted, max(FEWEST_ROWS, min(4 * pace.amount, pace.amount_in(seconds)))))
                if have and size < min(wanted, 1.5 * have):
                    self.run.cut = self.exhausted = True
                    break
            data, start = self._prepare(self.examples.share_of(rows, size)), time.monotonic()
            with warnings.catch_warnings(record=True, action="always") as caught:
                last = clone(self.last).fit(data.x, data.y, **self._fit_arguments(data))
            progress.pace, have = pace.then(size, data.seconds + time.monotonic() - start), size
            converged = not any(each.category is ConvergenceWarning for each in caught)
            trained = Member(data.head, last, data.seen, size, converged=converged), data
        self.exhausted |= have == len(rows)
        return trained

    def _fit_arguments(self, data: Prepared) -> dict[str, Any]:
        arguments = weight_argument(self.last, data.weight)
        if patience_of(self.last):
            arguments |= validation_arguments(self.last, *self.examples.validation(data, self.run.spec.fold.val))
        return arguments

    def _prepare(self, rows: Rows) -> Prepared:
        run, last_step = self.run, self.learner.prefix.partition("__")[0] + "__"
        changes = {name: value for name, value in run.spec.params.items() if not name.startswith(last_step)}
        seed_all(seed := derive(self.learner.seed, run.spec.repeat))
        variant = describe_code([changes, run.spec.repeat])
        data = self.examples.prepare(self.head, Fold(rows, run.spec.fold.val), variant)
        seed_all(derive(seed, run.epochs))  # for an estimator that draws from the global generator
        self.progress.head_seconds = data.seconds
        return data

    def _assess(self, member: Member, data: Prepared) -> float:
        """Make `member` the present model. Returns its training loss, and keeps its validation outputs."""
        examples, target, rows = self.examples, self.examples.target, data.scored_rows
        n_val = len(self.run.spec.fold.val)
        said = respond(member.last, data.scored_x, target)
        if gives_margins(member.last, target):
            held = rows[:n_val] if n_val else rows
            truth = examples.y[held] if target.kind == "multilabel" else examples.y[held, None] == member.seen
            inverse_temperature = self.progress.inverse_temperature or fit_margin_inverse_temperature(
                said[: len(held)], truth, examples.weights(held), target
            )
            member = replace(member, inverse_temperature=inverse_temperature)
        outputs = as_outputs(said, target, member.seen, member.inverse_temperature)
        # One that lacked classes, rows or iterations rules out right answers, and would score worse than a guess.
        if target.kind == "classes" and n_val and (self.run.cut or len(member.seen) < target.n_outputs):
            val = rows[:n_val]
            member = replace(member, smoothing=fit_smoothing(outputs[:n_val], examples.y[val], examples.weights(val)))
        elif not n_val:
            member = replace(member, smoothing=self.progress.smoothing)
        outputs = smoothed(outputs, member.smoothing)
        self.progress.now, self._val_outputs = member, outputs[:n_val]
        return self.learner.loss.score(examples.y[rows[n_val:]], outputs[n_val:], examples.weights(rows[n_val:]))

    def _seconds_left(self, hurry: Callable[[], float]) -> float:
        used = hurry()
        return max(0.0, (time.monotonic() - self.opened) * (1 - used) / used) if used > 0 else math.inf
