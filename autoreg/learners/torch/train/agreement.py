"""A few steps before the search, on the fast path and on stock PyTorch, to learn whether they agree for this model.

The fast path keeps the weights and gradients in one vector, stores images with their channels last, and switches modes
without calling `train`. A model may notice any of these. Both sides follow the gradient of a simple loss on the probe's
rows, one after the other and with no optimiser's state, so this needs less memory than any trial.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from autoreg.core.errors import InputError
from autoreg.core.randomness import seed_all
from autoreg.learners.torch.inspect.init import clone, frozen_norms, is_plain_mlp
from autoreg.learners.torch.inspect.probe import Example, Probe
from autoreg.learners.torch.regularizers.dropout import KINDS, DropoutPlan
from autoreg.learners.torch.train.engine import Engine, PathCheck
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.optimizers import SEVERAL
from autoreg.learners.torch.train.settings import StepSettings
from autoreg.learners.torch.train.updates import StockUpdate

_STEPS = 2
_GAIN = 0.2
"""Each step is sized to cut the loss by about this share: enough to show, and too little to magnify rounding."""


def compare_paths(
    probe: Probe, plan: DropoutPlan, device: torch.device, make_engine: Callable[[], Engine]
) -> PathCheck:
    if device.type == "cpu" and probe.example.step is None and is_plain_mlp(probe.model):
        return PathCheck()  # the tests hold these layers to stock PyTorch
    try:
        expected, path_check = _stock_steps(probe, plan, device)
    except Exception:
        return PathCheck()  # there is nothing to compare with, and the first trial will report its own error
    try:
        found = _fast_steps(make_engine(), probe)
    except torch.OutOfMemoryError:
        return path_check
    except Exception:
        return replace(path_check, agrees=False)
    return replace(path_check, agrees=all(map(_is_close, found, expected)))


def try_update(engine: Engine, example: Example, optimization: Optimization, settings: StepSettings) -> None:
    """Take one step with the user's optimiser and precision, so that one that cannot work is refused now."""

    def gradients() -> Tensor:
        with settings.precision():
            output = example.output(engine.model)
        update.backward(loss := _loss(output))
        return loss.detach()

    try:
        update = StockUpdate(optimization, engine, {}, settings, plain=True)
        update.step(gradients, 1.0)
    except Exception as error:
        remedy = "It may not support your mixed_precision." if optimization.training.mixed_precision else SEVERAL
        raise InputError(f"A step of your training fails: {type(error).__name__}: {error}\n{remedy}") from error


def _stock_steps(probe: Probe, plan: DropoutPlan, device: torch.device) -> tuple[list[Tensor], PathCheck]:
    model = clone(probe.model).to(device)
    norms, seen, misses, changes = frozen_norms(model), [], False, False
    plan.set_rates(model, dict.fromkeys(KINDS, 0.0))  # the fast path draws its masks in another way
    counters = set(_numbers(model))
    for step in range(_STEPS):
        seed_all(step)
        model.train().zero_grad()
        for norm in norms:
            norm.eval()
        numbers = _numbers(model)
        loss = _loss(probe.example.output(model))
        counters &= {key for key, value in _numbers(model).items() if value != numbers.get(key)}
        loss.backward()
        seen.append(sizes := _gradient_norms(model))
        misses |= any(p.requires_grad and p.grad is None for p in model.parameters())
        with torch.no_grad():
            rate = _rate(loss, sizes)
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=rate)
            before = _frozen_sizes(model)
            seen.append(probe.example.output(model.eval()).float())
            changes |= before != _frozen_sizes(model)
    seen.append(_distances(model.train(), probe.model))
    named = frozenset((type(module).__name__, name) for module, name in counters)
    return seen, PathCheck(True, misses, changes, named)


def _fast_steps(engine: Engine, probe: Probe) -> list[Tensor]:
    weights, example, seen = engine.weights, probe.example, []
    engine.plan.set_rates(engine.model, dict.fromkeys(KINDS, 0.0))
    for step in range(_STEPS):
        seed_all(step)
        weights.zero_gradients()
        weights.backward(loss := _loss(example.output(engine.model)))
        seen.append(sizes := _gradient_norms(engine.model))
        with torch.no_grad():
            weights.trainable.sub_(weights.gradients, alpha=_rate(loss, sizes))
            weights.push()
            with engine.evaluating():
                seen.append(example.output(engine.model).float())
    return [*seen, _distances(engine.model, probe.model)]


def _loss(output: Tensor) -> Tensor:
    """Not the user's: a few rows of a sampler or of masked tokens may have none."""
    return output.float().square().mean()


def _gradient_norms(model: nn.Module) -> Tensor:
    norms = [0.0 if p.grad is None else float(p.grad.to_dense().norm()) for p in model.parameters()]
    return torch.tensor(norms, dtype=torch.float64, device="cpu")


@torch.no_grad()
def _distances(model: nn.Module, start: nn.Module) -> Tensor:
    """How far each trainable parameter has moved."""
    pairs = zip(model.parameters(), start.parameters(), strict=True)
    return torch.tensor([float((p - first.to(p.device)).norm()) for p, first in pairs if first.requires_grad])


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Another order of operations rounds differently, most of all in TensorFloat-32."""
    return torch.allclose(found, expected, rtol=0.05, atol=0.005 * float(expected.abs().max()), equal_nan=True)


def _numbers(model: nn.Module) -> dict[tuple[nn.Module, str], float]:
    return {(m, name): value for m in model.modules() for name, value in vars(m).items() if type(value) in (int, float)}


def _rate(loss: Tensor, norms: Tensor) -> float:
    return _GAIN * loss.item() / max(float(norms.square().sum()), 1e-12)


def _frozen_sizes(model: nn.Module) -> list[float]:
    return [float(p.norm()) for p in model.parameters() if not p.requires_grad and p.is_floating_point()]
