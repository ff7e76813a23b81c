"""Find the date column that says when a table's rows happened, where the user named none.

A random split lets a model see the days on both sides of each test row, which it never will in use.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from autoreg.core.errors import InputError
from autoreg.data.inputs import thinned
from autoreg.data.tables import cells, dates

_BIRTH = re.compile(r"birth|(?<![a-z])(born|dob)(?![a-z])", re.IGNORECASE)
_TIME_NAME = re.compile(r"date|time|(?<![a-z])(day|dt|ts|epoch|created)(?![a-z])|_at$", re.IGNORECASE)
_FEWEST_DATES, _PERIODS, _SAMPLE_ROWS = 8, 5, 5000


def find_time(frame: pd.DataFrame, y: np.ndarray, *, grouped: bool) -> tuple[str, np.ndarray] | None:
    """The name and values of the dates that the rows are in the order of, if there are such.

    Other dates may be the rows' times or their attributes. Where that would change the score, the user is asked.
    So they are if the rows are `grouped`, since a split in time would part the groups.
    """
    found = dict(_date_columns(frame))
    order = {name: _share_in_order(times) for name, times in found.items() if not np.isnat(times).any()}
    if order and not grouped and order[name := max(order, key=order.__getitem__)] > 0.9:
        return name, found[name]
    for name, times in found.items():
        if _target_moves_with(times, frame, y):
            raise InputError(
                f"The target changes with the date in {name!r}, so a random split could score better than the future "
                f"will. If that is when each row happened, pass Data(..., time={name!r}) to score on the latest rows. "
                "If it is only an attribute, as a date of birth is, pass time=False."
            )
    return None


def _date_columns(frame: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    stored = ((name, _as_dates(values) if values.dtype.kind in "iuf" else values) for name, values in frame.items())
    columns = [(name, values) for name, values in stored if values.dtype.kind in "OM"]
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        columns.append((frame.index.name or "index", frame.index.to_series()))
    for name, values in columns:
        if _BIRTH.search(str(name)) or not _holds_dates(values):
            continue
        with suppress(cells.BadCell):  # the encoder reports it, unless the model reads the column itself
            codes, distinct = pd.factorize(values)
            if len(distinct) >= _FEWEST_DATES:
                day_first = frame.attrs.get(dates.DAY_FIRST, {}).get(name)
                times = dates.as_dates(pd.Series(distinct, name=name), day_first).to_numpy()
                yield str(name), np.append(times, np.datetime64("NaT"))[codes]  # an empty cell has the code -1


def _as_dates(numbers: pd.Series) -> pd.Series:
    """Dates kept as 20240131, as Unix time or as a spreadsheet's count of days. Other numbers stay as they are."""
    if not _TIME_NAME.search(str(numbers.name)) or not numbers.count():
        return numbers
    low, high = numbers.min(), numbers.max()
    if low >= 19700101 and high < 21000101:
        days = pd.to_datetime(numbers.round().astype("Int64").astype("string"), format="%Y%m%d", errors="coerce")
        return days if days.count() == numbers.count() else numbers
    for unit, per_second in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if low >= 6e8 * per_second and high < 4e9 * per_second:  # from 1989 to 2096
            return pd.to_datetime(numbers, unit=unit)
    is_serial = low >= 32_000 and high < 55_000 and "date" in str(numbers.name).lower()
    return pd.to_datetime(numbers, unit="D", origin="1899-12-30") if is_serial else numbers


def _holds_dates(values: pd.Series) -> bool:
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return True
    some = values.iloc[:: len(values) // 50 + 1]
    has_digits = any(character.isdigit() for cell in some.tolist() for character in str(cell)[:12])
    return has_digits and dates.holds_dates(cells.without_missing_words(cells.as_text(some)))


def _share_in_order(times: np.ndarray) -> float:
    """Of the steps from row to row, forwards or backwards. A table sorted by shop and then by date has most."""
    steps = np.diff(times.view(np.int64))
    return max(int(np.sum(steps > 0)), int(np.sum(steps < 0))) / max(1, int(np.count_nonzero(steps)))


def _target_moves_with(times: np.ndarray, frame: pd.DataFrame, y: np.ndarray) -> bool:
    """Whether the period explains a clear part of what the numeric columns leave unexplained, by an F-test."""
    rows = thinned(np.flatnonzero(~np.isnat(times)), _SAMPLE_ROWS)
    if len(rows) < 10 * _PERIODS:
        return False
    target = y[rows].reshape(len(rows), -1)[:, :20]
    if target.shape[1] == 1 and (y.dtype.kind not in "biuf" or len(np.unique(target)) <= 10):
        codes = pd.factorize(target[:, 0])[0]
        target = codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:20]
    numbers = frame.iloc[rows].select_dtypes("number", exclude="timedelta").iloc[:, : min(50, len(rows) // 10)]
    known = np.c_[np.ones(len(rows)), np.nan_to_num(numbers.to_numpy(float, na_value=0), posinf=0, neginf=0)]
    moments = times[rows].view(np.int64)
    periods = moments[:, None] > np.quantile(moments, np.arange(1, _PERIODS) / _PERIODS)

    def unexplained(columns: np.ndarray) -> float:
        return float(np.sum((target - columns @ np.linalg.lstsq(columns, target.astype(float))[0]) ** 2))

    before, after = unexplained(known), unexplained(np.c_[known, periods])
    if before <= 1e-9 * unexplained(known[:, :1]) or after > 0.95 * before:
        return False
    added, left = _PERIODS - 1, len(rows) - known.shape[1] - _PERIODS + 1
    return after == 0 or bool(fdtrc(added, left, (before - after) / added / (after / left)) < 1e-4)
