"""A model of the trials so far, curves included, so that those that were stopped early teach too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter1d

from autoreg.search.gaussian_process import Points, Posterior, Scales, fit_scales
from autoreg.search.priors import Prior, Symptoms
from autoreg.search.schedule import best_of

MOST_POINTS = 160
"""The cost of a choice grows with the cube of this, and not with the number of trials."""
_EARLIEST = 0.03
"""The first point at which a trial is judged, as a share of a training."""
_CHECKS, _RECENT = 12, 3
_SOFTENING = 0.2
"""A log loss that is more than so far behind the leader's is pulled in, so that failures do not hide small gains."""
_FAILED = 2.0
"""How far behind a trial counts that has no finite loss."""
_DRIFT, _DRIFT_OVERFIT, _DRIFT_ANNEALED = 0.4, 1.5, 2.5
"""Early points say less where regularisation will decide, and next to nothing under a falling rate, where a high rate
or strong regularisation trails until the last third. The curves correct these."""
_TRUST_WEIGHT = 4
"""That expectation counts for so many finished trials."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A trial that has ended."""

    params: dict[str, Any]
    curve: Sequence[float]
    """Objectives, where lower is better. Empty if it failed."""
    finished: bool
    """Whether it ended by itself. Otherwise it was stopped, and might have gone lower."""
    seconds: float = 0.0

    value: float | None = None
    """What a finished trial scored, if that is not the best point of its curve."""

    @cached_property
    def best(self) -> float:
        return best_of(self.curve if self.value is None else [self.value])

    @property
    def end(self) -> float | None:
        """Its final objective, if that is known. A run with no finite one would get none later."""
        return self.best if self.finished or not math.isfinite(self.best) else None


class Curves:
    """Puts curves on one scale: the log of the objective so far over the leader's, at a few checks."""

    def __init__(self, trials: Sequence[Observation], length: int, earliest: float = 0.0) -> None:
        """`length` is the points in a full training. No check comes before the share `earliest`."""
        first = max(1, round(max(_EARLIEST, earliest) * length))
        early, late = np.geomspace(first, length, _CHECKS // 2), np.linspace(first, length, _CHECKS // 2 + 2)
        self.checks = np.unique(np.round([*early, *late]).astype(int))
        """How many points a trial has logged at each moment when it is judged. The last stands for its end."""
        self.progress = np.ones(1)
        if length > first:  # early on a curve changes with the log of time, and under a falling rate with time itself
            by_log = np.log(self.checks / first) / math.log(length / first)
            self.progress = (by_log + (self.checks - first) / (length - first)) / 2
        usable = [each for each in trials if math.isfinite(each.best)]
        self.keeps_best = all(each.best == best_of(each.curve) for each in usable)
        """False where a run is judged by its last point, so that a curve which has turned up again is bad news."""
        self.floor = floor_of([each.best for each in usable])
        self.leader = min(usable, key=lambda each: (not each.finished, each.best))
        reference = self._logs(self.leader.curve, self.leader.best)
        self._reference = np.fmin(reference, reference[np.isfinite(reference)].max())

    def scaled(self, curve: Sequence[float], end: float | None = None) -> np.ndarray:
        """A value for each check that the curve has reached, or for all if it has an `end`. The leader's are 0."""
        logs = self._logs(curve, end)
        behind = np.clip(logs - self._reference[: len(logs)], -_FAILED, _FAILED)
        return np.where(behind > 0, _SOFTENING * np.arcsinh(behind / _SOFTENING), behind)

    def _logs(self, curve: Sequence[float], end: float | None) -> np.ndarray:
        objectives = np.array([*curve] or [math.inf], float)
        so_far = np.where(np.isfinite(objectives), objectives, math.inf)
        if self.keeps_best:
            so_far = np.minimum.accumulate(so_far)
        else:  # the lowest of the last few, since a single point wavers
            so_far = minimum_filter1d(so_far, _RECENT, mode="nearest", origin=(_RECENT - 1) // 2)
        at_checks = so_far[np.minimum(self.checks, len(so_far)) - 1]
        at_checks[-1] = so_far[-1] if end is None else end
        return np.log(np.maximum(at_checks - self.floor, 1e-300))[(self.checks <= len(curve)) | (end is not None)]


def floor_of(objectives: Sequence[float]) -> float:
    """An objective that no trial can beat: 0 for a loss, -1 for a score such as accuracy, or else a guess."""
    low = min(objectives)
    return (
        0.0
        if low > 0
        else -1.0
        if -1 < low < 0
        else low - max(0.1 * abs(low), float(np.median(objectives)) - low, 1e-9)
    )


def prior_scales(prior: Prior) -> tuple[Scales, Scales]:
    """The most probable scales before any trial, and by what factor each is in doubt."""
    relevance, symptoms = prior.by_column("relevance"), prior.symptoms or Symptoms()
    drift = _DRIFT_ANNEALED if symptoms.annealed else _DRIFT + _DRIFT_OVERFIT * (symptoms.overfit or 0)
    return (
        Scales(signal=0.1, luck=0.02, noise=0.01, early_spread=1, drift=drift, relevance=relevance),
        Scales(signal=2, luck=2, noise=2, early_spread=1.5, drift=1.7, relevance=np.full(len(relevance), 1.6)),
    )


class Surrogate:
    def __init__(
        self, prior: Prior, trials: Sequence[Observation], x: np.ndarray, curves: Curves, scales: Scales, *, refit: bool
    ) -> None:
        """`x` has each trial's columns. At least one trial must have a finite objective."""
        self.prior, self.trials, self.curves = prior, trials, curves
        rows: list[tuple[int, int, float]] = []
        for number in _most_telling(trials):
            values = self.curves.scaled(trials[number].curve, trials[number].end)
            kept = sorted({0, len(values) // 4, len(values) // 2, len(values) - 1}) if len(values) else []
            rows += [(number, check, values[check]) for check in kept]
            if len(rows) >= MOST_POINTS:
                break
        numbers, checks, values = map(np.array, zip(*rows, strict=True))
        points = self._points(x[numbers], checks, numbers)
        if refit:
            centre, doubt = prior_scales(prior)
            scales = fit_scales(points, values, start=scales, prior=centre, doubt=doubt)
        self.posterior = Posterior.of(points, values, scales)

    def trust(self) -> np.ndarray:
        """For each check, how well the values there are correlated with the final ones, in the trials that finished.

        The fitted drift will not do for this, since smooth curves can still cross.
        """
        expected = np.exp(-prior_scales(self.prior)[0].drift * (1 - self.curves.progress))
        values = np.array([self.curves.scaled(each.curve, each.end) for each in self.trials if each.finished])
        if len(values) < 3:
            return expected
        values -= values.mean(0)
        sizes = np.linalg.norm(values, axis=0) + 1e-12
        seen = values.T @ values[:, -1] / (sizes * sizes[-1])
        return (_TRUST_WEIGHT * expected + (len(values) - 2) * seen) / (_TRUST_WEIGHT + len(values) - 2)

    def outlook(self, x: np.ndarray, checks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where new trials would end, and how far a look at each check would move that. The last must be the end."""
        progress = self.curves.progress[checks]
        return self.posterior.outlook(x, progress, self.prior.expected(x, progress[:, None]))

    def whole_curve(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of one new trial's values at every check."""
        count = len(self.curves.checks)
        return self.posterior.joint(self._points(np.tile(x, (count, 1)), np.arange(count), np.full(count, -1)))

    def _points(self, x: np.ndarray, checks: np.ndarray, numbers: np.ndarray) -> Points:
        progress = self.curves.progress[checks]
        return Points(x, progress, numbers, self.prior.expected(x, progress))


def _most_telling(trials: Sequence[Observation]) -> list[int]:
    """By turns the best and the latest, so that a long study keeps both what it has found and what it has ruled out."""
    best = sorted(range(len(trials)), key=lambda number: trials[number].best)
    return list(
        dict.fromkeys(number for pair in zip(best, reversed(range(len(trials))), strict=True) for number in pair)
    )
