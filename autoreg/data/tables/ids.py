"""Find the columns of numbers that only name or count the rows."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from autoreg.data.inputs import Rows
from autoreg.data.tables.cells import MANY_VALUES

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|idx|key|no|nr|number)|id[\W_].*|(row|record|line|serial)[\W_]?(id|index|number|num|no)?"
    r"|index|level_0|unnamed: 0)|.*[a-z](Id|ID)"
)


def is_named_id(values: pd.Series) -> bool:
    """Distinct whole numbers may be prices or seconds, so the name must say that they are ids too."""
    if not _ID_NAME.fullmatch(str(values.name).strip()):
        return False
    filled = values.dropna()
    is_distinct = filled.nunique() > max(MANY_VALUES, 0.95 * len(filled))
    return is_distinct and bool((filled.astype("float64") % 1 == 0).all())


def find_ids(frame: pd.DataFrame, train: Rows, known: Rows, *, in_order: bool) -> list[Hashable]:
    """The columns of numbers that are ids by their name, and row counters under any name.

    Both sets of rows are tried: a counter has gaps in `train`, and may start again in the `known` rows of another
    file. Under a split in time order (`in_order`) a counter is a trend, which the score judges fairly, so it stays.
    So does a table's only column.
    """
    may_count = not in_order and frame.shape[1] > 1

    def is_id(values: pd.Series) -> bool:
        if _ID_NAME.fullmatch(str(values.name).strip()) and is_named_id(values.iloc[train]):
            return True
        return may_count and (_counts(values, train) or _counts(values, known))

    return [name for name, values in frame.items() if values.dtype.kind in "iuf" and is_id(values)]


def _counts(values: pd.Series, rows: Rows) -> bool:
    """Whether integers fill half of their range, in steps of any size and without one repeat, which
    measurements do not."""
    if values.dtype.kind == "f" or len(rows) <= 2 * MANY_VALUES or values.hasnans:
        return False
    numbers = np.unique(values.to_numpy()[rows]).astype(np.int64)
    steps = np.diff(numbers)
    return len(numbers) == len(rows) and bool(steps.sum() < 2 * len(rows) * np.gcd.reduce(steps))
