"""The update rule: AdamW as one fused operation on the flat weights, or the user's own optimiser and scheduler."""

import copy
import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from autoreg.learners.torch.regularizers.base import Gradients, Regularizer
from autoreg.learners.torch.regularizers.registry import in_order
from autoreg.learners.torch.train.engine import Engine
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.optimizers import groups_of, set_decay, spare_from_decay
from autoreg.learners.torch.train.settings import StepSettings
from autoreg.learners.torch.train.weights import MOMENTUM, VARIANCE, FlatWeights, StackedWeights, State

PLAIN_BETAS, TUNED_BETAS = (0.9, 0.999), (0.9, 0.99)


class Update(Protocol):
    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        """Call `gradients` for the loss, and update the weights at `pace` times the learning rate."""


class SingleUpdate(Update, Protocol):
    """For a run that trains alone."""

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to those of this step."""

    def state(self) -> dict[str, Any]: ...


def column(values: list[float], like: Tensor) -> Tensor:
    """A setting for each run, to multiply their weights by."""
    return like.new_tensor(values[0]) if len(values) == 1 else like.new_tensor(values)[:, None]


def _on_gradients(all_settings: list[StepSettings]) -> list[tuple[Regularizer, list[float]]]:
    """The regularisers that act on any run's gradients, in their order, each with its value for every run."""
    used = [{each.name: each for each in settings.with_effect("on_gradients")} for settings in all_settings]
    return [
        (each, [own[each.name].value if each.name in own else each.neutral for own in used])
        for each in in_order([each for own in used for each in own.values()])
    ]


class FlatAdamW:
    """A plain run decays every parameter, as `AdamW(model.parameters())` does. Others spare biases and norms."""

    def __init__(
        self, weights: FlatWeights | StackedWeights, state: State, all_settings: list[StepSettings], plain: bool
    ):
        size, values = weights.trainable.shape[-1], weights.values
        self.decays = any(settings.weight_decay for settings in all_settings)
        self.decayed = weights.trainable if plain else weights.trainable[..., : weights.n_decayed]
        self.gradients = weights.gradients
        first = weights.trainable[..., : weights.n_penalised], self.gradients[..., : weights.n_penalised]
        self._flat = Gradients([self.gradients], [first], flat=True)
        self._regularizers = [(each, column(row, values)) for each, row in _on_gradients(all_settings)]
        self.moments = state.vectors[MOMENTUM, ..., :size], state.vectors[VARIANCE, ..., :size]
        self.count = torch.tensor(state.steps, dtype=torch.float32, device=values.device)
        beta1, beta2 = PLAIN_BETAS if plain else TUNED_BETAS
        # The kernel behind AdamW(fused=True). The class itself takes longer to sort its tensors than the kernel runs.
        self.kernel = partial(
            torch._fused_adamw_,
            grads=[self.gradients],
            exp_avgs=[self.moments[0]],
            exp_avg_sqs=[self.moments[1]],
            max_exp_avg_sqs=[],
            state_steps=[self.count],
            beta1=beta1,
            beta2=beta2,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def _regularize(self) -> None:
        for regularizer, value in self._regularizers:
            regularizer.on_gradients(self._flat, value)


class FusedAdamW(FlatAdamW):
    def __init__(self, weights: FlatWeights, state: State, settings: StepSettings, plain: bool) -> None:
        super().__init__(weights, state, [settings], plain)
        self.weights, self.lr, self.shrinkage = weights, settings.lr, settings.lr * settings.weight_decay
        self.backward = weights.backward
        self.n_decayed = len(weights.parameters if plain else weights.decayed)
        self.skipped: list[int] = list(state.optimizer.get("skipped", ()))
        """How many steps each parameter has missed, once any has."""

    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        self.weights.zero_gradients()
        loss = gradients()
        self._regularize()
        self.count.add_(1)
        reached = self.weights.reached()
        if self.skipped or not all(reached):
            self._move_some(reached, pace)
        else:
            if self.decays:
                self.decayed.mul_(1 - self.shrinkage * pace)
            self.kernel([self.weights.trainable], lr=self.lr * pace)
        self.weights.push()
        return loss

    def _move_some(self, reached: list[bool], pace: float) -> None:
        """As in torch, a parameter with no gradient keeps its value, its moments and its count of steps."""
        before = self.skipped or [0] * len(reached)
        self.skipped = [count + (not has_gradient) for count, has_gradient in zip(before, reached, strict=True)]
        if not (chosen := [place for place, has_gradient in enumerate(reached) if has_gradient]):
            return
        values, gradients, momenta, variances = ([pieces[place] for place in chosen] for pieces in self._pieces)
        if self.decays and (decayed := values[: sum(reached[: self.n_decayed])]):
            torch._foreach_mul_(decayed, 1 - self.shrinkage * pace)
        counts = self.count - self.count.new_tensor([self.skipped[place] for place in chosen])
        self.kernel(
            values,
            grads=gradients,
            exp_avgs=momenta,
            exp_avg_sqs=variances,
            state_steps=counts.unbind(),
            lr=self.lr * pace,
        )

    @cached_property
    def _pieces(self) -> list[tuple[Tensor, ...]]:
        sizes = [parameter.numel() for parameter in self.weights.parameters]
        return [vector.split(sizes) for vector in (self.weights.trainable, self.gradients, *self.moments)]

    def state(self) -> dict[str, Any]:
        return {"skipped": self.skipped} if self.skipped else {}


class StackedAdamW(FlatAdamW):
    def __init__(self, weights: StackedWeights, state: State, all_settings: list[StepSettings], plain: bool) -> None:
        super().__init__(weights, state, all_settings, plain)
        self.weights, self.lr = weights, column([settings.lr for settings in all_settings], weights.values)
        self.shrinkage = self.lr * column([settings.weight_decay for settings in all_settings], weights.values)

    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        loss = gradients()
        self._regularize()
        if self.decays:
            self.decayed.mul_(1 - self.shrinkage * pace)
        self.count.add_(1)
        # The kernel takes one rate, so it moves zeros, and each member scales that move.
        self.kernel([move := torch.zeros_like(self.weights.trainable)], lr=pace)
        self.weights.trainable.addcmul_(move, self.lr)
        return loss


class StockUpdate:
    """Torch's own optimisers, schedulers and loss scaling, on each parameter's own gradient."""

    def __init__(
        self, optimization: Optimization, engine: Engine, saved: dict[str, Any], settings: StepSettings, plain: bool
    ) -> None:
        training, self.schedule = optimization.training, optimization.schedule
        self.weights, self.regularizers = engine.weights, settings.with_effect("on_gradients")
        self.multiplier = settings.lr / optimization.lr if optimization.lr else 1.0
        self.optimizers = optimization.factory(engine.model)
        set_decay(self.optimizers, settings.weight_decay)
        if not plain and training.optimizer is None:
            self.optimizers[0].param_groups[0]["betas"] = TUNED_BETAS
        if not plain and optimization.may_add_groups and self.weights.decayed:
            spare_from_decay(self.optimizers, self.weights.parameters[len(self.weights.decayed) :])
        self.schedulers = [self.schedule(each) for each in self.optimizers] if self.schedule else []
        self.scaler = torch.amp.GradScaler(self.weights.values.device.type, enabled=settings.scales_loss)
        self.takes_closure = "closure" in inspect.signature(self.optimizers[0].step).parameters
        self.takes_closure &= len(self.optimizers) == 1 and not settings.scales_loss
        sparse = groups_of([each for each in self.optimizers if isinstance(each, torch.optim.SparseAdam)])
        self.kept_sparse = {id(p) for group in sparse for p in group["params"]}
        self.calls = saved.get("calls", 0)
        """Of the schedulers' `step`."""
        for part, state in zip(self._parts(), saved.get("parts", ()), strict=False):
            part.load_state_dict(state)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, gradients: Callable[[], Tensor], pace: float) -> Tensor:
        losses: list[Tensor] = []

        def closure() -> Tensor:
            for parameter in self.weights.parameters:
                parameter.grad = None
            with torch.enable_grad():
                losses.append(gradients())
            self._prepare_gradients()
            return losses[-1].mean()

        # The rates are put back afterwards, since many schedulers work from the present one.
        factor = self.multiplier * pace
        rates = [(group, group["lr"]) for group in groups_of(self.optimizers) if factor != 1 and group.get("lr")]
        for group, rate in rates:
            group["lr"] = rate * factor
        try:
            if self.takes_closure:
                self.optimizers[0].step(closure)  # type: ignore[arg-type]
            else:
                closure()
                for optimizer in filter(_has_gradients, self.optimizers):
                    self.scaler.step(optimizer)
                self.scaler.update()
        finally:
            for group, rate in rates:
                group["lr"] = rate
        self.weights.pull()
        return losses[0]

    @torch.no_grad()
    def _prepare_gradients(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        gradients = []
        for parameter in self.weights.parameters:
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                gradient = parameter.grad = (
                    gradient.coalesce() if id(parameter) in self.kept_sparse else gradient.to_dense()
                )
            if gradient is not None:
                gradients.append(gradient.values() if gradient.is_sparse else gradient)
        first = [(p, p.grad) for p in self.weights.penalised if p.grad is not None and not p.grad.is_sparse]
        for regularizer in self.regularizers if gradients else ():
            regularizer.on_gradients(Gradients(gradients, first, flat=False), regularizer.value)

    def advance(self, epochs: float, *watched: float) -> None:
        """Step the schedulers to where they stand after so many epochs."""
        while self.schedule and self.calls < self.schedule.calls_by(epochs):
            self.calls += 1
            for scheduler in self.schedulers:
                scheduler.step(*watched)

    def _parts(self) -> list[Any]:
        return [*self.optimizers, *self.schedulers, self.scaler]

    def state(self) -> dict[str, Any]:
        return {"parts": [copy.copy(part.state_dict()) for part in self._parts()], "calls": self.calls}


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
