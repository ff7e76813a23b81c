"""The search space of a network: what acts on this model, over what range, and what to try first."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from optuna.distributions import CategoricalDistribution
from torch import nn

from autoreg.core.errors import InputError
from autoreg.data.problem import Problem
from autoreg.learners.parameters import Catalogue, Parameter, Params, round_values
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.models.capacity import MAX_GROWN_PARAMETERS
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.regularizers.base import POSITIVE, Network
from autoreg.learners.torch.regularizers.dropout import KINDS
from autoreg.learners.torch.regularizers.registry import REGULARIZERS
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.optimizers import decay_values

_ORDER = (
    *("lr", "weight_decay", "l1", *(f"dropout_{kind}" for kind in KINDS), "width", "depth", "batch_norm"),
    *("trainable_layers", "input_noise", "mixup", "label_smoothing", "augment", "clip_norm", "batch_size"),
)
"""The order in which stored studies drew their values. A parameter that is not listed comes last."""
_KEPT = "the supplied weights are kept, and another shape needs fresh ones"


def central_lr(probe: Probe, optimization: Optimization, width: float = 1) -> float:
    """Where good learning rates lie for a model of this size and history."""
    # An embedding's rows are updated one at a time, so a large vocabulary calls for no lower rate.
    tables = sum(
        m.weight.numel() for m in probe.model.modules() if isinstance(m, nn.Embedding) and m.weight.requires_grad
    )
    size = (sum(p.numel() for p in probe.model.parameters() if p.requires_grad and p.ndim > 1) - tables) * width**2
    if not is_adam(optimization):
        return optimization.lr or 1e-3
    if probe.pretrained and probe.suggests_training:
        attends = any(site.kind == "attention" for site in probe.trace.sites)
        return min(2e-3, (1e-4 if attends else 4e-4) * math.sqrt(1e7 / max(size, 1)))
    return 1e-2 * min(1.0, (1e5 / max(size, 1)) ** 0.5)


def is_adam(optimization: Optimization) -> bool:
    """A function that makes its own groups gets rates around its own, whichever optimiser it returns."""
    make = optimization.training.optimizer
    return make is None or getattr(getattr(make, "func", make), "__name__", "").endswith(("Adam", "AdamW"))


def find_parameters(
    network: Network,
    factory: Factory,
    optimization: Optimization,
    problem: Problem,
    space: Mapping[str, Any],
    *,
    n_stages: int,
) -> Catalogue:
    found, probe = Catalogue(), network.probe
    _offer_builder_arguments(found, probe, factory, space)
    order = [*found.parameters, *_ORDER]
    _offer_optimizer(found, probe, optimization)
    for each in (make(network) for make in REGULARIZERS):
        found.offer(each.name, each.parameter(), *each.objections())
    _offer_shapes(found, probe, factory, optimization, space)
    _offer_trainable_layers(found, probe, n_stages)
    _offer_batch_size(found, network, problem)
    _check_fixed_shapes(found, factory, space)

    def place(item: tuple[str, Any]) -> int:
        return [*order, item[0]].index(item[0])

    return Catalogue(dict(sorted(found.parameters.items(), key=place)), dict(sorted(found.left_out.items(), key=place)))


def _offer_builder_arguments(found: Catalogue, probe: Probe, factory: Factory, space: Mapping[str, Any]) -> None:
    for name, own in factory.arguments.items():
        sized = name in ("width", "depth") and isinstance(own, Real) and not probe.pretrained
        values = _around(name, own) if sized else (own,)
        searched = {name: CategoricalDistribution(values)} if sized else {}
        found.offer(
            name,
            Parameter(own, values, log=sized and name == "width", searched=sized),
            (factory.ignores(name, searched | dict(space)), "the builder's model is the same at every value"),
        )


def _offer_optimizer(found: Catalogue, probe: Probe, optimization: Optimization) -> None:
    lr, decay, centre = optimization.lr, optimization.weight_decay, central_lr(probe, optimization)
    rates = round_values(centre / 20, centre * (5 if is_adam(optimization) else 30))
    found.offer(
        "lr", Parameter(lr, rates, log=True, bounds=(1e-30, math.inf)), (lr is None, "your optimiser has no lr")
    )
    found.offer(
        "weight_decay",
        Parameter(decay, decay_values(decoupled=optimization.decoupled), log=True, bounds=POSITIVE),
        (decay is None, "your optimiser has no weight_decay"),
    )


def _offer_shapes(
    found: Catalogue, probe: Probe, factory: Factory, optimization: Optimization, space: Mapping[str, Any]
) -> None:
    def objection_to(params: Params) -> str | None:
        if optimization.factory.closed_over:
            return "your optimiser holds the present layers; a function of the model would allow it"
        return factory.objection_to(params)

    size = sum(p.numel() for p in probe.model.parameters())
    widths = [width for width in (0.25, 0.5, 1.0, 2.0, 4.0) if width <= 1 or size * width**2 < MAX_GROWN_PARAMETERS]
    for name, own, values, trials, bounds in (
        ("width", 1.0, widths, (0.5, 2.0), (1e-3, 1e3)),
        ("depth", 0, (-1, 0, 1, 2), (-1, 1), (-100, 100)),
    ):
        if name not in found.parameters:
            kept = f'{_KEPT} (weights="reset" allows it)'
            smaller, larger = (kept if probe.pretrained else objection_to({name: value}) for value in trials)
            usable = tuple(value for value in values if value == own or not (larger if value > own else smaller))
            parameter = Parameter(own, usable, log=name == "width", bounds=bounds)
            found.offer(name, parameter, (bool(smaller and larger), str(larger)))
    objection = _KEPT if probe.pretrained else objection_to({"batch_norm": True}) if "batch_norm" in space else None
    found.offer(
        "batch_norm", Parameter(False, (False, True), searched=False, closed=True), (bool(objection), str(objection))
    )


def _offer_trainable_layers(found: Catalogue, probe: Probe, n_stages: int) -> None:
    shares = sorted({1, *(math.ceil(n_stages / parts) for parts in (8, 4, 2, 1))})
    found.offer(
        "trainable_layers",
        Parameter(n_stages, tuple(shares), log=True, searched=probe.suggests_training, bounds=(1, n_stages)),
        (not probe.pretrained, "it applies only to pretrained weights"),
        (n_stages < 2, "only one layer is trainable"),
    )


def _offer_batch_size(found: Catalogue, network: Network, problem: Problem) -> None:
    own, rows = network.training.batch_size or problem.batch_size or 64, len(problem.split.train)
    largest = min(max(16, rows / 3), max(own, 4 * network.probe.loss.call_spec.rows_at_once))
    sizes = [size for size in (16, 32, 64, 128, 256, 512, 1024, 2048) if size <= largest]
    values = tuple(size for size in sizes if size >= min(sizes[-1] / 4, rows / 200, 256))
    found.offer(
        "batch_size",
        Parameter(own, values, log=True, bounds=(1, math.inf)),
        (getattr(problem.inputs, "fixed_batches", False), "your batch_sampler sets it"),
    )


def _check_fixed_shapes(found: Catalogue, factory: Factory, space: Mapping[str, Any]) -> None:
    for name in {"width", "depth", *factory.arguments} & space.keys() & found.parameters.keys():
        if isinstance(given := space[name], Real) and given != found.parameters[name].own:
            try:
                factory.build({name: given})
            except (ValueError, TypeError, RuntimeError, AssertionError) as error:
                raise InputError(f"space gives {name}={given!r}, but that makes no model: {error}.") from error


def _around(name: str, own: Any) -> tuple[Any, ...]:
    """Values for a builder's own `width` or `depth`."""
    if name == "depth":
        return tuple(depth for depth in (own - 1, own, own + 1, own + 2) if depth >= min(1, own))
    return tuple(dict.fromkeys(max(1, int(own * f)) if isinstance(own, int) else own * f for f in (0.5, 1, 2, 4)))
