"""Copy the user's trainer, callbacks and loaders for one trial, without copying their data."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset

from autoreg.core.errors import InputError

T = TypeVar("T")
_DEEPEST = 6
_MOST_SCANNED = 64
"""A longer list or dict holds no loaders, and is copied unread."""


def copy_sharing_data(value: T, replaced: Iterable[tuple[Any, Any]] = ()) -> T:
    """A deep copy. In it, the first of each pair in `replaced` gives way to the second, wherever it is held."""
    memo = {id(old): new for old, new in replaced}
    _share_data(value, memo, _DEEPEST)
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise InputError(
            f"Each trial needs its own copy of your model, callbacks and loaders, but one cannot be copied "
            f"({type(error).__name__}: {error}). Make that attribute in a hook, or build them all in a function that "
            "calls autoreg.prepare and autoreg.log, and tune that function."
        ) from error


def _share_data(value: Any, memo: dict[int, Any], depth: int) -> None:
    if id(value) in memo or not depth or isinstance(value, nn.Module | type):
        return
    if isinstance(value, Dataset | np.ndarray) or hasattr(type(value), "iloc") or hasattr(type(value), "column_names"):
        memo[id(value)] = value
        return
    if isinstance(value, DataLoader):
        memo[id(value.dataset)] = value.dataset
        memo[id(value._iterator)] = None  # persistent workers belong to the user's own loader
    if isinstance(value, list | tuple | dict) and len(value) > _MOST_SCANNED:
        return
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    for part in parts.values() if isinstance(parts, Mapping) else parts:
        _share_data(part, memo, depth - 1)
