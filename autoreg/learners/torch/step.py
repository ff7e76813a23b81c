"""The one training step, which every feature runs: on one model here, and on several at once in `stack`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoreg.data.inputs import Rows
from autoreg.learners.protocol import Run
from autoreg.learners.torch.augment import Augmentation
from autoreg.learners.torch.engine import Engine
from autoreg.learners.torch.forward import Batch, Forward, Task, epoch_loss
from autoreg.learners.torch.noise import Noise
from autoreg.learners.torch.updates import Update, make_update
from autoreg.learners.torch.weights import BEST, CURRENT, MEAN, FlatWeights, StackedWeights, State
from autoreg.randomness import derive, seed_all

WARM_UP_STEPS = 8
AVERAGE_POWER = 8
"""Step t enters the running average with weight 9 / (t + 8), so it spans about the last ninth of training."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one run trains."""

    lr: float
    weight_decay: float
    batch_size: int
    l1: float = 0.0
    clip_norm: float = 0.0
    label_smoothing: float = 0.0
    dropout: dict[str, float]
    """Only the kinds whose rate differs from the model's own."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext


def column(values: list[float], like: Tensor) -> Tensor:
    """A setting for each run, to multiply their weights by."""
    return like.new_tensor(values[0]) if len(values) == 1 else like.new_tensor(values)[:, None]


class Step(ABC):
    def __init__(
        self,
        engine: Engine,
        task: Task,
        recipes: list[Recipe],
        runs: list[Run],
        state: State,
        weights: FlatWeights | StackedWeights,
        update: Update,
    ) -> None:
        self.engine, self.task, self.recipes, self.runs, self._state = engine, task, recipes, runs, state
        self.recipe, self.run, self.weights, self.update = recipes[0], runs[0], weights, update
        self.mean = None if self.run.plain else state.vectors[MEAN]
        self.returned = weights.values if self.mean is None else self.mean
        soft_targets = any(recipe.augmentation.mixup for recipe in recipes)
        soft_targets |= len({recipe.label_smoothing for recipe in recipes}) > 1
        self.forwards = [
            Forward(
                task=task,
                batch_size=recipe.batch_size,
                augmentation=recipe.augmentation,
                label_smoothing=recipe.label_smoothing,
                soft_targets=soft_targets,
                plain=self.run.plain,
                has_batch_norm=engine.has_batch_norm,
                precision=recipe.precision,
                intercept=engine.plan.interceptor(recipe.dropout),
            )
            for recipe in recipes
        ]
        l1, clip = [recipe.l1 for recipe in recipes], [recipe.clip_norm or math.inf for recipe in recipes]
        self.l1 = column(l1, weights.values) if any(l1) else None
        self.clip_norm = column(clip, weights.values) if min(clip) < math.inf else None
        penalised = slice(engine.weights.n_first or engine.weights.n_decayed)
        self.penalised = weights.trainable[..., penalised], weights.gradients[..., penalised]

    @abstractmethod
    def _next_batches(self, noises: list[Noise]) -> Iterator[Batch]: ...

    @abstractmethod
    def _backward(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        """Put the loss's gradient in `weights.gradients`. Returns the loss of each run."""

    def _train_epoch(self, epoch: int, hurry: Callable[[], float]) -> np.ndarray:
        engine, run, state = self.engine, self.run, self._state
        seeds = [derive(self.task.seed, member.repeat, epoch) for member in self.runs]
        seed_all(seeds[0])
        noises = engine.noise.restart(seeds)
        engine.set_training(True)
        losses, sizes, seen, used = [], [], 0, 0.0
        # A lesson is paced by the clock. Other runs are planned to end in time, and anneal early only if they will not.
        closing = 1 - run.anneal[0] / run.anneal[1] if run.anneal and run.lesson else 1 / 3
        with engine.plan.applied(engine.model, [recipe.dropout for recipe in self.recipes], engine.noise):
            for size, *batch in self._next_batches(noises):
                pace = 1.0 if run.plain else min(1.0, (state.steps + 1) / WARM_UP_STEPS)
                if run.anneal:
                    left = (run.anneal[1] - epoch - seen / len(run.fold.train)) / (run.anneal[1] - run.anneal[0])
                    pace *= max(0.01, min(1.0, left, (1 - used) / closing))
                losses.append(self.update.step(partial(self._gradients, *batch), pace))
                state.steps += 1
                if self.mean is not None:
                    self.mean.lerp_(self.weights.values, (AVERAGE_POWER + 1) / (state.steps + AVERAGE_POWER))
                sizes.append(size)
                seen += size
                if (used := hurry()) >= 1:
                    break
        if not losses:
            return np.full(len(self.runs), math.nan)
        return epoch_loss(self.task, losses, sizes)

    def _gradients(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        loss, gradients = self._backward(inputs, y, weight), self.weights.gradients
        if self.l1 is not None:
            self.penalised[1].addcmul_(self.penalised[0].sign(), self.l1)
        if self.clip_norm is not None:
            norm = torch.linalg.vector_norm(gradients, dim=-1, keepdim=True)
            gradients.mul_((self.clip_norm / norm.add_(1e-6)).clamp_(max=1))
        return loss.detach()


class Session(Step):
    """One run, on the engine's own weights."""

    weights: FlatWeights
    exhausted = False

    def __init__(self, engine: Engine, task: Task, recipe: Recipe, run: Run, state: State) -> None:
        state.vectors = state.vectors.to(task.feed.device)
        engine.weights.load(state.vectors[CURRENT], state.buffers)
        update = make_update(task.training, engine.weights, state, recipe.lr, recipe.weight_decay, run.plain)
        super().__init__(engine, task, [recipe], [run], state, engine.weights, update)

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> float:
        return self._train_epoch(epoch, hurry).item()

    def _next_batches(self, noises: list[Noise]) -> Iterator[Batch]:
        return self.forwards[0].batches(self.run.fold.train, noises[0])

    def _backward(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        self.weights.gradients.zero_()
        loss = self.forwards[0].loss(self.engine.model, inputs, y, weight)
        loss.backward()
        self.weights.pull()
        return loss

    def outputs(self, rows: Rows) -> np.ndarray:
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
            self._state.vectors[BEST] = self.returned
            self._state.best_buffers = self.weights.buffers()
        if self.run.epochs + 1 < self.task.training.max_epochs or self.task.training.scheduler is None:
            self.update.end_epoch(val_loss)

    def state(self) -> State:
        state = self._state
        state.vectors[CURRENT] = self.weights.values
        state.buffers, state.optimizer = self.weights.buffers(), self.update.state()
        return state
