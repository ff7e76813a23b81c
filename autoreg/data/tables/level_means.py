"""Target encoding: a column of many levels becomes the mean target of each level (Micci-Barreca, 2001).

No row's own target is in its means. scikit-learn's `TargetEncoder` is not used because it takes one output only, gives
a column for every class however many there are, and trusts a level of one row fully.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autoreg.data.folds import N_FOLDS, Split
from autoreg.data.inputs import Rows

MAX_MEANS = 16
"""For each column. A target of more classes or outputs is projected onto so many random directions."""
_MAX_CLASSES = 100


@dataclass(frozen=True)
class Supervision:
    """What the encoding of a table may know beside its training rows' features."""

    split: Split
    labels: np.ndarray
    """Of every row, as the user gave them."""
    weight: np.ndarray | None = None
    task: str | None = None

    @cached_property
    def targets(self) -> np.ndarray:
        """The labels as at most `MAX_MEANS` columns of numbers, standardised on the training rows."""
        labels, rng = self.labels, np.random.default_rng(0)
        targets = np.zeros((len(labels), 0))
        if labels.dtype.kind in "biuf":
            targets = self._standardised(labels.reshape(len(labels), -1).astype(np.float64))
            if targets.shape[1] > MAX_MEANS:
                targets = targets @ rng.normal(size=(targets.shape[1], MAX_MEANS))
        if labels.ndim == 1 and (codes := self._classes()) is not None:
            n_classes, room = codes.max() + 1, MAX_MEANS - targets.shape[1]
            # The last class is whatever the others leave.
            few = n_classes - 1 <= room
            directions = np.eye(n_classes)[:, :-1] if few else rng.normal(size=(n_classes, room))
            targets = np.column_stack([targets, directions[codes]])
        return self._standardised(targets)

    def means(self, codes: np.ndarray, n_levels: int, rows: Rows) -> np.ndarray:
        """Each level's mean target in `rows`, of shape (levels + 1, targets). The last is for the code -1.

        A level of few rows is drawn towards the overall mean, as far as an analysis of variance says it should be.
        """
        rows = rows[codes[rows] >= 0]
        weight = np.ones(len(rows)) if self.weight is None else self.weight[rows]
        rows, weight = rows[weight > 0], weight[weight > 0]
        counts = np.bincount(codes[rows], weight, n_levels + 1)
        n_seen, means = np.count_nonzero(counts), np.zeros((n_levels + 1, self.targets.shape[1]))
        if n_seen == len(rows):  # Without a level that repeats, signal cannot be told from noise.
            return means
        for position, target in enumerate(self.targets[rows].T):
            sums = np.bincount(codes[rows], weight * target, n_levels + 1)
            explained = np.sum(sums[counts > 0] ** 2 / counts[counts > 0])
            within = max(np.sum(weight * target**2) - explained, 1e-9) / (len(rows) - n_seen)
            between = max(explained - n_seen * within, 1e-9) / counts.sum()
            means[:, position] = sums / (counts + within / between)
        return means

    def cross_fitting(self) -> Iterator[tuple[Rows, Rows]]:
        """Pairs of rows to take means from and rows to give them to. The latter cover the training rows once.

        Rows that a later fold validates on get their means from that fold's training rows, so that its score is fair.
        """
        split, rest = self.split, self.split.train
        for fold in split.folds[1:]:
            yield np.intersect1d(fold.train, split.train), np.intersect1d(fold.val, split.train)
            rest = np.setdiff1d(rest, fold.val)
        # Copies, groups and neighbours in time stay together.
        units, ranks = np.unique(split.units[rest], return_inverse=True)
        blocks = ranks * N_FOLDS // max(1, len(units))
        for block in np.unique(blocks):
            yield rest[blocks != block], rest[blocks == block]

    def _classes(self) -> np.ndarray | None:
        """Each row's class, unless the labels are surely a quantity, or two numbers, which one column tells apart."""
        import pandas as pd

        codes, classes = pd.factorize(self.labels, sort=True)
        if self.labels.dtype.kind not in "biuf":
            return codes
        if len(classes) <= 2 or self.task == "regression" or (classes % 1 != 0).any():
            return None
        is_numbered = classes[-1] - classes[0] + 1 == len(classes)
        return codes if self.task or is_numbered or len(classes) <= _MAX_CLASSES else None

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        train = values[self.split.train]
        spread = train.std(axis=0)
        return (values - train.mean(axis=0)) / np.where(spread > 0, spread, 1)
