"""`Problem`: checked, encoded and split rows, which is all that the rest of autoreg sees of the user's data."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError
from autoreg.core.target import Target
from autoreg.data.folds import Split
from autoreg.data.gather import Gathered, gather
from autoreg.data.hashing import row_keys
from autoreg.data.inputs import ColumnType, LoaderSettings, Rows, is_frame
from autoreg.data.near_copies import describe_near_copies, excerpt
from autoreg.data.splits import split_rows, with_every_class
from autoreg.data.tables.level_means import Supervision
from autoreg.data.tables.ranges import Ranges, measure_ranges
from autoreg.data.targets import Hint, infer_target


class Reader(Protocol):
    """What preparing the data needs to ask of a model."""

    own_step: bool
    ignore_index: int

    def fit_preprocessor(self, frame: Any, rows: Rows, supervision: Supervision) -> Any:
        """A fitted transformer for a table, or None if the model takes the table itself."""

    def inspect(self, inputs: Any, labels: np.ndarray, rows: Rows, *, encoded: bool) -> tuple[Any, np.ndarray, Hint]:
        """Try the model on some of `rows`. Returns the inputs and labels as it takes them, and what it expects."""


@dataclass(frozen=True)
class Problem:
    inputs: Any
    """Arrays (see `inputs`), a `Stream`, or a DataFrame for a model that takes one."""
    y: np.ndarray
    """Encoded by `target`."""
    target: Target
    split: Split
    keys: np.ndarray
    """A hash of each row's inputs, as the user gave them."""
    weight: np.ndarray | None
    groups: np.ndarray | None
    ids: np.ndarray | None
    """Hashes, as `groups` are."""
    sizes: dict[str, int]
    """How many rows the user gave as train, val and test, in that order."""
    places: np.ndarray | None
    """Where each row of train stands in the user's dataset, if not at its own number."""
    table: Any
    """The feature columns as given, if the data is a table."""
    preprocessor: Any
    columns: dict[Any, ColumnType] | None
    """The table's feature columns before encoding."""
    names: dict[str, tuple[str, ...]]
    """The table's columns for "target", "id", "groups", "time" and "weight". With no id, those that look like one."""
    batch_size: int | None
    """Of the user's DataLoader."""
    notes: tuple[str, ...]
    refit_preprocessor: Any = None
    """For a model that has learned from the held-out rows too."""
    ranges: Ranges | None = None
    """What the columns hold, to check new rows against."""
    loader: LoaderSettings | None = None
    """How the user's training DataLoader batches its rows."""

    @property
    def is_matrix(self) -> bool:
        """Whether the model's inputs are a plain table of numbers."""
        return isinstance(self.inputs, np.ndarray) and self.inputs.ndim == 2 and self.inputs.dtype.kind == "f"

    def weights(self, rows: Rows) -> np.ndarray | None:
        return None if self.weight is None else self.weight[rows]


def prepare(data: Any, reader: Reader, *, deadline: float) -> Problem:
    data = data if isinstance(data, Data) else Data(data)
    gathered = gather(data, deadline=deadline, own_step=reader.own_step, ignore_index=reader.ignore_index)
    if data.time is None:
        _infer_time(gathered)
    _look_past_ids(gathered)
    split = split_rows(gathered, data.gap)
    inputs, preprocessor, columns, notes = gathered.x, None, None, gathered.notes
    refit_preprocessor = None
    if is_frame(inputs):
        from autoreg.data.tables.encoding import column_type_of
        from autoreg.data.tables.features import encode_table

        columns = {name: column_type_of(values) for name, values in inputs.items()}
        supervision = Supervision(split, gathered.y, gathered.roles.get("weight"), data.task)
        table = encode_table(inputs, reader.fit_preprocessor, supervision)
        inputs, preprocessor, refit_preprocessor = table.inputs, table.preprocessor, table.refit_preprocessor
        notes += table.notes
        if table.ids:
            gathered.names.setdefault("id", table.ids)
    inputs, labels, hint = reader.inspect(inputs, gathered.y, split.train, encoded=preprocessor is not None)
    target = infer_target(labels, data.task, data.positive, hint)
    y = target.encode(labels)
    if target.kind == "classes":
        split = with_every_class(split, y, n_movable=gathered.sizes["train"])
        if (y[split.train] == y[split.train[0]]).all():
            raise InputError(
                f"The training rows hold only one class ({split}). Add rows of the others to train, "
                "or to more groups or earlier times. If a table's dates are only attributes, pass time=False."
            )
    _refuse_near_copies(gathered, split, y, target)
    roles = gathered.roles
    return Problem(
        inputs=inputs,
        y=y,
        target=target,
        split=split,
        keys=gathered.keys,
        weight=roles.get("weight"),
        groups=roles.get("groups"),
        ids=roles.get("id"),
        sizes=gathered.sizes,
        places=gathered.places,
        table=None if columns is None else gathered.x,
        preprocessor=preprocessor,
        columns=columns,
        names=gathered.names,
        batch_size=gathered.batch_size,
        notes=tuple(notes),
        refit_preprocessor=refit_preprocessor,
        ranges=measure_ranges(gathered.x, len(split.refit), preprocessor),
        loader=gathered.loader,
    )


def _infer_time(gathered: Gathered) -> None:
    """Give a table the time of a date column, unless the user held out rows themselves. The column stays a feature."""
    if not is_frame(gathered.x) or len(gathered.sizes) > 1:
        return
    from autoreg.data.tables.timeline import find_time

    roles = gathered.roles
    grouped = "groups" in roles or ("id" in roles and len(np.unique(roles["id"])) < len(gathered.y))
    if found := find_time(gathered.x, gathered.y, grouped=grouped):
        name, roles["time"] = found
        gathered.notes.append(
            f"The rows are in the order of {name!r}, so the latest were scored. If that date is only an attribute, "
            "pass Data(..., time=False)."
        )


def _look_past_ids(gathered: Gathered) -> None:
    """Rows that differ only in an id, which the model never sees, are duplicates."""
    if is_frame(table := gathered.x) and "time" not in gathered.roles:
        from autoreg.data.tables.ids import find_ids

        train = gathered.rows("train")
        if 0 < len(ids := find_ids(table, train, train, in_order=False)) < table.shape[1]:
            gathered.content = row_keys(table.drop(columns=ids))


def _refuse_near_copies(gathered: Gathered, split: Split, y: np.ndarray, target: Target) -> None:
    """Unless the user has said how to split, by groups, by time or by holding out rows themselves."""
    if split.in_order or "groups" in gathered.roles or len(gathered.sizes) > 1:
        return
    values = excerpt(gathered.x) if gathered.excerpt is None else gathered.excerpt
    if values is None:
        return
    rows = np.unique(split.units[: len(values)], return_index=True)[1]
    if how := describe_near_copies(values, rows, y, classes=target.predicted.kind == "classes"):
        raise InputError(
            f"Many rows {how}, so a random split would score the model on rows that it has nearly seen. Pass "
            "Data(..., groups=...) with the recording or original that each row came from, or time= and gap= for one "
            "long series, or hold out val= before you augment or oversample. If the rows are independent, say so "
            "with a group for each: groups=range(n_rows)."
        )
