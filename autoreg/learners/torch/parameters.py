"""The search space of a network: what acts on this model, over what range, and what to try first."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from optuna.distributions import CategoricalDistribution
from torch import nn

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.data.problem import Problem
from autoreg.learners.parameters import Parameter, Params
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.regularizers.augment import AUGMENTS
from autoreg.learners.torch.regularizers.dropout import KINDS, DropoutPlan
from autoreg.learners.torch.train.optimization import Optimization

_ROUND = tuple(float(f"{digit}e{power}") for power in range(-9, 3) for digit in (1, 1.5, 2, 3, 5, 7))
_RATES = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_HIGHEST_RATE = {"conv": 0.3, "residual": 0.3, "input": 0.2}
_SHARE, _POSITIVE = (0.0, 0.99), (0.0, math.inf)
MAX_GROWN_PARAMETERS = 30_000_000


@dataclass
class Catalogue:
    parameters: dict[str, Parameter] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def offer(self, name: str, parameter: Parameter, *objections: tuple[bool, str]) -> None:
        """Add the parameter, unless one of the objections holds."""
        if name not in self.parameters:
            if reason := next((reason for holds, reason in objections if holds), None):
                self.left_out[name] = reason
            else:
                self.parameters[name] = parameter


def round_values(low: float, high: float, every: int = 1) -> tuple[float, ...]:
    return tuple(value for value in _ROUND[::every] if low * 0.999 <= value <= high * 1.001)


def decay_values(*, decoupled: bool) -> tuple[float, ...]:
    """Weight decay that is added to the gradient needs far smaller values than one that shrinks the weights."""
    return (0.0, 0.01, 0.02, 0.05, *round_values(0.1, 3)) if decoupled else (0.0, *round_values(1e-6, 1e-2, 3))


def dropout_values(kind: str) -> tuple[float, ...]:
    return tuple(rate for rate in _RATES if rate <= _HIGHEST_RATE.get(kind, 1))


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


def catalogue(
    probe: Probe,
    factory: Factory,
    plan: DropoutPlan,
    problem: Problem,
    options: Options,
    optimization: Optimization,
    *,
    n_stages: int,
) -> Catalogue:
    found, training, loss = Catalogue(), options.training, probe.loss

    def objection_to(params: Params) -> str | None:
        if optimization.factory.closed_over:
            return "your optimiser holds the present layers; a function of the model would allow it"
        return factory.objection_to(params)

    arguments = factory.builder.arguments if factory.builder else {}
    for name, own in arguments.items():
        sized = name in ("width", "depth") and isinstance(own, Real) and not probe.pretrained
        values = _around(name, own) if sized else (own,)
        searched = {name: CategoricalDistribution(values)} if sized else {}
        found.offer(
            name,
            Parameter(own, values, log=sized and name == "width", searched=sized),
            (factory.ignores(name, searched | dict(options.space)), "the builder's model is the same at every value"),
        )

    centre = central_lr(probe, optimization)
    rates = round_values(centre / 20, centre * (5 if is_adam(optimization) else 30))
    found.offer(
        "lr",
        Parameter(optimization.lr, rates, log=True, bounds=(1e-30, math.inf)),
        (optimization.lr is None, "your optimiser has no lr"),
    )
    found.offer(
        "weight_decay",
        Parameter(
            optimization.weight_decay, decay_values(decoupled=optimization.decoupled), log=True, bounds=_POSITIVE
        ),
        (optimization.weight_decay is None, "your optimiser has no weight_decay"),
    )
    from_scratch = not probe.suggests_training or not probe.pretrained
    found.offer(
        "l1",
        Parameter(
            0.0,
            (0.0, *(1e-5, 2e-5, 5e-5, *round_values(1e-4, 5e-3))),
            log=True,
            searched=from_scratch,
            bounds=_POSITIVE,
        ),
    )

    own_rates = plan.own_rates()
    by_builder = next((name for name in arguments if "drop" in name and name in options.space), None)
    for kind in KINDS:
        found.offer(
            f"dropout_{kind}",
            Parameter(own_rates.get(kind), dropout_values(kind), bounds=_SHARE),
            (kind not in own_rates, _no_dropout(kind, own_step=training.step is not None)),
            (bool(by_builder) and any(s.kind == kind for s in plan.sites), f"the builder's {by_builder} sets it"),
        )

    kept = "the supplied weights are kept, and another shape needs fresh ones"
    for name, own, values, trials in (
        ("width", 1.0, (0.25, 0.5, 1.0, 2.0, 4.0), (0.5, 2.0)),
        ("depth", 0, (-1, 0, 1, 2), (-1, 1)),
    ):
        if name in found.parameters:
            continue
        if probe.pretrained:
            found.left_out[name] = kept + ' (weights="reset" allows it)'
            continue
        objections = [objection_to({name: value}) for value in trials]
        size = sum(p.numel() for p in probe.model.parameters())
        usable = tuple(
            value
            for value in values
            if value == own
            or (
                not objections[value > own] and (name == "depth" or value < 1 or size * value**2 < MAX_GROWN_PARAMETERS)
            )
        )
        bounds = (1e-3, 1e3) if name == "width" else (-100, 100)
        found.offer(
            name, Parameter(own, usable, log=name == "width", bounds=bounds), (all(objections), str(objections[1]))
        )
    objection = (
        kept if probe.pretrained else objection_to({"batch_norm": True}) if "batch_norm" in options.space else None
    )
    found.offer(
        "batch_norm", Parameter(False, (False, True), searched=False, closed=True), (bool(objection), str(objection))
    )
    shares = sorted({1, *(math.ceil(n_stages / parts) for parts in (8, 4, 2, 1))})
    found.offer(
        "trainable_layers",
        Parameter(n_stages, tuple(shares), log=True, searched=probe.suggests_training, bounds=(1, n_stages)),
        (not probe.pretrained, "it applies only to pretrained weights"),
        (n_stages < 2, "only one layer is trainable"),
    )

    own_step = (training.step is not None, "your step makes the inputs")
    own_loss = (loss.own is not None, "your own loss takes no soft targets")
    found.offer(
        "input_noise",
        Parameter(0.0, (0.0, 0.02, 0.05, 0.1, 0.2, 0.3), searched=from_scratch, bounds=_POSITIVE),
        own_step,
        (not probe.float_inputs, "the inputs are not floating-point"),
    )
    found.offer(
        "mixup",
        Parameter(0.0, (0.0, 0.05, 0.1, 0.2, 0.4, 1.0), searched=from_scratch, bounds=_POSITIVE),
        own_step,
        own_loss,
        (not probe.all_float, "not all inputs are floating-point"),
        (not loss.takes_soft_targets, "per-token targets cannot be mixed"),
    )
    found.offer(
        "label_smoothing",
        Parameter(0.0, (0.0, 0.005, 0.02, 0.05, 0.1), bounds=_SHARE),
        (not problem.target.is_classification, "the target is not a class"),
        own_loss,
    )
    inputs = probe.example.inputs
    is_image = (
        getattr(inputs, "ndim", 0) == 4 and inputs.shape[1] == probe.trace.image_channels and min(inputs.shape[2:]) >= 8
    )
    found.offer(
        "augment",
        Parameter(False, AUGMENTS, closed=True),
        own_step,
        (not is_image, "the inputs are not images of shape (rows, channels, height, width)"),
        (len(problem.target.shape) > 1, "the target would have to move with the image"),
    )
    found.offer("clip_norm", Parameter(training.clip_norm or 0.0, (0.0, 3.0, 1.0, 0.3, 0.1), bounds=_POSITIVE))
    own_size, rows = training.batch_size or problem.batch_size or 64, len(problem.split.train)
    sizes = [
        size
        for size in (16, 32, 64, 128, 256, 512, 1024, 2048)
        if size <= min(max(16, rows / 3), max(own_size, 4 * probe.loss.call_spec.rows_at_once))
    ]
    found.offer(
        "batch_size",
        Parameter(
            own_size,
            tuple(size for size in sizes if size >= min(sizes[-1] / 4, rows / 200, 256)),
            log=True,
            bounds=(1, math.inf),
        ),
        (getattr(problem.inputs, "fixed_batches", False), "your batch_sampler sets it"),
    )
    for name in {"width", "depth", *arguments} & options.space.keys() & found.parameters.keys():
        if isinstance(given := options.space[name], Real) and given != found.parameters[name].own:
            try:
                factory.build({name: given})
            except (ValueError, TypeError, RuntimeError, AssertionError) as error:
                raise InputError(f"space gives {name}={given!r}, but that makes no model: {error}.") from error
    return found


def _around(name: str, own: Any) -> tuple[Any, ...]:
    """Values for a builder's own `width` or `depth`."""
    if name == "depth":
        return tuple(depth for depth in (own - 1, own, own + 1, own + 2) if depth >= min(1, own))
    return tuple(dict.fromkeys(max(1, int(own * f)) if isinstance(own, int) else own * f for f in (0.5, 1, 2, 4)))


def _no_dropout(kind: str, *, own_step: bool) -> str:
    if kind == "input":
        return "your step makes the inputs" if own_step else "the inputs are not floating-point"
    return f"the model has no hidden {kind} layer" if kind != "residual" else "the model has no skip connection"
