"""Check a changed model by running it: its outputs keep their shapes, its layers still fit, and the change acts."""

import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autoreg.core.randomness import private_randomness
from autoreg.learners.identity import describe_code
from autoreg.learners.torch.inspect.init import clone, in_mode
from autoreg.learners.torch.inspect.trace import Trace, trace

if TYPE_CHECKING:
    from autoreg.learners.torch.inspect.probe import Example

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Behaviour:
    """What a model does with a few rows, in training mode and then in eval mode."""

    model: nn.Module
    passes: tuple[Trace, Trace]
    outputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, model: nn.Module, example: "Example") -> "Behaviour":
        """`model` itself is not run, since a pass may change it."""
        copy, outputs = clone(model), []

        def forward() -> Tensor:
            outputs.append(example.output(copy))
            return outputs[-1]

        def one_pass(*, training: bool) -> Trace:
            with private_randomness(0), in_mode(copy, training=training):
                return trace(copy, forward)

        try:
            return cls(model, (one_pass(training=True), one_pass(training=False)), tuple(outputs))
        except Exception as error:
            raise ValueError(f"the forward pass depends on the present sizes ({type(error).__name__})") from error

    @cached_property
    def unused(self) -> list[str]:
        """Weights that neither pass touches. A single number fits any shape, so it is not counted."""
        idle = self.passes[0].unused & self.passes[1].unused
        return [name for name, weights in self.model.named_parameters() if name in idle and weights.numel() > 1]

    @cached_property
    def used_shapes(self) -> Counter[torch.Size]:
        return Counter(weights.shape for name, weights in self.model.named_parameters() if name not in self.unused)


def check_outputs(before: Behaviour, after: Behaviour) -> None:
    """Raise ValueError unless every tensor that the model returns keeps its shape, in both modes."""
    for old, new in zip(before.passes, after.passes, strict=True):
        if old.output_shapes != new.output_shapes:
            raise ValueError(f"the shapes of its outputs would change from {old.output_shapes} to {new.output_shapes}")


def check_layers(before: Behaviour, after: Behaviour) -> None:
    """Raise ValueError if editing the model's layers has left one behind. A builder's models need no such check."""
    if before.unused and not before.used_shapes <= after.used_shapes:
        raise ValueError(
            f"the forward pass does not use {before.unused[0]}, which might no longer fit the other layers; "
            "a builder with arguments such as hidden and num_layers would allow it"
        )
    if len(after.unused) > len(before.unused):
        raise ValueError(f"the forward pass would no longer use {after.unused[-1]}")
    if after.passes[0].repeated_norms > before.passes[0].repeated_norms:
        raise ValueError("a norm would be left without its layer")


def differ(one: Behaviour, other: Behaviour, readers: tuple[Any, ...] = ()) -> bool:
    """Whether the two could train or predict differently. `readers` are the user's functions that get the model."""
    if one.used_shapes != other.used_shapes:
        return True
    tensors = [[*each.model.parameters(), *each.model.buffers(), *each.outputs] for each in (one, other)]
    # An unused layer of another size shifts the random weights of all later ones, and values then prove nothing.
    comparable = [each.shape for each in tensors[0]] == [each.shape for each in tensors[1]]
    if comparable and not all(map(torch.equal, *tensors)):
        return True
    # A few rows cannot show all that a setting does: it may act rarely, late in training or only on gradients.
    return _settings(one, readers) != _settings(other, readers)


def _settings(behaviour: Behaviour, readers: tuple[Any, ...]) -> list[str]:
    """The modules that are called, and the attributes that any code besides a constructor names."""
    model, called = behaviour.model, behaviour.passes[0].calls + behaviour.passes[1].calls
    own_classes = {kind for module in model.modules() for kind in type(module).__mro__[:-1] if not _is_torchs(kind)}
    named = {name for code in (*own_classes, *readers) for name in _names_in(code)}
    found = [repr([name for name, weights in model.named_parameters() if not weights.requires_grad])]
    for path, module in model.named_modules():
        torch_reads = path in called and any(map(_is_torchs, set(type(module).__mro__) - {nn.Module}))
        read = {k: v for k, v in vars(module).items() if k not in _OF_EVERY_MODULE and (torch_reads or k in named)}
        hooks = [list(value.values()) for name, value in vars(module).items() if name.endswith("_hooks")]
        if read or path in called:
            found.append(describe_code([path, type(module), module.training, read, hooks]))
    return found


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _names_in(code: Any) -> Iterator[str]:
    """The names and strings in a function, or in the methods of a class."""
    if isinstance(code, str):
        yield code
        return
    parts: list[Any] = []
    if isinstance(code, CodeType):
        parts = [*code.co_names, *code.co_consts]
    elif isinstance(code, type):
        parts = [part for name, part in vars(code).items() if name != "__init__" and not isinstance(part, type | str)]
    elif isinstance(code, property | partial):
        parts = [code.fget if isinstance(code, property) else code.func]
    elif inspect.isroutine(code):
        parts = [getattr(inspect.unwrap(code), "__code__", None)]
    elif callable(code):
        parts = [type(code)]
    for part in parts:
        yield from _names_in(part)
