"""An export's rows in the form that the checks read, and that a job keeps as evidence."""

import io
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from autoreg.core.randomness import mix
from autoreg.core.target import Target
from autoreg.data.hashing import row_keys, value_keys
from autoreg.data.inputs import Rows, thinned
from autoreg.data.problem import Problem
from autoreg.data.vetting import measures
from autoreg.data.vetting.rules import Outline

_MOST_KEPT_ROWS = 20_000
_ARRAYS = ("labels", "keys", "identities", "all_keys")


@dataclass(frozen=True)
class Snapshot:
    """Rows stand in time order if there is one, and otherwise as in the file."""

    outline: Outline
    """Of the whole export, though the rest may be a sample."""
    table: Any
    """The feature columns as given, or None if the data is no table."""
    labels: np.ndarray
    """(rows, targets): quantities, or the names of classes."""
    keys: np.ndarray
    identities: np.ndarray
    """(rows, roles): the hashes of each row's id and group."""
    all_keys: np.ndarray
    """Of the whole export's rows."""
    target_names: list[str]
    ignored: list[str]
    """Columns that only name a row or give its time."""
    in_order: bool

    @classmethod
    def of(cls, problem: Problem) -> "Snapshot":
        split, names, count = problem.split, problem.names, len(problem.y)
        classes = class_names(problem.target)
        labels = (classes[problem.y] if len(classes) else problem.y.astype(float)).reshape(count, -1)
        counts = np.bincount(problem.y, minlength=len(classes)) if len(classes) else np.zeros(0, int)
        columns = tuple(map(str, problem.columns or ()))
        outline = outline_of(problem.keys, columns, problem.target, counts)
        identities = np.array(roles_of(problem), np.uint64).reshape(-1, count).T
        snapshot = cls(
            outline,
            None if problem.table is None else problem.table.set_axis(columns, axis=1),
            labels,
            problem.keys,
            identities,
            problem.keys,
            list(names.get("target", ())) or [f"y{number}" for number in range(labels.shape[1])],
            [*names.get("id", ()), *names.get("time", ())],
            split.in_order,
        )
        return snapshot.take(np.argsort(split.units, kind="stable")) if split.in_order else snapshot

    def take(self, rows: Rows) -> "Snapshot":
        table = None if self.table is None else self.table.iloc[rows]
        return replace(
            self, table=table, labels=self.labels[rows], keys=self.keys[rows], identities=self.identities[rows]
        )

    def sample(self, most: int = _MOST_KEPT_ROWS) -> "Snapshot":
        """The last rows whole, since new rows are held against stretches of them, and the earlier ones thinned."""
        if len(self.keys) <= most:
            return self
        rows = np.arange(len(self.keys))
        return self.take(np.r_[thinned(rows[: -most // 2], most // 2), rows[-most // 2 :]])

    @property
    def is_quantity(self) -> bool:
        return self.labels.dtype.kind == "f"

    @cached_property
    def y(self) -> np.ndarray:
        """The labels as floats."""
        return self.labels if self.is_quantity else _as_levels(self.labels[:, 0])[:, None]

    @cached_property
    def labelled(self) -> np.ndarray:
        return self.with_labels(self.keys)

    def with_labels(self, keys: np.ndarray) -> np.ndarray:
        """From a hash of each row, one of the row with its label."""
        return mix(keys) ^ row_keys(self.labels)

    @cached_property
    def is_sorted(self) -> bool:
        return measures.is_sorted(self.y[:, 0])

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        """Each column as floats, but for those that only say which row this is or when it came."""
        found = {}
        for name, column in () if self.table is None else self.table.items():
            if name not in self.ignored and column.dtype.kind not in "mM":
                is_number = self.holds_numbers(name)
                values = column.to_numpy(float, na_value=np.nan) if is_number else _as_levels(column)
                distinct = len(np.unique(values))
                counts_up = is_number and distinct > 50 and measures.is_sorted(values) and not self.is_sorted
                # In a few rows, nothing tells free text from a category whose levels have all changed.
                if not counts_up and (is_number or len(values) >= 100 or distinct < len(values) / 2):
                    found[name] = np.where(np.isinf(values), np.nan, values)
        return found

    def holds_numbers(self, name: str) -> bool:
        return self.table[name].dtype.kind in "biuf"

    def matrix(self, names: list[str]) -> np.ndarray:
        return np.column_stack([self.inputs[name] for name in names])

    def write(self, file: IO[bytes]) -> None:
        about = {name: getattr(self, name) for name in ("target_names", "ignored", "in_order")}
        table = self.table.reset_index(drop=True)
        table.attrs = {}
        np.savez_compressed(
            file,
            allow_pickle=False,
            about=json.dumps(about | {"outline": asdict(self.outline)}),
            table=np.frombuffer(table.to_parquet(), np.uint8),
            **{name: getattr(self, name) for name in _ARRAYS},
        )

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        import pandas as pd

        with np.load(path, allow_pickle=False) as saved:
            about = json.loads(saved["about"].item())
            about["outline"] = Outline(**about["outline"] | {"columns": tuple(about["outline"]["columns"])})
            table = pd.read_parquet(io.BytesIO(saved["table"].tobytes()))
            return cls(table=table, **about, **{name: saved[name] for name in _ARRAYS})


def outline_of(keys: np.ndarray, columns: tuple[str, ...], target: Target, counts: np.ndarray) -> Outline:
    task = "classification" if target.kind == "classes" else str(target)
    classes = dict(zip(class_names(target).tolist(), counts.tolist(), strict=True))
    return Outline(len(keys), len(np.unique(keys)), columns, task, classes)


def class_names(target: Target) -> np.ndarray:
    """As text, in which 1 and 1.0 agree. Empty unless each row has one class."""
    classes = target.classes.tolist() if target.kind == "classes" and target.classes is not None else []
    return np.array([str(each).removesuffix(".0" * isinstance(each, float)) for each in classes], dtype=str)


def roles_of(problem: Problem) -> list[np.ndarray]:
    """The hashes of id and group, by which a row is known again. In time order, a group's later rows are new."""
    roles = () if problem.split.in_order else (problem.ids, problem.groups)
    # Salted by role, or the id 7 would pass for the group 7.
    return [mix(each + np.uint64(salt)) for salt, each in enumerate(roles) if each is not None]


def _as_levels(values: Any) -> np.ndarray:
    """A float for each level, the same in every export."""
    import pandas as pd

    return np.where(pd.isna(values), np.nan, (value_keys(values) >> np.uint64(12)).astype(float))
