"""From a trained engine to a plain model, which carries nothing of autoreg's."""

from collections.abc import Mapping

import torch
from torch import nn

from autoreg.learners.torch.inspect.call_spec import CallSpec
from autoreg.learners.torch.inspect.probe import head_of
from autoreg.learners.torch.inspect.trace import Trace
from autoreg.learners.torch.train.engine import Engine


def write_into(
    model: nn.Module, engine: Engine, dropout: Mapping[str, float], call_spec: CallSpec, inverse_temperature: float
) -> None:
    """Give a new model of the same structure the engine's weights, the tuned rates, and the target's units."""
    model.train()  # as the engine is: a layer may hold other weights in each mode
    model.load_state_dict(engine.model.state_dict())
    for copy, trained in zip(model.modules(), engine.modules, strict=True):
        for name in (name for module, name in engine.weights.counters if module is trained):
            setattr(copy, name, getattr(trained, name))
    engine.plan.set_rates(model, dropout)
    engine.plan.write_config(model, dropout)
    rescale(model, engine.trace, call_spec.shift or [0.0], call_spec.scale or [inverse_temperature])
    model.zero_grad()


def rescale(model: nn.Module, trace: Trace, shift: list[float], scale: list[float]) -> None:
    """Fold `output * scale + shift` into the last layer."""
    if (shift, scale) != ([0], [1]) and (head := head_of(model, trace)) is not None:
        shifts, scales = (head.weight.new_tensor(values[: head.out_features]) for values in (shift, scale))
        with torch.no_grad():
            head.weight.mul_(scales[:, None])
            if head.bias is not None:
                head.bias.mul_(scales).add_(shifts)
