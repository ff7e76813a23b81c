"""The training loss: inferred from the task, or the user's own."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoreg.core.errors import InputError
from autoreg.core.target import Target
from autoreg.learners.torch.inspect.call_spec import CallSpec

# Each usual loss, with the last operation that it expects of a model.
_USUAL = {
    (nn.CrossEntropyLoss, F.cross_entropy): "logits",
    (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits): "logits",
    (nn.NLLLoss, F.nll_loss): "log_softmax",
    (nn.BCELoss, F.binary_cross_entropy): "sigmoid",
    (nn.MSELoss, F.mse_loss): "any",
}
_NEEDS_ROWS = "With weight=, your loss must return a value for each row, not their mean."
_OF_QUANTITIES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)


def task_of(loss: Any) -> str | None:
    if isinstance(loss, _OF_QUANTITIES) or loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss):
        return "regression"
    return "classification" if any(type(loss) is kind or loss is function for kind, function in _USUAL) else None


def takes_one_class(loss: Any) -> bool:
    return isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss in (F.cross_entropy, F.nll_loss)


def is_usual(loss: Any, last_op: str, target: Target) -> bool:
    """Whether the user's loss is the one that would be inferred, so that soft targets and weights can apply."""
    if loss is None:
        return True
    expects = next((op for (kind, function), op in _USUAL.items() if type(loss) is kind or loss is function), None)
    altered = any(getattr(loss, name, None) is not None for name in ("weight", "pos_weight"))
    if altered or getattr(loss, "label_smoothing", None) or getattr(loss, "reduction", "mean") != "mean":
        return False
    if (expects == "any") == target.is_classification or (takes_one_class(loss) and target.kind == "multilabel"):
        return False
    return expects in ("any", last_op) or (expects == "logits" and last_op not in ("softmax", "sigmoid"))


@dataclass(frozen=True)
class WholeLoss:
    """A loss of all that the model returns: the model's own, or the user's."""

    function: Callable[[Any, Any], Tensor]
    summed: bool
    couples_rows: bool
    """Whether a row's loss depends on the others in its batch."""
    batch_size: int
    """The user's, in which held-out rows are scored."""
    units: np.ndarray
    in_order: bool
    """As in `Split`: which rows belong together."""

    def values(self, returned: Any, target: Any, device: torch.device) -> Tensor:
        """One number for the batch, or some for each row."""
        if isinstance(self.function, nn.Module):
            self.function.to(device)
        return self.function(returned, target).float()

    def __call__(self, returned: Any, target: Any, weight: Tensor | None, device: torch.device) -> Tensor:
        losses = self.values(returned, target, device)
        if weight is None:
            return losses.mean()
        if losses.shape[:1] != weight.shape:
            raise InputError(_NEEDS_ROWS)
        return _weighted(losses, weight)


@dataclass(frozen=True)
class Loss:
    target: Target
    call_spec: CallSpec
    output_shape: tuple[int, ...]
    """For one row."""
    own: Callable[[Any, Any], Any] | None = None
    unit: float = 1.0
    """The inferred loss times this is in the target's units."""
    device: torch.device | None = None
    """Where the user's own loss is called. It may hold tensors of its own there."""
    whole: WholeLoss | None = None
    """Used in place of the rest. Unless `target.by_loss`, it equals the inferred loss, which regularisers then use."""
    flat_target: bool = False
    """Whether the user's loss needs a target of shape (N,) beside an output of shape (N, 1)."""

    @property
    def n_logits(self) -> int:
        return self.call_spec.n_logits

    @property
    def takes_soft_targets(self) -> bool:
        return self.own is None and self.target.kind in ("classes", "multilabel", "regression")

    def targets(self, y: np.ndarray, device: torch.device, *, soft: bool = False) -> Tensor:
        """Encoded targets in the form that the loss takes."""
        target, call_spec = self.target, self.call_spec
        if self.own is None and call_spec.scale:
            y = (y - np.reshape(call_spec.shift, target.shape)) / np.reshape(call_spec.scale, target.shape)
        values = torch.as_tensor(y, dtype=call_spec.float_type if y.dtype.kind == "f" else None, device=device)
        if target.kind == "custom":
            return values
        if target.kind == "classes" and values.ndim == 2:  # a teacher's probabilities
            values = values if self.n_logits > 1 else values[:, 1]
        elif target.kind == "tokens" or (target.kind == "classes" and self.n_logits > 1):
            if target.kind == "tokens" or not soft:
                return values
            values = F.one_hot(values, self.n_logits)
        elif self.own is not None and target.kind == "classes" and np.array_equal(np.asarray(target.classes), [-1, 1]):
            values = values if task_of(self.own) else 2 * values - 1  # a margin loss
        return values.to(call_spec.float_type)

    def __call__(self, output: Tensor, y: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
        """`options` go to the cross entropy of per-token targets."""
        output, kind = output.to(self.call_spec.float_type), self.target.kind
        if self.own is not None:
            in_units = self.call_spec.in_units(output, self.target).view_as(output) if self.call_spec.scale else output
            return self._own(in_units, y, weight)
        if kind == "tokens":
            counted = y != self.target.ignore_index
            logits = self.call_spec.logits(output, self.target).flatten(0, -2)
            losses = F.cross_entropy(
                logits, y.flatten(), ignore_index=self.target.ignore_index, reduction="none", **options
            )
            rows = losses.view(len(y), -1).sum(1)
            return (rows if weight is None else rows * weight).sum() / counted.sum().clamp_min(1)
        return self._usual(output, y, "mean") if weight is None else _weighted(self._usual(output, y, "none"), weight)

    def of_members(self, output: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        """The loss of each member of a stack, which is the first axis. Only for one that takes soft targets."""
        output = output.to(self.call_spec.float_type).reshape(-1, *self.output_shape)
        losses = self._usual(output, y.flatten(0, 1), "none").view(*y.shape[:2], -1)
        return (losses if weight is None else losses * weight[..., None]).mean((1, 2))

    def _usual(self, output: Tensor, y: Tensor, reduction: str) -> Tensor:
        if self.target.kind == "regression":
            losses = F.mse_loss(output.reshape(y.shape), y, reduction=reduction)
            return losses if self.call_spec.scale or self.unit == 1 else losses / self.unit
        logits = self.call_spec.logits(output, self.target)
        if self.target.kind == "multilabel" or self.n_logits == 1:
            return F.binary_cross_entropy_with_logits(logits.view(y.shape), y, reduction=reduction)
        return F.cross_entropy(logits, y, reduction=reduction)

    def of_outputs(self, y: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None) -> float:
        """The user's own loss for outputs that were already computed."""
        output = self.call_spec.raw(outputs, self.target).to(self.device)
        output = output if self.target.kind in ("tokens", "custom") else output.reshape(-1, *self.output_shape)
        weights = None if weight is None else torch.as_tensor(weight, dtype=output.dtype, device=output.device)
        with torch.no_grad():
            value = float(self._own(output, self.targets(y, output.device), weights))
        return value / len(y) if self.target.summed else value

    def share_of(self, y: np.ndarray) -> int:
        """How many rows or tokens the loss of a batch with these encoded targets is the mean of."""
        target = self.target.predicted
        return int((y != target.ignore_index).sum()) if target.kind == "tokens" and not self.target.summed else len(y)

    def _own(self, output: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        loss: Any = self.own
        if isinstance(loss, nn.Module):
            loss.to(output.device)
        if y.numel() == output.numel() and y.is_floating_point():
            y = y if self.flat_target else y.reshape(output.shape)  # (N,) against (N, 1) would broadcast to (N, N)
        elif self.target.kind == "tokens" and takes_one_class(loss):
            output = output if self.call_spec.classes_first else output.movedim(-1, 1)
        if weight is not None and hasattr(loss, "reduction"):
            loss = copy.copy(loss)
            loss.reduction = "none"
        losses = loss(output, y)
        if weight is None:
            return losses.mean() if losses.ndim else losses
        if losses.ndim == 0:
            raise InputError(_NEEDS_ROWS)
        return _weighted(losses, weight) * (losses.numel() if self.target.summed else 1)


def _weighted(losses: Tensor, weight: Tensor) -> Tensor:
    return (losses.reshape(len(weight), -1).mean(1) * weight).mean()
