"""Train one run of an estimator, rung by rung: on more iterations where it has them, and otherwise on more rows."""

import copy
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from autoreg.data.inputs import Rows, take
from autoreg.learners.protocol import Run
from autoreg.learners.sklearn.anatomy import take_apart, weight_keyword
from autoreg.learners.sklearn.fitted import as_outputs, fit_margin_sharpness, gives_margins, respond
from autoreg.learners.sklearn.timing import Pace
from autoreg.randomness import derive, seed_all

if TYPE_CHECKING:
    from autoreg.learners.sklearn.learner import SklearnLearner

FEWEST_ROWS = 600
"""On fewer, a fit saves little time and says little about the settings that suit all rows."""
_LOSS_ROWS = 500
"""Of the training rows, for the training loss."""
_WORTHWHILE_GAIN = 0.002


@dataclass(frozen=True)
class Member:
    """A fitted estimator, in the parts that `take_apart` gives."""

    head: Any
    last: Any
    seen: list[int]
    rows: int
    iterations: int
    """0 unless it was grown."""
    converged: bool
    sharpness: float | None = None


@dataclass
class State:
    pace: Pace | None = None
    """Of the last step alone."""
    head_seconds: float = 0.0
    now: Member | None = None
    best: Member | None = None
    sharpness: float | None = None
    """Handed down to a refit, which has no validation rows to find its own."""
    losses: list[float] = field(default_factory=list)


class Session:
    def __init__(self, learner: "SklearnLearner", run: Run) -> None:
        self.opened = time.monotonic()
        self.learner, self.run, self.exhausted = learner, run, False
        self.progress: State = run.state or State()
        self.head, self.last = take_apart(learner.configure(run))
        growth = learner.growth
        self.growth = growth if growth and (growth.seamless or not run.plain) else None
        self.is_open = learner.count_is_open(run)
        self._val_outputs = np.zeros(0)

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> float:
        seed_all(derive(self.learner.seed, self.run.repeat, epoch))
        left = 0 if self.run.plain else max(0, self.learner.max_epochs - 1 - epoch)
        self.exhausted = left == 0
        with warnings.catch_warnings(record=True, action="always") as caught:
            member = self._grow(epoch, left, hurry) if self.growth else self._fit_share(left, hurry)
            if member is not self.progress.now:
                member = replace(member, converged=not any(each.category is ConvergenceWarning for each in caught))
            loss = self._assess(member)
        if not self.is_open:
            self.run.best_epoch = 0  # a smaller rung only previews this one, so it must not stand as the result
        return loss

    def outputs(self, rows: Rows) -> np.ndarray:
        assert self.progress.now is not None
        return self._val_outputs if rows is self.run.fold.val else self.learner.member_outputs(self.progress.now, rows)

    def end_epoch(self, val_loss: float, *, best: bool) -> None:
        progress = self.progress
        progress.best = progress.now if best else progress.best
        if self.is_open and progress.losses and val_loss > (1 - _WORTHWHILE_GAIN) * progress.losses[-1]:
            # Rungs are far apart, so one without gain marks the turn, unless a metric of labels is still rising.
            self.exhausted |= not best or val_loss < progress.losses[-1]
        progress.losses.append(val_loss)

    def state(self) -> State:
        return replace(self.progress, now=self.progress.best) if self.exhausted else self.progress

    def _grow(self, epoch: int, left: int, hurry: Callable[[], float]) -> Member:
        growth, progress, rows = self.growth, self.progress, self.run.fold.train
        assert growth is not None
        now = progress.now
        have, last = (now.iterations, now.last) if now else (0, self.last)
        if self.is_open:
            total = growth.count_at(self.last, epoch)
            last = copy.deepcopy(last) if now and now is progress.best else last
        else:
            total = math.ceil(growth.own_count(self.last) / 4 ** (left / max(1, self.learner.max_epochs - 1)))
        head, x, progress.head_seconds = self.learner.prepared(self.head, rows)
        y, weights = self.learner.labels(rows), self._weights(rows)
        while have < total:
            pace = progress.pace or self.learner.probe.iteration_pace(len(rows))
            seconds = self._seconds_left(hurry)
            fits = pace.seconds_for(total - have) <= seconds
            reach = total if fits else min(total, have + max(1, int(pace.amount_in(0.6 * seconds))))
            start = time.monotonic()
            stopped = growth.grow(last, have, reach, x, y, weights)
            progress.pace, have = Pace(reach - have, time.monotonic() - start), reach
            if stopped:
                self.exhausted, have = True, reach if self.is_open else growth.own_count(self.last)
                last.set_params(**{growth.count: have})
                break
            if have < total and hurry() >= 1:
                break
        return Member(head, last, self.learner.classes_in(rows), len(rows), have, converged=True)

    def _fit_share(self, left: int, hurry: Callable[[], float]) -> Member:
        """A fit cannot be interrupted, so where time is short, smaller fits first show whether it would end in time."""
        progress, rows = self.progress, self.run.fold.train
        total = min(len(rows), max(FEWEST_ROWS, len(rows) // 3**left))
        member = progress.now
        while member is None or member.rows < total:
            pace = progress.pace or self.learner.probe.row_pace()
            seconds = self._seconds_left(hurry) - progress.head_seconds
            size = total
            if pace.seconds_for(total) > seconds:
                size = int(min(total, max(FEWEST_ROWS, min(4 * pace.amount, pace.amount_in(seconds)))))
                if member and size < min(total, 1.5 * member.rows):
                    self.run.cut = self.exhausted = True
                    break
            share = self.learner.share_of(rows, size)
            head, x, progress.head_seconds = self.learner.prepared(self.head, share)
            start = time.monotonic()
            last = clone(self.last).fit(x, self.learner.labels(share), **self._weights(share))
            progress.pace = pace.then(len(share), time.monotonic() - start)
            member = Member(head, last, self.learner.classes_in(share), len(share), 0, converged=True)
        self.exhausted |= member.rows == len(rows)
        return member

    def _assess(self, member: Member) -> float:
        """Make `member` the present model. Returns its training loss, and keeps its validation outputs."""
        learner, (train, val), target = self.learner, self.run.fold, self.learner.target
        trained = learner.share_of(train, member.rows)
        rows = np.r_[val, trained[:: math.ceil(len(trained) / _LOSS_ROWS)]]
        x = take(learner.inputs, rows)
        said = respond(member.last, member.head.transform(x) if member.head else x, target)
        y, weight = learner.y[rows], None if learner.weight is None else learner.weight[rows]
        if gives_margins(member.last, target):
            held = slice(len(val) or None)
            truth = y[held] if target.kind == "multilabel" else y[held, None] == member.seen
            sharpness = self.progress.sharpness or fit_margin_sharpness(
                said[held], truth, None if weight is None else weight[held], target
            )
            member = replace(member, sharpness=sharpness)
        outputs, own = as_outputs(said, target, member.seen, member.sharpness), slice(len(val), None)
        self.progress.now, self._val_outputs = member, outputs[: len(val)]
        return learner.loss.score(y[own], outputs[own], None if weight is None else weight[own])

    def _weights(self, rows: Rows) -> dict[str, np.ndarray]:
        weight = self.learner.weight
        return {} if weight is None else {weight_keyword(self.last): weight[rows]}

    def _seconds_left(self, hurry: Callable[[], float]) -> float:
        used = hurry()
        return max(0.0, (time.monotonic() - self.opened) * (1 - used) / used) if used > 0 else math.inf
