"""Find the predictions and the loss in what a forward pass returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoreg.core.errors import InputError

Key = str | int | None
"""A mapping's key, an attribute's name or an index. None is the result itself."""
_OUTPUT_KEYS = ("logits", "output", "out", "prediction", "predictions", "pred", "y_hat")


def tensors_in(returned: Any) -> dict[Key, Tensor]:
    if isinstance(returned, Tensor):
        return {None: returned}
    if isinstance(returned, tuple | list):
        entries: Mapping[Any, Any] = dict(enumerate(returned))
    else:
        entries = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
    return {key: value for key, value in entries.items() if isinstance(value, Tensor)}


def _candidates(returned: Any) -> dict[Key, Tensor]:
    """The tensors that may be the predictions, the likeliest first."""
    if isinstance(logits := getattr(returned, "logits", None), Tensor):
        return {"logits": logits}
    found = {key: tensor for key, tensor in tensors_in(returned).items() if tensor.ndim > 0 and key != "loss"}
    return {key: found[key] for key in (*_OUTPUT_KEYS, *found) if key in found}


def find_output(returned: Any) -> Tensor | None:
    return next(iter(_candidates(returned).values()), None)


def output_key(returned: Any) -> Key:
    return next(iter(_candidates(returned)), None)


def first_output(returned: Any) -> Tensor:
    output = returned if isinstance(returned, Tensor) else find_output(returned)
    if output is None:
        raise InputError(
            f"The model returned {type(returned).__name__}, with no tensor of predictions in it. "
            "Pass Training(step=...), a function of (model, batch) that returns (output, target)."
        )
    return output


def step_result(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2 or getattr(returned[0], "ndim", None) == 0:
        raise InputError(
            "Training(step=...) must return (output, target), not a loss. Pass that as Training(loss=...)."
        )
    return returned[0], returned[1]


def loss_terms(returned: Any) -> dict[Key, Tensor]:
    """What may be a loss or a part of one: the single numbers that have a gradient, and anything named loss."""
    found = tensors_in(returned)
    return {key: each for key, each in found.items() if each.requires_grad and (each.ndim == 0 or key == "loss")}


def graph_of(value: Tensor) -> set[Any]:
    seen, nodes = set(), [value.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return seen


def depends_on(value: Tensor, source: Tensor) -> bool:
    """Whether `value` was computed from `source`."""
    return source.grad_fn in graph_of(value)


def weights_in(value: Tensor) -> set[int]:
    """The ids of the parameters that the gradient of `value` reaches."""
    return {id(node.variable) for node in graph_of(value) if hasattr(node, "variable")}


def total_of(returned: Any) -> Tensor:
    """A stand-in for the predictions of a model that gives none. It has a gradient for every layer that they use."""
    tensors = list(tensors_in(returned).values()) or [first_output(returned)]
    return torch.stack([each.float().mean() for each in tensors]).sum().reshape(1)


@dataclass(frozen=True)
class ReturnedLoss:
    """The loss that the model computed itself, as a function of (output, target)."""

    key: Key

    def __call__(self, returned: Any, _: Any = None) -> Tensor:
        return tensors_in(returned)[self.key]
