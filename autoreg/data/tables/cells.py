"""Read numbers and booleans from cells of text, however they are spelt."""

from collections.abc import Hashable
from typing import Literal

import numpy as np
import pandas as pd

from autoreg.core.errors import InputError

DecimalMark = Literal[".", ","]

MISSING_WORDS = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "\\n", "none", "nil"}
    | {"missing", "unknown", "(blank)", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
"""In lower case. Among numbers, dates or booleans these mean an empty cell; among words they may be real values."""

MANY_VALUES = 20
"""More distinct numbers than this are a quantity, not a set of codes."""

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SIGNS = "$€£¥₹"
_GROUP_MARKS = _SPACES + "'\N{RIGHT SINGLE QUOTATION MARK}"


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUP_MARKS}]\d\d\d?)*[{group}{_GROUP_MARKS}]\d{{3}})"
    return rf"[+-]?(?:(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?%?|(?i:inf|infinity))"


_NUMBER: dict[DecimalMark, str] = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class BadCell(InputError):
    """A cell that cannot be read. It keeps its parts, so that a file's reader can name the line instead of the row."""

    def __init__(self, column: Hashable, row: Hashable, value: object, problem: str) -> None:
        super().__init__(column, row, value, problem)
        self.column, self.row, self.value, self.problem = column, row, value, problem

    @classmethod
    def first(cls, values: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> "BadCell":
        """The error for the first of `values` that `bad` marks."""
        row, value = next(iter(values[np.asarray(bad)].items()))
        return cls(values.name, row, value, problem)

    def at(self, place: str) -> str:
        """The message, with the cell's place as given."""
        return f"Column {self.column!r} has {str(self.value)[:80]!r} {place}, {self.problem}"

    def __str__(self) -> str:
        return self.at(f"in row {self.row}")


def as_text(values: pd.Series) -> pd.Series:
    """Cells as text without surrounding space; blank ones are missing."""
    text = values.astype("str").str.strip()
    return text.mask(text == "")


def without_missing_words(text: pd.Series) -> pd.Series:
    """`text` with "N/A" and its like made missing."""
    return text.mask(text.str.lower().isin(MISSING_WORDS))


def currency(text: pd.Series) -> str | None:
    """The sign of a column's amounts of money, if they have one. Amounts in two currencies are not comparable."""
    found = {sign: has for sign in _SIGNS if (has := text.str.contains(sign, regex=False)).any()}
    signs = sorted(found, key=lambda sign: -found[sign].sum())
    if len(signs) > 1:
        raise BadCell.first(text, found[signs[1]], f"but other amounts in {signs[0]}. Convert them to one currency.")
    return signs[0] if signs else None


def are_codes(text: pd.Series) -> bool:
    """Whether "(1)" and "(2)" are names. Accountants' negatives stand among many other amounts, or look like money."""
    filled = text.dropna()
    bracketed = filled.str.fullmatch(r"\(\d+\)")
    if not bracketed.any() or not (bracketed | filled.str.isdigit()).all():
        return False
    return bool(bracketed.all()) or filled.nunique() <= MANY_VALUES


def _undecorated(text: pd.Series) -> pd.Series:
    """Numbers without currency signs, and with accountants' and typesetters' negatives written plainly."""
    text = text.str.replace(f"[{_SPACES}]?(?:[{_SIGNS}][{_SPACES}]?|(%)$)", r"\1", regex=True)
    return text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"^\((.+)\)$|^(.+)-$", r"-\1\2", regex=True)


def is_number(text: pd.Series) -> pd.Series:
    """Whether each cell is a number, with either decimal mark."""
    return _undecorated(text).str.fullmatch(f"(?:{_NUMBER['.']}|{_NUMBER[',']})")


def holds_numbers(text: pd.Series) -> bool:
    """Whether every filled cell is a number. A glance at the first spares most columns of words the patterns."""
    filled = text.dropna()
    return bool(is_number(filled.iloc[:20]).all() and is_number(filled).all()) and not are_codes(filled)


def decimal_marks(text: pd.Series) -> list[DecimalMark]:
    """The decimal marks with which every filled cell is a number: none for words, both for "12" or "1,234"."""
    filled = _undecorated(text.dropna())
    return [mark for mark, pattern in _NUMBER.items() if filled.str.fullmatch(pattern).all()]


def parse_numbers(text: pd.Series, usual_mark: DecimalMark | None = ".") -> pd.Series:
    """Text as int64 or float64. `usual_mark` settles a column such as "1,234" that either mark would fit."""
    marks = decimal_marks(text)
    if not marks:
        if (words := text.notna() & ~is_number(text)).any():
            raise BadCell.first(text, words, "which is not a number. Correct the cell or leave it empty.")
        fits = min((_undecorated(text).str.fullmatch(pattern) for pattern in _NUMBER.values()), key=lambda f: -f.sum())
        raise BadCell.first(text, text.notna() & ~fits, "but its other numbers use another decimal mark. Use one.")
    mark = marks[0] if len(marks) == 1 else usual_mark
    if mark is None and (unclear := text.str.contains("[.,]")).any():
        problem = "where the mark could separate decimals or thousands. Save the numbers without thousands separators"
        raise BadCell.first(text, unclear, f"{problem}, in a comma-separated file with decimal points.")
    currency(text)
    bare = _undecorated(text)
    digits = bare.str.replace(f"[{'.' if mark == ',' else ','}{_GROUP_MARKS}%]|^[+]", "", regex=True)
    if digits.str.fullmatch(r"-?\d{1,18}").all():
        numbers = digits.astype("int64[pyarrow]").astype("int64")
    else:
        numbers = digits.str.replace(",", ".").astype("float64[pyarrow]").astype("float64")
    percent = bare.str.endswith("%")
    return numbers / np.where(percent, 100, 1) if percent.any() else numbers


def refuse_stray_words(text: pd.Series) -> None:
    """Stop at a few words in a column of quantities, which would otherwise turn it into categories unnoticed."""
    filled = text.dropna()
    sample = filled.iloc[:: len(filled) // 1000 + 1]
    numbers = is_number(sample)
    if (~numbers).sum() > max(1, 0.05 * len(sample)):
        return
    found = sample[numbers]
    # In a short table, fractions that never repeat are sign enough.
    is_quantity = found.nunique() > MANY_VALUES or (found.is_unique and found.str.contains("[.,]").sum() >= 2)
    if is_quantity and (words := ~is_number(filled)).any():
        remedy = "Correct or empty the cell, or delete its line if that is no row of data."
        for_codes = 'If the column holds codes, pass a DataFrame with it as "category".'
        raise BadCell.first(filled, words, f"but is otherwise numbers. {remedy} {for_codes}")


def as_numbers(values: pd.Series) -> pd.Series:
    """A column of any type as finite NumPy numbers, with NaN for empty cells."""
    if values.dtype.kind not in "biuf":
        text = without_missing_words(as_text(values))
        lower = text.str.lower()
        values = parse_numbers(text.mask(lower.isin(["true", "yes"]), "1").mask(lower.isin(["false", "no"]), "0"))
    elif not isinstance(values.dtype, np.dtype):
        values = pd.Series(values.to_numpy("float64", na_value=np.nan), index=values.index, name=values.name)
    if values.dtype.kind == "f" and (infinite := np.isinf(values.to_numpy())).any():
        raise BadCell.first(values, infinite, "which is infinite. Replace it with a finite number or an empty cell.")
    return values
