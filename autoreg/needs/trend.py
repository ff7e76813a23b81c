"""Smooth the measured part of a learning curve: a power law whose slope may drift.

Everything here is on two logarithmic axes, so the unit of the errors drops out. `back` is the number of halvings from
the largest size, and a level is the logarithm of an error.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# The prior: how far the slope drifts in one halving, and how far one run strays at the largest size.
_DRIFT, _NOISE = (
    grid.reshape(-1, 1) ** 2 for grid in np.meshgrid(np.geomspace(0.002, 0.3, 9), np.geomspace(0.001, 1, 14))
)
_MOST_POINTS = 64


class Trend:
    """A Gaussian process through the mean error at each size, averaged over its drift and noise."""

    def __init__(self, sizes: Array, errors: Array) -> None:
        self.largest = float(sizes.max())
        # An error of zero has no logarithm: shift such a curve by the finest step that it shows.
        positive = errors[errors > 0]
        self.offset = 0.0 if errors.all() else float(positive.min() if positive.size else np.finfo(float).eps)

        back = np.log2(self.largest / sizes)
        # Near-equal sizes count as one point, which also bounds the cost of a densely measured curve.
        width = max(1 / 8, back.max() / _MOST_POINTS)
        _, self._point, self.runs = np.unique(np.round(back / width), return_inverse=True, return_counts=True)
        self.back = self.mean_by_point(back)
        self.levels = np.log(self.mean_by_point(errors) + self.offset)
        logs = np.log(errors + self.offset)
        self.squares = self.runs * self.mean_by_point((logs - self.mean_by_point(logs)[self._point]) ** 2)
        self.best_levels = np.full(len(self.back), np.inf)
        np.minimum.at(self.best_levels, self._point, logs)
        self._fit()

    def mean_by_point(self, values: Array) -> Array:
        """Average one value per run into one per point, largest size first."""
        return np.bincount(self._point, values) / self.runs

    def spread(self, weights: Array) -> float:
        """The standard deviation between runs of one size, pooled over points; zero if no size was repeated."""
        freedom = weights @ (self.runs - 1)
        return float(np.sqrt(weights @ self.squares / freedom)) if freedom else 0.0

    def at(self, back: Array) -> tuple[Array, Array]:
        """The smoothed level and its standard deviation."""
        links = _kernel(back[:, None], self.back) @ self._basis
        means = (self._gains * self._projected) @ links.T
        variances = _DRIFT * (_kernel(back, back) - self._gains @ (links**2).T)
        mean = self._posterior @ means
        return self.levels[0] + mean, np.sqrt(self._posterior @ (variances.clip(0) + (means - mean) ** 2))

    def _fit(self) -> None:
        noisiness = 2 ** (self.back.clip(max=12) / 2)  # runs on fewer rows differ more
        whiten = np.sqrt(self.runs / noisiness)
        # One eigendecomposition serves every pair of drift and noise.
        values, vectors = np.linalg.eigh(whiten[:, None] * _kernel(self.back[:, None], self.back) * whiten)
        self._basis = whiten[:, None] * vectors
        self._projected = (self.levels - self.levels[0]) @ self._basis
        variances = _DRIFT * values.clip(0) + _NOISE
        self._gains = _DRIFT / variances
        surprise = (self._projected**2 / variances + np.log(variances)).sum(axis=1)

        # Repeats tell the noise too, but only loosely: a run's luck often carries over from one size to the next.
        if freedom := (self.runs - 1).sum():
            seen = (self.squares / noisiness).sum() / freedom
            surprise += min(freedom, 4) * (seen / _NOISE + np.log(_NOISE)).ravel()
        posterior = np.exp((surprise.min() - surprise) / 2)
        self._posterior = posterior / posterior.sum()


def _kernel(a: Array, b: Array) -> Array:
    """A vague level and slope, plus integrated Brownian motion."""
    near, far = np.minimum(a, b), np.maximum(a, b)
    return 1000 + 50 * a * b + near**2 * (3 * far - near) / 6
