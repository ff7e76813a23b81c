"""A model that is ready to train, and the data that it trains on."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from autoreg.data.inputs import Rows
from autoreg.learners.torch.calling import join_outputs
from autoreg.learners.torch.dropout import DropoutPlan, use_cheap_masks
from autoreg.learners.torch.feed import Feed, in_order
from autoreg.learners.torch.losses import Loss
from autoreg.learners.torch.noise import Noise
from autoreg.learners.torch.origin import BatchNorm
from autoreg.learners.torch.probe import Example
from autoreg.learners.torch.survey import Survey
from autoreg.learners.torch.weights import FlatWeights
from autoreg.options import Training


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
