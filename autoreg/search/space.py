"""The search space: a model's parameters, as the user's `space` overrides them."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.options import OFF
from autoreg.learners.identity import without_addresses
from autoreg.learners.parameters import Parameter, Params
from autoreg.search.grid_axes import contains

PATIENCES = (3, 5, 10, 20, 50)
_PLAIN = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Axis:
    """One searched parameter, with its values laid out from 0 to 1."""

    distribution: Any
    ladder: tuple[Any, ...] | None
    """The values that the default search keeps to, which are round numbers. None for the user's own range."""
    given: bool
    """Whether the user chose the distribution."""

    @property
    def step(self) -> float:
        """The distance between values worth telling apart."""
        return 1 / max(1, len(self.ladder) - 1) if self.ladder else 0.12

    def holds(self, value: Any) -> bool:
        if isinstance(self.distribution, CategoricalDistribution):
            return value in self.distribution.choices
        return _is_number(value) and contains(self.distribution, value)

    def place(self, value: Any) -> float | None:
        """Where a value, or the nearest to it, lies. None if it is not comparable."""
        if self.ladder is None:
            if not _is_number(value):
                return None
            low, high, scale = self.distribution.low, self.distribution.high, self._scale
            return float((scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low) or 1))
        if value in self.ladder:
            return self.ladder.index(value) * self.step
        if not _is_number(value) or not all(map(_is_number, self.ladder)):
            return None
        return (
            int(
                np.argmin(
                    [abs(step - value) / (abs(step) + abs(value)) + 1e-9 * abs(step - value) for step in self.ladder]
                )
            )
            * self.step
        )

    def value(self, place: float) -> Any:
        place, each = min(max(place, 0.0), 1.0), self.distribution
        if self.ladder:
            return self.ladder[round(place * (len(self.ladder) - 1))]
        value = each.low * (each.high / each.low) ** place if each.log else each.low + (each.high - each.low) * place
        value = each.low + round((value - each.low) / each.step) * each.step if each.step else float(f"{value:.3g}")
        return min(max(value, each.low), each.high)

    def _scale(self, value: float) -> float:
        return math.log(value) if self.distribution.log else value


@dataclass(frozen=True)
class Space:
    axes: dict[str, Axis]
    fixed: dict[str, Any]
    own: dict[str, Any]
    """The user's value of every parameter that acts."""
    left_out: dict[str, str]
    labels: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """What the study records in place of each choice, for parameters with choices that a storage cannot hold."""

    def for_storage(self) -> "Space":
        lists = {name: each.choices for name, each in self.distributions.items() if hasattr(each, "choices")}
        return replace(self, labels={name: _labels(each) for name, each in lists.items() if not _is_json(list(each))})

    def to_study(self, params: Params) -> dict[str, Any]:
        return {**params} | {
            name: self.labels[name][self.axes[name].distribution.choices.index(params[name])]
            for name in self.labels.keys() & params.keys()
        }

    def from_study(self, params: Params) -> dict[str, Any]:
        """A value that is no label stays, since it may come from a study with other choices."""
        return {**params} | {
            name: self.axes[name].distribution.choices[labels.index(params[name])]
            for name, labels in self.labels.items()
            if name in params and params[name] in labels
        }

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        """As the study records them: a fixed value is a choice of one."""
        fixed = {
            name: CategoricalDistribution([value]) for name, value in self.fixed.items() if isinstance(value, _PLAIN)
        }
        labelled = {name: CategoricalDistribution(labels) for name, labels in self.labels.items()}
        return {name: axis.distribution for name, axis in self.axes.items()} | labelled | fixed

    @property
    def own_params(self) -> dict[str, Any]:
        return {name: self.own[name] for name in (*self.axes, *self.fixed)}

    def holds(self, name: str, value: Any) -> bool:
        return self.axes[name].holds(value) if name in self.axes else bool(np.all(self.fixed[name] == value))

    def admits_own(self) -> bool:
        """Whether the user's settings lie within what they asked to search, so that those may win."""
        return all(self.holds(name, value) for name, value in self.own_params.items())

    def complete(self, params: Params) -> dict[str, Any]:
        return {name: params.get(name, self.own[name]) for name in self.axes} | self.fixed

    def describe(self) -> dict[str, str]:
        def one(axis: Axis) -> str:
            each = axis.distribution
            if not isinstance(each, CategoricalDistribution):
                return f"{each.low:g} to {each.high:g}"
            if len(each.choices) > 5 and all(map(_is_number, each.choices)):
                return f"{min(each.choices):g} to {max(each.choices):g}"  # type: ignore[type-var]
            return ", ".join(map(str, each.choices))

        return {name: one(axis) for name, axis in self.axes.items()} | {
            n: f"{v!r} (fixed)" for n, v in self.fixed.items()
        }


def build_space(
    parameters: Mapping[str, Parameter], left_out: Mapping[str, str], space: Params, *, only_given: bool = False
) -> Space:
    """With `only_given`, parameters that `space` does not name keep the user's values, as a grid needs."""
    for name in space.keys() - parameters.keys():
        if name not in left_out:
            nearest = did_you_mean(name, [*parameters, *left_out])
            raise InputError(f"space names {name!r}, which this model does not have. {nearest}")
        if space[name] is not OFF:
            raise InputError(f"space names {name!r}, which cannot act here: {left_out[name]}. Remove it from space.")
    axes, fixed = {}, {}
    for name, parameter in parameters.items():
        given = space.get(name, OFF)
        if isinstance(given, BaseDistribution):
            ladder = given.choices if isinstance(given, CategoricalDistribution) else None
            for value in ladder or (given.low, given.high):  # type: ignore[attr-defined]
                _check_value(name, value, parameter)
            axes[name] = Axis(given, ladder, given=True)
        elif given is not OFF:
            _check_value(name, given, parameter)
            fixed[name] = given.item() if isinstance(given, np.generic) else given
        elif name not in space and parameter.searched and not only_given:
            axes[name] = _default_axis(parameter)
    return Space(axes, fixed, {name: each.own for name, each in parameters.items()}, dict(left_out))


def _is_json(value: Any) -> bool:
    """Whether it comes back from JSON as it was, which a tuple or a dict with numbers as keys does not."""
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def _labels(choices: tuple[Any, ...]) -> tuple[Any, ...]:
    labels = [each if isinstance(each, _PLAIN) else without_addresses(each) for each in choices]
    return tuple(each if labels.count(each) == 1 else f"{each} #{place}" for place, each in enumerate(labels))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _default_axis(parameter: Parameter) -> Axis:
    ladder, own = parameter.values, parameter.own
    values = ladder if own in ladder else (*ladder, own)
    distribution: BaseDistribution
    if not all(map(_is_number, values)):
        distribution = CategoricalDistribution(values)
    elif parameter.log and min(values) <= 0:  # no log scale reaches zero, so every sampler gets a list that does
        distribution = CategoricalDistribution(sorted(values))
    elif all(isinstance(value, Integral) for value in values):
        distribution = IntDistribution(min(values), max(values), log=parameter.log)
    else:
        distribution = FloatDistribution(min(values), max(values), log=parameter.log)
    return Axis(distribution, ladder, given=False)


def _check_value(name: str, value: Any, parameter: Parameter) -> None:
    if parameter.bounds is None or (value is None and parameter.own is None):
        if parameter.closed and value not in parameter.values:
            raise InputError(
                f"space gives {name}={value!r}, but it must be one of {', '.join(map(repr, parameter.values))}."
            )
        return
    low, high = parameter.bounds
    whole = all(isinstance(each, Integral) for each in parameter.values)
    if isinstance(value, list | tuple | range):
        raise InputError(
            f"space gives {name}={value!r}. To search, pass an Optuna distribution, such as "
            "CategoricalDistribution([...]) or FloatDistribution(low, high); to fix it, pass one value."
        )
    if not _is_number(value) or not low <= value <= high or (whole and not isinstance(value, Integral)):
        raise InputError(
            f"space gives {name}={value!r}, but it must be a {'whole ' * whole}number from {low:g} to {high:g}."
        )
