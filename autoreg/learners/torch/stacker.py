"""Which runs of a network can train as one stack, and whether that pays."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import nn

from autoreg.core.device import has_fused_adamw
from autoreg.data.problem import Problem
from autoreg.learners.runs import Run
from autoreg.learners.torch.inspect.init import gradient_hooks
from autoreg.learners.torch.train.stack import StackedSession

if TYPE_CHECKING:
    from autoreg.learners.torch.learner import TorchLearner


class _Costs(NamedTuple):
    """In units of the time that one step of one model spends in Python."""

    fixed: float
    member: float
    work: float
    """Parameters times rows whose arithmetic takes one unit."""


# The CPU's are fitted to timings of MLPs. A GPU's are estimates: it waits for Python, and hardly feels the work.
_ON_CPU, _ON_GPU = _Costs(3.4, 0.2, 1.7e6), _Costs(2.0, 0.1, 2e9)
_STACKED_ARITHMETIC = 1.25
_MOST_MEMBERS, _MOST_BYTES = 32, 1 << 30


@dataclass(frozen=True)
class TorchStacker:
    learner: "TorchLearner"

    @classmethod
    def of(cls, learner: "TorchLearner", problem: Problem) -> "TorchStacker | None":
        """Convolutions gain nothing, `vmap` refuses recurrent layers, and it gets a `padding_idx` wrong."""
        model, trace, training = learner.probe.model, learner.probe.trace, learner.training
        dense = trace.kinds <= {"linear", "residual"} and not trace.moves_weights and not list(model.buffers())
        stock_dropout = all(type(model.get_submodule(site.path or "")) is nn.Dropout for site in trace.sites)
        untied = len(list(model.parameters())) == len(list(model.named_parameters(remove_duplicate=False)))
        path_check = learner.engines.path_check
        ordinary = path_check.agrees and not (path_check.misses_parameters or path_check.counters)
        ordinary &= not (learner.engines.of({}).own_modes or any(map(gradient_hooks, model.parameters())))
        usual = learner.optimization.is_default and training.accumulation_steps == 1 and not training.step
        usual &= learner.probe.loss.takes_soft_targets
        plain_rows = isinstance(problem.inputs, np.ndarray) and has_fused_adamw(learner.device)
        return cls(learner) if dense and ordinary and stock_dropout and untied and usual and plain_rows else None

    def key(self, run: Run) -> Hashable | None:
        regularizers = self.learner.regularizers(run, self.learner.plan)
        if run.spec.params.get("batch_norm") or not all(each.stacks for each in regularizers):
            return None
        steps = run.state.steps if run.state else 0
        return self.learner.engines.shape_of(run.spec.params), self._batch_size(run), steps

    def most(self, run: Run) -> int:
        try:
            return min(_MOST_MEMBERS, _MOST_BYTES // (24 * self.learner.tunables.n_parameters(run.spec.params)))
        except Exception:
            return 1  # these settings make no model: each run will fail alone, and say why

    def relative_seconds(self, run: Run, members: int) -> float:
        costs = _ON_CPU if self.learner.device.type == "cpu" else _ON_GPU
        arithmetic = self.learner.tunables.n_parameters(run.spec.params) * self._batch_size(run) / costs.work
        return (costs.fixed + members * (costs.member + _STACKED_ARITHMETIC * arithmetic)) / (1 + arithmetic)

    def open(self, runs: list[Run]) -> StackedSession:
        learner, engine = self.learner, self.learner.engines.of(runs[0].spec.params, for_stacks=True)
        if list(engine.model.buffers()):
            raise ValueError("a stack's members would share their buffers")
        all_settings = [learner.step_settings(run, engine) for run in runs]
        states = learner.engines.states_to_train(runs)
        return StackedSession(engine, learner.task, all_settings, runs, states)

    def lacks_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def _batch_size(self, run: Run) -> int:
        return int(run.spec.params.get("batch_size", self.learner.tunables.parameters["batch_size"].own))
