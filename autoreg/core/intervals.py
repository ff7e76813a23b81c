"""Intervals for any metric, by the grouped jackknife: leave out one block of rows at a time.

Rows that are not independent (duplicates, a group, neighbours in time) share a block, and two models are compared on
the same blocks, so a gain is paired.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from autoreg.core.estimate import UNKNOWN, Estimate
from autoreg.core.metrics import Metric
from autoreg.core.randomness import mix

LEVEL = 0.95


def blocks_of(units: np.ndarray, *, in_order: bool, most: int = 30) -> np.ndarray:
    """A block number for each row. Blocks in time are fewer and longer, to outlast the correlation between rows."""
    distinct, rank = np.unique(units if in_order else mix(units), return_inverse=True)
    if len(distinct) == 1:
        distinct = rank = np.arange(len(units))
    return rank * min(len(distinct), min(most, 10) if in_order else most) // len(distinct)


@dataclass(frozen=True)
class Scored:
    """A score on all the rows, and with each block left out."""

    metric: Metric
    value: float
    without: np.ndarray
    n_rows: float
    """As `Metric.rows_that_count` counts them."""

    @classmethod
    def of(
        cls,
        metric: Metric,
        y: np.ndarray,
        outputs: np.ndarray,
        blocks: np.ndarray,
        weight: np.ndarray | None = None,
        threshold: float | None = None,
    ) -> "Scored":
        def score(rows: np.ndarray | slice) -> float:
            return metric.score(y[rows], outputs[rows], None if weight is None else weight[rows], threshold)

        without = [score(np.flatnonzero(blocks != block)) for block in range(blocks.max() + 1) if len(y) > 1]
        return cls(metric, score(slice(None)), np.array(without), metric.rows_that_count(y))

    def estimate(self, level: float = LEVEL) -> Estimate:
        if math.isnan(self.value):
            return UNKNOWN
        value, margin = self.value, _margin(self.without, level)
        least, most = self.metric.bounds
        low, high = value - margin, value + margin
        if (least, most) == (0, math.inf) and value > 0:
            # Losses are skewed: a few bad rows that these rows lack would raise one far more than luck lowers it.
            stretch = math.exp(margin / value) if margin < 10 * value else math.inf
            low, high = value / stretch, value * stretch
        elif not least <= value <= most:  # a scorer's options can change its range
            least, most = -math.inf, math.inf
        elif (least, most) == (0, 1):
            # Near 0 or 1 the jackknife sees no spread, so cover Wilson's interval for a share of these rows too.
            z2 = float(stdtrit(1e9, (1 + level) / 2)) ** 2 / self.n_rows
            if value < 5 * z2 or 1 - value < 5 * z2:
                half = math.sqrt(z2 * value * (1 - value) + z2**2 / 4)
                low, high = min(low, (value + z2 / 2 - half) / (1 + z2)), max(high, (value + z2 / 2 + half) / (1 + z2))
        return Estimate(value, max(low, least), min(high, most), level)

    def gain_over(self, other: "Scored", level: float = LEVEL) -> Estimate:
        """Positive where this score is the better."""
        value = self.metric.sign * (other.value - self.value) + 0.0  # never -0
        margin = _margin(other.without - self.without, level)
        return Estimate(value, value - margin, value + margin, level)


def _margin(without: np.ndarray, level: float) -> float:
    without = without[np.isfinite(without)]
    if len(without) < 2:
        return math.inf
    return float(stdtrit(len(without) - 1, (1 + level) / 2) * math.sqrt((len(without) - 1) * without.var()))
