"""Intervals for a mean over seeds that share their scored rows: both the rows and the seeds could have been others."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from autoreg.core.estimate import Estimate
from autoreg.core.intervals import LEVEL, Scored


def mean_score(seeds: Sequence[Scored]) -> Estimate:
    values, without = np.array([each.value for each in seeds]), np.mean([each.without for each in seeds], axis=0)
    by_rows = replace(seeds[0], value=float(values.mean()), without=without).estimate()
    margin, (least, most) = _margin(values, without), seeds[0].metric.bounds
    low, high = min(by_rows.low, by_rows.value - margin), max(by_rows.high, by_rows.value + margin)
    return Estimate(by_rows.value, max(low, least), min(high, most), LEVEL)


def mean_gain(ours: Sequence[Scored], theirs: Sequence[Scored]) -> Estimate:
    """Positive where ours is the better."""
    pairs = list(zip(ours, theirs, strict=True))
    gains = np.array([one.gain_over(other).value for one, other in pairs])
    value = float(gains.mean())
    margin = _margin(gains, np.mean([other.without - one.without for one, other in pairs], axis=0))
    return Estimate(value, value - margin, value + margin, LEVEL)


def _margin(by_seed: np.ndarray, without: np.ndarray) -> float:
    """The jackknife's variance over rows plus the variance over seeds, with Satterthwaite's degrees of freedom."""
    without = without[np.isfinite(without)]
    if len(without) < 2:
        return math.inf
    parts = [((len(without) - 1) * without.var(), len(without) - 1)]
    if len(by_seed) > 1:
        parts.append((by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
    if not (variance := sum(part for part, _ in parts)):
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(stdtrit(freedom, (1 + LEVEL) / 2) * math.sqrt(variance))
