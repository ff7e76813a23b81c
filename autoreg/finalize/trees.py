"""Boosted trees as one more teacher for a network on a table.

Trees see what a network trained on few rows blurs: a cut-off in one column, or a long tail. They are never returned,
and they have a say only where the validation rows show that they improve the networks' blend.
"""

import math
import sys
import time
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from autoreg.core.target import Target
from autoreg.data.inputs import Rows
from autoreg.search.candidate import Candidate
from autoreg.training.context import Context


class Size(NamedTuple):
    rounds: tuple[int, ...]
    """To try in turn, while more pay."""
    leaves: int
    rate: float


_SIZES = (Size((60, 120, 240, 480), 31, 0.12), Size((25,), 14, 0.27))
"""The first that there is time for."""
_SETTINGS = {"max_features": 0.3, "min_samples_leaf": 4, "l2_regularization": 1.0, "early_stopping": False}
_SHARES = (0.0, 0.15, 0.3, 0.45, 0.6, 0.75)
_WORTHWHILE = 0.01
"""The share of the blend's loss that twice as many trees must remove."""
_FAVOUR = 0.02
"""The validation rows chose the networks and their epochs, and so flatter them by about this share of the loss."""
_BINS = 255
_HOPELESS = 1.3
_ENOUGH_ROWS = 1000
_MOST_COLUMNS, _MOST_CLASSES = 500, 10
"""Each class has trees of its own, and wider tables are mostly pixels or embeddings, on which trees are weak."""


@dataclass(frozen=True)
class Trees:
    model: Any
    target: Target
    share: float = 1.0
    """Of the blend with the networks."""
    seconds_per_row: float = 0.0

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        with _on_one_core():
            if not self.target.is_classification:
                return self.model.predict(inputs).reshape(-1, *self.target.shape)
            probabilities = np.zeros((len(inputs), self.target.n_outputs))
            probabilities[:, self.model.classes_] = self.model.predict_proba(inputs)[:, : len(self.model.classes_)]
            return probabilities


def size_for(context: Context, seconds: float) -> Size | None:
    """None where trees do not suit the problem, or there is no time for any."""
    problem, target = context.problem, context.problem.target
    most_outputs = {"classes": _MOST_CLASSES, "regression": 1}.get(target.kind, 0)
    if not problem.is_matrix or problem.inputs.shape[1] > _MOST_COLUMNS or target.n_outputs > most_outputs:
        return None
    return next((size for size in _SIZES if likely_seconds(context, size) < seconds), None)


def likely_seconds(context: Context, size: Size) -> float:
    """For the fewest rounds, once on the training rows and once on all. The factors were timed on one core."""
    (rows, columns), outputs = context.problem.inputs.shape, context.problem.target.n_outputs
    each_tree = size.leaves * (2.3e-5 + 4e-7 * columns) + 1.2e-9 * rows * (columns + 30)
    importing = 0.0 if "sklearn.ensemble" in sys.modules else 0.3 if "sklearn" in sys.modules else 1.0
    binning = 4e-3 + 6e-8 * rows * columns
    return importing + 2 * (size.rounds[0] * (outputs if outputs > 2 else 1) * each_tree + binning)


def grow(context: Context, networks: list[Candidate], size: Size, deadline: float) -> Trees | None:
    """Trees fitted on all rows, or None if they add nothing to `networks`."""
    if likely_seconds(context, size) > deadline - time.monotonic():
        return None
    problem, by_fold = context.problem, list(zip(*(each.runs for each in networks), strict=False))
    folds = [runs[0].spec.fold for runs in by_fold]
    theirs = [np.mean([np.asarray(run.outputs) for run in runs], axis=0) for runs in by_fold]

    def losses(ours: list[np.ndarray], shares: tuple[float, ...] = _SHARES) -> np.ndarray:
        """Of the blend on the first folds, for each share of the trees."""
        rows = np.concatenate([fold.val for fold in folds[: len(ours)]])
        one, other = np.concatenate(ours), np.concatenate(theirs[: len(ours)])
        found = [
            context.evaluator.score(context.evaluator.loss, rows, share * one + (1 - share) * other) for share in shares
        ]
        return found * (1 - _FAVOUR * np.array(shares))

    def has_time(fits: float) -> bool:
        return fits * fitting < deadline - time.monotonic()

    trees, last_fit = _new_trees(context, size), len(problem.split.refit) / len(folds[0].train)
    rounds, best, fitting, each_row, ours = 0, math.inf, 0.0, 0.0, []
    for more in size.rounds:
        if rounds and not has_time(1 + 2 * last_fit):
            break
        seconds, start = _fit(context, trees, folds[0].train, more), time.monotonic()
        outputs = trees.outputs(problem.inputs[folds[0].val])
        asking, found = (time.monotonic() - start) / len(outputs), losses([outputs])
        if not found.min() < best * (1 - _WORTHWHILE):
            break
        rounds, best, fitting, each_row, ours = more, found.min(), fitting + seconds, asking, [outputs]
        if found.argmin() == 0:
            break
    if not ours or (losses(ours).argmin() == 0 and losses(ours, (1.0,))[0] > _HOPELESS * best):
        return None
    for fold in folds[1:]:
        if sum(map(len, ours)) < _ENOUGH_ROWS and has_time(1 + last_fit):
            _fit(context, trees := _new_trees(context, size), fold.train, rounds)
            ours.append(trees.outputs(problem.inputs[fold.val]))
    if not (share := _SHARES[losses(ours).argmin()]):
        return None
    if has_time(0.7 * last_fit):
        _fit(context, trees := _new_trees(context, size), problem.split.refit, rounds)
    return replace(trees, share=share, seconds_per_row=each_row)


def _new_trees(context: Context, size: Size) -> Trees:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    target, seed = context.problem.target, context.options.seed % 2**32
    make = HistGradientBoostingClassifier if target.is_classification else HistGradientBoostingRegressor
    model = make(learning_rate=size.rate, max_leaf_nodes=size.leaves, warm_start=True, random_state=seed, **_SETTINGS)
    return Trees(model, target)


def _fit(context: Context, trees: Trees, rows: Rows, rounds: int) -> float:
    """Grow the trees to so many rounds in all. Returns the seconds taken."""
    problem, start = context.problem, time.monotonic()
    with _on_one_core():
        trees.model.set_params(max_iter=rounds)
        inputs = problem.inputs[rows] if problem.weight is None else _coarse(problem.inputs[rows])
        trees.model.fit(inputs, problem.y[rows].ravel(), sample_weight=problem.weights(rows))
    return time.monotonic() - start


def _coarse(inputs: np.ndarray) -> np.ndarray:
    """Each column moved to the nearest of its quantiles. scikit-learn takes a hundred times as long over weighted ones,
    and needs none where a column has so few values."""
    levels = np.sort(inputs, axis=0)[np.linspace(0, len(inputs) - 1, _BINS).astype(int)].T
    nearest = (
        own[np.searchsorted((own[:-1] + own[1:]) / 2, x)]
        for own, x in zip(map(np.unique, levels), inputs.T, strict=True)
    )
    return np.column_stack(list(nearest))


def _on_one_core() -> Any:
    """The other cores are refitting networks."""
    return _thread_pools().limit(limits=1, user_api="openmp")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
