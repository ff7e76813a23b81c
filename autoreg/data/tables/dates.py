"""Read dates from cells of text, without guessing whether 01/02 is in January."""

import pandas as pd

from autoreg.data.tables.cells import BadCell, as_text, without_missing_words

DAY_FIRST = "autoreg_day_first"
"""Key in `DataFrame.attrs`: by column, whether its file put the day first. It settles the same export's later rows."""

_TIME = r"(?:(?:T|,? +)\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"\d{1,2}(?i:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[A-Za-z]*,? )?"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|(?:19|20)\d\d-(?:0[1-9]|1[0-2])|\d{8}T\d{6}Z?"
# With dots and a short year, only padded dates count: 1.2.10 is a version.
_YEAR_LAST = r"\d{1,2}[-/.]\d{1,2}[-/.]\d{4}|\d{1,2}[-/]\d{1,2}[-/]\d\d|\d\d\.\d\d\.\d\d"
_NAMED = rf"{_WEEKDAY}(?:(?:{_DAY}[- /]?{_MONTH}|{_MONTH}[- ]{_DAY}),?[- /]?(?:\d\d)?\d\d|{_MONTH}[- ]\d{{4}})"
_DATE = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}){_TIME}"
_LEADING_PAIR = r"^(\d{1,2})[-/.](\d{1,2})[-/.]"
_REMEDY = "Write dates as year-month-day, such as 2024-01-31."


def is_date(text: pd.Series) -> pd.Series:
    """Whether each cell has the shape of a date, with or without a time."""
    return text.str.fullmatch(_DATE)


def holds_dates(text: pd.Series) -> bool:
    """Whether a column is dates. A few other cells are mistakes, which `parse_dates` reports."""
    filled = text.dropna()
    return not filled.empty and is_date(filled.iloc[:: len(filled) // 200 + 1]).mean() >= 0.9


def day_comes_first(text: pd.Series, usually: bool | None = None) -> bool | None:
    """The order of day and month in dates such as 31/01/2024, or None where no date depends on it."""
    dates = text[text.str.contains(_LEADING_PAIR.replace("(", "(?:"))]
    if dates.empty:
        return None
    day_first = dates.str.match(r"(?:1[3-9]|[23]\d)")
    month_first = dates.str.match(r"\d{1,2}[-/.](?:1[3-9]|[23]\d)")
    if day_first.any() and month_first.any():
        rarer = min(day_first, month_first, key=pd.Series.sum)
        raise BadCell.first(dates, rarer, f"but other cells have day and month the other way round. {_REMEDY}")
    if day_first.any() or month_first.any():
        return bool(day_first.any())
    if usually is not None:
        return usually
    if dates.str.match(r"\d{1,2}\.").all():  # No country writes month.day.year.
        return True
    pair = dates.str.extract(_LEADING_PAIR).astype(int)
    if (unclear := pair[0] != pair[1]).any():
        raise BadCell.first(dates, unclear, f"which could be day first or month first. {_REMEDY}")
    return None


def parse_dates(text: pd.Series, day_first: bool | None) -> pd.Series:
    """Text as datetimes; in UTC if any cell names a time zone."""
    if (other := text.notna() & ~is_date(text)).any():
        raise BadCell.first(text, other, f"which is not a date. {_REMEDY}")
    # Put the year first, for which pandas has a fast parser. Short years turn at 1969, as in POSIX.
    iso = text.str.replace(_LEADING_PAIR + r"(69|[7-9]\d)\b", r"\1/\2/19\3", regex=True)
    iso = iso.str.replace(_LEADING_PAIR + r"(\d\d)\b", r"\1/\2/20\3", regex=True)
    iso = iso.str.replace(_LEADING_PAIR + r"(\d{4})", r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True)
    dates = pd.to_datetime(iso, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    if (rest := (dates.isna() & text.notna()).to_numpy()).any():
        dates[rest] = pd.to_datetime(iso[rest], format="mixed", utc=True, errors="coerce").dt.as_unit("us").array
    # The lenient parser would take 2024-13-01 for the 13th of January.
    if (impossible := (dates.isna() & text.notna()) | iso.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)")).any():
        raise BadCell.first(text, impossible, "which is not on the calendar. Correct the cell or leave it empty.")
    zoned = text.str.contains(r"(?:Z|UTC|GMT|:\d\d.*[+-]\d\d(?::?\d\d)?)$").any()
    return dates if zoned else dates.dt.tz_localize(None)


def as_dates(values: pd.Series, usually_day_first: bool | None = None) -> pd.Series:
    """A column of any type as datetime64, with zoned times in UTC and NaT for empty cells."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif values.dtype.kind != "M":
        text = without_missing_words(as_text(values))
        values = parse_dates(text, day_comes_first(text, usually_day_first))
    return pd.to_datetime(values, utc=True, cache=False).astype("datetime64[us, UTC]").dt.tz_localize(None)
