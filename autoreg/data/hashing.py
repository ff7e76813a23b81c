"""A 64-bit key for each row, which depends on its content alone: not on its place, the seed or the other rows."""

import zlib
from typing import Any

import numpy as np

from autoreg.core.randomness import mix
from autoreg.data.inputs import count, is_frame, is_sparse, leaves

_CELLS_AT_ONCE = 1 << 18


def row_keys(inputs: Any) -> np.ndarray:
    """Equal rows get equal keys, whatever the width of their numbers or the order of a table's columns."""
    if is_frame(inputs):
        parts = ((zlib.crc32(str(name).strip().lower().encode()), column) for name, column in inputs.items())
        keys = (mix(value_keys(column) + np.uint64(salt)) for salt, column in parts)
    else:
        keys = (mix(_array_keys(array) + np.uint64(salt)) for salt, array in enumerate(leaves(inputs)))
    return sum(keys, np.zeros(count(inputs), np.uint64))


def value_keys(values: Any) -> np.ndarray:
    """Keys for one column. 7, 7.0 and "7" agree, since one new cell can change the type of a whole column."""
    import pandas as pd

    column = pd.Series(values, copy=False)
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan) + 0.0
        keys = np.where(np.isnan(numbers), np.nan, numbers).view(np.uint64)
        if column.dtype.kind in "iu" and not column.hasnans:  # long ids differ in digits that a float drops
            keys = np.where(np.abs(numbers) < 2**53, keys, column.to_numpy().astype(np.uint64))
        return mix(keys)
    if column.dtype.kind in "mM":
        return value_keys(column.to_numpy(f"{column.dtype.kind}8[us]").view(np.int64))
    try:
        codes, levels = pd.factorize(column)
    except TypeError:  # cells that hold lists or dicts
        codes, levels = pd.factorize(column.map(repr))
    levels = np.r_[np.asarray(levels, dtype=object), np.nan]  # an empty cell has the code -1
    numbers = pd.to_numeric(levels, errors="coerce").astype(np.float64)
    is_text = np.r_[~(np.abs(numbers[:-1]) < 2**53), False]
    keys = value_keys(numbers)
    keys[is_text] = pd.util.hash_array(np.array([str(level) for level in levels[is_text]], dtype=object))
    return keys[codes]


def _array_keys(array: Any) -> np.ndarray:
    if is_sparse(array):
        cells = mix(_words(array.data) ^ mix(array.indices))
        return np.diff(np.r_[np.uint64(0), np.cumsum(cells)][array.indptr])
    flat = array.reshape(len(array), -1)
    multipliers = mix(np.arange(flat.shape[1])) | np.uint64(1)
    if array.dtype.kind not in "biuf":
        return np.column_stack([value_keys(column) for column in flat.T]) @ multipliers
    step = max(1, _CELLS_AT_ONCE // max(1, flat.shape[1]))
    return np.concatenate([_words(flat[start : start + step]) @ multipliers for start in range(0, len(flat), step)])


def _words(numbers: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0. Single precision is all that a network sees.
    with np.errstate(over="ignore"):
        return np.add(numbers, 0, dtype=np.float32, order="C").view(np.uint32).astype(np.uint64)
