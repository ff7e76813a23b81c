"""What `prepare` offers to search: only what the first run showed to act, and nothing that the user suggests."""

import math
import re
from statistics import fmean

from autoreg.learners.own.layout import DEPTHS, WIDTHS, Layout
from autoreg.learners.own.settings import shape_key
from autoreg.learners.own.watch import OptimizerWatch
from autoreg.learners.parameters import Catalogue, Objection, Parameter
from autoreg.learners.torch.regularizers.dropout import KINDS, dropout_values
from autoreg.learners.torch.train.optimizers import decay_values, highest_decay, is_decoupled

LR_SCALES = (0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0)
# Names of the user's own settings that decide the same thing as one of ours, which would overrule them.
_RATE = r"(^|_)lr($|_)|learning_?rate"
_DECAY = r"weight_?decay|^(wd|l2|decay)$"
_DROPOUT = r"dropout|pdrop|^(p_)?drop(_(p|prob|rate))?$"


def offered(
    layouts: list[Layout], optimizers: list[OptimizerWatch], suggested: set[str], shaping: set[str]
) -> Catalogue:
    """`suggested` has the names of the user's own settings, and `shaping` those that may change the layers."""

    def set_by_user(pattern: str) -> Objection:
        names = sorted(name for name in suggested if re.search(pattern, name.lower()))
        return bool(names), f"your suggestion {', '.join(names)} sets it"

    found = Catalogue()
    _offer_optimizer(found, optimizers, set_by_user(_RATE), set_by_user(_DECAY))
    _offer_dropout(found, layouts, set_by_user(_DROPOUT))
    _offer_shapes(
        found, layouts, (bool(shaping), f"your suggestion {', '.join(sorted(shaping))} may change the layers")
    )
    for name in suggested:
        found.parameters.pop(name, None)
        found.left_out.pop(name, None)
    return found


def _offer_optimizer(
    found: Catalogue, watches: list[OptimizerWatch], own_rate: Objection, own_decay: Objection
) -> None:
    unseen = not watches, "no torch.optim.Optimizer stepped the prepared model's parameters"
    found.offer(
        "lr_scale",
        Parameter(1.0, LR_SCALES, log=True, bounds=(1e-30, math.inf)),
        unseen,
        (not any(watch.peak_lr for watch in watches), "your optimiser has no learning rate"),
        own_rate,
    )
    decaying = [watch for watch in watches if highest_decay([watch.optimizer]) is not None]
    strongest = max(decaying, key=lambda watch: watch.decay, default=None)
    values = decay_values(decoupled=strongest is not None and is_decoupled(strongest.optimizer))
    found.offer(
        "weight_decay",
        Parameter(strongest.decay if strongest else 0.0, values, log=True, bounds=(0.0, math.inf)),
        unseen,
        (not decaying, "your optimiser has no weight_decay"),
        own_decay,
    )


def _offer_dropout(found: Catalogue, layouts: list[Layout], own_dropout: Objection) -> None:
    plans = [layout.plans["0"] for layout in layouts if layout.plans]
    for kind in KINDS:
        rates = [plan.own_rates()[kind] for plan in plans if kind in plan.own_rates()]
        has_sites = any(site.kind == kind for plan in plans for site in plan.sites)
        found.offer(
            f"dropout_{kind}",
            Parameter(fmean(rates or [0.0]), dropout_values(kind), bounds=(0.0, 0.99)),
            (not plans, layouts[0].objections.get("dropout", "")),
            (not rates, f"no part of the model that runs in train mode has a place for {kind} dropout"),
            (own_dropout[0] and has_sites, own_dropout[1]),
        )


def _offer_shapes(found: Catalogue, layouts: list[Layout], own_shape: Objection) -> None:
    def ran(width: float, depth: int) -> bool:
        return all(shape_key(width, depth) in layout.sizes for layout in layouts)

    for name, parameter in {
        "width": Parameter(1.0, tuple(width for width in WIDTHS if ran(width, 0)), log=True, bounds=(1e-3, 1e3)),
        "depth": Parameter(0, tuple(depth for depth in DEPTHS if ran(1, depth)), closed=True),
    }.items():
        reasons = (layout.objections[name] for layout in layouts if name in layout.objections)
        found.offer(name, parameter, own_shape, (len(parameter.values) < 2, next(reasons, "no other size would run")))
