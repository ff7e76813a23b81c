"""Give the trial's rate and weight decay to any optimiser that steps a prepared model.

The values are in place only during a step. Schedules, rates set by hand and saved checkpoints all see the user's own.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autoreg.learners.torch.train.optimizers import Group


def has_optimizer(model: nn.Module) -> bool:
    """Whether one exists already. torch keeps no list of them, so ask the garbage collector who holds the weights."""
    layer, weights = {"weight": object()}, [p for p in model.parameters() if p.requires_grad]
    held = [layer["weight"], *weights[:1], *weights[1:][-1:]]
    del weights
    # Asking takes tens of milliseconds, and is needless for a weight that only its layer holds, like the first here.
    usual, *counts = map(sys.getrefcount, held)
    holders = gc.get_referrers(*held[1:]) if any(count > usual for count in counts) else []
    lists = [each for each in holders if type(each) is list and each is not held]
    groups = gc.get_referrers(*lists) if lists else []
    return any(type(group) is dict and "params" in group and "lr" in group for group in groups)


def decaying_groups(optimizer: Optimizer, own_decay: float) -> Iterator[Group]:
    """The groups that the user has not spared.

    Where all have no decay, a group of only biases and norms is still spared: that is why it was set apart.
    """
    groups = [group for group in optimizer.param_groups if "weight_decay" in group]
    if own_decay:
        return (group for group in groups if group["weight_decay"])
    matrices = [group for group in groups if any(p.ndim > 1 for p in group["params"])]
    return iter(matrices or groups)


class StepHooks:
    """`on_step` is called once for each step, when the gradients are ready and the groups hold the user's values."""

    def __init__(
        self,
        models: Callable[[], list[nn.Module]],
        on_step: Callable[[Optimizer], None],
        *,
        lr_scale: float,
        decay: float | None,
        own_decay: float,
    ) -> None:
        self.models, self.on_step = models, on_step
        self.lr_scale, self.decay, self.own_decay = lr_scale, decay, own_decay
        self.ours: set[Optimizer] = set()
        self.depth = 0
        """An optimiser may step another, or its parent class. Only the outermost step is changed."""
        self.replaced: list[tuple[Group, str, Any, Any]] = []
        self.handles = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def close(self) -> None:
        self._restore()
        self.ours.clear()
        for handle in self.handles:
            handle.remove()

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if optimizer not in self.ours:
            weights = {id(p) for model in self.models() for p in model.parameters()}
            if any(id(p) in weights for group in optimizer.param_groups for p in group["params"]):
                self.ours.add(optimizer)
        return optimizer in self.ours

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.depth or not self._is_ours(optimizer):
            self.depth += bool(self.depth)
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self.on_step(optimizer)
        self._replace(optimizer)
        self.depth = 1
        if not callable(closure):
            return None
        wrapped = self._wrap(closure, optimizer)
        return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": wrapped})

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.depth = max(0, self.depth - 1)
        if not self.depth:
            self._restore()

    def _wrap(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """A closure is the user's code, all of a training step in Lightning. It may set the rate, or raise."""

        def wrapped() -> Any:
            depth, self.depth = self.depth, 0
            self._restore()
            loss = closure()
            self.on_step(optimizer)
            self._replace(optimizer)
            self.depth = depth
            return loss

        return wrapped

    def _replace(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if self.lr_scale != 1 else ():
            if group.get("lr") is not None:
                self._set(group, "lr", group["lr"] * self.lr_scale)
        if self.decay is not None:
            for group in decaying_groups(optimizer, self.own_decay):
                share = group["weight_decay"] / self.own_decay if self.own_decay else 1
                self._set(group, "weight_decay", self.decay * share)

    def _set(self, group: Group, key: str, value: Any) -> None:
        self.replaced.append((group, key, group[key], value))
        group[key] = value

    def _restore(self) -> None:
        while self.replaced:
            group, key, own, ours = self.replaced.pop()
            if group[key] is ours:  # or else the optimiser has set its own rate
                group[key] = own
