"""The one training step, which every feature runs: on one model here, and on several at once in `stack`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoreg.core.device import has_fused_adamw
from autoreg.core.randomness import derive, seed_all
from autoreg.data.inputs import Rows
from autoreg.data.streams import chunks
from autoreg.learners.runs import Run
from autoreg.learners.torch.regularizers.noise import Noise
from autoreg.learners.torch.train.engine import Engine
from autoreg.learners.torch.train.forward import Batch, Forward, Task
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.settings import StepSettings
from autoreg.learners.torch.train.updates import FusedAdamW, SingleUpdate, StockUpdate, Update
from autoreg.learners.torch.train.weights import BEST, CURRENT, MEAN, UNAVERAGED, FlatWeights, StackedWeights, State

WARM_UP_STEPS = 8


class Step(ABC):
    def __init__(
        self,
        engine: Engine,
        task: Task,
        all_settings: list[StepSettings],
        runs: list[Run],
        state: State,
        weights: FlatWeights | StackedWeights,
        update: Update,
    ) -> None:
        self.engine, self.task, self.all_settings, self.runs, self._state = engine, task, all_settings, runs, state
        self.settings, self.run, self.weights, self.update = all_settings[0], runs[0], weights, update
        self.mean = None if self.run.spec.plain else state.vectors[MEAN]
        self.returned = weights.values if self.mean is None else self.mean
        soft_targets = any(each.soft_targets for settings in all_settings for each in settings.regularizers)
        self.forwards = [
            Forward(
                task=task,
                settings=settings,
                soft_targets=soft_targets,
                plain=self.run.spec.plain,
                has_batch_norm=engine.has_batch_norm,
                intercept=engine.plan.interceptor(settings.dropout),
            )
            for settings in all_settings
        ]

    @abstractmethod
    def _next_batches(self, noises: list[Noise]) -> Iterator[Batch]: ...

    @abstractmethod
    def _backward(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        """Give the update the gradient of one batch. Returns the loss of each run."""

    def _after_update(self, epoch: int, done: int) -> None:  # noqa: B027
        """Called when `done` of the epoch's updates have been made."""

    def _train_epoch(self, epoch: int, hurry: Callable[[], float]) -> np.ndarray:
        engine, run, state = self.engine, self.run, self._state
        seeds = [derive(self.task.seed, member.spec.repeat, epoch) for member in self.runs]
        seed_all(seeds[0])
        noises = engine.noise.restart(seeds)
        losses: list[Tensor] = []
        seen, used = 0, 0.0
        # Distilling is paced by the clock. Other runs are planned to end in time, and anneal early only if they won't.
        anneal = run.spec.anneal
        closing = 1 - anneal[0] / anneal[1] if anneal and run.spec.distillation_set else 1 / 3
        with engine.plan.applied(engine.model, [settings.dropout for settings in self.all_settings], engine.noise):
            for done, batches in enumerate(chunks(self._next_batches(noises), self.settings.accumulation_steps), 1):
                pace = 1.0 if run.spec.plain else min(1.0, (state.steps + 1) / WARM_UP_STEPS)
                if anneal:
                    left = (anneal[1] - epoch - seen / len(run.spec.fold.train)) / (anneal[1] - anneal[0])
                    pace *= max(0.01, min(1.0, left, (1 - used) / closing))
                found: list[Tensor] = []
                self.update.step(partial(self._gradients, batches, found), pace)
                losses += found[: len(batches)]  # an optimiser such as LBFGS goes over them again
                self._after_update(epoch, done)
                state.steps += 1
                if self.mean is not None:
                    power = self.settings.average_power
                    self.mean.lerp_(self.weights.values, (power + 1) / (state.steps + power))
                seen += sum(batch[0] for batch in batches)
                if (used := hurry()) >= 1:
                    break
        if not losses:
            return np.full(len(self.runs), math.nan)
        return self.forwards[0].epoch_loss(losses)

    def _gradients(self, batches: list[Batch], losses: list[Tensor]) -> Tensor:
        """Add each batch's loss to `losses`, and return the loss of this update."""
        for _, *batch in batches:
            losses.append(self._backward(*batch).detach())
        return losses[-1] if len(batches) == 1 else torch.stack(losses[-len(batches) :]).mean(0)


class Session(Step):
    """One run, on the engine's own weights."""

    weights: FlatWeights
    update: SingleUpdate
    exhausted = False

    def __init__(
        self, engine: Engine, task: Task, optimization: Optimization, settings: StepSettings, run: Run, state: State
    ) -> None:
        state.vectors = state.vectors.to(task.feed.device)
        engine.weights.load(state.vectors[CURRENT], state.buffers)
        fused = optimization.is_default and not engine.stock and has_fused_adamw(task.feed.device)
        update = (
            FusedAdamW(engine.weights, state, settings, run.spec.plain)
            if fused
            else StockUpdate(optimization, engine, state.optimizer, settings, run.spec.plain)
        )
        super().__init__(engine, task, [settings], [run], state, engine.weights, update)
        self.schedule, self.score, self._score_now = optimization.schedule, optimization.score, math.nan
        self.scheduled = update if isinstance(update, StockUpdate) and self.schedule else None

    @cached_property
    def _updates_in_epoch(self) -> int:
        batches = self.forwards[0].n_batches(self.run.spec.fold.train)
        return max(1, math.ceil(batches / self.settings.accumulation_steps))

    def _after_update(self, epoch: int, done: int) -> None:
        if self.scheduled and done < self._updates_in_epoch and epoch < self.task.training.max_epochs:
            self.scheduled.advance(epoch + done / self._updates_in_epoch)

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> float:
        return self._train_epoch(epoch, hurry).item()

    def _next_batches(self, noises: list[Noise]) -> Iterator[Batch]:
        return self.forwards[0].batches(self.run.spec.fold.train, noises[0])

    def _backward(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        loss = self.forwards[0].loss(self.engine.model, inputs, y, weight)
        self.update.backward(loss / steps if (steps := self.settings.accumulation_steps) > 1 else loss)
        return loss

    def outputs(self, rows: Rows) -> np.ndarray:
        outputs = self._returned_outputs(rows)
        if self.score is not None:
            weight = None if self.task.weight is None else self.task.weight[rows]
            self._score_now = self.score.score(self.task.y[rows], outputs, weight)
        return outputs

    def _returned_outputs(self, rows: Rows) -> np.ndarray:
        if self.mean is None:
            return self.engine.outputs(self.task, rows)
        current = self._state.vectors[CURRENT].copy_(self.weights.values)
        self.weights.load(self.mean)
        try:
            return self.engine.outputs(self.task, rows)
        finally:
            self.weights.load(current)

    def end_epoch(self, val_loss: float, *, best: bool) -> None:
        if best:
            self._state.vectors[BEST], self._state.vectors[UNAVERAGED] = self.returned, self.weights.values
            self._state.best_buffers = self.weights.buffers()
        if self.scheduled and self.schedule and (done := self.run.epochs + 1) < self.task.training.max_epochs:
            self.scheduled.advance(done, *[self._watched(val_loss)] if self.schedule.watches else [])

    def _watched(self, loss: float) -> float:
        """What the scheduler sees now. Without validation rows, that is what the run that chose these settings saw."""
        run = self.run
        if len(run.spec.fold.val):
            run.watched[run.epochs :] = [loss if self.score is None else self._score_now]
        if run.watched:
            return run.watched[: run.epochs + 1][-1]
        return loss if self.score is None else -loss

    def state(self) -> State:
        state = self._state
        state.vectors[CURRENT] = self.weights.values
        state.buffers, state.optimizer = self.weights.buffers(), self.update.state()
        return state
