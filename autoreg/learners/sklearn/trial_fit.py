"""Fit the estimator once on a few rows, to find mistakes before the first trial and to learn what it costs."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from autoreg.core.randomness import random_state
from autoreg.data.inputs import Rows, is_frame, is_sparse, take, thinned
from autoreg.learners.sklearn.boosters import count_name, patience_of, without_stopping
from autoreg.learners.sklearn.catboost import is_catboost, shorten
from autoreg.learners.sklearn.growth import growth_of
from autoreg.learners.sklearn.spaces import is_known
from autoreg.learners.sklearn.structure import THREADS, innermost, kind_of, named, take_apart, weight_argument
from autoreg.learners.sklearn.timing import Pace

PROBE_ROWS = 300
_ITERATIONS = 4
_MOST_CLASSES = 200
ROWS_OF_A_CLASS = 5
"""Enough for an estimator that cross-validates within its fit."""


@dataclass(frozen=True)
class TrialFit:
    rows: int
    fixed_seconds: float
    """Of the last step's fit, whatever its iterations."""
    iteration_seconds: float
    iterations: int
    """That the user's estimator makes. One without any counts as one."""
    head_seconds: float
    predicting_seconds: float
    n_features: int
    variance: float
    """Of all cells that the last step is given."""
    is_known: bool
    is_kernel: bool
    recalls_rows: bool
    """Whether predicting compares a row with the training rows."""
    draws: bool
    """Whether predicting draws from the global random generators."""

    def for_more_classes(self, times: float) -> "TrialFit":
        """A classifier's work on each row grows with the number of classes."""
        names = ("fixed_seconds", "iteration_seconds", "predicting_seconds")
        return replace(self, **{name: times * getattr(self, name) for name in names})

    def row_pace(self) -> Pace:
        """A cautious one: a kernel's fit is quadratic in the rows, and an unknown estimator's may be."""
        return Pace(self.rows, self.likely_seconds(self.rows), 1.3 if self.is_known and not self.is_kernel else 2.0)

    def iteration_pace(self, rows: int) -> Pace:
        """Also cautious: the time of a tree grows more slowly than the rows."""
        return Pace(1, (self.iteration_seconds + self.fixed_seconds / 50) * max(1.0, rows / self.rows))

    def seconds_to_repeat(self, rows: int) -> float:
        """What the same probe would take on so many rows."""
        return (self.head_seconds + 3 * self.fixed_seconds + 7 * self.iteration_seconds) * self._growth(rows)

    def seconds_per_row(self, rows: int) -> float:
        """To predict, once trained on so many."""
        times = (rows / self.rows) ** 0.75 if self.recalls_rows else self.iterations / _ITERATIONS
        return self.predicting_seconds / self.rows * max(1.0, times)

    def likely_seconds(self, rows: int) -> float:
        """Of the user's estimator on so many rows."""
        fit = self.fixed_seconds + self.iterations * self.iteration_seconds
        return self.head_seconds * max(1.0, rows / self.rows) + fit * self._growth(rows)

    def _growth(self, rows: int) -> float:
        """Much of a small fit's time does not depend on the rows."""
        times = max(1.0, rows / self.rows)
        return times**1.6 if self.is_kernel else times**0.4 + (times - 1) * min(1.0, self.rows / 8000)


def probe_rows(inputs: Any, rows: Rows, classes: np.ndarray | None = None, size: int = PROBE_ROWS) -> Rows:
    """A few of `rows` that show every class, and every column's empty or infinite cells wherever those are."""
    chosen = [thinned(rows, size), odd_rows(inputs)]
    if classes is not None:
        chosen.append(rows[pd.Series(classes[rows]).groupby(classes[rows]).cumcount().to_numpy() < ROWS_OF_A_CLASS])
    return np.unique(np.concatenate(chosen))


def rows_of_few_classes(inputs: Any, rows: Rows, classes: np.ndarray) -> Rows:
    """Where a few rows of every class would make a large fit, those of the commonest classes. Otherwise all."""
    counts = np.bincount(classes[rows])
    if np.count_nonzero(counts) <= _MOST_CLASSES:
        return rows
    commonest = np.argsort(-counts, kind="stable")[: PROBE_ROWS // ROWS_OF_A_CLASS]
    return rows[np.isin(classes[rows], np.r_[commonest, classes[odd_rows(inputs)]])]


def odd_rows(inputs: Any) -> Rows:
    """The first row with an empty cell and the first with an infinite one, for each column of a table."""
    if is_frame(inputs):
        masks = (
            mask
            for _, column in inputs.items()
            for mask in (column.isna(), *([column.abs() == np.inf] if column.dtype.kind == "f" else []))
        )
        return np.array([mask.argmax() for mask in masks if mask.any()], int)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind == "f":
        sums = inputs.reshape(len(inputs), -1).sum(1)
        return np.r_[np.flatnonzero(np.isnan(sums))[:1], np.flatnonzero(np.isinf(sums))[:1]]
    return np.zeros(0, int)


def try_fit(
    estimator: Any, x: Any, y: np.ndarray, weight: np.ndarray | None = None, *, timed: bool = False
) -> TrialFit:
    """Fit a copy briefly and predict with it. Whatever the estimator raises passes through.

    With `timed`, further fits tell the cost of an iteration from that of a call, and of a first call above all.
    """
    estimator = clone(estimator).set_params(**dict.fromkeys(named(estimator, *THREADS), 1))
    (head, last), core = take_apart(estimator), innermost(estimator)[1]
    growth = growth_of(core)
    own = growth.likely_count(core) if growth else shorten(core) if is_catboost(core) else 1
    if patience := patience_of(last):  # there are no rows to stop by, and its count may be far too high
        last.set_params(**without_stopping(last), **{count_name(last): patience})

    def fit(iterations: int) -> float:
        core.set_params(**({growth.count: iterations} if growth else {}))
        return _seconds(last.fit, features, y, **weight_argument(last, weight))

    with warnings.catch_warnings(action="ignore"):
        start = time.monotonic()
        features = head.fit_transform(x, y) if head else x
        head_seconds, fixed, each = time.monotonic() - start, 0.0, fit(1)
        if timed and growth:
            one, several = fit(1), fit(1 + _ITERATIONS)
            each = max(several - one, 0.1 * several) / _ITERATIONS
            fixed = max(0.0, one - each)
        before, predicting = random_state(), _seconds(last.predict, features)
        draws = random_state() != before
        if timed and hasattr(features, "shape"):
            one, predicting = _seconds(last.predict, take(features, np.arange(1))), _seconds(last.predict, features)
            predicting = max(predicting - one, 0.1 * predicting)
    return TrialFit(
        rows=len(y),
        fixed_seconds=fixed,
        iteration_seconds=each,
        iterations=own,
        head_seconds=head_seconds,
        predicting_seconds=predicting + head_seconds / 2,
        n_features=np.shape(features)[1] if np.ndim(features) == 2 else 1,
        variance=_variance(features),
        is_known=is_known(core),
        is_kernel=kind_of(core, ("BaseLibSVM", "KernelRidge")) is not None,
        recalls_rows=kind_of(core, ("BaseLibSVM", "KernelRidge", "KNeighborsMixin")) is not None,
        draws=draws,
    )


def _seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.monotonic()
    function(*args, **kwargs)
    return time.monotonic() - start


def _variance(features: Any) -> float:
    if is_sparse(features):
        return float(features.multiply(features).mean() - features.mean() ** 2) or 1.0
    cells = np.asarray(features.select_dtypes(["number", "bool"]).astype(float) if is_frame(features) else features)
    cells = cells[np.isfinite(cells)] if cells.dtype.kind in "biuf" else np.zeros(0)
    return (float(cells.var()) if cells.size else 0.0) or 1.0
