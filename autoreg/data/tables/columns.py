"""Decide from its training rows what kind of feature a column is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from autoreg.core.errors import InputError
from autoreg.data.tables import cells, dates
from autoreg.data.tables.cells import MANY_VALUES, BadCell
from autoreg.data.tables.ids import is_named_id
from autoreg.data.tables.spelling import folded

Kind = Literal["number", "duration", "date", "category", "text", "empty", "id"]

MAX_LEVELS = 100
UNSPACED_LETTERS = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese put no spaces between words, so their text is cut at each of these characters."""
_SAMPLE_CELLS = 2000
_NUMBER_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}


@dataclass(frozen=True, kw_only=True, slots=True)
class Column:
    """How one column of a table is encoded. Its fields are plain values, which any scikit-learn object can carry."""

    name: str
    kind: Kind
    levels: list[str] = field(default_factory=list)
    """A category's values that have a column of their own, sorted."""
    n_levels: int = 0
    """How many values a category has, or a column of text whose cells repeat."""
    has_empty: bool = False
    day_first: bool | None = None

    @property
    def is_used(self) -> bool:
        return self.kind not in ("empty", "id")


def describe(values: pd.Series, day_first: bool | None = None) -> Column:
    """What the cells of a column hold."""
    name, filled = str(values.name), values.dropna() if values.hasnans else values
    if filled.empty:
        return Column(name=name, kind="empty")
    if values.dtype.kind == "c":
        raise InputError(f"Column {name!r} holds complex numbers. Split it into its real and imaginary parts.")
    held = pd.api.types.infer_dtype(filled) if values.dtype.kind == "O" else None
    if values.dtype.kind in "biuf" or held in _NUMBER_OBJECTS:
        return Column(name=name, kind="id" if is_named_id(filled) else "number", has_empty=values.hasnans)
    if values.dtype.kind == "m" or held == "timedelta":
        return Column(name=name, kind="duration")
    if isinstance(values.dtype, pd.PeriodDtype) and values.dt.freq.rule_code[0] in "QW":
        # The saved transformer reads periods by their names, and these have none that is a date.
        raise InputError(f"Column {name!r} holds quarters or weeks. Make them dates with .dt.to_timestamp().")
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return Column(name=name, kind="date", day_first=day_first)
    if isinstance(filled.iloc[0], list | dict | set | np.ndarray):
        raise BadCell(name, filled.index[0], filled.iloc[0], "which is several values. Give each its own column.")
    return _describe_text(values, day_first)


def spelt(values: pd.Series) -> pd.Series:
    """Cells as the saved transformer spells them. Cast directly, a categorical 1 beside an empty cell is "1.0"."""
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.categories.dtype != "str":
        values = values.astype(object)
    return values.astype("str")


def _describe_text(values: pd.Series, day_first: bool | None) -> Column:
    name = str(values.name)
    counts = spelt(values).value_counts(sort=False)
    is_varied = len(counts) > MANY_VALUES
    # Most columns are a few words, and a glance at those spares them the tests for numbers and dates.
    has_digits = is_varied or any(character.isdigit() for level in counts.index.tolist() for character in level)
    if has_digits and not isinstance(values.dtype, pd.CategoricalDtype):
        text = cells.without_missing_words(cells.as_text(values))
        if dates.holds_dates(text):
            day_first = dates.day_comes_first(text, day_first)
            if day_first and (year_first := text.str.match(r"\d{4}")).any():  # The saved transformer would swap these.
                raise BadCell.first(text, year_first, "but its other dates put the day first. Write them all one way.")
            return Column(name=name, kind="date", day_first=day_first)
        if is_varied and _holds_quantities(text):
            return Column(name=name, kind="id" if is_named_id(pd.to_numeric(text)) else "number")
    if is_varied:
        distinct = len(counts) / counts.sum()
        sample = counts.index[:: len(counts) // _SAMPLE_CELLS + 1]
        n_words = (sample.str.count(r"\S+") + sample.str.count(f"[{UNSPACED_LETTERS}]") // 2).to_numpy().mean()
        if n_words >= 3 and (distinct > 0.5 or (len(counts) > MAX_LEVELS and n_words >= 5)):
            return Column(name=name, kind="text", n_levels=len(counts) if distinct < 0.8 else 0)
        if distinct > 0.95:
            return Column(name=name, kind="text" if n_words >= 1.5 else "id")
    levels = commonest_levels(counts, MAX_LEVELS)
    return Column(name=name, kind="category", levels=levels, n_levels=len(counts), has_empty=values.hasnans)


def commonest_levels(counts: pd.Series, most: int) -> list[str]:
    """Ties go by name, so that the order of the rows does not choose the levels."""
    return sorted((counts.sort_index().nlargest(most) if len(counts) > most else counts).index.tolist())


def _holds_quantities(text: pd.Series) -> bool:
    """Whether text is numbers that were never converted. Leading zeros mark codes, such as postcodes."""
    if text.str.match(r"0\d").any() or cells.are_codes(text):
        return False
    cells.refuse_stray_words(text)
    if not cells.decimal_marks(text):
        return False
    if (formatted := text.notna() & pd.to_numeric(text, errors="coerce").isna()).any():
        # The saved transformer is stock scikit-learn, which could not read these.
        remedy = "Convert the column to numbers, or pass the CSV file's path in place of the DataFrame."
        raise BadCell.first(text, formatted, f"which is a number formatted as text. {remedy}")
    return True


def level_codes(values: pd.Series, levels: Sequence[str], has_empty: bool = False) -> np.ndarray:
    """Each cell's position among `levels`, then the empty level; -1 for a value unseen in training.

    A value that is not a level as it stands may be one in another spelling: 1.0 for "01", or "red " for "Red".
    """
    codes, seen = pd.factorize(spelt(values))
    empty = len(levels) if has_empty else -1
    exact = {level: code for code, level in enumerate(levels)}
    spellings = seen.tolist()
    loose: dict[object, int] = {}
    if not exact.keys() >= set(spellings):
        for level, code in exact.items():
            loose[_meaning(level)] = -1 if _meaning(level) in loose else code
        loose = dict.fromkeys(map(folded, cells.MISSING_WORDS), empty) | loose
    found = [exact[each] if each in exact else loose.get(_meaning(each), -1) for each in spellings]
    return np.array([*found, empty])[codes]


def _meaning(level: str) -> object:
    level = folded(level)
    if re.fullmatch(r"-?\d{1,30}(\.0*)?", level):
        return int(level.partition(".")[0])
    return float(level) if re.fullmatch(r"-?\d*\.\d+", level) else level


def coerce(values: pd.Series, column: Column) -> pd.Series:
    """Cells as the kind that the column had in training."""
    if column.kind in ("number", "id"):
        return cells.as_numbers(values)
    if column.kind == "date":
        return dates.as_dates(values, column.day_first)
    if column.kind == "duration":
        is_duration = values.dtype.kind == "m" or pd.api.types.infer_dtype(values) == "timedelta"
        spans = pd.to_timedelta(values if is_duration else cells.as_text(values), errors="coerce")
        if (
            not is_duration
            and (other := values.notna() & (spans.isna() | cells.is_number(cells.as_text(values)))).any()
        ):
            raise BadCell.first(values, other, "which is not a duration. Write it with its unit, such as '90 min'.")
        return spans.astype("timedelta64[us]")
    return spelt(values)
