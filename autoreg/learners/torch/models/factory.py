"""Make the model that a configuration describes, from the user's module or their builder."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from torch import nn

from autoreg.core.errors import InputError
from autoreg.core.options import OFF
from autoreg.core.randomness import private_randomness, seed_all
from autoreg.learners.parameters import Params
from autoreg.learners.torch.inspect.init import clone, in_mode, is_plain_mlp, reset, unwrapped
from autoreg.learners.torch.inspect.probe import Example
from autoreg.learners.torch.models.capacity import Chain, scaled, size_unit
from autoreg.learners.torch.models.shape_check import Behaviour, check_layers, check_outputs, differ

SIZES = ("n_features", "n_outputs")
UNCHANGED = {"width": 1, "depth": 0, "batch_norm": False}
# A class may take these only to hand them to its own training code, as a LightningModule does. They stay autoreg's.
_OF_TRAINING = ("lr", "weight_decay", "batch_size", "label_smoothing", "l1", "mixup", "clip_norm", "patience")
_WIDTHS = re.compile(
    r"(n_|num_|d_)?(hid|hidden|units|filters|embd)(_(layer_)?(size|dim|unit|channel|feature)s?)?"
    r"|d_model|d_ff|dim_feedforward|intermediate_size|(emb|embed|embedding|model|mlp|ff)_(dim|size)"
)
_DEPTHS = re.compile(r"((n|num)_?)?(hidden_|encoder_)?(layers|blocks)|n_layer")


@dataclass(frozen=True)
class Builder:
    """A function or class that makes a model, and the arguments that make the user's own."""

    make: Callable[..., nn.Module]
    arguments: dict[str, Any]
    """Those that could be searched, with their defaults."""
    sizes: dict[str, Any] = field(default_factory=dict)
    free: tuple[str, ...] = ()
    """The arguments that `space` does not name, which `width` and `depth` may set."""
    prepare: Callable[[nn.Module], nn.Module] = clone
    """Makes a working copy. A builder may close over the user's own modules, which must not be trained."""

    @classmethod
    def of(cls, make: Callable[..., nn.Module], space: Mapping[str, Any]) -> "Builder":
        arguments: dict[str, Any] = {}
        for name, argument in inspect.signature(make).parameters.items():
            if name in SIZES or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                continue
            if argument.default is not argument.empty:
                arguments |= {} if name in _OF_TRAINING else {name: argument.default}
            elif space.get(name, OFF) is not OFF:
                arguments[name] = _middle(space[name])
            else:
                raise InputError(
                    f"The builder needs the argument {name!r}. Give it a default, or a value or distribution in "
                    f"space. autoreg itself supplies only {' and '.join(SIZES)}."
                )
        return cls(make, arguments, free=tuple(name for name in arguments if name not in space))

    def needs(self, name: str) -> bool:
        return name in inspect.signature(self.make).parameters

    def __call__(self, params: Params) -> nn.Module:
        given = self.sizes | {name: params.get(name, own) for name, own in self.arguments.items()}
        try:
            model = self.make(**given)
        except Exception as error:
            raise InputError(f"The builder fails on {given}: {type(error).__name__}: {error}") from error
        if not isinstance(model, nn.Module):
            raise InputError(f"The builder returned {type(model).__name__}. It must return an nn.Module.")
        return self.prepare(model)

    def wider(self, width: float, unit: int) -> dict[str, Any]:
        """The arguments that are named like hidden sizes, scaled."""
        sizes = self._named(_WIDTHS)
        return {
            name: scaled(own, width, unit) if type(own) is int else type(own)(scaled(n, width, unit) for n in own)
            for name, own in sizes.items()
        }

    def deeper(self, depth: int, given: Params) -> dict[str, Any]:
        """The arguments that count layers, or else list their sizes (as in `given`), with `depth` more."""
        counts = {name: own for name, own in self._named(_DEPTHS).items() if type(own) is int}
        lists = {name: given.get(name, own) for name, own in self._named(_WIDTHS).items() if type(own) is not int}
        if any(count + depth < 1 for count in counts.values() or map(len, lists.values())):
            raise ValueError("no hidden layer would be left")
        return {name: count + depth for name, count in counts.items()} or {
            name: (own + own[-1:] * depth)[: len(own) + depth] for name, own in lists.items()
        }

    def _named(self, pattern: re.Pattern[str]) -> dict[str, Any]:
        def is_size(value: Any) -> bool:
            return all(map(is_size, value or [None])) if type(value) in (list, tuple) else type(value) is int

        return {name: own for name in self.free if pattern.fullmatch(name) and is_size(own := self.arguments[name])}


def to_working_type(model: nn.Module, device: torch.device) -> None:
    """In at least single precision."""
    is_half = any(p.requires_grad and p.dtype.itemsize < 4 for p in model.parameters())
    model.to(device, torch.float32 if is_half else None)


def working_copy(model: nn.Module, *, example: Example, device: torch.device, afresh: bool) -> nn.Module:
    """A builder's model, treated as its first one was."""
    model = clone(unwrapped(model))
    to_working_type(model, device)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        with in_mode(model, training=False), torch.no_grad():
            example.output(model)
    if afresh:
        reset(model)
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
class Factory:
    template: nn.Module
    """The user's model with the weights that trials start from. It is never trained."""
    builder: Builder | None
    example: Example
    seed: int
    readers: tuple[Any, ...] = ()
    """The user's training functions, which may read the model's attributes."""
    _checked: set[str] = field(default_factory=set)

    @property
    def arguments(self) -> Params:
        """The builder's, if there is one."""
        return self.builder.arguments if self.builder else {}

    def structure(self, params: Params) -> dict[str, Any]:
        """Those of `params` that make a different model. Where it can, the builder sets the width and depth."""
        own = {**UNCHANGED, **self.arguments}
        changes = {name: params[name] for name in own if name in params and params[name] != own[name]}
        if self.builder is None:
            return changes
        width, depth = (None if name in self.arguments else changes.get(name) for name in ("width", "depth"))
        if width and (wider := self.builder.wider(width, size_unit(self.template))):
            del changes["width"]
            changes |= wider
        if depth and (deeper := self.builder.deeper(depth, changes)):
            del changes["depth"]
            changes |= deeper
        return changes

    def build(self, params: Params) -> nn.Module:
        """Each new shape is checked the first time. One that does not work raises ValueError, with the reason."""
        arguments, edits = self._arguments_and_edits(params)
        seed_all(self.seed)
        model = self.builder(arguments) if self.builder and arguments else clone(self.template)
        is_new = (key := repr((arguments, edits))) not in self._checked
        # The arguments that `space` names are the user's choice, and may change an output, such as a latent code.
        chosen = {name: value for name, value in arguments.items() if self.builder and name not in self.builder.free}
        if is_new and chosen != arguments:
            check_outputs(self._behaviour(chosen), Behaviour.of(model, self.example))
        if edits:
            before = Behaviour.of(clone(model), self.example) if arguments else self._own
            if (chain := Chain.of(model, before.passes[0])) is None:
                raise ValueError(
                    "the model is not a plain chain of Linear, Conv, recurrent and norm layers; "
                    "a builder with arguments such as hidden and num_layers would allow it"
                )
            chain.reshape(model, **edits)
            if is_new:
                check_outputs(before, after := Behaviour.of(model, self.example))
                check_layers(before, after)
        self._checked.add(key)
        return model

    def objection_to(self, params: Params) -> str | None:
        """Why this change of shape does not work, found by making it and running the result."""
        try:
            if self._resizes_plain_mlp(params):
                return None
            model = self.build(params)
            # Most changes show in the number of weights, and need no further pass.
            resized = not self._own.unused and _size(model) != _size(self.template)
            acts = resized or differ(self._own, Behaviour.of(model, self.example), self.readers)
        except Exception as error:
            return str(error)
        return None if acts else "it would not change this model"

    def ignores(self, name: str, space: Mapping[str, Any]) -> bool:
        """Whether `space` searches this argument of the builder, though its values all make the same model."""
        values = {each: _values(space[each]) for each in self.arguments if space.get(each, OFF) is not OFF}
        if len(values.get(name, ())) < 2:
            return False
        # It may act only together with another argument, as a rate does with the switch that turns its layer on.
        usual = {each: tried[0] for each, tried in values.items()}
        others = [{each: value} for each in values if each != name for value in values[each][1:]]
        for context in ({}, *others, {each: tried[-1] for each, tried in values.items()}):
            made = (self._behaviour(usual | context | {name: value}) for value in values[name])
            try:
                if any(differ(*pair, self.readers) for pair in pairwise(made)):
                    return False
            except ValueError:  # a value that breaks the model is read by something, and its trial will say how
                return False
        return True

    def _resizes_plain_mlp(self, params: Params) -> bool:
        """Torch's own dense layers run at any size, so `build` can check the new shape once a trial needs it."""
        arguments, edits = self._arguments_and_edits(params)
        if arguments or "batch_norm" in edits or self._plain_chain is None:
            return False
        self._plain_chain.reshape(model := clone(self.template), **edits)
        return _size(model) != _size(self.template)

    @cached_property
    def _plain_chain(self) -> Chain | None:
        is_plain = self.example.step is None and is_plain_mlp(self.template)
        return Chain.of(self.template, self.example.trace(self.template)) if is_plain else None

    def _arguments_and_edits(self, params: Params) -> tuple[dict[str, Any], dict[str, Any]]:
        """The changes that the builder makes, and those that are made to its layers afterwards."""
        changes, taken = self.structure(params), self.arguments
        return {k: v for k, v in changes.items() if k in taken}, {k: v for k, v in changes.items() if k not in taken}

    @cached_property
    def _own(self) -> Behaviour:
        return Behaviour.of(self.template, self.example)

    def _behaviour(self, arguments: Params) -> Behaviour:
        if not (self.builder and arguments):
            return self._own
        with private_randomness(self.seed):
            return Behaviour.of(self.builder(arguments), self.example)


def _size(model: nn.Module) -> int:
    return sum(weights.numel() for weights in model.parameters())


def _values(given: Any) -> list[Any]:
    """The choices or the ends of a distribution, or else the one value that was given."""
    if isinstance(given, CategoricalDistribution):
        return list(given.choices)
    is_range = isinstance(given, FloatDistribution | IntDistribution)
    return list(dict.fromkeys([given.low, given.high])) if is_range else [given]
