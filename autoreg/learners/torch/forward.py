"""The forward side of training: a run's batches, the loss on each, and a model's outputs for scoring."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoreg.data.inputs import Rows, each
from autoreg.learners.torch.augment import Augmentation
from autoreg.learners.torch.calling import first_output, join_outputs
from autoreg.learners.torch.feed import Feed, in_order
from autoreg.learners.torch.losses import Loss
from autoreg.learners.torch.noise import Noise
from autoreg.options import Training

Batch = tuple[int, Any, Tensor | None, Tensor | None]
"""The number of rows, and their inputs, targets and weights."""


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


@dataclass(frozen=True, kw_only=True)
class Forward:
    """How one run makes its batches and computes the loss on each."""

    task: Task
    batch_size: int
    augmentation: Augmentation
    label_smoothing: float
    soft_targets: bool
    plain: bool
    has_batch_norm: bool
    precision: Callable[[], AbstractContextManager[Any]]
    intercept: Callable[[], AbstractContextManager[Any]]
    """Applies the run's rates to dropout that the model calls as a function."""
    shares: list[int] = field(default_factory=list, init=False)
    """For each batch of this epoch so far, the number of rows or tokens in its loss."""

    def loss(self, model: nn.Module, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        """The loss on one batch, ready for `backward`."""
        task = self.task
        with self.precision(), self.intercept():
            if task.training.step is None:
                output = task.loss.convention.call(model, inputs)
            else:
                output, labels = task.training.step(model, inputs)
                output, y = first_output(output), self._targets(self._encoded(labels.detach().cpu().numpy()))
        assert y is not None
        return task.loss(output, y, weight, self.label_smoothing)

    @property
    def _least(self) -> int:
        return 2 if self.plain else max(2, self.batch_size // 2)

    def n_batches(self, rows: Rows) -> int:
        return self.task.feed.n_batches(rows, self.batch_size, least=self._least)

    def epoch_loss(self, losses: list[Tensor]) -> np.ndarray:
        """The epoch's training loss for each run, from the loss of each batch so far."""
        return epoch_loss(self.task, losses, self.shares[: len(losses)])

    def batches(self, rows: Rows, noise: Noise) -> Iterator[Batch]:
        self.shares.clear()
        for batch in self._batches(rows, noise):
            self.shares.append(batch[0])
            yield batch

    def _batches(self, rows: Rows, noise: Noise) -> Iterator[Batch]:
        task = self.task
        weighted = task.weight is not None
        for block in task.feed.blocks(rows, self.batch_size, noise.rng, least=self._least, true_rows=weighted):
            if len(block.rows) == 1 and self.has_batch_norm:
                continue
            weight = (
                None if task.weight is None else task.loss.convention.tensors(task.weight[block.rows], task.feed.device)
            )
            if task.training.step is not None:
                yield len(block.rows), block.inputs, None, weight
                continue
            y = self._targets(task.y[block.rows] if block.labels is None else self._encoded(block.labels))
            inputs, y, weight = self.augmentation(block.inputs, y, weight, noise)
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
        return self.task.loss.targets(y, self.task.feed.device, smoothing=self.label_smoothing, soft=self.soft_targets)


def epoch_loss(task: Task, losses: list[Tensor], sizes: list[int]) -> np.ndarray:
    """An epoch's training loss for each run, from the loss and the number of rows of each batch."""
    by_step = torch.stack(losses).float().cpu().numpy().reshape(len(sizes), -1)
    return np.average(by_step, axis=0, weights=sizes) * task.loss.unit


def evaluate(model: nn.Module, task: Task, rows: Rows) -> np.ndarray:
    """The outputs for `rows` of a model that is in evaluation mode."""
    loss, convention = task.loss, task.loss.convention
    with torch.no_grad():
        pieces = [
            (block.rows, convention.outputs(convention.call(model, block.inputs, task.training.step), loss.target))
            for block in task.feed.blocks(rows, convention.rows_at_once)
        ]
    length = loss.target.shape[0] if loss.target.kind == "tokens" else None
    return in_order(pieces, rows, partial(join_outputs, length=length))
