"""The user's optimiser and schedule together, checked once before the first trial."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from autoreg.core.errors import InputError
from autoreg.core.metrics import Metric, resolve_metric
from autoreg.core.options import Options, Training
from autoreg.data.problem import Problem
from autoreg.learners.torch.inspect.init import BatchNorm, frozen_norms
from autoreg.learners.torch.train.forward import Forward, Task
from autoreg.learners.torch.train.optimizers import (
    OptimizerFactory,
    groups_of,
    highest_decay,
    is_decoupled,
    spare_from_decay,
)
from autoreg.learners.torch.train.schedule_interval import Duration
from autoreg.learners.torch.train.schedules import Schedule
from autoreg.learners.torch.train.settings import AVERAGE_POWER, SCHEDULED_AVERAGE_POWER, StepSettings


@dataclass(frozen=True, kw_only=True)
class Optimization:
    training: Training
    factory: OptimizerFactory
    lr: float | None
    """The baseline's rate, or the highest if it has several. A trial's `lr` multiplies them all by `lr` over this."""
    weight_decay: float | None
    """The baseline's highest. This and `lr` are None where the optimiser has no such setting."""
    one_rate: bool = True
    decoupled: bool = True
    schedule: Schedule | None = None
    score: Metric | None = None
    """What a scheduler with mode="max" watches."""
    may_add_groups: bool = True
    """False if the scheduler was written for a certain number of groups."""
    name: str = "AdamW"
    steps: int = 0
    """Of the optimiser in a whole schedule."""

    @classmethod
    def of(
        cls, options: Options, model: nn.Module, given: nn.Module | None, problem: Problem, task: Task
    ) -> "Optimization":
        """`model` is the working copy of the user's `given` one."""
        training = options.training
        if training.optimizer is None and training.scheduler is None:
            factory = OptimizerFactory(training, "parameters")
            return cls(training=training, factory=factory, lr=training.lr, weight_decay=training.weight_decay)

        factory = OptimizerFactory.of(training, model, given)
        optimizers = factory(model)
        rates = {float(group.get("lr") or 0) for group in groups_of(optimizers)}
        decay, schedule = highest_decay(optimizers), None
        if decay is not None and training.weight_decay is not None and "weight_decay" not in factory.keywords:
            decay = training.weight_decay
        steps = 0
        if training.scheduler is not None:
            duration = _duration(model, problem, task)
            steps = duration.epochs * duration.steps
            schedules = [Schedule.of(training, each, duration) for each in optimizers]
            schedule = max(schedules, key=lambda each: each.peak)
        return cls(
            training=training,
            factory=factory,
            lr=_own_rate(max(rates), schedule),
            weight_decay=decay,
            one_rate=len(rates) == 1 and schedule is None,
            decoupled=all(is_decoupled(each) for each in optimizers if "weight_decay" in each.defaults),
            schedule=schedule,
            score=_watched_score(options, problem) if schedule and schedule.watches == "max" else None,
            may_add_groups=schedule is None or _takes_more_groups(factory, schedule, model),
            name=type(optimizers[0]).__name__,
            steps=steps,
        )

    def summary(self, *, pretrained: bool) -> dict[str, Any] | None:
        """See `Traits.scheduled_training`. A schedule is taken to end at a rate near zero."""
        if self.schedule is None:
            return None
        rates = {"peak_lr": self.schedule.peak, "last_lr": 0.0, "steps": self.steps}
        return {"optimizer": self.name, "decoupled": self.decoupled, "pretrained": pretrained, **rates}

    @property
    def is_default(self) -> bool:
        """Whether it is AdamW at a constant rate, with no loss scaling."""
        training = self.training
        return training.optimizer is None and training.scheduler is None and training.mixed_precision != "float16"

    @property
    def average_power(self) -> int:
        """A scheduler that watches the validation rows may never lower the rate."""
        return SCHEDULED_AVERAGE_POWER if self.schedule and not self.schedule.watches else AVERAGE_POWER

    def notes(self) -> list[str]:
        """What was inferred, so that the user can correct it."""
        notes = []
        if self.score is not None:
            notes.append(f"Your scheduler watches the validation {self.score.label}.")
        if self.schedule and not self.schedule.watches and self.training.scheduler_interval is None:
            when = "update" if self.schedule.interval == "step" else "epoch"
            notes.append(f"Your scheduler is stepped after each {when}; Training(scheduler_interval=...) changes that.")
        if self.training.lr is not None and "lr" not in self.factory.keywords and self.lr != self.training.lr:
            notes.append("Your optimiser sets its own learning rate, so Training(lr=...) has no effect.")
        return notes


def _own_rate(given: float, schedule: Schedule | None) -> float | None:
    """The optimiser's, unless the schedule sets rates of its own or merely multiplies it by a small number."""
    if schedule is None or given / 2 <= schedule.peak <= given * 1.001:
        return given or None
    return float(f"{schedule.peak:.3g}") or None


def _duration(model: nn.Module, problem: Problem, task: Task) -> Duration:
    training, rows, frozen = task.training, problem.split.train, frozen_norms(model)
    size = training.batch_size or problem.batch_size or 64
    has_batch_norm = any(isinstance(each, BatchNorm) and each not in frozen for each in model.modules())
    baseline = Forward(task=task, settings=StepSettings(batch_size=size), plain=True, has_batch_norm=has_batch_norm)
    batches, together = baseline.n_batches(rows), training.accumulation_steps
    whole_batches = batches if len(rows) // size == batches else batches - 1
    on_all_rows = max(math.ceil(problem.sizes["train"] / size), math.ceil(batches * problem.sizes["train"] / len(rows)))
    return Duration(
        epochs=training.max_epochs,
        steps=max(1, math.ceil(batches / together)),
        fewest_steps=max(1, whole_batches // together),
        most_steps=max(1, math.ceil(on_all_rows / together)),
    )


def _watched_score(options: Options, problem: Problem) -> Metric:
    if problem.target.kind == "custom":
        raise InputError('Your scheduler has mode="max", but only your loss can score this model. Use mode="min".')
    if options.metric is not None and (metric := resolve_metric(options.metric, problem.target)).greater_is_better:
        return metric
    return resolve_metric("accuracy" if problem.target.is_classification else "r2", problem.target)


def _takes_more_groups(factory: OptimizerFactory, schedule: Schedule, model: nn.Module) -> bool:
    optimizers = factory(model)
    for group in groups_of(optimizers):
        group["weight_decay"] = 1.0
    spare_from_decay(optimizers, [p for p in model.parameters() if p.ndim < 2])
    try:
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for optimizer in optimizers:
                schedule(optimizer).step(*[0.0] if schedule.watches else [])
    except Exception:
        return False
    return True
