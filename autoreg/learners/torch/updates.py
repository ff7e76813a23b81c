"""The update rule: AdamW as one fused operation on the flat weights, or the user's own optimiser and scheduler."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from autoreg.errors import InputError
from autoreg.learners.torch.weights import MOMENTUM, VARIANCE, FlatWeights, StackedWeights, State
from autoreg.options import Training

PLAIN_BETAS, TUNED_BETAS = (0.9, 0.999), (0.9, 0.99)


class Update(Protocol):
    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        """Call `gradients` for the loss, and update the weights at `pace` times the learning rate."""

    def end_epoch(self, val_loss: float) -> None: ...

    def state(self) -> dict[str, Any]: ...


def make_update(training: Training, weights: FlatWeights, state: State, lr: float, decay: float, plain: bool) -> Update:
    """A plain run decays every parameter, as `AdamW(model.parameters())` does. Others spare biases and norms."""
    if training.optimizer is None and training.scheduler is None and weights.values.device.type in ("cpu", "cuda"):
        return FusedAdamW(weights, state, lr, decay, plain)
    return OwnOptimizer(training, weights, state, lr, decay, plain)


def ignored_settings(training: Training) -> set[str]:
    """Which of the rate and the decay the user's optimiser and scheduler would ignore, found by making them."""
    if training.optimizer is None and training.scheduler is None:
        return set()
    rates = set()
    for lr in (0.1, 0.2):
        try:
            optimizer = (training.optimizer or torch.optim.AdamW)([torch.nn.Parameter(torch.zeros(2, 2))], lr=lr)
            if training.scheduler:
                training.scheduler(optimizer)
        except Exception as error:
            raise InputError(
                f"Training's optimizer and scheduler cannot be made: {type(error).__name__}: {error}. They are called "
                "as optimizer(parameters, lr=...) and scheduler(optimizer), so bind other arguments with partial."
            ) from error
        rates.add(float(optimizer.param_groups[0].get("initial_lr", lr)))
    acts = {"lr": len(rates) > 1, "weight_decay": "weight_decay" in optimizer.defaults}
    return {name for name in acts if not acts[name]}


class FusedAdamW:
    def __init__(self, weights: FlatWeights | StackedWeights, state: State, lr: Any, decay: Any, plain: bool) -> None:
        size = weights.trainable.shape[-1]
        self.weights, self.lr, self.shrinkage = weights, lr, lr * decay
        self.decays = bool(torch.as_tensor(decay).any())
        self.decayed = weights.trainable if plain else weights.trainable[..., : weights.n_decayed]
        self.count = torch.tensor(state.steps, dtype=torch.float32, device=weights.values.device)
        beta1, beta2 = PLAIN_BETAS if plain else TUNED_BETAS
        # The kernel behind AdamW(fused=True). The class itself takes longer to sort its tensors than the kernel runs.
        self.kernel = partial(
            torch._fused_adamw_,
            grads=[weights.gradients],
            exp_avgs=[state.vectors[MOMENTUM, ..., :size]],
            exp_avg_sqs=[state.vectors[VARIANCE, ..., :size]],
            max_exp_avg_sqs=[],
            state_steps=[self.count],
            beta1=beta1,
            beta2=beta2,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        loss = gradients()
        if self.decays:
            self.decayed.mul_(1 - self.shrinkage * pace)
        self.count.add_(1)
        self._move(pace)
        return loss

    def _move(self, pace: float) -> None:
        self.kernel([self.weights.trainable], lr=self.lr * pace)
        self.weights.push()

    def end_epoch(self, val_loss: float) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}


class StackedAdamW(FusedAdamW):
    """`lr` and `decay` are columns. The kernel takes one rate, so it moves zeros, and each member scales that move."""

    def _move(self, pace: float) -> None:
        self.kernel([move := torch.zeros_like(self.weights.trainable)], lr=pace)
        self.weights.trainable.addcmul_(move, self.lr)


class OwnOptimizer:
    def __init__(
        self, training: Training, weights: FlatWeights, state: State, lr: float, decay: float, plain: bool
    ) -> None:
        make = training.optimizer or partial(torch.optim.AdamW, betas=PLAIN_BETAS if plain else TUNED_BETAS)
        self.weights, self.optimizer = weights, make(weights.parameters, lr=lr)
        if "weight_decay" in self.optimizer.defaults:
            spared = weights.parameters[len(weights.decayed) :]
            if plain or not (decay and spared and weights.decayed):
                self.optimizer.param_groups[0]["weight_decay"] = decay
            else:
                groups = [{"params": weights.decayed, "weight_decay": decay}, {"params": spared, "weight_decay": 0.0}]
                self.optimizer = make(groups, lr=lr)
        self.scheduler = training.scheduler(self.optimizer) if training.scheduler else None
        if state.optimizer:
            self.optimizer.load_state_dict(state.optimizer["optimizer"])
            if self.scheduler:
                self.scheduler.load_state_dict(state.optimizer["scheduler"])

    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        rates = [group["lr"] for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"] * pace
        losses: list[Tensor] = []
        self.optimizer.step(lambda: losses.append(gradients()) or losses[-1])  # type: ignore[func-returns-value]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self.weights.pull()
        return losses[0]

    def end_epoch(self, val_loss: float) -> None:
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(val_loss)
        elif self.scheduler:
            self.scheduler.step()

    def state(self) -> dict[str, Any]:
        scheduler = self.scheduler.state_dict() if self.scheduler else None
        return {"optimizer": self.optimizer.state_dict(), "scheduler": copy.copy(scheduler)}
