"""Make the model that a configuration describes, from the user's module or their builder."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from autoreg.errors import InputError
from autoreg.learners.protocol import Params
from autoreg.learners.torch.capacity import Chain
from autoreg.learners.torch.origin import clone
from autoreg.options import OFF
from autoreg.randomness import seed_all

SIZES = ("n_features", "n_outputs")
UNCHANGED = {"width": 1, "depth": 0, "batch_norm": False}


@dataclass(frozen=True)
class Builder:
    """A function or class that makes a model, and the arguments that make the user's own."""

    make: Callable[..., nn.Module]
    arguments: dict[str, Any]
    """Those that could be searched, with their defaults."""
    sizes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, make: Callable[..., nn.Module], space: Mapping[str, Any]) -> "Builder":
        arguments = {}
        for name, argument in inspect.signature(make).parameters.items():
            if name in SIZES or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                continue
            if argument.default is not argument.empty:
                arguments[name] = argument.default
            elif space.get(name, OFF) is not OFF:
                arguments[name] = _middle(space[name])
            else:
                raise InputError(
                    f"The builder needs the argument {name!r}. Give it a default, or a value or distribution in "
                    f"space. autoreg itself supplies only {' and '.join(SIZES)}."
                )
        return cls(make, arguments)

    def needs(self, name: str) -> bool:
        return name in inspect.signature(self.make).parameters

    def __call__(self, params: Params) -> nn.Module:
        model = self.make(**self.sizes, **{name: params.get(name, own) for name, own in self.arguments.items()})
        if not isinstance(model, nn.Module):
            raise InputError(f"The builder returned {type(model).__name__}. It must return an nn.Module.")
        return model


def _middle(value: Any) -> Any:
    """A value for the baseline, where the user gave only a distribution."""
    if hasattr(value, "choices"):
        return value.choices[(len(value.choices) - 1) // 2]
    if not hasattr(value, "to_external_repr"):
        return value
    middle = (value.low * value.high) ** 0.5 if value.log else (value.low + value.high) / 2
    return value.to_external_repr(value.low + (middle - value.low) // value.step * value.step if value.step else middle)


@dataclass(frozen=True)
class Blueprint:
    template: nn.Module
    """The user's model with the weights that trials start from. It is never trained."""
    builder: Builder | None
    chain_of: Callable[[nn.Module], Chain | None]
    seed: int

    def structure(self, params: Params) -> dict[str, Any]:
        """Those of `params` that make a different model."""
        own = UNCHANGED | (self.builder.arguments if self.builder else {})
        return {name: params[name] for name in own if name in params and params[name] != own[name]}

    def build(self, params: Params) -> nn.Module:
        changes = self.structure(params)
        arguments = {
            name: changes.pop(name) for name in list(changes) if self.builder and name in self.builder.arguments
        }
        seed_all(self.seed)
        model = self.builder(arguments) if self.builder and arguments else clone(self.template)
        if changes:
            if (chain := self.chain_of(model if arguments else self.template)) is None:
                raise ValueError("the model is not a plain chain of Linear, Conv, recurrent and norm layers")
            chain.reshape(model, **changes)
        return model
