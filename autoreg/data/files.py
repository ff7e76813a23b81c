"""Read a table from a file, and find the columns that a user names."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from autoreg.data import cells, dates
from autoreg.data.cells import BadCell, DecimalMark
from autoreg.data.delimited import DelimitedFile
from autoreg.errors import InputError, did_you_mean

_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".json", ".jsonl", ".feather", ".pkl", ".npy", ".npz"}
_NEVER_WORDS = {"NaN", "nan", "#N/A", "<NA>", "\\N"}
_TOTALS = {"total", "totals", "grand total", "sum"}
_OFTEN_WORDS = {"na", "none", "nil", "unknown", "missing"}


def read_table(path: str | Path, *, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Read a CSV or TSV file (plain, .gz, .bz2, .xz, .zst or .zip), or a Parquet file or folder.

    Columns come back as numbers, booleans, dates or text. Those in `text_columns` stay as they are written.
    """
    path = Path(path).expanduser()
    if not path.exists():
        nearby = [each.name for each in path.parent.glob(f"*{path.suffix}")]
        raise InputError(f"There is no file {path}. {did_you_mean(path.name, nearby) if nearby else 'Check the path.'}")
    is_parquet = path.suffix.lower() in {".parquet", ".pq", ".parq"}
    if path.suffix.lower() in _OTHER_FORMATS or (path.is_dir() and not is_parquet):
        raise InputError(f"{path} is not a CSV, TSV or Parquet file. Save the table as one, or pass a DataFrame.")
    try:
        return _read_parquet(path) if is_parquet else _read_delimited(DelimitedFile.survey(path), text_columns)
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as UTF-8 ("CSV UTF-8" in Excel).') from error
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Check its permissions.") from error
    except (OSError, EOFError, pa.ArrowException, csv.Error, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or export it again.") from error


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
    if frame.empty:
        raise InputError(f"{path} has no rows. Export it again with its data.")
    # A named index, often the date or the id, is a column to whoever looks at the file.
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def _read_delimited(file: DelimitedFile, text_columns: Collection[str]) -> pd.DataFrame:
    keep = set(map(_loosely, text_columns))
    names = [name or f"Unnamed: {position}" for position, name in enumerate(file.names)]
    as_written = {name for name in names if _loosely(name) in keep}
    frame, marks = _read_cells(file, names, as_written)
    text = [name for name in names if frame[name].dtype == "str"]
    if any(frame[name].str.contains("\n", regex=False).any() for name in text):
        file.check_quotes()
    frame = _without_padding(frame, file, text)
    if frame.empty:
        raise file.no_rows()
    try:
        _refuse_totals(frame)
        _convert_text(frame, [name for name in text if name in frame and name not in as_written], marks, file.separator)
    except BadCell as error:
        line = file.line_of(names.index(str(error.column)), str(error.value))
        raise InputError(error.at(f"on line {line} of {file.path}" if line else f"in {file.path}")) from None
    return frame


def _read_cells(file: DelimitedFile, names: list[str], as_written: set[str]) -> tuple[pd.DataFrame, set[DecimalMark]]:
    """Plain numbers as numbers and the rest as text, with the decimal marks seen.

    Numbers are converted batch by batch, so a large file is never in memory as text.
    """
    chunks: dict[int, list[pa.Array]] = {position: [] for position in range(len(names))}
    text = {position for position, name in enumerate(names) if name in as_written}
    late = []  # Columns that turned out to be text after some batches had been converted.
    for batch in file.batches(list(chunks)):
        for position, parts in list(chunks.items()):
            column = batch.column(position)
            numbers = None if position in text else _plain_numbers(column, parts[-1].type if parts else pa.int64())
            if numbers is None and position not in text and parts:
                late.append(position)
                del chunks[position]
            elif numbers is None:
                text.add(position)
            parts.append(column if numbers is None else numbers)
    if late:
        batches = list(file.batches(late))
        chunks |= {position: [batch.column(i) for batch in batches] for i, position in enumerate(late)}
    columns: dict[str, pd.Series] = {}
    marks: set[DecimalMark] = set()
    for position, name in enumerate(names):
        if not (parts := chunks.pop(position)):
            raise file.no_rows()
        if (kind := parts[-1].type) == pa.string():
            # In one piece, since Arrow compiles a pattern again for each chunk.
            whole = pa.chunked_array(parts).cast(pa.large_string()).combine_chunks()
            columns[name] = cells.as_text(pd.Series(whole, dtype="str"))
        else:
            whole = pa.chunked_array([part.cast(kind, safe=False) for part in parts])
            has_gaps = kind == pa.int64() and whole.null_count
            columns[name] = pd.Series(pd.Int64Dtype().__from_arrow__(whole) if has_gaps else whole.to_numpy())
            marks |= {"."} if kind == pa.float64() else set()
    pa.default_memory_pool().release_unused()  # Or Arrow keeps as much again as the table, which training needs.
    return pd.DataFrame(columns, copy=False), marks


def _plain_numbers(column: pa.Array, so_far: pa.DataType) -> pa.Array | None:
    """A batch of cells as integers or floats, or None if they need a closer look."""
    try:
        column[:20].cast(so_far)  # Arrow is slow to fail on many cells.
        return column.cast(so_far)
    except pa.ArrowInvalid:
        could_be_thousands = r"^-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$"
        if so_far == pa.float64() or pc.all(pc.match_substring_regex(column, could_be_thousands)).as_py():
            return None
        return _plain_numbers(column, pa.float64())


def _without_padding(frame: pd.DataFrame, file: DelimitedFile, text: list[str]) -> pd.DataFrame:
    """Drop what spreadsheets and joined files leave: empty rows, nameless empty columns and repeats of the header."""
    blank, header = np.ones(len(frame), dtype=bool), np.full(len(frame), len(text) == frame.shape[1] > 1)
    for written, name in zip(file.names, frame.columns, strict=True):
        empty = frame[name].isna().to_numpy()
        blank &= empty
        if written and header.any():
            header &= (frame[name] == written).to_numpy()
        if not written and empty.all():
            del frame[name]
    if (blank | header).any():
        frame = frame[~(blank | header)].reset_index(drop=True)
    for name in frame.select_dtypes("Int64"):  # Only now is it known which integers have gaps of their own.
        frame[name] = frame[name].astype("float64" if frame[name].hasnans else "int64")
    return frame


def _refuse_totals(frame: pd.DataFrame) -> None:
    """A spreadsheet's last line of sums would pass for a row."""
    last = frame.iloc[-1].dropna()
    name, label = last.index[0], last.iloc[0]
    if str(label).lower().rstrip(":") in _TOTALS and len(frame) > 2 and (frame[name] == label).sum() == 1:
        raise BadCell(name, len(frame) - 1, label, "so that line seems to sum up the others. Delete it.")


def _convert_text(frame: pd.DataFrame, names: list[str], marks: set[DecimalMark], separator: str) -> None:
    """Give each column in `names` its true type, in place. One column's habits settle another's doubts."""
    numbers, times, words = {}, {}, []
    missing = set(_NEVER_WORDS)
    for name in names:
        text = cells.without_missing_words(frame[name])
        filled = text.dropna()
        if filled.empty and frame[name].str.lower().isin(_OFTEN_WORDS - {"na"}).any():
            words.append(name)
            continue
        has_digits = filled.str.contains(r"\d").any()  # Spares most columns of words the costly patterns.
        if has_digits and cells.are_codes(text):
            words.append(name)
            continue
        if filled.empty or (has_digits and cells.is_number(filled.iloc[:100]).all() and cells.is_number(filled).all()):
            numbers[name] = text
            marks |= set(fitting) if len(fitting := cells.decimal_marks(text)) == 1 else set()
        elif (booleans := cells.parse_booleans(text)) is not None:
            frame[name] = booleans
        elif has_digits and dates.holds_dates(text):
            times[name] = text
        else:
            if has_digits:
                cells.refuse_stray_words(text)
            words.append(name)
            continue
        if name in numbers:
            missing.update(frame[name][text.isna()].dropna().unique())
    # With no other sign, semicolons suggest decimal commas, but not firmly enough to read 1.234 as 1234.
    usual_mark = next(iter(marks)) if len(marks) == 1 else "." if not marks and separator != ";" else None
    for name, text in numbers.items():
        is_clear = usual_mark is not None and (marks or separator == "," or not text.str.contains(",").any())
        frame[name] = cells.parse_numbers(text, usual_mark if is_clear else None)
        if sign := cells.currency(text):
            frame.attrs.setdefault(cells.CURRENCIES, {})[name] = sign
    for name, text in times.items():
        day_first = dates.day_comes_first(text)
        frame[name] = dates.parse_dates(text, day_first)
        if day_first is not None:
            frame.attrs.setdefault(dates.DAY_FIRST, {})[name] = day_first
    missing = {word for word in missing if word.lower() not in _OFTEN_WORDS}
    for name in words:
        frame[name] = cells.with_one_spelling(frame[name].mask(frame[name].isin(missing)))
