"""The problem's rows as an estimator takes them: some share of them, with the user's labels, through a pipeline."""

import copy
import math
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone

from autoreg.core.randomness import mix
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows, take
from autoreg.data.problem import Problem
from autoreg.learners.sklearn.structure import as_taken, needs_codes
from autoreg.learners.sklearn.trial_fit import ROWS_OF_A_CLASS

_LOSS_ROWS = 500
"""Of the training rows, for the training loss."""
_KEPT = 5


@dataclass(frozen=True)
class Prepared:
    """A fold as a pipeline's last step sees it."""

    head: Any
    """The steps before it, fitted. None if there are none."""
    x: Any
    y: np.ndarray
    weight: np.ndarray | None
    seen: list[int]
    """Which of the target's classes are in `y`."""
    scored_rows: Rows
    """The validation rows, and then some of the training rows."""
    scored_x: Any
    seconds: float


class Examples:
    def __init__(self, estimator: Any, problem: Problem) -> None:
        self.inputs, self.y, self.weight = as_taken(estimator, problem.inputs), problem.y, problem.weight
        self.target, self.as_codes = problem.target, needs_codes(estimator)
        self._kept: dict[str, Prepared] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def forget(self) -> None:
        self._kept.clear()

    def labels(self, rows: Rows) -> np.ndarray:
        """The user's own, wherever the estimator takes those."""
        target, y = self.target, self.y[rows]
        if target.kind != "classes" or target.classes is None:
            return y.astype(int) if target.kind == "multilabel" else y
        return np.unique(y, return_inverse=True)[1] if self.as_codes else target.classes[y]

    def validation(self, data: Prepared, rows: Rows) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """The validation `rows` as `fit` takes them. It would refuse a class that it has not seen."""
        known = np.flatnonzero(np.isin(self.y[rows], data.seen)) if data.seen else np.arange(len(rows))
        y = np.searchsorted(data.seen, self.y[rows[known]]) if data.seen and self.as_codes else self.labels(rows[known])
        return take(data.scored_x, known), y, self.weights(rows[known])

    def weights(self, rows: Rows) -> np.ndarray | None:
        return None if self.weight is None else self.weight[rows]

    def features(self, head: Any, rows: Rows) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return head.transform(take(self.inputs, rows)) if head else take(self.inputs, rows)

    def prepare(self, head: Any, fold: Fold, variant: str) -> Prepared:
        """Most trials differ in the last step alone. Those whose heads are the same `variant` share this work."""
        if head is None:
            return self._prepare(None, fold)
        key = f"{variant} {joblib.hash(tuple(fold))}"
        self._kept[key] = prepared = self._kept.pop(key, None) or self._prepare(clone(head), fold)
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]
        return replace(prepared, x=copy.deepcopy(prepared.x))  # the last step may work in place

    def share_of(self, rows: Rows, size: int) -> Rows:
        """So many of `rows`, in their order, with each class in proportion. Larger shares hold the smaller."""
        if size >= len(rows):
            return rows
        shuffled = np.argsort(mix(rows))
        if self.target.kind == "classes":
            labels = self.y[rows[shuffled]]
            rank = pd.Series(labels).groupby(labels).cumcount().to_numpy()
            place = np.where(rank < ROWS_OF_A_CLASS, rank - ROWS_OF_A_CLASS, rank / np.bincount(labels)[labels])
            shuffled = shuffled[np.argsort(place, kind="stable")]
        return rows[np.sort(shuffled[:size])]

    def _prepare(self, head: Any, fold: Fold) -> Prepared:
        start, train = time.monotonic(), fold.train
        x, y = take(self.inputs, train), self.labels(train)
        x = head.fit_transform(x, y) if head else x
        seen = np.unique(self.y[train]).tolist() if self.target.kind == "classes" else []
        scored = np.r_[fold.val, train[:: math.ceil(len(train) / _LOSS_ROWS)]]
        scored_x = self.features(head, scored)
        return Prepared(head, x, y, self.weights(train), seen, scored, scored_x, time.monotonic() - start)
