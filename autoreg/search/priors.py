"""What to expect of settings before they are tried, from the user's recipe and from how its own run went.

Settings become columns, measured from the user's own value in terms that carry between models. The expected loss is a
bowl in those columns, whose bottom lies in the direction that the baseline's curves point to.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from autoreg.search.schedule import best_of, noise_of
from autoreg.search.space import Axis, Space


@dataclass(frozen=True, kw_only=True)
class Symptoms:
    """What the user's own run showed."""

    overfit: float | None = None
    """From 0, where it underfits, to 1. None if there is no training loss to tell by."""
    rebound: float = 0.0
    """From 0 to 1: how far the validation loss has risen again by the end. A gap alone need not mean that."""
    annealed: bool = False
    """Whether the rate is known to fall during a training."""
    pretrained: bool = False
    shrinkage: float | None = None
    """Rate x steps: times the weight decay, it gives how many times over decay alone would erase the weights."""

    @classmethod
    def of(cls, val_loss: Sequence[float], train_loss: Sequence[float], training: Mapping[str, Any]) -> "Symptoms":
        """`training` has what is known of `optimizer`, `decoupled`, `peak_lr`, `last_lr`, `steps` and `pretrained`."""
        peak, last = training.get("peak_lr", 0.0), training.get("last_lr", 0.0)
        # Decay that passes through Adam's normalisation shrinks the weights at no fixed pace.
        momentum = 1 if training.get("decoupled") else _SGD_MOMENTUM * (training.get("optimizer") == "SGD")
        return cls(
            overfit=_overfit(val_loss, train_loss),
            rebound=_rebound(val_loss),
            annealed=last < _ANNEALED * peak,
            pretrained=training.get("pretrained", False),
            shrinkage=(peak + last) / 2 * training.get("steps", 0) * momentum or None,
        )

    @property
    def shares(self) -> tuple[float, float, float]:
        """How far it underfits, overfits with a validation loss that still falls, and rebounds. They add up to 1."""
        overfit = _USUAL_OVERFIT if self.overfit is None else self.overfit
        return (1 - self.rebound) * (1 - overfit), (1 - self.rebound) * overfit, self.rebound


_ANNEALED = 0.5
_USUAL_OVERFIT = 0.3
_FULL_REBOUND = 0.12
"""As a share of the lowest validation loss."""
_SGD_MOMENTUM = 10
"""The usual momentum of 0.9 makes each step so many times as long."""


def _overfit(val_loss: Sequence[float], train_loss: Sequence[float]) -> float | None:
    """The share of the validation loss that the training rows no longer have, at the end."""
    if not (val_loss and train_loss and 0 < val_loss[-1] < math.inf and 0 <= train_loss[-1] < math.inf):
        return None
    return max(0.0, 1 - train_loss[-1] / val_loss[-1])


def _rebound(val_loss: Sequence[float]) -> float:
    """The lowest point of a wavering curve is partly luck, so that much of the rise does not count."""
    if not 0 < (lowest := best_of(val_loss)) < math.inf:
        return 0.0
    rise = best_of(val_loss[-2:]) - lowest - 2 * noise_of(val_loss)
    return min(1.0, max(0.0, rise / lowest / _FULL_REBOUND))


class Belief(NamedTuple):
    """About one kind of setting. A unit is the whole of its range."""

    names: str
    """A pattern for the names that it goes by."""
    move: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """How far the best value probably lies from the user's, for each of `Symptoms.shares`."""
    least: tuple[float, float, float] = (-1.0, -1.0, -1.0)
    most: tuple[float, float, float] = (2.0, 2.0, 2.0)
    """It probably lies between these places in the range, whatever the user's value."""
    curvature: float = 0.03
    """The rise in log loss at one unit from the best value."""
    overshoot: float = 1.0
    """How many times steeper that is above the best value."""
    relevance: float = 1.0
    """How fast the loss may depart from that."""
    slows: float = 0.0
    """The rise in early log loss for each unit."""
    costs: float = 0.0
    """The rise in log seconds for each unit."""
    margin: float = 0.0
    """A value may act as if it were so much higher, with another seed."""


# The first that matches a name holds.
_BELIEFS = (
    Belief(
        r"(^|_)lr($|_)|learning_?rate",
        (0.15, 0.27, 0),
        curvature=1.0,
        overshoot=2,
        relevance=2.0,
        slows=-0.4,
        margin=0.125,
    ),
    Belief(
        r"weight_?decay|(^|_)(wd|l2)$",
        (-0.05, 0.15, 0.3),
        least=(0.3, 0.4, 0.5),
        curvature=0.4,
        overshoot=5,
        relevance=1.5,
        slows=0.1,
    ),
    Belief(r"dropout_embedding", (-0.3, 0.5, 0.6), curvature=0.3, slows=0.15),
    Belief(r"dropout_input", (-0.5, -0.1, 0.7), curvature=0.2, slows=0.1),
    Belief(r"dropout_(conv|residual|attention|recurrent)", (-0.5, -0.1, 0.3), curvature=0.2, relevance=0.7, slows=0.1),
    Belief(
        r"drop|mixup|smoothing|noise", (-0.4, 0.1, 0.4), most=(0.3, 0.65, 0.9), curvature=0.15, relevance=0.7, slows=0.1
    ),
    Belief(r"width|units|hidden", (0.5, 0.3, 0), curvature=0.2, slows=-0.2, costs=1.2),
    Belief(r"depth|layers", curvature=0.1, relevance=0.7, costs=0.7),
)
_UNKNOWN = Belief("")
_PRETRAINED_MOVE = 0.3
"""High rates and strong decay both erase what pretrained weights know, so they move by only this share."""
_CATEGORY = 0.5
"""How far a choice lies from no choice."""


class Prior:
    def __init__(self, space: Space, symptoms: Symptoms | None) -> None:
        """Without `symptoms` nothing is expected of any setting, as where a learner's guesses are the start."""
        self.space, self.symptoms = space, symptoms
        self.beliefs: list[Belief] = []
        """One for each column."""
        self._first_column = {}
        for name, axis in space.axes.items():
            belief = next((each for each in _BELIEFS if re.search(each.names, name.lower())), _UNKNOWN)
            if symptoms is None:
                belief = _UNKNOWN._replace(relevance=belief.relevance, curvature=0)
            elif axis.given:  # the user thinks that any value in the range may be the best
                belief = _UNKNOWN._replace(move=belief.move, costs=belief.costs)
            self._first_column[name] = len(self.beliefs)
            self.beliefs += [belief] if is_ordered(axis) else [_UNKNOWN] * len(axis.ladder or ())
        self._own = np.zeros(len(self.beliefs))
        self._own = self.rows([space.own])[0]
        symptoms = symptoms or Symptoms()
        move, least, most = (
            self.by_column(name).reshape(-1, 3) @ symptoms.shares for name in ("move", "least", "most")
        )
        self._bottom = np.clip(move, least - self._own, most - self._own)
        self._bottom *= _PRETRAINED_MOVE if symptoms.pretrained else 1
        self._curvature, self._overshoot, self._slows = map(self.by_column, ("curvature", "overshoot", "slows"))

    def by_column(self, field_of_belief: str) -> np.ndarray:
        return np.array([getattr(each, field_of_belief) for each in self.beliefs])

    def rows(self, settings: Sequence[Mapping[str, Any]]) -> np.ndarray:
        if not settings or not self.beliefs:
            return np.zeros((len(settings), len(self.beliefs)))
        values = {name: [each[name] for each in settings] for name in self.space.axes}
        return self.columns(values, np.tile(np.arange(len(settings))[:, None], len(values)))

    def columns(self, values: Mapping[str, Sequence[Any]], choices: np.ndarray) -> np.ndarray:
        """Encode settings. Each row of `choices` has, for each axis, an index into that axis's `values`."""
        picked = dict(zip(values, choices.T, strict=True))
        axes = self.space.axes
        x = np.hstack([np.array([_encode(axes[name], v) for v in values[name]])[picked[name]] for name in axes])
        if self.symptoms and self.symptoms.shrinkage and "weight_decay" in axes:
            erased = self.symptoms.shrinkage * np.array(values["weight_decay"], float)[picked["weight_decay"]]
            for name in axes.keys() & {"lr", "lr_scale"}:
                erased *= np.array(values[name], float)[picked[name]] / self.space.own[name]
            # Decay hardly acts until it erases the weights about once, and by ratio after.
            x[:, self._first_column["weight_decay"]] = np.arcsinh(np.sqrt(erased)) / 2
        return x - self._own

    def expected(self, x: np.ndarray, progress: np.ndarray) -> np.ndarray:
        """The log of the loss over the baseline's, at the same point of its training."""
        final = self._bowl(x) - self._bowl(np.zeros(len(self.beliefs)))
        return progress * final + (1 - progress) * (x @ self._slows)

    def likeliest(self, *, may_grow: bool = True) -> dict[str, Any]:
        """The settings nearest the bottom of the bowl, with a size at most one step larger than the user's. Those of
        the user's own ranges stay as they are."""
        params = dict(self.space.own_params)
        for name, axis in self.space.axes.items():
            values = [] if axis.given else list(axis.ladder or ())
            if self.beliefs[self._first_column[name]].costs:
                values = [value for value in values if may_grow and value > params[name]][:1]
            tried = [params | {name: value} for value in (params[name], *values)]
            params = tried[self._bowl(self.rows(tried)).argmin()]
        return params

    def _bowl(self, x: np.ndarray) -> np.ndarray:
        # More than the user has is what is risky: their own value is known to work.
        beyond = np.maximum(x - np.maximum(self._bottom, 0), 0)
        return ((x - self._bottom) ** 2 + (self._overshoot - 1) * beyond**2) @ self._curvature


def is_ordered(axis: Axis) -> bool:
    """autoreg's own lists are in order of strength. The user's are in order only if they are sorted numbers."""
    values = list(axis.ladder or ())
    numeric = all(isinstance(each, Real) for each in values)
    return not axis.given or (numeric and values in (sorted(values), sorted(values, reverse=True)))


def _encode(axis: Axis, value: Any) -> list[float]:
    if not is_ordered(axis):
        return [_CATEGORY * (value is each or value == each) for each in axis.ladder or ()]
    place = axis.place(value)
    return [0.5 if place is None else place]
