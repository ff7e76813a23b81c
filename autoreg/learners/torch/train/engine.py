"""A model that is ready to train."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from autoreg.data.inputs import Rows
from autoreg.learners.torch.inspect.init import BatchNorm
from autoreg.learners.torch.inspect.probe import Example
from autoreg.learners.torch.inspect.trace import Trace
from autoreg.learners.torch.regularizers.dropout import DropoutPlan, use_cheap_masks
from autoreg.learners.torch.regularizers.noise import Noise
from autoreg.learners.torch.train.forward import Task, evaluate
from autoreg.learners.torch.train.weights import FlatWeights


@dataclass(frozen=True)
class PathCheck:
    """What a few steps on the fast path and on stock PyTorch showed about a model."""

    agrees: bool = True
    misses_parameters: bool = False
    """Whether a step left some parameter without a gradient."""
    eval_changes_frozen: bool = False
    """Whether `eval` changes frozen weights, as a LoRA layer's does to merge its update."""
    counters: frozenset[tuple[str, str]] = frozenset()
    """Plain numbers that change at every step, such as the weight of an annealed term, by class and attribute."""


class Engine:
    """One model, ready to train. Runs of the same structure take turns on it, each with its own `State`.

    It is in training mode except while `evaluating`, since a layer may hold other weights in each mode.
    """

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        plan: DropoutPlan,
        frozen_norms: list[nn.Module],
        *,
        aliased: bool,
        path_check: PathCheck,
    ) -> None:
        self.stock = not path_check.agrees
        """Whether the model runs as it would in any loop."""
        self.model, self.trace, self.plan, self.frozen_norms = model, trace, plan, frozen_norms
        self.noise = Noise()
        self._takes_mixed: bool | None = None
        self.modules = list(model.modules())
        self.own_modes = self.stock or any(type(module).train is not nn.Module.train for module in self.modules)
        self._set_training(True)
        self.has_batch_norm = any(isinstance(module, BatchNorm) and module.training for module in self.modules)
        self.weights = FlatWeights(model, trace, aliased=aliased, counters=path_check.counters)
        self.first = self.weights.values.clone(), self.weights.buffers()
        # `train` cannot take merged weights out again once a run has made them NaN, and all runs share the frozen ones.
        frozen = [p for p in model.parameters() if path_check.eval_changes_frozen and not p.requires_grad]
        self._frozen = [(p, p.to("cpu", copy=True)) for p in frozen]
        if not self.stock:
            use_cheap_masks(model, self.noise)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._set_training(False)
        try:
            yield
        finally:
            self._set_training(True)
            for parameter, values in self._frozen:
                parameter.data.copy_(values)

    def _set_training(self, training: bool) -> None:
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
            try:
                with self.evaluating(), torch.no_grad(), precision:
                    self._takes_mixed = bool(example.output(self.model).isfinite().all())
            except RuntimeError:
                self._takes_mixed = False
        return self._takes_mixed

    def outputs(self, task: Task, rows: Rows) -> np.ndarray:
        """With the weights that are loaded."""
        with self.evaluating():
            return evaluate(self.model, task, rows)
