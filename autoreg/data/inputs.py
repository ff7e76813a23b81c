"""A model's inputs: one array, or a tuple or mapping of arrays with a row each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoreg.core.errors import InputError

Rows = np.ndarray
"""Row numbers."""

ColumnType = str | list[Any]
"""How a table's column was kept: its categories, "text" for strings, or else the name of its type."""

MAX_DENSE_BYTES = 8 << 30


@dataclass(frozen=True)
class Selection:
    """Some rows of a `Stream`."""

    stream: Any
    rows: Rows


@dataclass(frozen=True)
class LoaderSettings:
    """How the user's training `DataLoader` batches its rows."""

    shuffle: bool
    drop_last: bool


def each(function: Callable[..., Any], inputs: Any, *others: Any) -> Any:
    """Apply `function` to every array in `inputs` (with its counterparts in `others`), keeping the structure."""
    if isinstance(inputs, Mapping):
        return {key: each(function, value, *(other[key] for other in others)) for key, value in inputs.items()}
    if isinstance(inputs, tuple):
        parts = [each(function, *values) for values in zip(inputs, *others, strict=True)]
        return inputs._make(parts) if hasattr(inputs, "_make") else tuple(parts)
    return function(inputs, *others)


def leaves(inputs: Any) -> list[Any]:
    found: list[Any] = []
    each(found.append, inputs)
    return found


def take(inputs: Any, rows: Rows | slice) -> Any:
    return each(lambda part: part.iloc[rows] if hasattr(part, "iloc") else part[rows], inputs)


def thinned(rows: Rows, most: float) -> Rows:
    """At most so many of the rows, evenly spread."""
    return rows[np.linspace(0, len(rows) - 1, int(min(len(rows), most)), dtype=int)]


def count(inputs: Any) -> int:
    return int(leaves(inputs)[0].shape[0])


def has_several_targets(part: Any) -> bool:
    """Whether this is (x, y) where y is a tuple or mapping of arrays, each with an entry for every row of x."""
    if not isinstance(part, tuple | list) or len(part) != 2 or not isinstance(part[1], tuple | Mapping):
        return False
    sizes = {getattr(array, "shape", ())[:1] for array in leaves(tuple(part))}
    return len(sizes) == 1 and sizes.isdisjoint({(), (len(part[1]),)}) and not is_frame(part[0])


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def as_array(value: Any, name: str = "x") -> Any:
    """A NumPy view of a tensor, Series or list. Sparse matrices stay sparse."""
    if is_sparse(value):
        return value.tocsr()
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim == 1 and len(array) and isinstance(array[0], np.ndarray | list):
            array = np.asarray(array.tolist())  # a Series with a vector in each cell
    except ValueError as error:
        lengths = [np.asarray(row, dtype=object).shape for row in value]
        row = next((i for i, shape in enumerate(lengths) if shape != lengths[0]), 0)
        raise InputError(
            f"{name} is ragged: row {row} has shape {lengths[row]} but row 0 has {lengths[0]}. "
            "Pad the rows to one length, or pass a DataLoader whose collate_fn pads them."
        ) from error
    if array.ndim == 0:
        raise InputError(f"{name} must hold one entry for each row, got {type(value).__name__} {value!r:.60}.")
    return array


def as_inputs(x: Any) -> Any:
    """Arrays in the structure given. A DataFrame stays one."""
    if hasattr(x, "to_pandas"):
        x = x.to_pandas()
    return x if is_frame(x) else each(as_array, x)


def densify(array: Any) -> np.ndarray:
    if not is_sparse(array):
        return array
    if 4 * array.shape[0] * array.shape[1] > MAX_DENSE_BYTES:
        raise InputError(
            f"The sparse x of shape {array.shape} would take over {MAX_DENSE_BYTES >> 30} GiB as a dense array. "
            "Keep fewer columns, or pass a Dataset that makes one row dense at a time."
        )
    return array.astype(np.float32).toarray()


def check_finite(inputs: Any, *, allow_nan: bool = False) -> None:
    """Refuse NaN and infinity, naming the first such cell."""
    for array in leaves(inputs):
        if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.size == 0:
            continue
        # The extremes show any NaN or infinity, without a mask as large as the data.
        if np.isfinite(array.min()) and np.isfinite(array.max()):
            continue
        bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
        if bad.any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            column = f", column {place[1]}" if array.ndim == 2 else ""
            if np.isnan(array[place]):
                found, remedy = "NaN", "Fill or drop those cells, or pass a DataFrame, whose empty cells are filled in."
            else:
                found, remedy = "an infinite value", "Replace those cells or drop their rows."
            raise InputError(f"x has {found} at row {place[0]}{column} ({bad.sum():,} such cells). {remedy}")
