"""The values that a refining grid tries for one parameter, in Optuna's internal form (a choice is its index)."""

import math
from collections.abc import Collection

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

Numeric = FloatDistribution | IntDistribution


def count_values(distribution: BaseDistribution) -> float:
    """How many values the parameter can take; infinite if it is continuous."""
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    assert isinstance(distribution, Numeric)
    if distribution.step is None:
        return 1 if distribution.single() else math.inf
    return round((distribution.high - distribution.low) / distribution.step) + 1


def contains(distribution: BaseDistribution, value: float) -> bool:
    if not isinstance(distribution, Numeric):
        return value < count_values(distribution)
    steps = (value - distribution.low) / distribution.step if distribution.step else 0
    return distribution.low <= value <= distribution.high and abs(steps - round(steps)) < 1e-8


def first_axis(distribution: BaseDistribution, points: int) -> list[float]:
    """Every choice, or `points` values over the whole range, ends included."""
    if not isinstance(distribution, Numeric):
        return list(range(int(count_values(distribution))))
    low, high = distribution.low, distribution.high
    return sorted({low, high, *_between(distribution, low, high, points - 2)})


def refined_axis(distribution: BaseDistribution, points: int, best: float, tried: Collection[float]) -> list[float]:
    """`points` values strictly between the nearest tried neighbours of `best`; itself, where there is no room."""
    if not isinstance(distribution, Numeric):
        return [best]
    low = max((value for value in tried if value < best), default=best)
    high = min((value for value in tried if value > best), default=best)
    # Rounding must not make the best value look new.
    rounding = 1e-9 * min(best - low, high - best)
    values = {best if abs(value - best) <= rounding else value for value in _between(distribution, low, high, points)}
    return sorted(values) or [best]


def _between(distribution: Numeric, low: float, high: float, count: int) -> list[float]:
    step = distribution.step
    if step is not None and (steps := round((high - low) / step)) <= count + 1:
        values = np.linspace(low, high, steps + 1)
    else:
        values = (np.geomspace if distribution.log else np.linspace)(low, high, count + 2)
    inner = values[1:-1].tolist()
    if step is not None:
        inner = [distribution.low + round((value - distribution.low) / step) * step for value in inner]
    margin = 0 if step is None else step / 2
    return [value for value in inner if low + margin < value < high - margin]
