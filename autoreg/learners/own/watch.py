"""Plain facts about the user's loop, from watching it: its optimiser, and the faults that it shows."""

import gc
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from autoreg.learners.own.hooks import CallRecorder
from autoreg.learners.torch.inspect.init import BatchNorm
from autoreg.learners.torch.train.optimizers import highest_decay

_FEWEST_STEPS = 3
"""Fewer steps than this are no evidence of a habit."""


class OptimizerWatch:
    """Follows one optimiser's rates, and the gradient of one of its weights."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.steps = self.stale_steps = self.logs = 0
        self.first_rates = self.rates = self._rates()
        self.peak_lr, self.decay = 0.0, self._decay()
        self.rate_moved = False
        self.schedules: list[dict[str, Any]] | None = None
        """The attributes of its schedulers, if they have been looked for."""
        self.backward_ran = False
        """Since the last step."""
        self.ever_cleared = False
        self.handle: RemovableHandle | None = None
        weights = (p for group in optimizer.param_groups for p in group["params"])
        if (weight := next((p for p in weights if p.grad is not None and not p.grad.is_sparse), None)) is not None:
            self.handle = weight.register_hook(unserializable_hook(lambda _: self._before_accumulating(weight)))

    def stepped(self) -> None:
        self.steps += 1
        self.stale_steps += self.backward_ran and not self.ever_cleared
        self.backward_ran, self.rates = False, self._rates()
        self.rate_moved |= self.rates != self.first_rates
        self.peak_lr = max([self.peak_lr, *self.rates])

    def logged(self) -> None:
        self.decay = max(self.decay, self._decay())  # it may have a schedule too
        # An optimiser does not know its schedulers, and they may be gone by the end of the run. Looking is slow, so
        # it waits for the second log, by when most schedules have moved.
        self.logs += 1
        if self.logs > 1 and self.schedules is None and not self.rate_moved:
            holders = gc.get_referrers(self.optimizer)
            states = (each if type(each) is dict else getattr(each, "__dict__", {}) for each in holders)
            self.schedules = [state for state in states if "last_epoch" in state and "optimizer" in state]

    def faults(self, *, finished: bool) -> dict[str, str]:
        found, name = {}, type(self.optimizer).__name__
        if self.stale_steps >= _FEWEST_STEPS and not self.ever_cleared:
            found["stale_gradients"] = (
                f"In {self.steps} steps of {name} the gradients were never cleared, so each step used the sum of all "
                "earlier ones."
            )
        for state in self.schedules or () if not self.rate_moved and self.steps >= _FEWEST_STEPS else ():
            stayed = f"The rate stayed at {self.peak_lr:g} for all {self.steps} steps"
            if state["last_epoch"] <= 0:
                found["stuck_schedule"] = f"{stayed}: a scheduler was made, but its step method was never called."
            elif finished and ("step_size" in state or "milestones" in state):  # others may be constant by design
                found["stuck_schedule"] = f"{stayed}: the run ends before the scheduler's first change."
        return found

    def close(self) -> None:
        if self.handle:
            self.handle.remove()

    def _decay(self) -> float:
        return float(highest_decay([self.optimizer]) or 0)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups if group.get("lr") is not None]

    def _before_accumulating(self, weight: Tensor) -> None:
        self.backward_ran = True
        self.ever_cleared = self.ever_cleared or weight.grad is None or not bool(weight.grad.any())


class ModeWatch:
    """Counts the steps taken in eval mode, and the validations made in train mode."""

    def __init__(self) -> None:
        self.steps = self.steps_in_eval_mode = 0
        self.validations = self.validations_in_train_mode = 0
        self.mode_matters = False

    def stepped(self, recorders: list[CallRecorder]) -> None:
        if not self.steps:
            self.mode_matters = any(_depends_on_mode(m) for each in recorders for m in each.module.modules())
        self.steps += 1
        self.steps_in_eval_mode += bool(recorders) and all(each.trained_in_eval_mode for each in recorders)
        self._forget(recorders)

    def validated(self, recorders: list[CallRecorder], *, backward_ran: bool) -> None:
        """Calls since the last step were the validation, unless a backward pass shows that they were training."""
        self.validations += 1
        if not backward_ran and not any(each.called_in_eval_mode for each in recorders):
            self.validations_in_train_mode += any(each.called_in_train_mode for each in recorders)
        self._forget(recorders)

    def faults(self) -> dict[str, str]:
        evidence = []
        if self.steps_in_eval_mode >= _FEWEST_STEPS:
            evidence.append(
                f"{self.steps_in_eval_mode} of {self.steps} training steps ran in eval mode, where dropout is off and "
                "BatchNorm's statistics stand still."
            )
        if 2 * self.validations_in_train_mode > self.validations:
            evidence.append(
                f"{self.validations_in_train_mode} of {self.validations} validations ran in train mode, where dropout "
                "is on and BatchNorm learns from the validation rows."
            )
        return {"wrong_mode": " ".join(evidence)} if evidence and self.mode_matters else {}

    def _forget(self, recorders: list[CallRecorder]) -> None:
        for each in recorders:
            each.called_in_eval_mode = each.called_in_train_mode = False


def _depends_on_mode(module: nn.Module) -> bool:
    """A layer of the user's own may read `self.training`, as a call of `F.dropout` does."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return isinstance(module, BatchNorm) or "training" in names
