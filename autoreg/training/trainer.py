"""Run requests: train, validate and stop early. This is written once, for every kind of model and for stacks."""

import itertools
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autoreg.data.inputs import Rows
from autoreg.learners.calibration import fit_inverse_temperature, with_temperature
from autoreg.learners.protocol import Learner, Session, Stack
from autoreg.learners.runs import Run, Stop
from autoreg.training.checkpoints import Saver
from autoreg.training.early_stopping import last_gain
from autoreg.training.evaluator import Evaluator
from autoreg.training.requests import TrainRequest, grouped

_PARTS = 12


@dataclass(frozen=True)
class _Check:
    """One epoch of one run, on the validation rows."""

    loss: float
    objective: float
    inverse_temperature: float
    outputs: np.ndarray
    is_best: bool

    def add_to(self, run: Run) -> None:
        run.val_loss.append(self.loss)
        run.val_objective.append(self.objective)
        run.inverse_temperature.append(self.inverse_temperature)
        run.outputs = self.outputs if self.is_best else run.outputs


@dataclass(frozen=True)
class _Alone:
    """A session as a stack of one."""

    session: Session

    @property
    def exhausted(self) -> bool:
        return self.session.exhausted

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> list[float]:
        return [self.session.train_epoch(epoch, hurry)]

    def outputs(self, rows: Rows) -> list[np.ndarray]:
        return [self.session.outputs(rows)]

    def end_epoch(self, val_losses: list[float], *, best: list[bool]) -> None:
        self.session.end_epoch(val_losses[0], best=best[0])

    def states(self) -> list[Any]:
        return [self.session.state()]


def _take_states(runs: list[Run], session: Stack) -> None:
    for run, state in zip(runs, session.states(), strict=True):
        run.state = state


@dataclass(frozen=True)
class Trainer:
    """Carries out requests. This is what a worker holds."""

    learner: Learner
    evaluator: Evaluator
    saver: Saver | None = None

    def run_group(self, group: list[TrainRequest], cancelled: Callable[[], bool] = lambda: False) -> None:
        """Advance the requests' runs in place. A fault ends that run alone."""
        until = time.monotonic() + sum(request.seconds for request in group)
        rest = self._attempt(group, until, cancelled)
        share = (until - time.monotonic()) / max(1, sum(map(len, rest)))
        for smaller in rest:
            self.run_group([replace(request, seconds=share) for request in smaller], cancelled)

    def _attempt(
        self, group: list[TrainRequest], until: float, cancelled: Callable[[], bool]
    ) -> list[list[TrainRequest]]:
        """Train as far as the group holds together. Returns the groups that carry on from there."""
        runs, start = [request.run for request in group], time.monotonic()
        deadline = group[0].deadline - self.learner.traits.seconds_per_row * len(runs[0].spec.fold.val)
        if (start >= deadline or cancelled()) and not any(request.insist for request in group):
            return []

        def hurry() -> float:
            return 1.0 if cancelled() else (time.monotonic() - start) / max(deadline - start, 1e-9)

        stacker, charged_until = self.learner.extensions.stacker if runs[1:] else None, start
        # Plans are made for runs that train alone, so each is charged what it would have taken alone.
        relative = stacker.relative_seconds(runs[0], len(runs)) if stacker else 1

        def charge() -> float:
            nonlocal charged_until
            seconds = time.monotonic() - charged_until
            charged_until += seconds
            for run in runs:
                run.seconds += seconds / relative
                run.unsaved_seconds += seconds / len(runs)
            return seconds

        try:
            session = stacker.open(runs) if stacker else _Alone(self.learner.open(runs[0]))
            has_time = self._train(group, session, until, hurry, charge)
        except Exception as error:
            if stacker:
                return [group[::2], group[1::2]] if stacker.lacks_memory(error) else [[request] for request in group]
            if (make_room := self.learner.extensions.make_room) and make_room(error):
                return [group]
            runs[0].stop, runs[0].error = "failed", f"{type(error).__name__}: {error}".strip()
            runs[0].traceback = traceback.format_exc()
            return []
        finally:
            charge()
        if self.saver and hurry() < 1:
            self.saver.save_waiting(runs)
        return grouped(group, stacker, 1) if has_time else []

    def _train(
        self,
        group: list[TrainRequest],
        session: Stack,
        until: float,
        hurry: Callable[[], float],
        charge: Callable[[], float],
    ) -> bool:
        """Train until one of the runs ends or the time does. Returns whether there is time for more.

        `charge` adds the seconds since it was last called to the runs, and returns them.
        """
        runs, start = [request.run for request in group], time.monotonic()
        try:
            for done in itertools.count(1):
                train_losses = session.train_epoch(runs[0].epochs, hurry)
                late, rows = hurry() >= 1, runs[0].spec.fold.val
                # All are scored before any is changed, so that a fault in one leaves the others' curves whole.
                checks = (
                    [self._check(*pair) for pair in zip(runs, session.outputs(rows), strict=True)] if len(rows) else []
                )
                losses = [check.loss for check in checks] or train_losses
                best = [check.is_best for check in checks] or [math.isfinite(loss) for loss in losses]
                session.end_epoch(losses, best=best)
                for run, check in zip(runs, checks, strict=False):
                    check.add_to(run)
                for run, train_loss, loss, is_best in zip(runs, train_losses, losses, best, strict=True):
                    run.cut |= late
                    run.train_loss.append(train_loss)
                    run.best_epoch = run.epochs if is_best else run.best_epoch
                    run.stop = self._stop(run, loss, exhausted=session.exhausted)
                now = time.monotonic()
                if late or now + 0.5 * (now - start) / done > until:
                    return False
                if not all(request.is_open for request in group):
                    break
                if self.saver and self.saver.is_due(runs, next_epoch_seconds=charge()):
                    _take_states(runs, session)
                    self.saver.save(runs)
            return True
        finally:
            _take_states(runs, session)

    def _stop(self, run: Run, loss: float, *, exhausted: bool) -> Stop | None:
        if not math.isfinite(loss):
            return "diverged"
        if exhausted:
            return "done"
        ran_out = run.spec.patience and run.val_objective and run.epochs - last_gain(run) >= run.spec.patience
        return "plateau" if ran_out and not (run.spec.lenient and self._deserves_longer(run)) else None

    def _deserves_longer(self, run: Run) -> bool:
        best, rows = run.best_epoch - 1, run.spec.fold.val
        if not run.noise and run.outputs is not None and len(rows) >= 2 * _PARTS:
            parts = [
                self.evaluator.score(self.evaluator.loss, rows[i::_PARTS], run.outputs[i::_PARTS])
                for i in range(_PARTS)
            ]
            # Two epochs err mostly on the same rows, so their difference is steadier than either loss.
            run.noise = 0.6 * float(np.std(parts, ddof=1)) / math.sqrt(_PARTS)
        earlier = run.train_loss[max(0, 2 * run.epochs // 3 - 2) :][:3]
        still_learning = np.mean(run.train_loss[-3:]) < 0.9 * np.mean(earlier)
        is_near_best = min(run.val_loss[-3:]) < run.val_loss[best] + run.noise
        return bool(still_learning and is_near_best and run.epochs < 4 * run.best_epoch)

    def _check(self, run: Run, outputs: np.ndarray) -> _Check:
        rows, evaluator = run.spec.fold.val, self.evaluator
        with np.errstate(all="ignore"):
            inverse_temperature = 1.0
            if run.spec.calibrate and self.learner.traits.calibrates:
                weight = None if evaluator.weight is None else evaluator.weight[rows]
                inverse_temperature = fit_inverse_temperature(
                    outputs, evaluator.y[rows], weight, run.inverse_temperature[-1] if run.inverse_temperature else 1.0
                )
                outputs = with_temperature(outputs, inverse_temperature)
            loss, objective = evaluator.loss_and_objective(rows, outputs)
        # The loss breaks ties in a metric such as accuracy.
        best = not run.best_epoch or (objective, loss) < (run.objective, run.val_loss[run.best_epoch - 1])
        return _Check(loss, objective, inverse_temperature, outputs, best and math.isfinite(loss))
