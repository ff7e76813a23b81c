"""The one request behind every feature: train these runs so far, and report their curves.

Early stopping is written here once, for every kind of model.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoreg.calibration import fit_sharpness, sharpened
from autoreg.data.inputs import Rows
from autoreg.learners.protocol import Learner, Run, Session
from autoreg.metrics import Metric

_PARTS = 12


@dataclass(frozen=True)
class Order:
    run: Run
    epochs: int
    """Train until the run has this many in all, unless it stops by itself."""
    seconds: float = math.inf
    """Start no epoch that would take this order past so many seconds. The first is always started."""
    deadline: float = math.inf
    """On `time.monotonic`. It breaks into an epoch."""
    insist: bool = False
    """Take one step even after the deadline, so that there is a trained model."""

    @property
    def is_open(self) -> bool:
        return not self.run.stop and self.run.epochs < self.epochs


@dataclass(frozen=True)
class Judge:
    """Scores outputs against the targets."""

    y: np.ndarray
    weight: np.ndarray | None
    objective: Metric
    """What the search optimises."""
    loss: Metric
    """What training minimises."""

    def score(self, metric: Metric, rows: Rows, outputs: np.ndarray, threshold: float | None = None) -> float:
        return metric.score(self.y[rows], outputs, None if self.weight is None else self.weight[rows], threshold)

    def loss_and_cost(self, rows: Rows, outputs: np.ndarray) -> tuple[float, float]:
        loss, objective = self.score(self.loss, rows, outputs), self.objective
        if objective is self.loss or objective.name == self.loss.name or not math.isfinite(loss):
            return loss, loss
        threshold = objective.best_threshold(self.y[rows], outputs, tries=1)
        cost = objective.sign * self.score(objective, rows, outputs, threshold)
        return loss, cost if math.isfinite(cost) else loss


@dataclass(frozen=True)
class Trainer:
    """Carries out orders. This is what a worker holds."""

    learner: Learner
    judge: Judge

    def fill(self, order: Order, cancelled: Callable[[], bool] = lambda: False) -> Run:
        """Advance the order's run in place. A fault ends that run alone."""
        run, start = order.run, time.monotonic()
        deadline = order.deadline - self.learner.seconds_per_row() * len(run.fold.val)
        if not order.is_open or ((start >= deadline or cancelled()) and not order.insist):
            return run

        def hurry() -> float:
            return 1.0 if cancelled() else (time.monotonic() - start) / max(deadline - start, 1e-9)

        try:
            self._train(order, start, hurry)
        except Exception as error:
            run.stop, run.error = "failed", f"{type(error).__name__}: {error}".strip()
        finally:
            run.seconds += time.monotonic() - start
        return run

    def _train(self, order: Order, start: float, hurry: Callable[[], float]) -> None:
        run, first = order.run, order.run.epochs
        session = self.learner.open(run)
        try:
            while order.is_open:
                train_loss = session.train_epoch(run.epochs, hurry)
                run.cut |= (late := hurry() >= 1)
                loss, best = self._validate(run, session) if len(run.fold.val) else (train_loss, True)
                session.end_epoch(loss, best=(best := best and math.isfinite(loss)))
                run.train_loss.append(train_loss)
                run.best_epoch = run.epochs if best else run.best_epoch
                if not math.isfinite(loss):
                    run.stop = "diverged"
                elif session.exhausted:
                    run.stop = "done"
                elif run.patience and run.val_cost and run.epochs - _last_gain(run) >= run.patience:
                    run.stop = None if run.lenient and self._deserves_longer(run) else "plateau"
                spent, done = time.monotonic() - start, run.epochs - first
                if late or spent * (done + 0.5) / done > order.seconds:
                    return
        finally:
            run.state = session.state()

    def _deserves_longer(self, run: Run) -> bool:
        best, rows = run.best_epoch - 1, run.fold.val
        if not run.noise and run.outputs is not None and len(rows) >= 2 * _PARTS:
            parts = [self.judge.score(self.judge.loss, rows[i::_PARTS], run.outputs[i::_PARTS]) for i in range(_PARTS)]
            # Two epochs err mostly on the same rows, so their difference is steadier than either loss.
            run.noise = 0.6 * float(np.std(parts, ddof=1)) / math.sqrt(_PARTS)
        still_learning = np.mean(run.train_loss[-3:]) < 0.9 * np.mean(
            run.train_loss[max(0, 2 * run.epochs // 3 - 2) :][:3]
        )
        return bool(
            still_learning
            and min(run.val_loss[-3:]) < run.val_loss[best] + run.noise
            and run.epochs < 4 * run.best_epoch
        )

    def _validate(self, run: Run, session: Session) -> tuple[float, bool]:
        """Record this epoch's scores. Returns its loss, and whether it is the best so far."""
        rows, judge = run.fold.val, self.judge
        outputs = session.outputs(rows)
        with np.errstate(all="ignore"):
            sharpness = 1.0
            if run.calibrate and self.learner.calibrates:
                weight = None if judge.weight is None else judge.weight[rows]
                sharpness = fit_sharpness(outputs, judge.y[rows], weight, run.sharpness[-1] if run.sharpness else 1.0)
                outputs = sharpened(outputs, sharpness)
            loss, cost = judge.loss_and_cost(rows, outputs)
        # The loss breaks ties in a metric such as accuracy.
        best = not run.best_epoch or (cost, loss) < (run.cost, run.val_loss[run.best_epoch - 1])
        run.val_loss.append(loss)
        run.val_cost.append(cost)
        run.sharpness.append(sharpness)
        run.outputs = outputs if best else run.outputs
        return loss, best


def _last_gain(run: Run) -> int:
    return _gains(run.val_cost, run.min_delta)[-1] if run.min_delta else run.best_epoch


def _gains(costs: Sequence[float], min_delta: float) -> list[int]:
    """After each epoch, the last one (from 1) that beat the mark by more than `min_delta`."""
    mark, last, gains = math.inf, 0, []
    for epoch, cost in enumerate(costs, 1):
        if cost < mark - min_delta:
            mark, last = cost, epoch
        gains.append(last)
    return gains


def replay_patience(costs: Sequence[float], patience: int, min_delta: float = 0.0) -> tuple[int, float]:
    """Where training with this patience would have stopped on a curve, and the best cost up to there."""
    waits = enumerate(_gains(costs, min_delta), 1)
    stop = next((epoch for epoch, last in waits if epoch - last >= patience), len(costs))
    return stop, float(np.nanmin(costs[:stop]))


def afresh(run: Run, **changes: object) -> Run:
    """The same request with no training done."""
    request = {
        name: getattr(run, name)
        for name in ("params", "fold", "repeat", "plain", "calibrate", "patience", "min_delta", "lenient")
    }
    return replace(Run(**request), **changes)  # type: ignore[arg-type]
