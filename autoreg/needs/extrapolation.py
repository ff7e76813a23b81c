"""From errors measured at a few sizes to the error at any size, and the rows that a goal needs."""

import math
import sys
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.needs.forecaster import AHEAD, QUANTILES, Forecaster, describe, load
from autoreg.needs.trend import Array, Trend

LEVEL = round(QUANTILES[0] - QUANTILES[-1], 2)
FEWEST_SIZES = 3
UNLIKELY_MULTIPLE = 100
"""A goal is unlikely if even this many times the rows leave it outside the interval."""
_NETWORK_LEAN = 0.27
"""Networks gain more from rows than the estimators whose curves the forecaster learned. From two doublings ahead, their
forecast is better by this share of the way to the interval's better edge. It evens the misses of the development set
in studies/benchmarks/data_needs_check.py."""

Verdict = Literal["reachable", "unlikely", "unknown"]


@dataclass(frozen=True, slots=True)
class RowsNeeded:
    """Whether more rows reach a goal, and how many in all."""

    verdict: Verdict
    rows: Estimate | None = None
    """Only when reachable: where the forecast crosses the goal. If it never does, the rows in the lucky case."""
    probability: float | None = None
    """The chance of meeting the goal with a hundred times the rows. None when unknown."""
    reason: str = ""
    """A sentence on why there is no figure, or on a chance below a half; otherwise empty."""


class LearningCurve:
    """Error against training rows. `extrapolate` makes one.

    It keeps that call's arguments under their own names, and the same arguments always give the same curve.
    `reason` says why `rows_for` can only answer "unknown", and is empty where it can do better.
    """

    def __init__(
        self,
        sizes: Array,
        errors: Array,
        train_errors: Array | None,
        chance: float | None,
        forecaster: Forecaster,
        standard_error: float = 0.0,
        network: bool = False,
    ) -> None:
        self.standard_error, self.network = standard_error, network
        self.sizes, self.errors, self.train_errors, self.chance = sizes, errors, train_errors, chance
        trend = Trend(sizes, errors)
        self.reason = _why_unknown(trend, chance)
        self._offset = trend.offset

        # Elsewhere a small gap to the training error means that little is left to gain. A network's is small only
        # because its training was stopped.
        falls, width = forecaster(describe(trend, None if network else train_errors))
        top = math.log2(trend.largest)
        back = np.linspace(top, 0, 200)
        smooth, doubt = trend.at(back)
        measured = smooth + np.outer([1, 0, -1], width * doubt)
        knots, levels = top + np.r_[-back[:-1], AHEAD], np.c_[measured[:, :-1], smooth[-1] - falls]
        if standard_error:
            shared = math.log1p(ndtri(QUANTILES[0]) * standard_error / math.exp(smooth[-1]))
            levels = levels[1] + np.array([[1], [0], [-1]]) * np.hypot(levels - levels[1], shared)
        if network:
            levels -= _NETWORK_LEAN * ((knots - top) / 2).clip(0, 1) * (levels[1] - levels[2])
        # Where the measurements disagree with "more rows never hurt", the larger sizes are believed.
        levels = np.maximum.accumulate(levels[:, ::-1], axis=1)[:, ::-1]
        self._log_sizes = np.union1d(knots, np.linspace(0, knots[-1], 4000))
        self._levels = np.array([np.interp(self._log_sizes, knots, row) for row in levels])

    def predict(self, n: float) -> Estimate:
        """The mean error of runs on `n` rows, with an 80% interval. None of the three figures rises with `n`."""
        log_size = math.log2(_number("n", n, least=1))
        levels = [np.interp(log_size, self._log_sizes, row) for row in self._levels]
        high, value, low = (np.exp(levels) - self._offset).clip(0).tolist()
        return Estimate(value, low, high, LEVEL)

    def rows_for(self, error: float) -> RowsNeeded:
        """The training rows, in all, at which the error falls to `error`; never below the smallest size measured."""
        goal = _number("error", error, least=0)
        if self.reason:
            return RowsNeeded("unknown", reason=self.reason)
        chances = self._chances_of_meeting(goal)
        probability = float(np.interp(math.log2(UNLIKELY_MULTIPLE * self.sizes.max()), self._log_sizes, chances))
        odds = f"even with {UNLIKELY_MULTIPLE} times the rows"
        if probability < QUANTILES[-1]:
            return RowsNeeded("unlikely", None, probability, f"The chance of meeting the goal is under 10%, {odds}.")
        # A goal that is never met has no number of rows, so the figures are for the case that it is met. But where the
        # forecast crosses the goal, that is the answer, and the least rows are where the interval's better edge does.
        levels = chances[-1] * np.array(QUANTILES)
        if chances[-1] >= QUANTILES[1]:
            levels = np.array([max(levels[0], QUANTILES[1]), *QUANTILES[1:]])
        high, value, low = (2 ** self._log_sizes[np.searchsorted(chances, levels)]).clip(self.sizes.min()).tolist()
        reason = f"The chance of meeting the goal is only {probability:.0%}, {odds}." if probability < 0.5 else ""
        return RowsNeeded("reachable", Estimate(value, low, high, LEVEL), probability, reason)

    def __repr__(self) -> str:
        largest = self.sizes.max()
        ahead = "; ".join(f"{self.predict(k * largest):.3g} at {k * largest:,.0f}" for k in (1, 2, 10))
        return f"<LearningCurve: error {ahead} rows>"

    def _chances_of_meeting(self, goal: float) -> Array:
        """At each size, the chance that the error is at most `goal`: half a normal on either side of the median."""
        high, median, low = self._levels
        gap = math.log(max(goal + self._offset, sys.float_info.min)) - median
        reach = np.where(gap > 0, high - median, median - low).clip(1e-9)
        return np.maximum.accumulate(ndtr(ndtri(QUANTILES[0]) * gap / reach))


def extrapolate(
    sizes: ArrayLike,
    errors: ArrayLike,
    train_errors: ArrayLike | None = None,
    *,
    chance: float | None = None,
    standard_error: float = 0.0,
    network: bool = False,
) -> LearningCurve:
    """Fit a learning curve to training runs, one entry per run. Sizes may repeat and come in any order.

    Args:
        sizes: The rows that each run trained on.
        errors: Each run's error on unseen rows, in any unit where lower is better and zero is perfect.
        train_errors: Each run's error on its own training rows. It sharpens the forecast.
        chance: The error of guessing. It only decides whether the curve is still at chance.
        standard_error: Of the error at the largest size, where all runs are scored on the same rows and so share
            their luck. It widens every interval.
        network: Whether the runs are a neural network's. It expects more from further rows, and ignores `train_errors`.

    >>> curve = extrapolate([100, 200, 400, 800, 1600], [0.40, 0.31, 0.25, 0.205, 0.175])
    >>> curve.predict(6400).value < 0.16
    True
    >>> curve.rows_for(0.15).verdict, curve.rows_for(0.01).verdict
    ('reachable', 'unlikely')
    """
    sizes = _runs("sizes", sizes, least=1)
    errors = _runs("errors", errors, least=0, count=len(sizes))
    if train_errors is not None:
        train_errors = _runs("train_errors", train_errors, least=0, count=len(sizes))
    if chance is not None:
        chance = _number("chance", chance, least=0)
    standard_error = _number("standard_error", standard_error, least=0)
    return LearningCurve(sizes, errors, train_errors, chance, load(), standard_error, network)


def _why_unknown(trend: Trend, chance: float | None) -> str:
    if len(trend.back) < FEWEST_SIZES:
        return f"Too few sizes were measured: it takes at least {FEWEST_SIZES} that clearly differ."
    smooth, doubt = trend.at(trend.back)
    above_last = smooth - smooth[0]
    noise = 2 * np.hypot(doubt, doubt[0]) + 0.01
    recent = trend.back <= max(3, trend.back[FEWEST_SIZES - 1])
    if (above_last < -noise)[recent].any():
        return "The error rises with more rows, so the curve cannot say how many are enough."
    last = math.exp(smooth[0]) - trend.offset
    if chance is not None and last * math.exp(doubt[0]) >= 0.98 * chance:
        return "The error is still no better than guessing, so the curve cannot say when learning will start."
    # Guessing among balanced classes errs on half the rows or more, and its log loss and 1 - AUC are no lower.
    if chance is None and last >= 0.45 and (above_last < noise).all():
        return "The error is high and has not fallen yet, so the model may still be guessing."
    return ""


def _runs(name: str, values: ArrayLike, *, least: float, count: int | None = None) -> Array:
    """A checked, read-only copy of one number per run."""
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a flat list of numbers, one per run ({error}).") from error
    if array.ndim != 1 or not array.size:
        raise InputError(f"{name} has shape {array.shape}. Pass a flat list with one number per run, at least one.")
    if count is not None and len(array) != count:
        raise InputError(
            f"{name} has length {len(array)}, but sizes has length {count}. "
            "Give one entry per run in each, repeating a size for each of its runs."
        )
    if (bad := np.flatnonzero(~np.isfinite(array))).size:
        raise InputError(f"{name} must be finite, but {name}[{bad[0]}] is {array[bad[0]]}. Leave out failed runs.")
    if (bad := np.flatnonzero(array < least)).size:
        remedy = "Give numbers of rows, not shares." if least else "Turn a negative score into a loss, zero at best."
        raise InputError(f"{name} must be at least {least}, but {name}[{bad[0]}] is {array[bad[0]]:g}. {remedy}")
    array.flags.writeable = False
    return array


def _number(name: str, value: float, *, least: float) -> float:
    try:
        if math.isfinite(value) and value >= least:
            return float(value)
    except TypeError:
        pass
    raise InputError(f"{name} must be one finite number, at least {least}; got {value!r}.")
