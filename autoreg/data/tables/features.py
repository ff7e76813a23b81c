"""From a table's feature columns to a model's inputs, for the search and for the refit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from autoreg.data.inputs import Rows
from autoreg.data.tables import encoding
from autoreg.data.tables.branches import zeroing
from autoreg.data.tables.ids import find_ids
from autoreg.data.tables.level_means import Supervision


@dataclass(frozen=True)
class EncodedTable:
    inputs: Any
    """An array, or a DataFrame for a model that takes the table itself."""
    preprocessor: Any = None
    refit_preprocessor: Any = None
    """For a model that has learned from the held-out rows too."""
    ids: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def encode_table(
    frame: pd.DataFrame, fit_preprocessor: Callable[[Any, Rows, Supervision], Any], supervision: Supervision
) -> EncodedTable:
    """`fit_preprocessor` is the model's. It returns None if the model takes the table itself."""
    split = supervision.split
    if (encoder := fit_preprocessor(frame, split.train, supervision)) is not None:
        inputs, refitted = encoding.encode_for_training(encoder, frame, supervision)
        return EncodedTable(inputs, encoder, refitted, tuple(encoder.table_ids_), tuple(encoder.table_notes_))
    ids = find_ids(frame, split.train, split.refit, in_order=split.in_order)
    # scikit-learn keeps the columns' names only if they are all strings.
    if not ids or not all(isinstance(name, str) for name in frame.columns):
        return EncodedTable(frame)
    encoding.require_features(len(ids) < frame.shape[1], notes := [encoding.id_note(str(name)) for name in ids])
    preprocessor = zeroing(list(frame.columns), ids).fit(frame.iloc[:2])
    preprocessor.table_ids_ = ids
    return EncodedTable(preprocessor.transform(frame), preprocessor, preprocessor, tuple(map(str, ids)), tuple(notes))
