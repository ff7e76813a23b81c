"""Boosted trees as one more teacher for a network on a table.

Trees see what a network trained on few rows blurs: a cut-off in one column, or a long tail. They are never returned,
and they have a say only where the validation rows show that they improve the networks' blend.
"""

import math
import sys
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from autoreg.data.inputs import Rows
from autoreg.data.targets import Target
from autoreg.search.candidate import Candidate
from autoreg.workbench import Workbench

_SETTINGS = {
    "learning_rate": 0.12,
    "max_features": 0.3,
    "min_samples_leaf": 4,
    "l2_regularization": 1.0,
    "early_stopping": False,
    "warm_start": True,
}
_FIRST_ROUNDS, _ROUNDS = 10, (60, 120, 240, 480)
_SHARES = (0.0, 0.15, 0.3, 0.45, 0.6, 0.75)
_WORTHWHILE = 0.01
"""The share of the blend's loss that twice as many trees must remove."""
_FAVOUR = 0.02
"""The validation rows chose the networks and their epochs, and so flatter them by about this share of the loss."""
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


def are_worth_trying(bench: Workbench, seconds: float) -> bool:
    problem, target = bench.problem, bench.problem.target
    if not problem.is_matrix or problem.inputs.shape[1] > _MOST_COLUMNS:
        return False
    most = {"classes": _MOST_CLASSES, "regression": 1}.get(target.kind, 0)
    return target.n_outputs <= most and likely_seconds(bench) < seconds


def likely_seconds(bench: Workbench) -> float:
    """For one small fit on the training rows and one on all, as timed on one core."""
    (rows, columns), outputs = bench.problem.inputs.shape, bench.problem.target.n_outputs
    each_tree = 7e-4 + 1.3e-5 * columns + 1.2e-9 * rows * (columns + 30)
    importing = 0.0 if "sklearn.ensemble" in sys.modules else 0.3 if "sklearn" in sys.modules else 1.0
    return importing + 2 * (_ROUNDS[0] * (outputs if outputs > 2 else 1) * each_tree + 1e-7 * rows * columns)


def grow(bench: Workbench, networks: list[Candidate], seconds: float) -> Trees | None:
    """Trees fitted on all rows, or None if they add nothing to `networks` or the time is too short."""
    if not are_worth_trying(bench, seconds):
        return None
    problem, deadline = bench.problem, time.monotonic() + seconds
    by_fold = list(zip(*(each.runs for each in networks), strict=False))
    folds = [runs[0].fold for runs in by_fold]
    theirs = [np.mean([np.asarray(run.outputs) for run in runs], axis=0) for runs in by_fold]
    refits = len(problem.split.refit) / len(folds[0].train)

    def best_blend(ours: list[np.ndarray]) -> tuple[float, float]:
        """Its loss, and the trees' share, on the first folds."""
        rows = np.concatenate([fold.val for fold in folds[: len(ours)]])
        one, other = np.concatenate(ours), np.concatenate(theirs[: len(ours)])
        losses = [bench.judge.score(bench.judge.loss, rows, share * one + (1 - share) * other) for share in _SHARES]
        return min((loss * (1 - _FAVOUR * share), share) for loss, share in zip(losses, _SHARES, strict=True))

    trees = _new_trees(bench)
    each_round = _fit(bench, trees, folds[0].train, _FIRST_ROUNDS) / _FIRST_ROUNDS
    rounds, loss, spent, ours = 0, math.inf, each_round * _FIRST_ROUNDS, []
    for more in _ROUNDS:
        # The first rounds' time includes binning the columns, so it overstates the rest.
        if (more * (1 + refits) - trees.model.n_iter_) * each_round * (
            1 if rounds else 0.6
        ) > deadline - time.monotonic():
            break
        spent += _fit(bench, trees, folds[0].train, more)
        each_round, start = spent / more, time.monotonic()
        outputs = trees.outputs(problem.inputs[folds[0].val])
        asking = (time.monotonic() - start) / len(outputs)
        new_loss, share = best_blend([outputs])
        if new_loss > loss * (1 - _WORTHWHILE):
            break
        if not share and bench.judge.score(bench.judge.loss, folds[0].val, outputs) > _HOPELESS * new_loss:
            return None
        rounds, loss, ours, each_row = more, new_loss, [outputs], asking
        if not share:
            break
    for fold in folds[1:] if rounds else ():
        if sum(map(len, ours)) >= _ENOUGH_ROWS or rounds * each_round * (1 + refits) > deadline - time.monotonic():
            break
        _fit(bench, trees := _new_trees(bench), fold.train, rounds)
        ours.append(trees.outputs(problem.inputs[fold.val]))
    if not rounds or not (share := best_blend(ours)[1]) or rounds * each_round > 1.5 * (deadline - time.monotonic()):
        return None
    _fit(bench, trees := _new_trees(bench), problem.split.refit, rounds)
    return Trees(trees.model, problem.target, share, each_row)


def _new_trees(bench: Workbench) -> Trees:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    target = bench.problem.target
    make = HistGradientBoostingClassifier if target.is_classification else HistGradientBoostingRegressor
    return Trees(make(random_state=bench.options.seed % 2**32, **_SETTINGS), target)


def _fit(bench: Workbench, trees: Trees, rows: Rows, rounds: int) -> float:
    """Grow the trees to so many rounds in all. Returns the seconds taken."""
    problem, start = bench.problem, time.monotonic()
    with _on_one_core():
        trees.model.set_params(max_iter=rounds)
        trees.model.fit(problem.inputs[rows], problem.y[rows].ravel(), sample_weight=problem.weights(rows))
    return time.monotonic() - start


def _on_one_core() -> Any:
    """The other cores are refitting networks."""
    return _thread_pools().limit(limits=1, user_api="openmp")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
