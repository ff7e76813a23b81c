"""Several runs of one structure as one model, with `torch.func`. Each operation then serves them all.

It is the one `Step`, on weights that have a row for each member and settings that are columns.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from autoreg.data.inputs import Rows
from autoreg.data.problem import Problem
from autoreg.learners.protocol import Run
from autoreg.learners.torch.engine import Engine
from autoreg.learners.torch.forward import Batch, Task
from autoreg.learners.torch.noise import Noise
from autoreg.learners.torch.origin import gradient_hooks
from autoreg.learners.torch.returned import first_output
from autoreg.learners.torch.step import Recipe, Step
from autoreg.learners.torch.updates import StackedAdamW
from autoreg.learners.torch.weights import BEST, CURRENT, StackedWeights, State

if TYPE_CHECKING:
    from autoreg.learners.torch.learner import TorchLearner


class _Costs(NamedTuple):
    """In units of the time that one step of one model spends in Python."""

    fixed: float
    member: float
    work: float
    """Parameters times rows whose arithmetic takes one unit."""


# The CPU's are fitted to timings of MLPs. A GPU's are estimates: it waits for Python, and hardly feels the work.
_COSTS = {"cpu": _Costs(3.4, 0.2, 1.7e6), "cuda": _Costs(2.0, 0.1, 2e9)}
_STACKED_ARITHMETIC = 1.25
_MOST_MEMBERS, _MOST_BYTES = 32, 1 << 30


@dataclass(frozen=True)
class TorchStacker:
    learner: "TorchLearner"

    @classmethod
    def of(cls, learner: "TorchLearner", problem: Problem) -> "TorchStacker | None":
        """Convolutions gain nothing, `vmap` refuses recurrent layers, and it gets a `padding_idx` wrong."""
        model, survey, training = learner.probe.model, learner.probe.survey, learner.training
        dense = survey.kinds <= {"linear", "residual"} and not survey.moves_weights and not list(model.buffers())
        stock_dropout = all(type(model.get_submodule(site.path or "")) is nn.Dropout for site in survey.sites)
        untied = len(list(model.parameters())) == len(list(model.named_parameters(remove_duplicate=False)))
        findings = learner.engines.findings
        ordinary = findings.agrees and not (findings.misses_parameters or findings.counters)
        ordinary &= not (learner.engines.of({}).own_modes or any(map(gradient_hooks, model.parameters())))
        usual = learner.optimization.is_default and training.accumulation_steps == 1 and not training.step
        usual &= learner.probe.loss.takes_soft_targets
        plain_rows = isinstance(problem.inputs, np.ndarray) and learner.device.type in _COSTS
        return cls(learner) if dense and ordinary and stock_dropout and untied and usual and plain_rows else None

    def key(self, run: Run) -> Hashable | None:
        if run.params.get("batch_norm"):
            return None
        return self.learner.engines.shape_of(run.params), self._batch_size(run), run.state.steps if run.state else 0

    def most(self, run: Run) -> int:
        try:
            return min(_MOST_MEMBERS, _MOST_BYTES // (20 * self.learner.n_parameters(run.params)))
        except Exception:
            return 1  # these settings make no model: each run will fail alone, and say why

    def cost(self, run: Run, members: int) -> float:
        costs = _COSTS[self.learner.device.type]
        arithmetic = self.learner.n_parameters(run.params) * self._batch_size(run) / costs.work
        return (costs.fixed + members * (costs.member + _STACKED_ARITHMETIC * arithmetic)) / (1 + arithmetic)

    def open(self, runs: list[Run]) -> "StackedSession":
        learner, engine = self.learner, self.learner.engines.of(runs[0].params, for_stacks=True)
        if list(engine.model.buffers()):
            raise ValueError("a stack's members would share their buffers")
        recipes = [learner.recipe_of(run, engine) for run in runs]
        states = [learner.engines.state_to_train(run) for run in runs]
        return StackedSession(engine, learner.task, recipes, runs, states)

    def lacks_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def _batch_size(self, run: Run) -> int:
        return int(run.params.get("batch_size", self.learner.parameters["batch_size"].own))


class StackedSession(Step):
    """Its members have the same rows, batch size and number of steps so far, so that they can move in step."""

    exhausted = False

    def __init__(self, engine: Engine, task: Task, recipes: list[Recipe], runs: list[Run], states: list[State]) -> None:
        vectors = torch.stack([each.vectors.to(task.feed.device) for each in states], 1)
        state = replace(states[0], vectors=vectors)
        weights = StackedWeights(engine.model, engine.weights, vectors[CURRENT])
        update = StackedAdamW(weights, state, recipes, runs[0].plain)
        super().__init__(engine, task, recipes, runs, state, weights, update)
        self.own_states, self.stacked, self.places = states, weights, torch.arange(len(runs), device=vectors.device)

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> list[float]:
        return self._train_epoch(epoch, hurry).tolist()

    def _next_batches(self, noises: list[Noise]) -> Iterator[Batch]:
        each = [
            forward.batches(self.run.fold.train, noise) for forward, noise in zip(self.forwards, noises, strict=True)
        ]
        for batches in zip(*each, strict=True):
            sizes, inputs, y, weight = zip(*batches, strict=True)
            yield sizes[0], torch.stack(inputs), torch.stack(y), None if weight[0] is None else torch.stack(weight)

    def _backward(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        assert y is not None
        with self.recipe.precision():
            output = vmap(self._forward, randomness="different")(self.places, inputs, *self.stacked.parameters)
        losses = self.task.loss.of_members(output, y, weight)
        # This raises if a layer was skipped. The members then carry on alone, where it can miss its update.
        gradients = torch.autograd.grad(losses.sum(), self.stacked.parameters)
        torch.cat(
            [each.flatten(1) if each.ndim > 1 else each[:, None] for each in gradients], 1, out=self.stacked.gradients
        )
        return losses

    def _forward(self, place: Tensor, inputs: Tensor, *parameters: Tensor) -> Tensor:
        self.engine.noise.place, named = place, dict(zip(self.stacked.names, parameters, strict=True))
        return first_output(functional_call(self.engine.model, named, (inputs,), tie_weights=False))

    def outputs(self, rows: Rows) -> list[np.ndarray]:
        loss, count = self.task.loss, len(self.runs)
        parameters = self.stacked.views_of(self.returned)
        forward = vmap(self._forward, (0, None, *[0] * len(parameters)), randomness="different")
        with self.engine.evaluating(), torch.no_grad():
            blocks = self.task.feed.blocks(rows, max(1, 4 * loss.convention.rows_at_once // count))
            pieces = [
                forward(self.places, block.inputs, *parameters).reshape(count, -1, *loss.output_shape)
                for block in blocks
            ]
        outputs = loss.convention.outputs(torch.cat(pieces, 1).flatten(0, 1), loss.target)
        return [each.copy() for each in np.split(outputs, count)]

    def end_epoch(self, val_losses: list[float], *, best: list[bool]) -> None:
        for place in np.flatnonzero(best):
            self._state.vectors[BEST, place] = self.returned[place]
        # A fault in the next epoch then costs the members nothing.
        torch._foreach_copy_([own.vectors for own in self.own_states], self._state.vectors.unbind(1))
        for own in self.own_states:
            own.steps = self._state.steps

    def states(self) -> list[State]:
        return self.own_states
