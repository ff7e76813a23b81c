"""Read a table from a file, and find the columns that a user names."""

import lzma
import zipfile
import zlib
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from autoreg.core.errors import InputError, did_you_mean
from autoreg.data.tables import cells, dates
from autoreg.data.tables.cells import BadCell, DecimalMark
from autoreg.data.tables.delimited import read_cells
from autoreg.data.tables.money import CURRENCIES
from autoreg.data.tables.spelling import with_one_spelling

_OTHER_FORMATS = {".xls", ".ods", ".json", ".jsonl", ".feather", ".pkl", ".npy", ".npz"}
_NEVER_WORDS = {"NaN", "nan", "#N/A", "<NA>", "\\N"}
_COULD_BE_THOUSANDS = r"^-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$"
_TOTALS = {"total", "totals", "grand total", "sum"}
_OFTEN_WORDS = {"na", "none", "nil", "unknown", "missing"}


def read_table(path: str | Path, *, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Read a CSV or TSV file (plain, .gz, .bz2, .xz, .zst or .zip), an .xlsx file, or a Parquet file or folder.

    Columns come back as numbers, booleans, dates or text. Those in `text_columns` stay as they are written.
    """
    path = Path(path).expanduser()
    if not path.exists():
        nearby = [each.name for each in path.parent.glob(f"*{path.suffix}")]
        raise InputError(f"There is no file {path}. {did_you_mean(path.name, nearby) if nearby else 'Check the path.'}")
    is_parquet = path.suffix.lower() in {".parquet", ".pq", ".parq"}
    if path.suffix.lower() in _OTHER_FORMATS or (path.is_dir() and not is_parquet):
        raise InputError(
            f"{path} is not a CSV, TSV or Parquet file, or an .xlsx file. Save the table as one, or pass a DataFrame."
        )
    try:
        frame = _read_parquet(path) if is_parquet else _read_delimited(path, text_columns)
    except BadCell as error:
        raise InputError(error.at(f"on line {error.row} of {path}")) from None
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as UTF-8 ("CSV UTF-8" in Excel).') from error
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Check its permissions.") from error
    except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short, damaged or not UTF-8 ({error}). Copy or export it again.") from error
    if frame.empty:
        raise InputError(f"{path} has no rows. Export it again with its data.")
    return frame.reset_index(drop=True)


def find_column(frame: pd.DataFrame, name: Hashable, role: str) -> Hashable:
    """The column that `name` means: exactly that, or else the only one like it but for case and surrounding space."""
    return find_columns(frame, [name], role)[0]


def find_columns(frame: pd.DataFrame, names: Iterable[Hashable], role: str) -> list[Hashable]:
    """`find_column` for several names. A column that one of them names exactly cannot stand in for another."""
    names = list(names)
    alike: dict[str, list[Hashable]] = {}
    for column in frame.columns:
        alike.setdefault(_loosely(column), []).append(column)
    taken, found = set(map(str, names)), []
    for name in names:
        near = alike.get(_loosely(name), [])
        matches = [each for each in near if str(each) == str(name)] or [each for each in near if str(each) not in taken]
        if not matches:
            others = [each for each in frame.columns if str(each) not in taken]
            remedy = did_you_mean(name, others) if others else "Add it, with empty cells if its values are unknown."
            raise InputError(f"The {role} column {name!r} is not in the table. {remedy}")
        if len(matches) > 1:
            raise InputError(f"The {role} column {name!r} could be any of {matches}. Give each its own name.")
        found.append(matches[0])
    return found


def as_times(values: pd.Series, name: str) -> np.ndarray:
    """A time column as an array that sorts in time order: numbers, or datetime64 (UTC, if it has time zones)."""
    times = values.rename(name)
    if times.dtype.kind == "m":
        times = times.dt.total_seconds()
    if times.dtype.kind in "iu" and not times.hasnans:
        return times.to_numpy("int64")  # Nanosecond stamps would not survive as floats.
    if times.dtype.kind == "M" or isinstance(times.dtype, pd.PeriodDtype):
        times = dates.as_dates(times)
    elif times.dtype.kind == "f" or cells.decimal_marks(cells.without_missing_words(cells.as_text(times))):
        times = cells.as_numbers(times)
    else:
        times = dates.as_dates(times)
    if times.hasnans:
        row = times.index[times.isna()][0]
        raise InputError(f"The time column {name!r} is empty in row {row}. Fill in its time or remove the row.")
    return times.to_numpy()


def _loosely(name: Hashable) -> str:
    return str(name).strip().casefold()


def _read_parquet(path: Path) -> pd.DataFrame:
    frame = pd.read_parquet(path, to_pandas_kwargs={"date_as_object": False})
    # A named index, often the date or the id, is a column to whoever looks at the file.
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named) if named else frame


def _read_delimited(path: Path, text_columns: Collection[str]) -> pd.DataFrame:
    frame, separator = read_cells(path)
    if len(frame) > 2:
        _refuse_totals(frame)
    frame = _typed(frame, set(map(_loosely, text_columns)), separator)
    pa.default_memory_pool().release_unused()  # Or Arrow keeps the memory of the text, which training needs.
    return frame


def _refuse_totals(frame: pd.DataFrame) -> None:
    """A spreadsheet's last line of sums would pass for a row."""
    name, label = next(iter(cells.as_text(frame.iloc[-1]).dropna().items()))
    if label.lower().rstrip(":") in _TOTALS and (frame[name] == label).sum() == 1:
        raise BadCell(name, frame.index[-1], label, "so that line seems to sum up the others. Delete it.")


def _typed(frame: pd.DataFrame, as_written: set[str], separator: str) -> pd.DataFrame:
    """Give each column its true type. One column's habits settle another's doubts."""
    columns, numbers, words, day_first = {}, {}, [], {}
    missing, marks = set(_NEVER_WORDS), set[DecimalMark]()
    for name, written in frame.items():
        if _loosely(name) not in as_written and (plain := _plain_numbers(written)) is not None:
            marks |= {"."} if "." not in marks and written.str.contains(".", regex=False).any() else set()
            columns[name] = plain
            continue
        columns[name] = written = cells.as_text(written)
        text = cells.without_missing_words(written)
        if _loosely(name) in as_written:
            continue
        if text.isna().all() and written.str.lower().isin(_OFTEN_WORDS - {"na"}).any():
            words.append(name)
        elif cells.holds_numbers(text):
            numbers[name] = text
            marks |= set(fitting) if len(fitting := cells.decimal_marks(text)) == 1 else set()
            missing |= {word for word in written[text.isna()].dropna().unique() if word.lower() not in _OFTEN_WORDS}
        elif text.dropna().str.lower().isin(["true", "false"]).all():
            truth = text.str.lower() == "true"
            columns[name] = truth.astype("boolean").mask(text.isna()) if text.hasnans else truth
        elif dates.holds_dates(text):
            day_first[name] = dates.day_comes_first(text)
            columns[name] = dates.parse_dates(text, day_first[name])
        else:
            cells.refuse_stray_words(text)
            words.append(name)
    for name, text in numbers.items():
        # With no other sign, semicolons suggest decimal commas, but not firmly enough to read 1.234 as 1234.
        has_points = separator == "," or (separator != ";" and not text.str.contains(",").any())
        usual: set[DecimalMark] = marks or ({"."} if has_points else set())
        columns[name] = cells.parse_numbers(text, next(iter(usual)) if len(usual) == 1 else None)
    for name in words:
        columns[name] = with_one_spelling(columns[name].mask(columns[name].isin(missing)))
    signs = {name: sign for name, text in numbers.items() if (sign := cells.currency(text))}
    frame = pd.DataFrame(columns, copy=False)
    frame.attrs = {key: found for key, found in {dates.DAY_FIRST: day_first, CURRENCIES: signs}.items() if found}
    return frame


def _plain_numbers(text: pd.Series) -> pd.Series | None:
    """The usual column, which Arrow converts many times faster than `cells` could. None if it needs a closer look."""
    column = pa.array(text)
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            column[:20].cast(kind)  # Arrow is slow to fail on many cells.
            doubts = (pc.match_substring_regex(part, _COULD_BE_THOUSANDS) for part in (column[:20], column))
            if kind == pa.int64() or not all(pc.all(each, min_count=0).as_py() for each in doubts):
                return pd.Series(column.cast(kind).to_numpy(zero_copy_only=False), text.index, copy=True)
    return None
