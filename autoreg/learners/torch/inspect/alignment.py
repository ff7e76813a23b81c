"""What a loss asks of a model's predictions, read from its value and gradient on a few rows.

A loss that is a usual one can be replaced by autoreg's own, which takes weights and soft targets. Any other is a black
box, and metrics such as accuracy apply only if it pulls the predictions towards the same labels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_SAME = 1e-5
_MOSTLY = 0.9


@dataclass(frozen=True)
class UsualLoss:
    task: str
    function: Callable[..., Tensor]
    class_axis: int | None = None
    """Set where there is an output for each class."""
    shift: int = 0
    """1 where each position predicts the label of the next."""
    ignore_index: int = -100

    def labels(self, y: Tensor) -> Tensor:
        return F.pad(y[:, 1:], (0, 1), value=self.ignore_index) if self.shift else y

    def n_counted(self, y: Tensor) -> int:
        """How many rows or tokens the loss is the mean of."""
        return int((self.labels(y) != self.ignore_index).sum()) if self.class_axis else len(y)

    def __call__(self, output: Tensor, y: Tensor) -> Tensor:
        if self.class_axis is None:
            return self.function(output, y.to(output).reshape(output.shape))
        logits = output.movedim(self.class_axis, -1).flatten(0, -2)
        return self.function(logits, self.labels(y).flatten(), ignore_index=self.ignore_index)

    def agrees_with(self, gradient: Tensor, output: Tensor, y: Tensor) -> bool:
        """Whether a loss with this gradient pulls the output towards the labels, as this one does."""
        if self.class_axis is None:
            y = y.to(output).reshape(output.shape)
            agrees = ((gradient < 0) == (y > 0.5 if self.task == "classification" else y > output))[gradient != 0]
        else:
            y = self.labels(y)
            counted = (gradient != 0).any(self.class_axis) & (y != self.ignore_index)
            agrees = (gradient.argmin(self.class_axis) == y)[counted]
        return bool(agrees.float().mean() > _MOSTLY)


def usual_losses(output: Tensor, y: Any, ignore_index: int) -> Iterator[UsualLoss]:
    """Those that these shapes and values allow, the likeliest first."""
    if not isinstance(y, Tensor):
        return
    if y.numel() == output.numel():
        if ((y == 0) | (y == 1)).all():
            bounded = bool(((output >= 0) & (output <= 1)).all())
            yield UsualLoss("classification", F.binary_cross_entropy if bounded else F.binary_cross_entropy_with_logits)
        yield UsualLoss("regression", F.mse_loss)
        return
    for axis in (-1, 1) if output.ndim > 1 and not y.is_floating_point() else ():
        if output.movedim(axis, -1).shape[:-1] != y.shape:
            continue
        outside = y[(y < 0) | (y >= output.shape[axis])].unique().tolist()
        # Padding is either no class at all, or else usually class 0.
        for ignored in outside if len(outside) == 1 else () if outside else (ignore_index, 0):
            for shift in (0, 1) if y.ndim == 2 else (0,):
                yield UsualLoss("classification", F.cross_entropy, axis, shift, ignored)


def gradient_of(loss: Tensor, sources: list[Tensor]) -> Tensor:
    parts = torch.autograd.grad(loss.mean(), sources, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def is_same(one: Tensor, other: Tensor, sources: list[Tensor]) -> bool:
    """Near even odds many losses have the same value, so their gradients are compared too."""
    if not torch.isclose(one.mean().cpu().double(), other.cpu().double(), rtol=_SAME, atol=0):
        return False
    first, second = gradient_of(one, sources), gradient_of(other, sources)
    return bool((first - second).norm() <= 100 * _SAME * first.norm())


class NoBroadcasting(TorchFunctionMode):
    """Raises where a column of shape (N, 1) meets N values, which torch would stretch to (N, N) without failing."""

    def __init__(self, n_rows: int) -> None:
        super().__init__()
        self.n_rows = n_rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shapes = {arg.shape for arg in args if isinstance(arg, Tensor)}
        if not {(self.n_rows,), (self.n_rows, 1)} <= shapes:
            return func(*args, **(kwargs or {}))
        if not getattr(func, "__name__", "").endswith("_loss"):
            result = func(*args, **(kwargs or {}))
            if getattr(result, "shape", None) != (self.n_rows, self.n_rows):
                return result
        raise ValueError(f"a target and an output of shapes ({self.n_rows},) and ({self.n_rows}, 1) are compared")
