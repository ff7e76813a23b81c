"""A Gaussian process over settings and progress through a training. Arrays in, arrays out.

Two points are alike if their settings are near (a Matérn kernel, with a scale for each column) and their progress is
near (an exponential kernel). The second scale is how far early epochs can be trusted, and it is fitted with the rest.
Compare freeze-thaw Bayesian optimisation (Swersky et al., 2014).

It is written out in NumPy because scikit-learn's takes no priors on its scales, which a handful of trials needs, and
Optuna's is private and imports torch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_FIT_STEPS, _FIRST_STEP = 10, 0.25
_JITTER = 1e-8
_MEAN_DOUBT = 0.5
"""The prior variance of a factor on the prior mean."""
_MOST_DOUBTED = 0.1


class Points(NamedTuple):
    x: np.ndarray
    """The settings, of shape (points, columns)."""
    progress: np.ndarray
    """From 0 at a training's first point to 1 at its last."""
    trial: np.ndarray
    """Points with the same number lie on one curve, and share its luck."""
    expected: np.ndarray
    """The prior mean."""

    @property
    def doubted(self) -> np.ndarray:
        """The part of the prior mean that the data may show to be too strong, too weak or the wrong way round."""
        return _doubted(self.expected, self.progress)


class Scales(NamedTuple):
    """The kernel's parameters, all positive."""

    signal: float
    """How far settings move the final value."""
    luck: float
    """How far two runs with nearly the same settings end apart."""
    noise: float
    """Of a single point."""
    early_spread: float
    """How many times larger those three are at the first point."""
    drift: float
    """The first and the last point are correlated by exp(-drift)."""
    relevance: np.ndarray
    """One over the length scale of each column."""

    def logs(self) -> np.ndarray:
        return np.log(np.concatenate([self[:-1], self.relevance]))

    @classmethod
    def from_logs(cls, logs: np.ndarray) -> "Scales":
        signal, luck, noise, early_spread, drift = np.exp(logs[:5])
        return cls(signal, luck, noise, early_spread, drift, np.exp(logs[5:]))


@dataclass(frozen=True)
class Posterior:
    points: Points
    scales: Scales
    inverse: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, points: Points, values: np.ndarray, scales: Scales) -> "Posterior":
        inverse = np.linalg.inv(_Kernel(points, points, scales).total + np.diag(_noise(points.progress, scales)))
        return cls(points, scales, inverse, inverse @ (values - points.expected))

    def outlook(self, x: np.ndarray, progress: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For new trials: the mean at the last `progress`, and how far one look at each progress would move it.

        `expected` is their prior mean. It and the second result have the shape (len(progress), len(x)).
        """
        scales, known = self.scales, self.points
        alike = scales.signal**2 * (_matern(_distance(x, known.x, scales)) + 1)
        cross = _over_time(progress, known.progress, scales)[:, None] * alike
        doubted = _doubted(expected, progress[:, None])
        cross += _MEAN_DOUBT * doubted[..., None] * known.doubted
        explained, own = cross @ self.inverse, (2 * scales.signal**2 + scales.luck**2)
        over_time = own * _over_time(progress, progress, scales)
        with_last = over_time[:, -1:] + _MEAN_DOUBT * doubted * doubted[-1] - (explained * cross[-1]).sum(2)
        variance = (np.diag(over_time) + _noise(progress, scales))[:, None] + _MEAN_DOUBT * doubted**2
        variance -= (explained * cross).sum(2)
        return expected[-1] + cross[-1] @ self.weights, np.abs(with_last) / np.sqrt(np.maximum(variance, _JITTER))

    def joint(self, at: Points) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of what would be observed at the points."""
        cross = _Kernel(at, self.points, self.scales).total
        prior = _Kernel(at, at, self.scales).total + np.diag(_noise(at.progress, self.scales))
        return at.expected + cross @ self.weights, prior - cross @ self.inverse @ cross.T


def likeness(a: np.ndarray, b: np.ndarray, scales: Scales) -> np.ndarray:
    """From 0 to 1, for each pair of settings."""
    return _matern(_distance(a, b, scales))


def fit_scales(points: Points, values: np.ndarray, *, start: Scales, prior: Scales, doubt: Scales) -> Scales:
    """Move towards the most probable scales. Each has a log-normal prior, whose factor of one deviation is `doubt`.

    Rprop (Riedmiller and Braun, 1993) takes a fixed number of steps, so that the cost is known.
    """
    logs, centre, precision = start.logs(), prior.logs(), doubt.logs() ** -2
    step, last = np.full(len(logs), _FIRST_STEP), np.zeros(len(logs))
    for _ in range(_FIT_STEPS):
        slope = likelihood_slope(points, values, Scales.from_logs(logs)) - (logs - centre) * precision
        direction = np.sign(slope)
        step *= np.where(direction * last < 0, 0.5, 1.1)
        logs, last = logs + direction * np.minimum(step, np.abs(slope) / precision), direction
    # Curves with no noise would drive some scales without limit.
    return Scales.from_logs(np.clip(logs, centre - 3 * doubt.logs(), centre + 3 * doubt.logs()))


def likelihood_slope(points: Points, values: np.ndarray, scales: Scales) -> np.ndarray:
    """The gradient of the log marginal likelihood with respect to `scales.logs()`."""
    kernel, noise = _Kernel(points, points, scales), _noise(points.progress, scales)
    inverse = np.linalg.inv(kernel.total + np.diag(noise))
    weights = inverse @ (values - points.expected)
    by_entry = (np.outer(weights, weights) - inverse) / 2
    by_signal, by_luck, by_noise = by_entry * kernel.signal, by_entry * kernel.luck, np.diag(by_entry) * noise
    by_curves = by_signal + by_luck
    matern_slope = -5 / 3 * (1 + kernel.distance) * np.exp(-kernel.distance)
    by_distance = by_entry * kernel.over_time * scales.signal**2 * matern_slope
    x = points.x * scales.relevance
    return np.array(
        [
            2 * by_signal.sum(),
            2 * by_luck.sum(),
            2 * by_noise.sum(),
            2 * (by_curves.sum(1) + by_noise) @ (1 - points.progress),
            -scales.drift * (by_curves * np.abs(points.progress[:, None] - points.progress)).sum(),
            *2 * (by_distance.sum(1) @ x**2 - np.einsum("ij,ij->j", x, by_distance @ x)),
        ]
    )


class _Kernel:
    """The covariance between two sets of points, with the parts that its gradient needs."""

    def __init__(self, a: Points, b: Points, scales: Scales) -> None:
        self.distance, self.over_time = _distance(a.x, b.x, scales), _over_time(a.progress, b.progress, scales)
        # The added 1 is a level that all settings share.
        self.signal = self.over_time * scales.signal**2 * (_matern(self.distance) + 1)
        self.luck = self.over_time * scales.luck**2 * (a.trial[:, None] == b.trial)
        self.total = self.signal + self.luck + _MEAN_DOUBT * np.outer(a.doubted, b.doubted)


def _doubted(expected: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Limited, or else settings that are expected to be terrible would seem the most uncertain, and so worth trying."""
    return np.clip(expected, -_MOST_DOUBTED, _MOST_DOUBTED) * progress**2


def _distance(a: np.ndarray, b: np.ndarray, scales: Scales) -> np.ndarray:
    a, b = a * scales.relevance, b * scales.relevance
    return np.sqrt(5 * np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0))


def _matern(distance: np.ndarray) -> np.ndarray:
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def _over_time(a: np.ndarray, b: np.ndarray, scales: Scales) -> np.ndarray:
    spread = np.outer(scales.early_spread ** (1 - a), scales.early_spread ** (1 - b))
    return spread * np.exp(-scales.drift * np.abs(a[:, None] - b))


def _noise(progress: np.ndarray, scales: Scales) -> np.ndarray:
    return (scales.noise * scales.early_spread ** (1 - progress)) ** 2 + _JITTER
