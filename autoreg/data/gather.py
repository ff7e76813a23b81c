"""Bring every form of `data` to one: inputs, labels and the columns that describe each row."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autoreg.data.hashing import row_keys, value_keys
from autoreg.data.inputs import as_array, as_inputs, count, each, is_frame, is_sparse, leaves
from autoreg.data.spec import Data
from autoreg.errors import InputError

PARTS = ("train", "val", "test")
_ROLES = ("id", "groups", "time", "weight")


@dataclass
class Gathered:
    """The rows of all parts, one part after another."""

    x: Any
    """A DataFrame, arrays (see `inputs`), or a `Stream`."""
    y: np.ndarray
    keys: np.ndarray
    """A hash of each row's inputs."""
    roles: dict[str, np.ndarray] = field(default_factory=dict)
    """Those of id, groups, time and weight that were given."""
    sizes: dict[str, int] = field(default_factory=dict)
    """How many rows each given part has."""
    places: np.ndarray | None = None
    """Where each row of `train` stands in the user's dataset, if they were not read in order."""
    batch_size: int | None = None
    notes: list[str] = field(default_factory=list)

    def rows(self, part: str) -> np.ndarray:
        start = sum(self.sizes.get(name, 0) for name in PARTS[: PARTS.index(part)])
        return np.arange(start, start + self.sizes.get(part, 0))


def gather(data: Data, *, deadline: float, own_step: bool, ignore_index: int) -> Gathered:
    """Read and check the parts. A Dataset is read no longer than `deadline`."""
    given = {name: part for name in PARTS if (part := getattr(data, name)) is not None}
    if "train" not in given:
        raise InputError("data is None. Pass (x, y), a Dataset, a DataLoader or an autoreg.Data.")
    if any(map(is_dataset, given.values())):
        gathered = _read_datasets(given, data, deadline, own_step, ignore_index)
    else:
        gathered = _join([_read(name, part, data) for name, part in given.items()])
    for role in _ROLES:
        if (value := getattr(data, role)) is not None and role not in gathered.roles:
            gathered.roles[role] = _beside(role, value, gathered)
    gathered.roles = {role: _checked(role, values) for role, values in gathered.roles.items()}
    return gathered


def _read_datasets(given: dict[str, Any], data: Data, deadline: float, own_step: bool, pad: int) -> Gathered:
    from autoreg.data import datasets

    tensors = {name: None if own_step else datasets.plain_tensors(part) for name, part in given.items()}
    if all(tensors.values()):
        gathered = _join([_read(name, part, data) for name, part in tensors.items()])
    else:
        scans = [datasets.scan(name, part, deadline=deadline, own_step=own_step) for name, part in given.items()]
        in_memory = all(scan.arrays is not None for scan in scans)
        gathered = Gathered(
            each(_stack, *(scan.arrays for scan in scans)) if in_memory else datasets.stream_of(scans),
            _labels(datasets.join_labels([batch for scan in scans for batch in scan.labels], pad)),
            np.concatenate([scan.keys for scan in scans]),
            sizes={name: len(scan.keys) for name, scan in zip(given, scans, strict=True)},
            notes=[scan.note for scan in scans if scan.note],
            places=getattr(scans[0].source, "index", None),
        )
        if scans[0].source.random and "val" not in given:
            gathered.notes.append(
                "The dataset has random transforms, so held-out rows were scored on one fixed draw of them. "
                "For a score on clean rows, pass Data(train, val=...)."
            )
    gathered.batch_size = datasets.batch_size_of(given)
    return gathered


def is_dataset(part: Any) -> bool:
    return any(base.__module__.startswith(("torch.utils.data", "datasets.")) for base in type(part).__mro__)


def _read(name: str, part: Any, data: Data) -> Gathered:
    if isinstance(part, str | os.PathLike):
        from autoreg.data.files import read_table

        x, y = read_table(os.fspath(part), text_columns=[c for c in (data.id, data.groups) if isinstance(c, str)]), None
    elif isinstance(part, tuple | list) and len(part) == 2:
        x, y = as_inputs(part[0]), part[1]
    elif hasattr(part, "shape") or isinstance(part, Mapping):
        x, y = as_inputs(part), None
    else:
        raise InputError(
            f"The {name} data is a {type(part).__name__}. Pass (x, y), a Dataset or DataLoader, "
            'or autoreg.Data(table, target="column") with a DataFrame or the path of a CSV or Parquet file.'
        )
    named: dict[str, Any] = {}
    if is_frame(x):
        x, named = _take_named_columns(x, data, with_target=y is None)
    if y is None:
        y = named.pop("target", None if name != "train" or _is_name(data.target) else data.target)
    if y is None:
        raise InputError(f'The {name} data has no target. Pass (x, y), or autoreg.Data(table, target="column").')
    y = _labels(y)
    if len(y) == 0 or count(x) == 0:
        raise InputError(f"The {name} data is empty: x has {count(x)} rows and y has {len(y)}. Pass some rows.")
    for array in leaves(x):
        if array.shape[0] != len(y):
            raise InputError(
                f"The {name} data's x has {array.shape[0]} rows but y has {len(y)}. Give them the same length."
            )
        if 0 in array.shape:
            raise InputError(f"The {name} data has no feature columns. Keep at least one beside the target.")
    return Gathered(x, y, row_keys(x), named, {name: len(y)})


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, list | tuple) and all(isinstance(v, str) for v in value))


def _take_named_columns(frame: Any, data: Data, *, with_target: bool) -> tuple[Any, dict[str, Any]]:
    """Split a table into its features and the columns that `data` names, which are never features."""
    from autoreg.data.files import as_times, find_column

    if frame.columns.has_duplicates:
        raise InputError(
            f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one."
        )
    named: dict[str, Any] = {}
    used = []
    if with_target and _is_name(data.target):
        wanted = data.target if isinstance(data.target, list | tuple) else [data.target]
        used = [find_column(frame, each, "target") for each in wanted]
        named["target"] = frame[used]
    for role in _ROLES:
        if isinstance(name := getattr(data, role), str | int):
            in_index = name not in frame.columns and name in frame.index.names
            column = frame.index.to_frame()[name] if in_index else frame[find_column(frame, name, role)]
            used += [] if in_index else [column.name]
            named[role] = as_times(column, str(name)) if role == "time" else column.to_numpy()
    return (frame.drop(columns=used) if used else frame), named


def _labels(y: Any) -> np.ndarray:
    """The target as an array, with no empty or infinite cell."""
    names = list(y.columns) if is_frame(y) else [getattr(y, "name", None)] if hasattr(y, "iloc") else []
    labels = as_array(y, "y")
    if is_sparse(labels):
        labels = labels.toarray()
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind == "O":
        import pandas as pd

        bad = pd.isna(labels)
        if not bad.any() and len({isinstance(label, str) for label in labels.flat}) > 1:
            raise InputError("The target mixes text with numbers. Give all of its labels one type.")
        if labels.size and not bad.any() and not isinstance(labels.flat[0], str):
            labels = as_array(labels.tolist(), "y")
    if labels.dtype.kind != "O":
        bad = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(labels.shape, bool)
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        name = names[place[1] if len(place) > 1 else 0] if names else None
        found = "infinite" if labels.dtype.kind == "f" and np.isinf(labels[place]) else "empty (NaN)"
        raise InputError(
            f"The target {'y' if name is None else repr(name)} is {found} at row {place[0]}, counting from 0 "
            f"({bad.sum():,} of {bad.size:,} cells). Drop those rows or fill in their targets."
        )
    return labels


def _join(parts: list[Gathered]) -> Gathered:
    first = parts[0]
    if len(parts) == 1:
        return first
    sizes = {name: size for part in parts for name, size in part.sizes.items()}
    try:
        if is_frame(first.x):
            import pandas as pd

            from autoreg.data.encoding import match_columns

            x = pd.concat([match_columns(part.x, list(first.x.columns)) for part in parts], ignore_index=True)
        else:
            x = each(_stack, *(part.x for part in parts))
        y = np.concatenate([part.y for part in parts])
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        shapes = ", ".join(
            f"{name} has x {each(lambda a: a.shape, part.x)} and y {part.y.shape}"
            for name, part in zip(sizes, parts, strict=True)
        )
        raise InputError(f"The parts of the data do not match: {shapes}. Give them the same form.") from error
    roles = {role: np.concatenate([part.roles[role] for part in parts]) for role in first.roles}
    return Gathered(x, y, row_keys(x), roles, sizes)


def _stack(*arrays: Any) -> Any:
    if is_sparse(arrays[0]):
        from scipy.sparse import vstack

        return vstack(arrays, format="csr")
    return np.concatenate(arrays)


def _beside(role: str, value: Any, gathered: Gathered) -> np.ndarray:
    """An array given beside the rows. If it covers `train` alone, the other parts get neutral values."""
    if isinstance(value, str):
        raise InputError(f"{role}={value!r} names a column, but the data is not a table. Pass an array of values.")
    values, total, train = as_array(value, role), len(gathered.y), gathered.sizes["train"]
    if gathered.places is not None and len(values) > gathered.places.max():
        values = values[gathered.places]
    if values.ndim != 1 or len(values) not in (train, total):
        raise InputError(f"{role} has shape {values.shape}, but the data has {train} rows. Give one value for each.")
    if role == "time":
        import pandas as pd

        from autoreg.data.files import as_times

        values = as_times(pd.Series(values), role)
    later = np.arange(1, total - len(values) + 1)
    if len(later) == 0:
        return values
    if role == "weight":
        return np.r_[values, np.ones(len(later))]
    if role == "time":
        return np.concatenate([values, values.max() + later])
    return np.concatenate([values.astype(object), [f"row {i} of val and test" for i in later]])


def _checked(role: str, values: np.ndarray) -> np.ndarray:
    if role == "time":
        return values
    import pandas as pd

    if role == "weight":
        weights = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(np.float64, na_value=np.nan)
        if (bad := ~np.isfinite(weights) | (weights < 0)).any():
            row = bad.argmax()
            raise InputError(f"weight is {values[row]} at row {row}. Weights must be finite and not negative.")
        if not weights.any():
            raise InputError("Every weight is zero. Give some rows a positive weight.")
        return weights / weights.mean()
    if (empty := pd.isna(values)).any():
        raise InputError(f"{role} is empty at row {empty.argmax()}, counting from 0. Fill it in or drop the row.")
    return value_keys(values)
