"""The user's scheduler, as a function of how far training has come.

It is always made for the baseline's number of steps. A run with another batch size or other rows steps it more or less
often than once for each update, and so stands at the same point of the schedule after each epoch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim import lr_scheduler as schedulers

from autoreg.core.errors import InputError
from autoreg.core.options import Training
from autoreg.learners.torch.train.schedule_interval import Curve, Duration, Interval, infer_interval, stated_length


@dataclass(frozen=True)
class Schedule:
    make: Callable[..., Any]
    counts: dict[str, int]
    """The numbers of steps and epochs that `make` asks for."""
    interval: Interval
    calls_per_epoch: float
    peak: float
    """The highest rate that it sets."""
    watches: str | None = None
    """For a scheduler that watches the validation rows: "min" for their loss, or "max" for a score."""

    @classmethod
    def of(cls, training: Training, optimizer: Optimizer, duration: Duration) -> "Schedule":
        """This uses the optimiser up."""
        make, interval = training.scheduler, training.scheduler_interval
        assert make is not None
        counts = _counts_asked_for(make, duration.epochs, 1 if interval == "epoch" else duration.steps)
        try:
            scheduler = make(optimizer, **counts)
            if not (hasattr(scheduler, "step") and hasattr(scheduler, "state_dict")):
                raise TypeError(f"it returned {type(scheduler).__name__}, not a scheduler with a state_dict")
            if getattr(scheduler, "optimizer", optimizer) is not optimizer:
                raise ValueError("its scheduler belongs to another optimiser than the one that it was given")
            highest = max(float(group.get("max_lr", group["lr"] or 0)) for group in optimizer.param_groups)
            watches = getattr(scheduler, "mode", "min") if _takes_a_score(scheduler) else None
            curve = None if watches else Curve.of(scheduler, optimizer, duration)
        except Exception as error:
            raise InputError(
                f"Training(scheduler=...) fails on your optimiser: {type(error).__name__}: {error}. Pass a function "
                "of the optimiser, such as partial(StepLR, step_size=10). It may also take total_steps."
            ) from error
        if curve is None:
            if interval == "step":
                raise InputError("Your scheduler watches a score that each epoch gives. Leave out scheduler_interval.")
            return cls(make, counts, "epoch", 1, highest, watches)

        length = stated_length(scheduler) or curve.end
        if interval is None:
            asks_for_steps = bool(counts.keys() - {"epochs", "max_epochs"})
            interval = "step" if asks_for_steps else infer_interval(scheduler, curve, length, duration)
        per_epoch = 1 if interval == "epoch" else _steps_meant(length, duration)
        calls = round(per_epoch * duration.epochs)
        if isinstance(scheduler, schedulers.OneCycleLR) and scheduler.total_steps < calls:
            raise InputError(
                f"Your OneCycleLR ends after {scheduler.total_steps:,} steps, but max_epochs={duration.epochs} takes "
                f"{calls:,}. Set Training(max_epochs=...) to your number of epochs, or pass partial(OneCycleLR, "
                "max_lr=...) and it will be given total_steps. If it counts epochs, pass "
                'scheduler_interval="epoch".'
            )
        return cls(make, counts, interval, per_epoch, max(highest, curve.peak(calls)))

    def __call__(self, optimizer: Optimizer) -> Any:
        return self.make(optimizer, **self.counts)

    def calls_by(self, epochs: float) -> int:
        """How often it has been stepped after so many epochs, which need not be whole."""
        return int(epochs * self.calls_per_epoch + 1e-6)


def _takes_a_score(scheduler: Any) -> bool:
    return "metrics" in inspect.signature(scheduler.step).parameters


def _counts_asked_for(make: Callable[..., Any], epochs: int, steps: int) -> dict[str, int]:
    arguments = inspect.signature(make).parameters
    totals = dict.fromkeys(("total_steps", "num_training_steps"), epochs * steps)
    counts = totals | {"steps_per_epoch": steps, "epochs": epochs, "max_epochs": epochs}
    unset = {name for name, each in arguments.items() if name in counts and each.default in (each.empty, None)}
    if getattr(make, "func", make) is schedulers.OneCycleLR:  # it takes its length in either of two ways
        unset = set() if "total_steps" not in unset else unset - {"total_steps"}
    return {name: counts[name] for name in unset}


def _steps_meant(length: int | None, duration: Duration) -> float:
    """The steps in one of the user's epochs. A schedule that was counted for all their rows must end on the fewer."""
    if length and duration.fewest_steps <= length / duration.epochs <= 1.05 * duration.most_steps:
        return length / duration.epochs
    return duration.steps
