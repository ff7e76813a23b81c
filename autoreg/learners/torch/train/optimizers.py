"""Make the user's optimiser, with its own groups and decay, for a copy of their model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoreg.core.errors import InputError
from autoreg.core.options import Training, takes_lr
from autoreg.learners.parameters import round_values

Argument = Literal["parameters", "named_parameters", "model", "nothing"]
Group = dict[str, Any]

_HOW_IT_IS_CALLED = (
    "It is called as optimizer(parameters, lr=...) or optimizer(model, lr=...), so bind other arguments with partial."
)
SEVERAL = "For parameters of several kinds, pass a function of the model that returns a list of optimisers."


@dataclass(frozen=True)
class OptimizerFactory:
    """`Training.optimizer`, and what a first call showed about how to call it."""

    training: Training
    argument: Argument
    closed_over: tuple[str, ...] = ()
    """If it holds the parameters of the user's own model, the name of each in the order of its groups."""

    @classmethod
    def of(cls, training: Training, model: nn.Module, given: nn.Module | None) -> "OptimizerFactory":
        """`model` is a copy that may be changed, and `given` the user's own."""
        errors = []
        for argument in _likely_arguments(training.optimizer):
            try:
                optimizers = (factory := cls(training, argument))._call(model)
            except Exception as error:
                errors.append(error)
            else:
                return replace(factory, closed_over=_names_in_given(optimizers, model, given))
        raise InputError(
            f"Training(optimizer=...) cannot be made for this model: {type(errors[0]).__name__}: {errors[0]}\n"
            f"{_HOW_IT_IS_CALLED} {SEVERAL}"
        ) from errors[0]

    @property
    def make(self) -> Callable[..., Any]:
        return self.training.optimizer or torch.optim.AdamW

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of the training's `lr` and `weight_decay` that `make` takes."""
        keywords = {"lr": self.training.lr} if takes_lr(self.training.optimizer) else {}
        if self.training.weight_decay is not None and "weight_decay" in inspect.signature(self.make).parameters:
            keywords["weight_decay"] = self.training.weight_decay
        return keywords

    def __call__(self, model: nn.Module) -> list[Optimizer]:
        optimizers = self._call(model)
        if self.closed_over:
            copies = (model.get_parameter(name) for name in self.closed_over)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["params"][:] = [_take_over(optimizer, old, next(copies)) for old in group["params"]]
        return optimizers

    def _call(self, model: nn.Module) -> list[Optimizer]:
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        first: dict[str, list[Any]] = {
            "parameters": [[p for _, p in named]],
            "named_parameters": [named],
            "model": [model],
            "nothing": [],
        }
        made = self.make(*first[self.argument], **self.keywords)
        optimizers = list(made) if isinstance(made, list | tuple) else [made]
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise TypeError(f"it returned {made!r:.60}, not an optimiser")
        return optimizers


def groups_of(optimizers: list[Optimizer]) -> list[Group]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def highest_decay(optimizers: list[Optimizer]) -> float | None:
    """None if they have no weight decay to set."""
    return max((group["weight_decay"] for group in groups_of(optimizers) if "weight_decay" in group), default=None)


def set_decay(optimizers: list[Optimizer], decay: float) -> None:
    """The groups keep their proportions, so one that the user spared stays spared."""
    if (highest := highest_decay(optimizers)) != decay:
        for group in groups_of(optimizers):
            if "weight_decay" in group:
                group["weight_decay"] = decay * (group["weight_decay"] / highest if highest else 1)


def spare_from_decay(optimizers: list[Optimizer], spared: list[nn.Parameter]) -> None:
    """Move these parameters to groups that have no decay, and otherwise the same settings."""
    ids = set(map(id, spared))
    for optimizer in optimizers:
        for group in [group for group in optimizer.param_groups if group.get("weight_decay")]:
            moved = [p for p in group["params"] if id(p) in ids]
            if len(moved) == len(group["params"]):
                group["weight_decay"] = 0.0
            elif moved:
                optimizer.param_groups.append(group | {"params": moved, "weight_decay": 0.0})
                group["params"] = [p for p in group["params"] if id(p) not in ids]


def is_decoupled(optimizer: Optimizer) -> bool:
    """Whether weight decay shrinks the weights directly, and is not added to the gradient."""
    by_name = type(optimizer).__name__.endswith(("AdamW", "Muon", "Adafactor"))
    return by_name or bool(optimizer.defaults.get("decoupled_weight_decay"))


def _likely_arguments(make: Callable[..., Any] | None) -> list[Argument]:
    """Each is tried. The first argument's name only says whose error to show if none works."""
    name = next(iter(inspect.signature(make).parameters), "lr") if make else "params"
    if name in ("lr", "weight_decay"):
        return ["nothing"]
    if "named" in name:
        return ["named_parameters", "parameters"]
    return ["parameters", "model"] if "param" in name else ["model", "parameters"]


def _names_in_given(optimizers: list[Optimizer], model: nn.Module, given: nn.Module | None) -> tuple[str, ...]:
    held = [id(p) for group in groups_of(optimizers) for p in group["params"]]
    names = {id(p): name for name, p in model.named_parameters()}
    if all(each in names for each in held):
        return ()
    names |= {id(p): name for name, p in (given.named_parameters() if given is not None else ())}
    if not all(each in names for each in held):
        raise InputError(
            "Training(optimizer=...) holds parameters that are not those of the model, so no copy of the model would "
            "train them. Pass a function of the model, such as lambda model: AdamW(model.parameters()), and keep "
            "every parameter that learns inside the model."
        )
    return tuple(names[each] for each in held)


def _take_over(optimizer: Optimizer, old: Tensor, new: Tensor) -> Tensor:
    if old in optimizer.state:  # Adagrad's is filled when it is made
        state = optimizer.state.pop(old)
        optimizer.state[new] = {
            name: value.to(new) if torch.is_tensor(value) and value.ndim else value for name, value in state.items()
        }
    return new


def decay_values(*, decoupled: bool) -> tuple[float, ...]:
    """Weight decay that is added to the gradient needs far smaller values than one that shrinks the weights."""
    return (0.0, 0.01, 0.02, 0.05, *round_values(0.1, 3)) if decoupled else (0.0, *round_values(1e-6, 1e-2, 3))
