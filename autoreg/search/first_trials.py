"""Settings that are known before any trial, such as a learner's first guesses, made to fit the space."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from autoreg.learners.parameters import Params
from autoreg.search.space import Axis, Space

_STRATA = 8


def fitted(
    space: Space, settings: Iterable[Params], rng: np.random.Generator, *, guesses: bool
) -> list[dict[str, Any]]:
    """Guesses know nothing of the user's own ranges, so each run of eight takes each eighth of such a range once."""
    strata = {name: rng.permutation(_STRATA) for name, axis in space.axes.items() if axis.given and guesses}
    found = []
    for number, each in enumerate(settings):
        params = {}
        for name, axis in space.axes.items():
            value = each.get(name, space.own[name])
            if name in strata and not (number == 0 and axis.holds(value)):
                value = _at(axis, (strata[name][number % _STRATA] + rng.random()) / _STRATA)
            elif value == space.own[name] and axis.holds(value):
                value = space.own[name]
            elif guesses or not axis.holds(value):
                place = axis.place(value)
                value = _at(axis, rng.random()) if place is None else axis.value(place)
            params[name] = value
        found.append(params)
    return found


def _at(axis: Axis, share: float) -> Any:
    """The value at this share of a range, with the ends of a list as likely as the rest."""
    return axis.ladder[int(share * len(axis.ladder))] if axis.ladder else axis.value(share)
