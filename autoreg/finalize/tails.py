"""Widen the interval of a regression's score for errors larger than any that the test rows hold.

With a heavy tail, a few rare rows make much of the loss, and the test rows usually lack them. Resampling those rows
cannot show that, but the other rows can. With a light tail the allowance is next to nothing.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from autoreg.core.estimate import Estimate
from autoreg.data.inputs import thinned

POWERS = {"root_mean_squared_error": 2, "mean_squared_error": 2, "r2": 2, "mean_absolute_error": 1}
"""The metrics that this applies to, and the power of the error that each averages."""
_HORIZON = 100
"""A tail is followed to values that come once in this many times the known rows, since its mean may be infinite."""
_CAUTION = 3
"""A sample that lacks the rare rows also understates its tail. This multiple was chosen with
`studies/benchmarks/tails.py`."""
_MOST_OUTPUTS = 16


@dataclass(frozen=True)
class Errors:
    """A model's errors on rows that it was not trained on. The first `n_test` are the test rows."""

    y: np.ndarray
    outputs: np.ndarray
    n_test: int


def allowing_for_tails(estimate: Estimate, metric: str, errors: Errors, all_y: np.ndarray) -> Estimate:
    """Move the interval's worse end. `metric` is a key of `POWERS`, and `all_y` holds the targets of every row."""
    y, outputs, all_y = (each.reshape(len(each), -1) for each in (errors.y, errors.outputs, all_y))
    columns = thinned(np.arange(y.shape[1]), _MOST_OUTPUTS)
    sizes, power = np.abs(y[:, columns] - outputs[:, columns]), POWERS[metric]
    seen = np.mean(sizes[: errors.n_test] ** power)
    if not (0 < seen < math.inf and np.isfinite(sizes).all() and math.isfinite(estimate.high - estimate.low)):
        return estimate
    unseen = [
        _unseen_loss(y[:, column], size, errors.n_test, all_y[:, column], power)
        for column, size in zip(columns, sizes.T, strict=True)
    ]
    share = _CAUTION * float(np.mean(unseen) / seen)

    def raised(loss: float, high: float) -> float:
        return loss + math.hypot(high - loss, share * loss)

    if metric == "r2":  # the rare rows would add to the target's variance too
        left = 1 - estimate.value
        return replace(estimate, low=min(estimate.low, 1 - raised(left, 1 - estimate.low) / (1 + share * left)))
    root = 2 if metric == "root_mean_squared_error" else 1
    return replace(estimate, high=raised(estimate.value**root, estimate.high**root) ** (1 / root))


def _unseen_loss(y: np.ndarray, sizes: np.ndarray, n_test: int, all_y: np.ndarray, power: int) -> float:
    """Judged from the held-out errors, and from the training targets as far as extreme targets are missed."""
    middle = np.median(all_y)
    deviations = np.abs(y - middle)
    extreme = np.argsort(deviations)[-max(3, len(y) // 100) :]
    further = deviations[extreme].mean() - deviations.mean()
    missed = np.clip((sizes[extreme].mean() - sizes.mean()) / further, 0, 1) if further > 0 else 0.0
    return max(
        _loss_beyond(sizes[:n_test].max(), sizes, power),
        _loss_beyond(missed * deviations[:n_test].max(), missed * np.abs(all_y - middle), power),
    )


def _loss_beyond(largest: float, sizes: np.ndarray, power: int) -> float:
    """What the mean of `sizes ** power` owes to values above `largest`: as known, or by a generalised Pareto tail."""
    count = min(int(3 * math.sqrt(len(sizes))), len(sizes) // 2)
    top = np.sort(np.partition(sizes, -count - 1)[-count - 1 :])
    known = np.maximum(top**power - largest**power, 0).sum() / len(sizes)
    excess = top[top > top[0]] - top[0]
    if (count := len(excess)) < 5:
        return float(known)
    # Probability-weighted moments (Hosking and Wallis, 1987), which are steady on few values.
    mean, weighted = excess.mean(), np.mean(excess * (1 - (np.arange(count) + 0.65) / count))
    scale = 2 * mean * weighted / (mean - 2 * weighted)
    shape = 2 - mean / (mean - 2 * weighted) + 1 / math.sqrt(count)  # one standard error towards a heavier tail
    shares = np.geomspace(count / len(sizes), 1 / (_HORIZON * len(sizes)), 100)
    tail = top[0] + scale * ((shares[0] / shares) ** shape - 1) / shape
    return float(max(known, -np.trapezoid(np.maximum(tail**power - largest**power, 0), shares)))
