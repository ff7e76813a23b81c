"""Remember what the training rows' columns held, to warn of new rows that are nothing like them."""

from typing import Any, TypedDict

import numpy as np

from autoreg.data.inputs import is_frame

_FAR_FOR_MOST, _FAR_FOR_ONE = 3, 100
"""In widths of the training range. One value may be a long tail, so it must lie further out than most rows must."""
_LEAST_NEW_SHARE, _UNLIKELY = 0.05, 0.001
_SHOWN = 3


class Levels(TypedDict):
    values: list[str]
    new_share: float
    """How often a new row should have a new level: the share of rows whose level occurs once (Good, 1953)."""


class Ranges(TypedDict):
    """Plain values, which are saved with a result."""

    names: list[Any] | None
    """Of a table's columns of numbers. None for an array."""
    low: np.ndarray
    high: np.ndarray
    levels: dict[Any, Levels]
    currencies: dict[str, str]


def measure_ranges(x: Any, n_rows: int, preprocessor: Any = None) -> Ranges | None:
    """Of the first `n_rows` of a table or a matrix. Other inputs have no columns."""
    if is_frame(x):
        return _of_table(x.iloc[:n_rows], preprocessor)
    if not isinstance(x, np.ndarray) or x.ndim != 2 or x.dtype.kind not in "iuf":
        return None
    low, high = (extreme.reduce(x[:n_rows]).astype(np.float64) for extreme in (np.fmin, np.fmax))
    return Ranges(names=None, low=low, high=high, levels={}, currencies={})


def unfamiliar(ranges: Ranges, x: Any, *, any_spelling: bool = False) -> list[str]:
    """A sentence for each way in which `x` is unlike the training rows. A table must have their column names."""
    if ranges["names"] is None:
        is_matrix = isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.shape[1:] == ranges["low"].shape
        return _far_values(ranges, x) if is_matrix and len(x) else []
    if not len(x):
        return []
    numbers = [_numbers(x[name]) for name in ranges["names"]]
    far = _far_values(ranges, np.column_stack(numbers)) if numbers else []
    return far + _unknown_levels(ranges["levels"], x, any_spelling)


def _of_table(table: Any, preprocessor: Any) -> Ranges:
    from autoreg.data.tables import columns, dates, encoding, money

    kinds, ids = encoding.column_kinds(preprocessor), getattr(preprocessor, "table_ids_", ())
    names, extremes, levels = [], [], {}
    for name, values in table.items():
        guess = "number" if values.dtype.kind in "biuf" else "category" if values.dtype.kind == "O" else None
        kind = None if str(name) in ids else guess if kinds is None else kinds.get(str(name))
        if kind == "number":
            names.append(name)
            extremes.append([extreme.reduce(_numbers(values)) for extreme in (np.fmin, np.fmax)])
        elif kind == "category":
            counts = columns.spelt(values).value_counts(sort=False)
            new_share = float((counts == 1).sum() / len(values))
            # Where the model reads the table itself, the column may be free text or dates, which are always new.
            if kinds is not None or not (new_share > 0.5 or dates.holds_dates(counts.index.to_series())):
                levels[name] = Levels(values=counts.index.tolist(), new_share=new_share)
    low, high = np.array(extremes, dtype=np.float64).reshape(-1, 2).T.copy()
    return Ranges(names=names, low=low, high=high, levels=levels, currencies=money.currencies(table, names))


def _numbers(values: Any) -> np.ndarray:
    from autoreg.data.tables.cells import as_numbers

    return (values if values.dtype.kind in "biuf" else as_numbers(values)).to_numpy("float64", na_value=np.nan)


def _far_values(ranges: Ranges, values: np.ndarray) -> list[str]:
    low, high = ranges["low"], ranges["high"]
    with np.errstate(invalid="ignore", over="ignore"):  # Some models take infinities.
        width = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
        is_far = np.fmax.reduce(values) > high + _FAR_FOR_MOST * width
        is_far |= np.fmin.reduce(values) < low - _FAR_FOR_MOST * width
    found = []
    for position in np.flatnonzero(is_far):
        column = values[:, position][~np.isnan(values[:, position])]
        distance = np.maximum(column - high[position], low[position] - column) / width[position]
        far = distance > _FAR_FOR_MOST
        if far.mean() > 0.5 or distance.max() > _FAR_FOR_ONE:
            name = int(position) if ranges["names"] is None else ranges["names"][position]
            found.append(
                f"Column {name!r} is far outside its training range of {low[position]:.4g} to {high[position]:.4g} "
                f"in {far.sum():,} of {len(values):,} rows, with values such as {column[distance.argmax()]:.4g}."
            )
    return found[:_SHOWN] + [f"So are {len(found) - _SHOWN} more columns."] * (len(found) > _SHOWN)


def _unknown_levels(levels: dict[Any, Levels], table: Any, any_spelling: bool) -> list[str]:
    """One new level is ordinary. A column or a row with nothing but new levels is not."""
    from autoreg.data.tables.columns import level_codes, spelt

    found, lost_rows, chance_of_lost_row = [], np.ones(len(table), dtype=bool), 1.0
    for name, known in levels.items():
        values, chance = spelt(table[name]), max(known["new_share"], _LEAST_NEW_SHARE)
        is_known = level_codes(values, known["values"]) >= 0 if any_spelling else values.isin(known["values"])
        unknown = values.notna().to_numpy() & ~np.asarray(is_known)
        lost_rows, chance_of_lost_row = lost_rows & unknown, chance_of_lost_row * chance
        if not is_known.any() and chance ** unknown.sum() < _UNLIKELY:
            found.append(
                f"Every category in column {name!r} is unknown: it has {values[unknown].iloc[0]!r:.60} "
                f"where training had values such as {known['values'][0]!r:.60}."
            )
    if not found and chance_of_lost_row < _LEAST_NEW_SHARE / 10 and lost_rows.mean() > 0.5:
        found.append(
            f"Every category is unknown in {lost_rows.sum():,} of {len(table):,} rows, "
            f"in the columns {', '.join(map(repr, levels))}."
        )
    return found[:_SHOWN]
