"""Call the user's collate_fn, and find out in which order it put the rows. Many sort them by length."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.data import default_collate

from autoreg.core.randomness import private_randomness
from autoreg.data.inputs import as_array

_ROWS_TO_TRUST = 256
"""A collate_fn that has kept so many rows in order is no longer checked."""
_COMPARED_VALUES = 4096


@dataclass
class RowFinder:
    """Finds the item that each row of a batch came from."""

    collate: Callable[[list[Any]], Any]
    reorders: bool = False
    checked: int = 0
    known: dict[Hashable, np.ndarray] = field(default_factory=dict, repr=False)

    def order(self, items: list[Any], batch: Any, key: Hashable = None) -> np.ndarray:
        """For each row of `batch`, its place in `items`. A batch that will be made again may be given a `key`."""
        trusted = self.collate is default_collate or (self.checked >= _ROWS_TO_TRUST and not self.reorders)
        if trusted or len(items) == 1:
            return np.arange(len(items))
        if key in self.known:
            return self.known[key]
        with private_randomness(0):
            order = _matched(self.collate, items, batch)
        self.checked += len(items)
        self.reorders |= bool((order != np.arange(len(items))).any())
        if key is not None:
            self.known[key] = order
        return order


def _matched(collate: Callable[[list[Any]], Any], items: list[Any], batch: Any) -> np.ndarray:
    """Collate each item without the others, and look for the row that holds the same values, apart from padding."""
    count, as_given = len(items), np.arange(len(items))
    try:
        # Each goes in twice, since a collate_fn may squeeze a batch of one.
        pairs = [_parts(collate([item, item])) for item in items]
    except Exception:  # it uses its items up, or needs a full batch
        return as_given
    compared = []
    for path, part in _parts(batch).items():
        alone = [pair[path] for pair in pairs if path in pair]
        axis = _row_axis(part, alone, count) if len(alone) == count else None
        # A part that differs between the twins is random, or numbers the rows.
        if axis is not None and all(np.array_equal(pair.take(0, axis), pair.take(1, axis)) for pair in alone):
            compared.append((np.moveaxis(part, axis, 0), [pair.take(0, axis) for pair in alone]))
    if all(_holds(rows[i : i + 1], own[i])[0] for rows, own in compared for i in range(count)):
        return as_given

    from scipy.optimize import linear_sum_assignment

    votes = np.eye(count) / (2 * count)  # a tie keeps the order
    for rows, own in compared:
        matches = np.column_stack([_holds(rows, each) for each in own])
        # A part that depends on the other rows matches some by chance but not all.
        if matches[linear_sum_assignment(matches, maximize=True)].all():
            votes += matches
    return linear_sum_assignment(votes, maximize=True)[1]


def _parts(batch: Any) -> dict[tuple[Any, ...], np.ndarray]:
    """Every array in a batch, by its path. A list may be several parts or hold the rows, so it is given both ways."""
    if isinstance(batch, PackedSequence):
        batch = pad_packed_sequence(batch, batch_first=True)
    if torch.is_tensor(batch) or isinstance(batch, np.ndarray):
        return {(): as_array(batch.to_dense() if torch.is_tensor(batch) else batch)} if batch.ndim else {}
    if isinstance(batch, tuple | list):
        entries, found = dict(enumerate(batch)), {(): np.array([_fingerprint(entry) for entry in batch])}
    else:
        entries, found = dict(batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})), {}
    return found | {(key, *path): part for key, entry in entries.items() for path, part in _parts(entry).items()}


def _fingerprint(entry: Any) -> int:
    if torch.is_tensor(entry):
        return hash(tuple(entry.to_dense().flatten()[:64].tolist()))
    return hash(entry) if isinstance(entry, str | int | float) else 0


def _row_axis(part: np.ndarray, pairs: list[np.ndarray], count: int) -> int | None:
    """The first axis, or the second where time comes first."""
    for axis in range(min(2, part.ndim)):
        if part.shape[axis] == count and all(pair.ndim == part.ndim and pair.shape[axis] == 2 for pair in pairs):
            return axis
    return None


def _holds(rows: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Which of the rows start or end with these values."""
    own = np.asarray(own)
    if any(size > room for size, room in zip(own.shape, rows.shape[1:], strict=True)):
        return np.zeros(len(rows), bool)
    stride = 1 + int((own.size // _COMPARED_VALUES) ** (1 / max(1, own.ndim)))
    starts = tuple(slice(0, size, stride) for size in own.shape)
    ends = tuple(slice(room - size, room, stride) for size, room in zip(own.shape, rows.shape[1:], strict=True))
    at_start, at_end = ((rows[:, *place] == own[starts]).reshape(len(rows), -1).all(1) for place in (starts, ends))
    return at_start | at_end
