"""Which rows train, validate and test. `splits` decides that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoreg.data.inputs import Rows

N_FOLDS = 5


class Fold(NamedTuple):
    train: Rows
    val: Rows


@dataclass(frozen=True)
class Split:
    folds: tuple[Fold, ...]
    """The first is the main one. The others serve cross-validation, and none holds a test row."""
    test: Rows
    refit: Rows
    """Every row that the returned model may learn from."""
    units: np.ndarray
    """Rows with the same value are not independent. With `in_order`, it is each row's rank in time."""
    how: str
    in_order: bool = False
    gap_steps: int = 0

    @property
    def train(self) -> Rows:
        return self.folds[0].train

    @property
    def val(self) -> Rows:
        return self.folds[0].val

    def __str__(self) -> str:
        return f"{len(self.train):,} train, {len(self.val):,} validation, {len(self.test):,} test rows, {self.how}"
