"""The forward side of training: a run's batches, the loss on each, and a model's outputs for scoring."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoreg.core.intervals import blocks_of
from autoreg.core.options import Training
from autoreg.core.randomness import seed_all
from autoreg.core.target import BLOCK, LOSS, PREDICTIONS, SHARE, Target
from autoreg.data.inputs import LoaderSettings, Rows, as_array, each
from autoreg.learners.torch.inspect.call_spec import Labelled, join_outputs, unlabelled
from autoreg.learners.torch.inspect.feed import Block, Feed, in_order
from autoreg.learners.torch.inspect.losses import Loss
from autoreg.learners.torch.inspect.returned import first_output
from autoreg.learners.torch.regularizers.base import Examples, Regularizer
from autoreg.learners.torch.regularizers.noise import Noise
from autoreg.learners.torch.train.settings import StepSettings

_FEWEST_BLOCKS, _BLOCKS = 4, 12

Batch = tuple[int, Any, Any, Tensor | None]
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
    loader: LoaderSettings | None = None
    places: np.ndarray | None = None
    """As in `Problem`."""

    def on(self, inputs: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> "Task":
        """The same task on other rows."""
        feed = Feed(inputs, self.feed.call_spec, self.feed.device, own_step=False)
        return replace(self, feed=feed, y=y, weight=weight)

    def encoded(self, labels: np.ndarray) -> np.ndarray:
        target = self.loss.target
        return target.encode(labels if target.shape else labels.reshape(-1))

    def labels_of(self, block: Block) -> np.ndarray:
        """Encoded. A stream's own are used, since its transforms may change them."""
        return self.y[block.rows] if block.labels is None else self.encoded(block.labels)

    def in_given_order(self, rows: Rows) -> Rows:
        """As they stand in the user's dataset."""
        places = np.arange(len(self.y))
        if (own := self.places) is not None:
            places = np.r_[own, own.max() + places[len(own) :]]
        return rows[np.argsort(places[rows])]


@dataclass(frozen=True, kw_only=True)
class Forward:
    """How one run makes its batches and computes the loss on each."""

    task: Task
    settings: StepSettings
    plain: bool
    has_batch_norm: bool
    soft_targets: bool = False
    intercept: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Applies the run's rates to dropout that the model calls as a function."""
    shares: list[int] = field(default_factory=list, init=False)
    """For each batch of this epoch so far, the number of rows or tokens in its loss."""

    def loss(self, model: nn.Module, inputs: Any, y: Any, weight: Tensor | None) -> Tensor:
        """The loss on one batch, ready for `backward`."""
        task, loss = self.task, self.task.loss
        with self.settings.precision(), self.intercept():
            returned, made = loss.call_spec.run(model, inputs, task.training.step)
            if loss.whole and (loss.target.by_loss or not (self.soft_targets or weight is not None)):
                value = loss.whole(returned, y if made is None else made, weight, task.feed.device)
                if self._penalties:
                    value = self._penalised(value, model, loss.call_spec.predictions(model, inputs, returned))
                return value
            output = loss.call_spec.predictions(model, inputs, returned)
        if made is not None:
            y = self._targets(task.encoded(as_array(first_output(made))))
        return self._penalised(loss(output, y, weight, **self._loss_options), model, output)

    def _penalised(self, loss: Tensor, model: nn.Module, output: Tensor) -> Tensor:
        """Penalties add only their gradients, so that the training loss stays comparable with validation's."""
        for regularizer in self._penalties:
            penalty = regularizer.penalty(model, output)
            loss = loss + (penalty - penalty.detach())
        return loss

    @cached_property
    def _penalties(self) -> list[Regularizer]:
        return self.settings.with_effect("penalty")

    @cached_property
    def _loss_options(self) -> dict[str, Any]:
        return {name: value for each in self.settings.regularizers for name, value in each.loss_options.items()}

    def epoch_loss(self, losses: list[Tensor]) -> np.ndarray:
        """The epoch's training loss for each run, from each batch's so far. It is averaged as validation's is."""
        by_step = torch.stack(losses).float().cpu().numpy().reshape(len(losses), -1)
        shares = np.array(self.shares[: len(losses)])
        if self.task.loss.target.summed:
            return by_step.sum(0, np.float64) / shares.sum()
        counted = shares > 0 if shares.any() else slice(None)  # a batch whose labels are all ignored has no loss
        return np.average(by_step[counted], axis=0, weights=np.maximum(shares[counted], 1)) * self.task.loss.unit

    def n_batches(self, rows: Rows) -> int:
        sizes = self.task.feed.batch_sizes(rows, self.settings.batch_size, least=self._least)
        return sum(self._is_kept(size, rows) for size in sizes)

    def batches(self, rows: Rows, noise: Noise) -> Iterator[Batch]:
        task = self.task
        shuffle = self._loader is None or self._loader.shuffle
        if not shuffle:
            rows = task.in_given_order(rows)
        self.shares.clear()
        weighted = task.weight is not None
        blocks = task.feed.blocks(
            rows, self.settings.batch_size, noise.rng, least=self._least, shuffle=shuffle, true_rows=weighted
        )
        for block in blocks:
            sizes = [size for size in block.sizes if self._is_kept(size, rows)]  # only the last can be left out
            if sizes:
                y = task.labels_of(block)
                ends = np.cumsum(sizes).tolist()
                self.shares.extend(
                    task.loss.share_of(y[end - size : end]) for size, end in zip(sizes, ends, strict=True)
                )
                yield from islice(self._split(block, y, noise), len(sizes))

    @property
    def _loader(self) -> LoaderSettings | None:
        """The baseline follows the user's DataLoader. Other runs shuffle, and use every row."""
        return self.task.loader if self.plain else None

    @property
    def _least(self) -> int:
        """A last batch of fewer rows joins the one before."""
        if self._loader is not None and (self._loader.drop_last or not self.has_batch_norm):
            return 1
        return 2 if self.plain else max(2, self.settings.batch_size // 2)

    def _is_kept(self, size: int, rows: Rows) -> bool:
        is_dropped = self._loader and self._loader.drop_last and size < self.settings.batch_size <= len(rows)
        return not is_dropped and not (size == 1 and self.has_batch_norm)

    def _split(self, block: Block, encoded: np.ndarray, noise: Noise) -> Iterator[Batch]:
        """The block's batches, after the regularisers."""
        task = self.task
        weight = None if task.weight is None else task.loss.call_spec.tensors(task.weight[block.rows], task.feed.device)
        if task.training.step is not None:
            yield len(block.rows), block.inputs, None, weight
            return
        y = block.target if task.loss.target.by_loss else self._targets(encoded)
        rows = Examples(unlabelled(block.inputs), y, weight)
        for regularizer in self.settings.regularizers:
            rows = regularizer.on_batch(rows, noise)
        inputs, y, weight = rows
        inputs = block.inputs._replace(inputs=inputs) if isinstance(block.inputs, Labelled) else inputs
        if len(block.sizes) == 1:
            yield len(block.rows), inputs, y, weight
        elif isinstance(inputs, Tensor) and weight is None:
            yield from zip(
                block.sizes, inputs.split(block.sizes), y.split(block.sizes), [None] * len(block.sizes), strict=True
            )
        else:
            for size, end in zip(block.sizes, np.cumsum(block.sizes).tolist(), strict=True):
                part = slice(end - size, end)
                yield size, each(itemgetter(part), inputs), y[part], None if weight is None else weight[part]

    def _targets(self, y: np.ndarray) -> Tensor:
        targets = self.task.loss.targets(y, self.task.feed.device, soft=self.soft_targets)
        for regularizer in self.settings.regularizers:
            targets = regularizer.on_targets(targets)
        return targets


@torch.no_grad()
def evaluate(model: nn.Module, task: Task, rows: Rows) -> np.ndarray:
    """The outputs (see `Target`) for `rows`, of a model that is in the mode wanted."""
    call_spec, target = task.loss.call_spec, task.loss.target
    if target.by_loss:
        return _evaluate_by_loss(model, task, rows)
    pieces = [
        (block.rows, call_spec.outputs(call_spec.call(model, block.inputs, task.training.step), target))
        for block in task.feed.blocks(rows, call_spec.rows_at_once)
    ]
    return in_order(pieces, rows, partial(_joined, target))


def _joined(target: Target, batches: list[np.ndarray]) -> np.ndarray:
    return join_outputs(batches, target.shape[0] if target.kind == "tokens" and target.shape else None)


def _evaluate_by_loss(model: nn.Module, task: Task, rows: Rows) -> np.ndarray:
    """A batch has one loss, so an interval needs several batches, and rows that belong together in the same block."""
    whole = task.loss.whole
    assert whole is not None
    most = int(np.clip(len(rows) // whole.batch_size, _FEWEST_BLOCKS, _BLOCKS)) if whole.couples_rows else _BLOCKS
    numbers, pieces = blocks_of(whole.units[rows], in_order=whole.in_order, most=most), []
    for number in np.unique(numbers).tolist():
        own = rows[numbers == number]
        size = math.ceil(len(own) / math.ceil(len(own) / whole.batch_size))  # even batches leave no row alone
        seed_all(number)  # a model that samples, as a VAE does, meets the same noise in every epoch and trial
        pieces += [(block.rows, _measure(model, task, block, number)) for block in task.feed.blocks(own, size)]
    return in_order(pieces, rows, np.concatenate)


def _measure(model: nn.Module, task: Task, block: Block, number: int) -> np.ndarray:
    loss, target, n_rows = task.loss, task.loss.target, len(block.rows)
    assert loss.whole is not None
    returned, made = loss.call_spec.run(model, block.inputs, task.training.step)
    values = loss.whole.values(returned, block.target if made is None else made, task.feed.device).cpu()
    by_row = values.reshape(n_rows, -1).mean(1) if values.shape[:1] == (n_rows,) else values.mean()
    share = loss.share_of(task.labels_of(block))
    outputs = np.zeros((n_rows, target.n_values), np.float32)
    outputs[:, LOSS] = by_row.numpy() / (n_rows if target.summed else 1) if share else 0
    outputs[:, SHARE], outputs[:, BLOCK] = share / n_rows, number
    if target.measurable:
        predicted = loss.call_spec.outputs(loss.call_spec.predictions(model, block.inputs, returned), target)
        outputs[:, PREDICTIONS:] = _joined(target.predicted, [predicted]).reshape(n_rows, -1)
    return outputs
