"""Bring every form of `data` to one: inputs, labels and the columns that describe each row."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError
from autoreg.data.hashing import row_keys, value_keys
from autoreg.data.inputs import (
    LoaderSettings,
    as_array,
    as_inputs,
    count,
    each,
    has_several_targets,
    is_frame,
    is_sparse,
    leaves,
    take,
)
from autoreg.data.labels import unify_labels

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
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The table's columns that serve as the target and in each role."""
    places: np.ndarray | None = None
    """Where each row of `train` stands in the user's dataset, if they were read out of order or some were left out."""
    batch_size: int | None = None
    loader: LoaderSettings | None = None
    content: np.ndarray | None = None
    """As `keys`, but without the columns that only number a table's rows, if it has such."""
    excerpt: np.ndarray | None = None
    """Some values of a `Stream`'s first rows, in which to look for near-copies."""
    notes: list[str] = field(default_factory=list)

    def rows(self, part: str) -> np.ndarray:
        start = sum(self.sizes.get(name, 0) for name in PARTS[: PARTS.index(part)])
        return np.arange(start, start + self.sizes.get(part, 0))


def gather(data: Data, *, deadline: float, own_step: bool, ignore_index: int) -> Gathered:
    """Read and check the parts. A Dataset is read no longer than `deadline`."""
    given = {name: part for name in PARTS if (part := getattr(data, name)) is not None}
    if "train" not in given:
        raise InputError("data is None. Pass (x, y), a Dataset, a DataLoader or an autoreg.Data.")
    if any(is_dataset(part) or has_several_targets(part) for part in given.values()):
        gathered = _read_datasets(given, data, deadline, own_step, ignore_index)
    else:
        gathered = _join([_read(name, part, data) for name, part in given.items()])
    for role in _ROLES:
        if (value := data.role(role)) is not None and role not in gathered.roles:
            gathered.roles[role] = _beside(role, value, gathered)
    gathered.roles = {role: _checked(role, values) for role, values in gathered.roles.items()}
    if "weight" in gathered.roles and not gathered.roles["weight"].all():
        gathered = _without_zero_weights(gathered)
    gathered.y, notes = unify_labels(gathered.y, gathered.sizes["train"])
    gathered.notes += notes
    return gathered


def _without_zero_weights(gathered: Gathered) -> Gathered:
    """Weighting the loss is not enough: such rows would still shape batches, norms, bins, encoders and classes."""
    counts = gathered.roles["weight"] > 0
    kept = {part: np.flatnonzero(counts[gathered.rows(part)]) for part in gathered.sizes}
    for part, own in kept.items():
        if not len(own):
            raise InputError(f"The {part} rows all have weight zero. Give some of them a positive weight.")
    rows = np.flatnonzero(counts)
    if (gathered.y[rows] == gathered.y[rows[0]]).all() and not (gathered.y == gathered.y[0]).all():
        raise InputError("The rows of positive weight hold only one class or value. Give other rows a weight too.")
    return replace(
        gathered,
        x=gathered.x.only(list(kept.values())) if hasattr(gathered.x, "sources") else take(gathered.x, rows),
        y=gathered.y[rows],
        keys=gathered.keys[rows],
        roles={role: values[rows] for role, values in gathered.roles.items()},
        sizes={part: len(own) for part, own in kept.items()},
        places=kept["train"] if gathered.places is None else gathered.places[kept["train"]],
        excerpt=None if gathered.excerpt is None else gathered.excerpt[rows[rows < len(gathered.excerpt)]],
    )


def _read_datasets(given: dict[str, Any], data: Data, deadline: float, own_step: bool, pad: int) -> Gathered:
    from autoreg.data import datasets, streams

    tensors = {name: None if own_step else datasets.plain_tensors(part) for name, part in given.items()}
    if all(tensors.values()):
        gathered = _join([_read(name, part, data) for name, part in tensors.items()])
    else:
        scans = [datasets.scan(name, part, deadline=deadline, own_step=own_step) for name, part in given.items()]
        stream = streams.Stream(tuple(scan.source for scan in scans), tuple(len(scan.keys) for scan in scans))
        in_memory = all(scan.arrays is not None for scan in scans)
        gathered = Gathered(
            each(_stack, *(scan.arrays for scan in scans)) if in_memory else stream,
            _labels(datasets.join_labels([batch for scan in scans for batch in scan.labels], pad)),
            np.concatenate([scan.keys for scan in scans]),
            sizes={name: len(scan.keys) for name, scan in zip(given, scans, strict=True)},
            notes=[scan.note for scan in scans if scan.note],
            places=getattr(scans[0].source, "index", None),
            excerpt=scans[0].excerpt,
        )
        if scans[0].source.random and "val" not in given:
            gathered.notes.append(
                "The dataset has random transforms, so held-out rows were scored on one fixed draw of them. "
                "For a score on clean rows, pass Data(train, val=...)."
            )
    gathered.loader = datasets.loader_settings_of(given["train"])
    gathered.batch_size = given["train"].batch_size if gathered.loader else None
    return gathered


def is_dataset(part: Any) -> bool:
    return any(base.__module__.startswith(("torch.utils.data", "datasets.")) for base in type(part).__mro__)


def _read(name: str, part: Any, data: Data) -> Gathered:
    if isinstance(part, str | os.PathLike):
        from autoreg.data.tables.files import read_table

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
    names: dict[str, tuple[str, ...]] = {}
    if is_frame(x):
        x, named, names = _take_named_columns(x, data, with_target=y is None)
    if y is None:
        y = named.pop("target", data.target if name == "train" and np.ndim(data.target) else None)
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
    return Gathered(x, y, row_keys(x), named, {name: len(y)}, names)


def _target_names(target: Any, frame: Any) -> list[Any]:
    """The columns that `target` names: none, if it holds the labels themselves."""
    import pandas as pd

    if isinstance(target, str | Integral):
        return [target]
    if isinstance(target, list | tuple | pd.Index) and len(target) < frame.shape[1]:
        return [] if len(target) == len(frame) and not frame.columns.isin(target).any() else list(target)
    return []


def _take_named_columns(frame: Any, data: Data, *, with_target: bool) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Split a table into its features, the columns that `data` names, which are never features, and their names."""
    from autoreg.data.tables.files import as_times, find_column

    if frame.columns.has_duplicates:
        raise InputError(
            f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one."
        )
    named: dict[str, Any] = {}
    names: dict[str, list[Any]] = {}
    wanted = _target_names(data.target, frame)
    if wanted and with_target:
        names["target"] = [find_column(frame, each, "target") for each in wanted]
        named["target"] = frame[names["target"]]
    elif wanted:
        names["target"] = [each for each in wanted if each in frame.columns]
    for role in _ROLES:
        if isinstance(name := data.role(role), str | int):
            in_index = name not in frame.columns and name in frame.index.names
            column = frame.index.to_frame()[name] if in_index else frame[find_column(frame, name, role)]
            names[role] = [] if in_index else [column.name]
            named[role] = as_times(column, str(name)) if role == "time" else column.to_numpy()
    used = [name for each in names.values() for name in each]
    spelt = {role: tuple(map(str, each)) for role, each in names.items() if each}
    return (frame.drop(columns=used) if used else frame), named, spelt


def _labels(y: Any) -> np.ndarray:
    """The target as an array, with no empty or infinite cell."""
    names = list(y.columns) if is_frame(y) else [getattr(y, "name", None)] if hasattr(y, "iloc") else []
    if len(names) == 1 and str(y.dtypes.iloc[0] if is_frame(y) else y.dtype) == "str":
        y = y.astype("category")  # so that the rows share one Python string for each label
    labels = as_array(y, "y")
    if is_sparse(labels):
        labels = labels.toarray()
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]

    def refuse(bad: np.ndarray, found: str, remedy: str = "Drop those rows or fill in their targets.") -> None:
        if bad.any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            name = names[place[1] if len(place) > 1 else 0] if names else None
            raise InputError(
                f"The target {'y' if name is None else repr(name)} is {found} at row {place[0]}, counting from 0 "
                f"({bad.sum():,} of {bad.size:,} cells). {remedy}"
            )

    if labels.dtype.kind == "O" and labels.size:
        import pandas as pd

        refuse(pd.isna(labels), "empty (NaN)")
        text = np.array([isinstance(label, str | bytes) for label in labels.flat]).reshape(labels.shape)
        if not text.any():
            # NumPy has no type for a Decimal, which is how Parquet files and databases give money.
            labels = labels.astype(float) if isinstance(labels.flat[0], Decimal) else np.array(labels.tolist())
        elif not text.all():
            odd, found = (text, "text among numbers") if text.mean() < 0.5 else (~text, "a number among text")
            refuse(odd, found, "Give all of its labels one type.")
    if labels.dtype.kind == "f":
        refuse(np.isnan(labels), "empty (NaN)")
        refuse(np.isinf(labels), "infinite")
    elif labels.dtype.kind in "OU":
        refuse(labels == "", "empty")
    if labels.dtype.kind in "mMc" or (labels.dtype.kind == "O" and labels.size and not text.all()):
        refuse(
            np.ones(labels.shape, bool), f"of type {type(labels.flat[0]).__name__}", "Convert it to numbers or text."
        )
    return labels


def _join(parts: list[Gathered]) -> Gathered:
    first = parts[0]
    if len(parts) == 1:
        return first
    sizes = {name: size for part in parts for name, size in part.sizes.items()}
    for name, part in zip(sizes, parts, strict=True):
        if (part.y.dtype.kind in "biuf") != (first.y.dtype.kind in "biuf"):
            raise InputError(
                f"The train data has labels such as {first.y.item(0)!r}, but the {name} data has {part.y.item(0)!r}. "
                "Give them one type."
            )
    try:
        if is_frame(first.x):
            from autoreg.data.tables.encoding import join_tables

            x = join_tables([part.x for part in parts])
        else:
            x = each(_stack, *(part.x for part in parts))
        y = np.concatenate([part.y for part in parts])
        roles = {role: np.concatenate([part.roles[role] for part in parts]) for role in first.roles}
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        shapes = ", ".join(
            f"{name} has x {each(lambda a: a.shape, part.x)} and y {part.y.shape}"
            for name, part in zip(sizes, parts, strict=True)
        )
        raise InputError(f"The parts of the data do not match: {shapes}. Give them the same form.") from error
    return Gathered(x, y, row_keys(x), roles, sizes, first.names)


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

        from autoreg.data.tables.files import as_times

        values = as_times(pd.Series(values), role)
    later = np.arange(1, total - len(values) + 1)
    if len(later) == 0:
        return values
    if role == "weight":
        return np.r_[_checked(role, values), np.ones(len(later))]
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
        return weights / weights[weights > 0].mean()
    if (empty := pd.isna(values)).any():
        raise InputError(f"{role} is empty at row {empty.argmax()}, counting from 0. Fill it in or drop the row.")
    return value_keys(values)
