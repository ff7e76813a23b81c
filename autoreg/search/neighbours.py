"""Candidate settings near some that are known to be good, as rows of indices so that hundreds cost little."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autoreg.learners.parameters import Params
from autoreg.search.priors import is_ordered
from autoreg.search.space import Axis, Space

_VALUES_OF_A_RANGE = 24


class Neighbours:
    def __init__(self, space: Space, parents: Sequence[Params], rng: np.random.Generator) -> None:
        self.rng = rng
        self.values: dict[str, list[Any]] = {}
        """For each axis, the values to choose from. Those of a continuous range differ each time."""
        places = []
        for name, axis in space.axes.items():
            shares = (np.arange(-1, _VALUES_OF_A_RANGE + 1) + rng.random()) / _VALUES_OF_A_RANGE
            theirs = [_within(axis, each[name]) for each in parents]
            # By repr, since a choice need not be hashable, and True equals 1.
            distinct = {repr(value): value for value in (*(axis.ladder or map(axis.value, shares.tolist())), *theirs)}
            order = {key: (axis.place(value) or 0) * is_ordered(axis) for key, value in distinct.items()}
            keys = sorted(order, key=order.__getitem__)
            self.values[name] = [distinct[key] for key in keys]
            places.append([keys.index(repr(value)) for value in theirs])
        self.parents = np.array(places).T

    def near(self, rows: np.ndarray, count: int, boldness: float) -> np.ndarray:
        """At a `boldness` of 1, most axes move, by about 0.4 of their range."""
        sizes = np.array([len(each) for each in self.values.values()])
        chosen = rows[self.rng.integers(len(rows), size=count)]
        moves = self.rng.normal(0, 0.4 * boldness * sizes + 0.5, chosen.shape)
        moves *= self.rng.random(chosen.shape) < max(0.8 * boldness, 1 / len(sizes))
        return np.clip(chosen + np.round(moves).astype(int), 0, sizes - 1)

    def params(self, row: np.ndarray) -> dict[str, Any]:
        return {name: values[index] for (name, values), index in zip(self.values.items(), row, strict=True)}


def _within(axis: Axis, value: Any) -> Any:
    return value if axis.holds(value) else axis.value(axis.place(value) or 0)
