"""Several runs of one structure as one model, with `torch.func`. Each operation then serves them all.

It is the one `Step`, on weights that have a row for each member and settings that are columns.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from autoreg.data.inputs import Rows
from autoreg.learners.runs import Run
from autoreg.learners.torch.inspect.returned import first_output
from autoreg.learners.torch.regularizers.noise import Noise
from autoreg.learners.torch.train.engine import Engine
from autoreg.learners.torch.train.forward import Batch, Task
from autoreg.learners.torch.train.settings import StepSettings
from autoreg.learners.torch.train.step import Step
from autoreg.learners.torch.train.updates import StackedAdamW
from autoreg.learners.torch.train.weights import BEST, CURRENT, UNAVERAGED, StackedWeights, State


class StackedSession(Step):
    """Its members have the same rows, batch size and number of steps so far, so that they can move in step."""

    exhausted = False

    def __init__(
        self, engine: Engine, task: Task, all_settings: list[StepSettings], runs: list[Run], states: list[State]
    ) -> None:
        for each in states:
            each.vectors = each.vectors.to(task.feed.device)
        vectors = torch.stack([each.vectors for each in states], 1)
        state = replace(states[0], vectors=vectors)
        weights = StackedWeights(engine.model, engine.weights, vectors[CURRENT])
        update = StackedAdamW(weights, state, all_settings, runs[0].spec.plain)
        super().__init__(engine, task, all_settings, runs, state, weights, update)
        self.own_states, self.stacked, self.places = states, weights, torch.arange(len(runs), device=vectors.device)

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> list[float]:
        return self._train_epoch(epoch, hurry).tolist()

    def _next_batches(self, noises: list[Noise]) -> Iterator[Batch]:
        each = [
            forward.batches(self.run.spec.fold.train, noise)
            for forward, noise in zip(self.forwards, noises, strict=True)
        ]
        for batches in zip(*each, strict=True):
            sizes, inputs, y, weight = zip(*batches, strict=True)
            yield sizes[0], torch.stack(inputs), torch.stack(y), None if weight[0] is None else torch.stack(weight)

    def _backward(self, inputs: Any, y: Tensor | None, weight: Tensor | None) -> Tensor:
        assert y is not None
        with self.settings.precision():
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
            blocks = self.task.feed.blocks(rows, max(1, 4 * loss.call_spec.rows_at_once // count))
            pieces = [
                forward(self.places, block.inputs, *parameters).reshape(count, -1, *loss.output_shape)
                for block in blocks
            ]
        outputs = loss.call_spec.outputs(torch.cat(pieces, 1).flatten(0, 1), loss.target)
        return [each.copy() for each in np.split(outputs, count)]

    def end_epoch(self, val_losses: list[float], *, best: list[bool]) -> None:
        for place in np.flatnonzero(best):
            self._state.vectors[BEST, place] = self.returned[place]
            self._state.vectors[UNAVERAGED, place] = self.weights.values[place]
        # A fault in the next epoch then costs the members nothing.
        torch._foreach_copy_([own.vectors for own in self.own_states], self._state.vectors.unbind(1))
        for own in self.own_states:
            own.steps = self._state.steps

    def states(self) -> list[State]:
        return self.own_states
