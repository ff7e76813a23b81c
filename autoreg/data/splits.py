"""Decide which rows train, which choose the settings and which give the score.

Each row has a place between 0 and 1, from a hash of its id, group or content. The lowest places are scored. That
share never grows with the data, and rows that must stay together take their highest place, so a row that once chose
settings never becomes a scoring row.
"""

from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.randomness import mix
from autoreg.data.folds import N_FOLDS, Fold, Split
from autoreg.data.gather import Gathered
from autoreg.data.inputs import Rows

TEST_SHARE = 0.15
MAX_HELD_OUT = 20_000
"""More held-out rows than this would cost time and tell little more."""
MIN_ROWS = 5
_MIN_DISTINCT = 30
"""With fewer distinct rows, repeats are the nature of the data, and keeping them together would leave no split."""


def split_rows(gathered: Gathered, gap: Any = 0) -> Split:
    train, val, test = (gathered.rows(part) for part in ("train", "val", "test"))
    if len(train) < MIN_ROWS:
        raise InputError(
            f"The data has {len(train)} row{'s' * (len(train) > 1)} (n_samples={len(train)}), but at least {MIN_ROWS} "
            "are needed to train, choose settings and score on different rows."
        )
    refit, given_val, given_test = np.r_[train, val], len(val) > 0, len(test) > 0
    if "time" in gathered.roles:
        cutter: _ByTime | _ByHash = _ByTime(gathered.roles["time"], gap)
    else:
        cutter = _ByHash(gathered)
    if given_test:
        train, val = cutter.apart(train, test), cutter.apart(val, test)
    elif given_val:
        val, test = cutter.cut(val, 0.5)
    else:
        train, test = cutter.cut(train, TEST_SHARE)
    train = cutter.apart(train, val)
    folds = (Fold(train, val),) if given_val else cutter.folds(train)
    how = "as given" if given_val and given_test else cutter.how
    if isinstance(cutter, _ByHash):
        return Split(folds, test, refit, cutter.units, how)
    skipped = int(cutter.units[test].min() - cutter.units[folds[0].val].max() - 1)
    return Split(folds, test, refit, cutter.units, how, in_order=True, gap_steps=max(0, skipped) if gap else 0)


class _ByHash:
    def __init__(self, gathered: Gathered) -> None:
        roles, content = gathered.roles, gathered.keys
        role = next((role for role in ("groups", "id") if role in roles), None)
        self.how = {"groups": "split by group", "id": "split by id", None: "split by content"}[role]
        if gathered.content is not None:  # the keys hold an id, so they serve as one
            content = gathered.content
            role, roles = role or "id", {"id": gathered.keys} | roles
        distinct, copies = np.unique(content, return_inverse=True)
        repeats = len(distinct) < min(_MIN_DISTINCT, len(content) / 2)
        if role is None:
            self.units = content + mix(_occurrence(copies)) - mix(np.zeros(1)) if repeats else content
        elif repeats or len(distinct) == len(content):
            self.units = roles[role]
        elif role == "id" and 2 * len(distinct) < len(np.unique(roles[role])):
            # The highest of many ids' places is never low, so nearly no row would be scored.
            self.units, self.how = _merged(content, roles[role]), "split by content"
        else:
            self.units = _merged(roles[role], content)
        self.place = self.units / 2.0**64

    def apart(self, rows: Rows, later: Rows) -> Rows:
        return rows

    def cut(self, rows: Rows, share: float) -> tuple[Rows, Rows]:
        """The rows that stay, and the scoring rows."""
        place = self.place[rows]
        scored = place <= max(min(share, MAX_HELD_OUT / len(rows)), place.min())
        if scored.all():
            scored = place == place.min()
        _need_rows(rows[~scored])
        return rows[~scored], rows[scored]

    def folds(self, rows: Rows) -> tuple[Fold, ...]:
        """Folds of nearly equal size. Rows may change fold as data grows, which does no harm: all choose settings."""
        place = self.place[rows]
        size = min(len(rows) / N_FOLDS, MAX_HELD_OUT)
        edges = np.sort(place)[np.ceil(size * np.arange(1, N_FOLDS + 1)).astype(int).clip(max=len(rows)) - 1]
        fold = np.searchsorted(edges, place)
        if (fold == fold[0]).all():  # one group holds most rows
            fold = (place > place.min()).astype(int)
        numbers = np.unique(fold)[: N_FOLDS if size < MAX_HELD_OUT else 1]
        _need_rows(rows[fold != numbers[0]])
        return tuple(Fold(rows[fold != k], rows[fold == k]) for k in numbers)


class _ByTime:
    def __init__(self, time: np.ndarray, gap: Any) -> None:
        self.units = np.unique(time, return_inverse=True)[1]
        self.how = "split in time order" + (f" with a gap of {gap}" if gap else "")
        in_steps = not gap or (isinstance(gap, Integral) and not isinstance(gap, np.timedelta64))
        self.clock: np.ndarray = self.units if in_steps else time
        self.gap: Any = (gap or 0) if in_steps else _duration(gap, time)
        if not self.gap >= 0 * self.gap:
            raise InputError(f"gap must not be negative, got {gap!r}.")

    def apart(self, rows: Rows, later: Rows) -> Rows:
        """`rows` without those that lie within the gap before a part that the user gave."""
        if not (self.gap and len(rows) and len(later)):
            return rows
        clock, start = self.clock[rows], self.clock[later].min()
        rows = rows[(clock < start - self.gap) | (clock > start)]
        _need_rows(rows)
        return rows

    def cut(self, rows: Rows, share: float) -> tuple[Rows, Rows]:
        earlier, later = self._latest(rows, min(share * len(rows), MAX_HELD_OUT))
        _need_rows(earlier)
        return earlier, later

    def folds(self, rows: Rows) -> tuple[Fold, ...]:
        """Each further fold validates on the block before, and trains on what came before that."""
        folds = [Fold(*self.cut(rows, 1 / (N_FOLDS + 1)))]
        while len(folds) < N_FOLDS:
            fold = Fold(*self._latest(folds[-1].train, len(folds[0].val)))
            if len(fold.train) < 0.4 * len(rows):
                break
            folds.append(fold)
        return tuple(folds)

    def _latest(self, rows: Rows, size: float) -> tuple[Rows, Rows]:
        rows = rows[np.argsort(self.clock[rows], kind="stable")]
        clock = self.clock[rows]
        start = clock[-min(len(rows), max(1, round(size)))]
        return rows[clock < start - self.gap], rows[clock >= start]


def _duration(gap: Any, time: np.ndarray) -> Any:
    """`gap` in the units of `time`."""
    import pandas as pd

    is_number = isinstance(gap, Real) and not isinstance(gap, np.timedelta64)
    if is_number and time.dtype.kind != "M":
        return float(gap)
    # pandas would take a bare number for nanoseconds.
    if time.dtype.kind == "M" and not is_number and not str(gap).isdigit():
        with suppress(ValueError, TypeError):
            return pd.Timedelta(gap).to_timedelta64()
    raise InputError(
        f'gap={gap!r} is not a whole number of time steps or, where time holds dates, a duration like "7D".'
    )


def _need_rows(rows: Rows) -> None:
    if len(rows) == 0:
        raise InputError(
            "No rows are left to train on after holding some out. The data needs at least three groups, ids or "
            "times in train (two in val), and a gap much shorter than its span."
        )


def _occurrence(codes: np.ndarray) -> np.ndarray:
    """For each entry, how many equal ones came before it."""
    order = np.argsort(codes, kind="stable")
    seen = np.empty(len(codes), np.uint64)
    seen[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return seen


def _merged(keys: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Join groups of equal `keys` that have a value of `shared` in common, unless that chains most rows into one."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    distinct, groups = np.unique(keys, return_inverse=True)
    copies = np.unique(shared, return_inverse=True)[1]
    nodes = len(distinct) + copies.max() + 1
    links = coo_array((np.ones(len(keys), bool), (groups, len(distinct) + copies)), shape=(nodes, nodes))
    total, component = connected_components(links, directed=False)
    joined = component[groups]
    if total < 3 or np.bincount(joined).max() > max(len(keys) / 3, np.bincount(groups).max()):
        return keys
    highest = np.zeros(total, np.uint64)
    np.maximum.at(highest, joined, keys)
    return highest[joined]


def with_every_class(split: Split, labels: np.ndarray, *, n_movable: int) -> Split:
    """Move some of the first `n_movable` rows into training where a class has none. Time order is never broken."""
    if split.in_order:
        return split

    def complete(kept: Rows, held: Rows) -> tuple[Rows, Rows]:
        present = np.bincount(labels[kept], minlength=labels.max() + 1) > 0
        for label in np.unique(labels[held][~present[labels[held]]]):
            candidates = held[(labels[held] == label) & (held < n_movable)]
            if (
                len(candidates)
                and not present[label]
                and not (moved := split.units[held] == split.units[candidates].max()).all()
            ):
                present[labels[held[moved]]] = True
                kept, held = np.r_[kept, held[moved]], held[~moved]
        return kept, held

    others = np.r_[split.train, split.val]
    grown, test = complete(others, split.test)
    folds = [Fold(*complete(np.r_[fold.train, grown[len(others) :]], fold.val)) for fold in split.folds]
    # A fold whose only validation rows are needed for training is better left out.
    known = [np.count_nonzero(np.bincount(labels[fold.train])) for fold in folds]
    return replace(split, folds=tuple(f for f, n in zip(folds, known, strict=True) if n == max(known)), test=test)
