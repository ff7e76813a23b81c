"""Tell whether a scheduler counts steps or epochs, from the rates that it would set."""

import inspect
import re
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch.optim import Optimizer
from torch.optim import lr_scheduler as schedulers

from autoreg.core.errors import InputError

Interval = Literal["step", "epoch"]

_MOST_SIMULATED = 5000
_SLACK = 1.25
"""A schedule may be this much longer than the training that it was written for."""
_NAMES: dict[Interval, str] = {"step": r"s|it|.*(step|iter|batch|update).*", "epoch": r"e|ep|.*epoch.*"}


@dataclass(frozen=True)
class Duration:
    """How long the baseline trains. The user may have counted their steps in any of these three ways."""

    epochs: int
    steps: int
    """Updates in one epoch."""
    fewest_steps: int
    """Without a last, short batch."""
    most_steps: int
    """On all the rows that they gave to train on, of which some are now held out."""


@dataclass(frozen=True)
class Curve:
    """A scheduler's highest learning rate after various numbers of calls to its `step`."""

    calls: np.ndarray
    rates: np.ndarray

    @classmethod
    def of(cls, scheduler: Any, optimizer: Optimizer, duration: Duration) -> "Curve":
        """This uses the scheduler up."""
        counts = np.array([1, duration.fewest_steps, duration.steps, duration.most_steps])
        last = int(2 * _SLACK * duration.epochs * duration.most_steps)
        if isinstance(scheduler, schedulers.LambdaLR):
            calls = np.unique(np.r_[0, np.geomspace(1, last, 300).astype(int), counts, duration.epochs * counts])
        else:
            calls = np.arange(min(last, _MOST_SIMULATED) + 1)
        rates: list[float] = []
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            try:
                for count in calls.tolist():
                    rates.append(_rate_after(scheduler, optimizer, count))
            except Exception:
                if len(rates) < 2:  # later, it is only a schedule that has an end
                    raise
        return cls(calls[: len(rates)], np.maximum(rates, 0))

    def peak(self, calls: int) -> float:
        return float(self.rates[self.calls <= calls].max())

    @property
    def _top(self) -> int:
        return int(np.argmax(self.rates >= self.rates.max() * (1 - 1e-9)))

    @property
    def warm_up(self) -> int:
        return int(self.calls[self._top])

    def fall(self, calls: int) -> float:
        """The share of the peak that is lost within so many calls."""
        rates = self.rates[self._top :][self.calls[self._top :] <= calls]
        return float(1 - rates.min() / rates[0]) if len(rates) and rates[0] else 0.0

    @property
    def end(self) -> int | None:
        """Where the rate has stopped falling, if it ever does."""
        rates = self.rates[self._top :]
        rises = np.flatnonzero(np.diff(rates) > 0)
        lowest = int(np.argmin(rates[: rises[0] + 1] if len(rises) else rates))
        end = int(self.calls[self._top + lowest])
        return end if lowest and (len(rises) or 2 * end <= self.calls[-1]) else None


def _rate_after(scheduler: Any, optimizer: Optimizer, calls: int) -> float:
    """Any but a `LambdaLR` must be asked about each count in turn."""
    if isinstance(scheduler, schedulers.LambdaLR):
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        return max(float(base * factor(calls)) for base, factor in pairs)
    if calls:
        scheduler.step()
    return max(float(group["lr"]) for group in optimizer.param_groups)


def stated_length(scheduler: Any) -> int | None:
    """The number of calls that one of torch's schedulers was made for."""
    if isinstance(scheduler, schedulers.SequentialLR):
        last = stated_length(scheduler._schedulers[-1])
        return last and last + max(scheduler._milestones, default=0)
    if isinstance(scheduler, schedulers.PolynomialLR):
        return scheduler.total_iters
    return getattr(scheduler, "total_steps", None) or getattr(scheduler, "T_max", None)


def infer_interval(scheduler: Any, curve: Curve, length: int | None, duration: Duration) -> Interval:
    """Read it in the way in which it fits the training. In doubt, refuse: either guess could spoil the baseline."""
    epochs, total, named = duration.epochs, duration.epochs * duration.steps, _named_interval(scheduler)
    if duration.steps == 1:
        return "epoch"
    if isinstance(scheduler, schedulers.CyclicLR) or length == total:
        return "step"
    if length and epochs / _SLACK <= length <= epochs * _SLACK:
        return "epoch"
    if isinstance(scheduler, schedulers.OneCycleLR) or named == "step":
        return "step"
    if curve.fall(epochs) > 0.6:
        return "epoch"
    if length and length > epochs and 0.7 * duration.fewest_steps <= length / epochs <= _SLACK * duration.most_steps:
        return "step"
    if named == "epoch":
        return "epoch"
    if curve.warm_up >= 2 * epochs:  # it would never be over
        return "step"
    long_warm_up, unfinished = curve.warm_up > max(1, epochs / 2), length is not None and length > epochs
    idle = curve.fall(epochs) < 0.02 and (curve.fall(total) > 0.1 or curve.calls[-1] < total)
    if long_warm_up or unfinished or idle:
        raise InputError(
            f"Training(scheduler=...) could count steps or epochs: your {type(scheduler).__name__} fits neither "
            f"max_epochs={epochs} nor the {total:,} steps that they take. Say when you step it, with "
            'Training(scheduler_interval="step") or "epoch".'
        )
    return "epoch"


def _named_interval(scheduler: Any) -> Interval | None:
    """What a `LambdaLR`'s function calls its argument. Hugging Face's all say `current_step`."""
    if not isinstance(scheduler, schedulers.LambdaLR):
        return None
    name = next(iter(inspect.signature(scheduler.lr_lambdas[0]).parameters), "")
    return next((interval for interval, pattern in _NAMES.items() if re.fullmatch(pattern, name)), None)
