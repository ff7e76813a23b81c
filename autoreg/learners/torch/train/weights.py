"""A model's weights as views of one vector, so that an update, a decay or an average is one operation."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autoreg.learners.torch.inspect.init import BatchNorm
from autoreg.learners.torch.inspect.trace import Trace
from autoreg.learners.torch.regularizers.l1 import input_readers

CURRENT, MOMENTUM, VARIANCE, MEAN, BEST, UNAVERAGED = range(6)
"""BEST is the mean at the best epoch, and UNAVERAGED what the weights themselves were then."""


@dataclass(eq=False)
class State:
    """All that a run needs to carry on."""

    vectors: Tensor
    """Six rows in the layout of `FlatWeights.values`, named above."""
    buffers: list[Tensor]
    best_buffers: list[Tensor]
    steps: int = 0
    optimizer: dict[str, Any] = field(default_factory=dict)
    """What the update rule keeps beside the vectors, such as the states of the user's optimiser and scheduler."""

    def from_best(self) -> "State":
        """A copy that carries on from the best weights."""
        vectors = self.vectors.clone()
        vectors[CURRENT] = vectors[MEAN] = vectors[BEST]
        return replace(self, vectors=vectors, buffers=self.best_buffers, optimizer={})

    def park(self) -> None:
        """Wait in the host's memory. A session fetches what it needs again."""
        held = self.vectors, self.buffers, self.best_buffers, self.optimizer
        self.vectors, self.buffers, self.best_buffers, self.optimizer = tree_map_only(Tensor, Tensor.cpu, held)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.vectors.is_cpu:  # it may be read where there is no such device
            (parked := replace(self)).park()
            return parked.__reduce__()

        # Arrays pickle many times faster than tensors.
        def arrays(tensors: list[Tensor]) -> list[Any]:
            return [tensor.cpu().numpy() for tensor in tensors]

        return _state, (arrays([self.vectors, *self.buffers, *self.best_buffers]), self.steps, self.optimizer)


def _state(arrays: list[Any], steps: int, optimizer: dict[str, Any]) -> State:
    vectors, *buffers = (torch.from_numpy(a if a.flags.writeable else a.copy()) for a in arrays)
    return State(vectors, buffers[: len(buffers) // 2], buffers[len(buffers) // 2 :], steps, optimizer)


class FlatWeights:
    """`values` holds the weights that read the inputs, the other weights, biases and norms, then running statistics."""

    def __init__(self, model: nn.Module, trace: Trace, *, aliased: bool, counters: Collection[tuple[str, str]]) -> None:
        """Without `aliased` the model keeps its own storage, which `push` and `pull` copy to and from `values`.

        `counters` names plain numbers, by class and attribute, that each run keeps with its buffers.
        """
        norms = [m for m in model.modules() if isinstance(m, BatchNorm | nn.LayerNorm | nn.GroupNorm)]
        exempt = {id(p) for norm in norms for p in norm.parameters()}
        first = {id(p) for path in input_readers(model, trace) for p in model.get_submodule(path).parameters(False)}

        def group(parameter: Tensor) -> int:
            return 2 if parameter.ndim < 2 or id(parameter) in exempt else int(id(parameter) not in first)

        self.parameters = sorted((p for p in model.parameters() if p.requires_grad), key=group)
        self.decayed = [p for p in self.parameters if group(p) < 2]
        statistics = [b for m in norms if m.training for b in m.buffers() if b.is_floating_point()]
        self.tensors: list[Tensor] = [*self.parameters, *statistics]
        self.penalised = [p for p in self.parameters if group(p) == 0] or self.decayed
        """Those that L1 acts on."""
        self.n_penalised, self.n_decayed = _size(self.penalised), _size(self.decayed)
        dtype = reduce(torch.promote_types, (_real(p).dtype for p in self.parameters))
        self.values = self.parameters[0].new_empty(_size(self.tensors), dtype=dtype)
        self.trainable = self.values[: _size(self.parameters)]
        self.views, self.aliased = _views(self.values, [_real(tensor) for tensor in self.tensors]), False
        self.pull()
        self.aliased = aliased
        for tensor, view in zip(self.tensors, self.views if aliased else (), strict=False):
            tensor.data = view
        held = {id(buffer) for buffer in statistics}
        self._other_buffers = [
            (m, name) for m in model.modules() for name, b in m.named_buffers(recurse=False) if id(b) not in held
        ]
        self.counters = [
            (m, name)
            for m in model.modules()
            for kind, name in sorted(counters)
            if kind == type(m).__name__ and hasattr(m, name)
        ]

    @cached_property
    def gradients(self) -> Tensor:
        return torch.zeros_like(self.trainable)

    @cached_property
    def _gradient_views(self) -> list[Tensor]:
        # `data` gives each view a version counter of its own, which shows whether `backward` wrote to it.
        return [view.data for view in _views(self.gradients, self.parameters)]

    def zero_gradients(self) -> None:
        self.gradients.zero_()
        self._versions = [view._version for view in self._gradient_views]

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to `gradients`."""
        for parameter, view in zip(self.parameters, self._gradient_views, strict=True):
            if parameter.grad is not view:  # at first, and after a `zero_grad` in the user's code
                parameter.grad = view
        loss.backward()
        self.pull()

    def reached(self) -> list[bool]:
        """Which parameters have had a gradient since `zero_gradients`."""
        return [view._version != old for view, old in zip(self._gradient_views, self._versions, strict=True)]

    def push(self) -> None:
        if not self.aliased:
            torch._foreach_copy_([_real(tensor) for tensor in self.tensors], self.views)

    def pull(self) -> None:
        if not self.aliased:
            torch._foreach_copy_(self.views, [_real(tensor) for tensor in self.tensors])

    def load(self, values: Tensor, buffers: list[Tensor] | None = None) -> None:
        self.values.copy_(values)
        self.push()
        for (module, name), buffer in zip(self._other_buffers, buffers or (), strict=False):
            module._buffers[name] = buffer.to(self.values.device, copy=True)
        for (module, name), number in zip(self.counters, (buffers or [])[len(self._other_buffers) :], strict=False):
            setattr(module, name, number.item())

    def buffers(self) -> list[Tensor]:
        numbers = [torch.from_numpy(np.array(getattr(module, name))) for module, name in self.counters]
        return [getattr(module, name).detach().clone() for module, name in self._other_buffers] + numbers

    def new_state(self) -> State:
        vectors = self.values.new_zeros(6, len(self.values))
        vectors[CURRENT] = vectors[MEAN] = vectors[BEST] = vectors[UNAVERAGED] = self.values
        return State(vectors, buffers := self.buffers(), buffers)


class StackedWeights:
    """`FlatWeights` with a row for each member of a stack, for a model that has no running statistics."""

    def __init__(self, model: nn.Module, single: FlatWeights, values: Tensor) -> None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.names = [names[id(parameter)] for parameter in single.parameters]
        self.shapes = [parameter.shape for parameter in single.parameters]
        self.values = self.trainable = values
        self.gradients = torch.zeros_like(values)
        self.n_penalised, self.n_decayed = single.n_penalised, single.n_decayed
        self.parameters = [view.detach().requires_grad_() for view in self.views_of(values)]

    def push(self) -> None:
        """The model is called with `parameters`, which are views."""

    def views_of(self, rows: Tensor) -> list[Tensor]:
        pieces = rows.split([shape.numel() for shape in self.shapes], 1)
        return [piece.view(len(rows), *shape) for piece, shape in zip(pieces, self.shapes, strict=True)]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _size(tensors: list[Any]) -> int:
    return sum(_real(tensor).numel() for tensor in tensors)


def _views(flat: Tensor, tensors: list[Any]) -> list[Tensor]:
    """A view for each tensor, in its memory format."""
    pieces = flat.split([tensor.numel() for tensor in tensors])
    strides = (torch.empty_like(tensor).stride() for tensor in tensors)
    return [piece.as_strided(t.shape, stride) for piece, t, stride in zip(pieces, tensors, strides, strict=True)]
