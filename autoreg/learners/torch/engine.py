"""The one training step, which every feature runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoreg.data.inputs import Rows, each
from autoreg.learners.protocol import Run
from autoreg.learners.torch.augment import Augmentation
from autoreg.learners.torch.calling import first_output, join_outputs
from autoreg.learners.torch.dropout import DropoutPlan, use_cheap_masks
from autoreg.learners.torch.feed import Feed, in_order
from autoreg.learners.torch.losses import Loss
from autoreg.learners.torch.noise import Noise
from autoreg.learners.torch.origin import BatchNorm
from autoreg.learners.torch.probe import Example
from autoreg.learners.torch.survey import Survey
from autoreg.learners.torch.updates import make_update
from autoreg.learners.torch.weights import BEST, CURRENT, MEAN, FlatWeights, State
from autoreg.options import Training
from autoreg.randomness import derive, seed_all

WARM_UP_STEPS = 8
AVERAGE_POWER = 8
"""Step t enters the running average with weight 9 / (t + 8), so it spans about the last ninth of training."""


@dataclass(frozen=True)
class Task:
    """What all the runs of one call share."""

    feed: Feed
    y: np.ndarray
    weight: np.ndarray | None
    loss: Loss
    training: Training
    seed: int

    def on(self, inputs: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> "Task":
        """The same task on other rows."""
        return replace(
            self, feed=Feed(inputs, self.feed.convention, self.feed.device, own_step=False), y=y, weight=weight
        )


class Engine:
    """One model, ready to train. Runs of the same structure take turns on it, each with its own `State`."""

    def __init__(
        self, model: nn.Module, survey: Survey, plan: DropoutPlan, frozen_norms: list[nn.Module], *, aliased: bool
    ) -> None:
        self.model, self.survey, self.plan, self.frozen_norms = model, survey, plan, frozen_norms
        self.noise = Noise()
        self._takes_mixed: bool | None = None
        self.modules = list(model.modules())
        self.own_modes = any(type(module).train is not nn.Module.train for module in self.modules)
        self.set_training(True)
        self.has_batch_norm = any(isinstance(module, BatchNorm) and module.training for module in self.modules)
        self.weights = FlatWeights(model, survey, aliased=aliased)
        self.first = self.weights.values.clone(), self.weights.buffers()
        use_cheap_masks(model, self.noise)

    def set_training(self, training: bool) -> None:
        if self.own_modes:
            self.model.train(training)
        else:
            for module in self.modules:
                module.__dict__["training"] = training  # a tenth of the time that Module.train takes
        for norm in self.frozen_norms:
            norm.training = False
        self.noise.training = training

    def runs_under(self, precision: AbstractContextManager[Any], example: Example) -> bool:
        """Whether the model's operations all accept mixed precision."""
        if self._takes_mixed is None:
            self.set_training(False)
            try:
                with precision:
                    self._takes_mixed = bool(example.output(self.model).isfinite().all())
            except RuntimeError:
                self._takes_mixed = False
        return self._takes_mixed

    def outputs(self, task: Task, rows: Rows) -> np.ndarray:
        """With the weights that are loaded."""
        loss, feed = task.loss, task.feed
        self.set_training(False)
        with torch.no_grad():
            pieces = [
                (
                    block.rows,
                    loss.convention.outputs(
                        loss.convention.call(self.model, block.inputs, task.training.step), loss.target
                    ),
                )
                for block in feed.blocks(rows, loss.convention.rows_at_once)
            ]
        length = loss.target.shape[0] if loss.target.kind == "tokens" else None
        return in_order(pieces, rows, partial(join_outputs, length=length))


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


class Session:
    def __init__(self, engine: Engine, task: Task, recipe: Recipe, run: Run, state: State) -> None:
        self.engine, self.task, self.recipe, self.run, self._state = engine, task, recipe, run, state
        self.weights, self.exhausted = engine.weights, False
        state.vectors = state.vectors.to(task.feed.device)
        self.weights.load(state.vectors[CURRENT], state.buffers)
        self.update = make_update(task.training, self.weights, state, recipe.lr, recipe.weight_decay, run.plain)
        self.mean = None if run.plain else state.vectors[MEAN]
        self.intercept = engine.plan.interceptor(recipe.dropout)
        penalised = slice(self.weights.n_first or self.weights.n_decayed)
        self.penalised = self.weights.trainable[penalised], self.weights.gradients[penalised]

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> float:
        engine, run, state = self.engine, self.run, self._state
        seed_all(seed := derive(self.task.seed, run.repeat, epoch))
        engine.noise.rng = np.random.default_rng(seed)
        engine.set_training(True)
        losses, sizes, seen, used = [], [], 0, 0.0
        with engine.plan.applied(engine.model, self.recipe.dropout, engine.noise):
            for size, *batch in self._batches():
                pace = 1.0 if run.plain else min(1.0, (state.steps + 1) / WARM_UP_STEPS)
                if run.anneal:
                    left = (run.anneal[1] - epoch - seen / len(run.fold.train)) / (run.anneal[1] - run.anneal[0])
                    pace *= max(0.01, min(1.0, left, 3 * (1 - used)))
                losses.append(self.update.step(partial(self._gradients, *batch), pace))
                state.steps += 1
                if self.mean is not None:
                    self.mean.lerp_(self.weights.values, (AVERAGE_POWER + 1) / (state.steps + AVERAGE_POWER))
                sizes.append(size)
                seen += size
                if (used := hurry()) >= 1:
                    break
        if not losses:
            return math.nan
        return float(np.average(torch.stack(losses).float().cpu().numpy(), weights=sizes)) * self.task.loss.unit

    def _gradients(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        task, recipe, weights, model = self.task, self.recipe, self.weights, self.engine.model
        weights.gradients.zero_()
        with recipe.precision(), self.intercept():
            if task.training.step is None:
                output = task.loss.convention.call(model, inputs)
            else:
                output, labels = task.training.step(model, inputs)
                output, y = first_output(output), self._targets(self._encoded(labels.detach().cpu().numpy()))
        assert y is not None
        loss = task.loss(output, y, weight, recipe.label_smoothing)
        loss.backward()
        weights.pull()
        if recipe.l1:
            self.penalised[1].add_(self.penalised[0].sign(), alpha=recipe.l1)
        if recipe.clip_norm:
            weights.gradients.mul_((recipe.clip_norm / (weights.gradients.norm() + 1e-6)).clamp_(max=1))
        return loss.detach()

    def _batches(self) -> Iterator[tuple[int, Any, Tensor | None, Tensor | None]]:
        task, recipe, noise = self.task, self.recipe, self.engine.noise
        least = 2 if self.run.plain else max(2, recipe.batch_size // 2)
        for block in task.feed.blocks(self.run.fold.train, recipe.batch_size, noise.rng, least=least):
            if len(block.rows) == 1 and self.engine.has_batch_norm:
                continue
            weight = (
                None if task.weight is None else task.loss.convention.tensors(task.weight[block.rows], task.feed.device)
            )
            if task.training.step is not None:
                yield len(block.rows), block.inputs, None, weight
                continue
            y = self._targets(task.y[block.rows] if block.labels is None else self._encoded(block.labels))
            inputs, y, weight = recipe.augmentation(block.inputs, y, weight, noise)
            if len(block.sizes) == 1:
                yield len(y), inputs, y, weight
            elif isinstance(inputs, Tensor) and weight is None:
                yield from zip(
                    block.sizes, inputs.split(block.sizes), y.split(block.sizes), [None] * len(block.sizes), strict=True
                )
            else:
                for size, end in zip(block.sizes, np.cumsum(block.sizes).tolist(), strict=True):
                    part = slice(end - size, end)
                    yield (
                        size,
                        each(lambda x, part=part: x[part], inputs),
                        y[part],
                        None if weight is None else weight[part],
                    )

    def _encoded(self, labels: np.ndarray) -> np.ndarray:
        target = self.task.loss.target
        return target.encode(labels if target.shape else labels.reshape(-1))

    def _targets(self, y: np.ndarray) -> Tensor:
        soft = bool(self.recipe.augmentation.mixup)
        return self.task.loss.targets(y, self.task.feed.device, smoothing=self.recipe.label_smoothing, soft=soft)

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
            self._state.vectors[BEST] = self.weights.values if self.mean is None else self.mean
            self._state.best_buffers = self.weights.buffers()
        if self.run.epochs + 1 < self.task.training.max_epochs or self.task.training.scheduler is None:
            self.update.end_epoch(val_loss)

    def state(self) -> State:
        state = self._state
        state.vectors[CURRENT] = self.weights.values
        state.buffers, state.optimizer = self.weights.buffers(), self.update.state()
        return state
