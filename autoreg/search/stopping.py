"""Whether a running trial is worth the rest of its cost. Pure functions.

A stopped trial is never resumed, so a trial runs on only while it promises as much for its cost as a new one would.
Where early points foretell the end, most trials are short looks. Where they do not, only a hopeless trial stops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from autoreg.search.surrogate import Curves

_COST_POWER = 0.7
"""Below 1, since gains from many short looks overlap, and so do not add up as their costs do."""
_STAYS_AHEAD = 0.5
"""The chance that a trial which takes the lead keeps it. Finishing it now then saves running it again at the end."""
_HOPELESS = 0.2
"""A trial that is meant to finish stops if it promises less than this share of a new one's gain for its cost."""


def expected_gain(mean: np.ndarray, deviation: np.ndarray, bar: float) -> np.ndarray:
    """By how much a normal value is expected to fall below the bar, counting one above it as 0."""
    z = (bar - mean) / (deviation + 1e-12)
    return deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def gain_for_cost(gain: np.ndarray, cost: np.ndarray) -> np.ndarray:
    return gain / (cost + 1e-12) ** _COST_POWER


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What was expected of a trial before it began, and of the others that could run in its place."""

    curves: Curves
    mean: np.ndarray
    covariance: np.ndarray
    """Of its values at every check of `curves`, on whose scale the leader ends at 0."""
    costs: np.ndarray
    """Of running it as far as each check."""
    reserve: float
    """The cost of the most promising full run, for which there must be room if this trial is to stop."""
    full_gain: float
    """What that run is expected to gain on the leader."""
    bar: float
    """The best final value that is expected of any settings."""
    look_rate: float | None
    """The best `gain_for_cost` of a new short look. None if this trial is meant to finish."""


def should_stop(forecast: Forecast, curve: Sequence[float], left: float) -> bool:
    """Whether to stop a trial that has logged this curve, when so much of the budget is left."""
    if len(curve) not in forecast.curves.checks[:-1] or left < forecast.reserve:
        return False
    values = forecast.curves.scaled(curve)
    mean, moves = _given(forecast, values)
    costs = forecast.costs[len(values) :] - forecast.costs[len(values) - 1]
    gain = expected_gain(mean, moves[-1], 0.0)
    if forecast.look_rate is None:
        return bool(gain * forecast.reserve < _HOPELESS * forecast.full_gain * costs[-1])
    leaves_room = left - costs >= forecast.reserve
    spare_gain = forecast.look_rate * (left - forecast.reserve) ** _COST_POWER
    if not leaves_room[-1] and costs[-1] <= left and gain >= forecast.full_gain + spare_gain:
        return False  # it is the best use of the last full run
    # To learn is worth something only if it may change which settings seem best, whichever side of the bar they are.
    learning = expected_gain(np.abs(mean - forecast.bar), moves, 0.0)
    saved = _STAYS_AHEAD * forecast.costs[-1] * ndtr((forecast.bar - mean) / (moves[-1] + 1e-12))
    if saved >= costs[-1] and leaves_room[-1]:
        return False
    costs[-1] = max(0.0, costs[-1] - saved)
    return not (leaves_room & (gain_for_cost(learning, costs) >= forecast.look_rate)).any()


def _given(forecast: Forecast, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A trial's expected final value once it has shown these first ones, and how far each later check would move it."""
    seen, covariance = len(values), forecast.covariance
    weights = np.linalg.solve(covariance[:seen, :seen], covariance[:seen, seen:])
    later = covariance[seen:, seen:] - covariance[seen:, :seen] @ weights
    mean = forecast.mean[-1] + weights[:, -1] @ (values - forecast.mean[:seen])
    return mean, np.abs(later[-1]) / np.sqrt(np.maximum(np.diag(later), 1e-12))
