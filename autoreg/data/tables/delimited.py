"""Find the table in a CSV, TSV or Excel file, and have Arrow cut it into cells of text."""

import csv
import io
import lzma
import zipfile
from collections import Counter
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from python_calamine import CalamineError

from autoreg.core.errors import InputError
from autoreg.data.tables.cells import as_text, is_number

_SEPARATORS = "\t;|,"  # The comma is last so that it loses ties: it also turns up in names and numbers.
_HEAD_LINES = 200


def read_cells(path: Path) -> tuple[pd.DataFrame, str]:
    """The table's cells as text, indexed by their lines, and the file's separator."""
    is_sheet = path.suffix.lower() == ".xlsx"
    content = _sheet_as_csv(path) if is_sheet else _decompressed(path)
    with io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="") as text:
        head = list(islice(text, _HEAD_LINES))
    separator = "," if is_sheet else _separator(head, usual="\t" if ".tsv" in path.name.lower() else ",")
    if not (rows := _rows(head, separator)):
        raise InputError(f"{path} is empty. It needs a line of column names, then a line for each row.")
    line = _header_line(rows)
    names, body = rows[line], [cells for number, cells in rows.items() if number > line]
    if body and all(len(cells) == len(names) + 1 and not cells[-1] for cells in body):
        names = [*names, ""]  # Every row but the header ends with a separator.
    if _is_data(names, body):
        raise InputError(f"Line {line} of {path} holds values, not column names. Add a line of names above it.")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"Line {line} of {path} names two columns {repeated[0]!r}. Rename or remove one.")
    # R quotes all text, so that a bare NA is a missing value and a quoted one is a word.
    gaps = ["", "NA"] if head[line - 1].startswith('"') and '"' in "".join(head[line:]) else [""]
    frame = _read_body(path, content, separator, line, len(names), gaps) if head[line:] else pd.DataFrame(columns=names)
    frame.columns = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    return _without_padding(frame, names), separator


def _without_padding(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Drop what spreadsheets and joined files leave: empty rows, repeats of the header and nameless empty columns."""
    suspects = frame[as_text(frame.iloc[:, 0]).fillna(names[0]) == names[0]]
    rows = np.strings.strip(suspects.to_numpy(np.dtypes.StringDType(), na_value=""))
    lines = suspects.index[(rows == "").all(axis=1) | ((rows == names).all(axis=1) & (len(names) > 1))]
    nameless = frame.columns[[not name for name in names]]
    return frame.drop(index=lines, columns=[name for name in nameless if as_text(frame[name]).isna().all()])


def _read_body(
    path: Path, content: bytes, separator: str, header_line: int, width: int, gaps: list[str]
) -> pd.DataFrame:
    keys = [str(position) for position in range(width)]
    skipped: list[pa.csv.InvalidRow] = []
    ragged: list[pa.csv.InvalidRow] = []

    def on_ragged(row: pa.csv.InvalidRow) -> str:
        cells = row.text.split(separator)
        (skipped if not "".join(cells).strip() or _is_comment(cells) else ragged).append(row)
        return "error" if ragged else "skip"

    reading = pa.csv.ReadOptions(
        use_threads=False, block_size=max(2**20, 4096 * width), skip_rows=header_line, column_names=keys
    )
    parsing = pa.csv.ParseOptions(
        delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
    )
    types = dict.fromkeys(keys, pa.large_string())
    converting = pa.csv.ConvertOptions(
        column_types=types, null_values=gaps, strings_can_be_null=True, quoted_strings_can_be_null=False
    )
    try:
        frame = pa.csv.read_csv(pa.BufferReader(content), reading, parsing, converting).to_pandas(use_threads=False)
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        remedy = f"Put quotes round any cell that contains {separator!r}, or name every column."
        if row.actual_columns < width:
            remedy = "Add the missing cells or close an open quote. If the file was cut short, export it again."
        raise InputError(
            f"Line {row.number} of {path} has {row.actual_columns} cells ({row.text[:60]!r}), "
            f"but the header on line {header_line} has {width}. {remedy}"
        ) from None
    frame.index = np.setdiff1d(header_line + 1 + np.arange(len(frame) + len(skipped)), [row.number for row in skipped])
    # A quote that opens in the last column and never closes makes one cell of all the later lines.
    if frame[keys[-1]].tail(1).str.contains("\n").any() and not content.rstrip().endswith(b'"'):
        raise InputError(f"Line {frame.index[-1]} of {path} opens a quote that never closes. Close it.")
    return frame


def _decompressed(path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.decompress(path.read_bytes())
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise InputError(f"{path} holds {len(names)} files. Unpack it and pass the one with the table.")
            return archive.read(names[0])
    with pa.input_stream(path, compression={".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(suffix)) as stream:
        return bytes(stream.read())


def _sheet_as_csv(path: Path) -> bytes:
    """The first sheet. As text, its titles, totals and words among numbers are met as they are in any other file."""
    try:
        sheet = pd.read_excel(path, header=None, dtype=object, keep_default_na=False, engine="calamine")
    except CalamineError as error:
        raise InputError(f"{path} is cut short, damaged or locked ({error}). Copy or export it again.") from error
    return str(sheet.to_csv(header=False, index=False)).encode()


def _rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The rows that are not blank, by their last lines, up to any cell that is too long for the csv module."""
    reader, rows = csv.reader(lines, delimiter=separator), {}
    with suppress(csv.Error):
        for cells in reader:
            rows[reader.line_num] = [cell.strip() for cell in cells]
    return {line: cells for line, cells in rows.items() if any(cells)}


def _is_comment(cells: list[str]) -> bool:
    """A row that only starts with "#" may be data: "#17" or "#ff0000"."""
    return cells[0].startswith("#" if len(cells) == 1 else ("# ", "##"))


def _separator(head: list[str], usual: str) -> str:
    """The one that cuts most rows into the same number of cells, or `usual` if each leaves most rows whole."""
    n_alike = {}
    for separator in _SEPARATORS:
        widths = [len(cells) for cells in _rows(head, separator).values() if not _is_comment(cells)]
        counts = Counter(width for width in widths if width > 1)
        if counts and (widths[0] > 1 or 2 * counts.total() > len(widths)):
            n_alike[separator] = max(counts.values())
    return max(n_alike, key=n_alike.__getitem__, default=usual)


def _header_line(rows: dict[int, list[str]]) -> int:
    """The first line that is not a title or a comment: those fill few of the table's columns."""
    width = Counter(len(cells) for cells in reversed(rows.values())).most_common(1)[0][0]
    used = max(sum(map(bool, cells)) for cells in rows.values() if len(cells) == width)
    for (line, cells), (_, below) in pairwise(rows.items()):
        is_title = bool(cells[0]) and sum(map(bool, cells)) <= used // 2
        if not is_title and not (_is_comment(cells) and (len(cells) != width or _is_comment(below))):
            return line
    return max(rows)


def _is_data(names: list[str], body: list[list[str]]) -> bool:
    """Whether a supposed header is like the rows under it. Numbers in rising order are names: 0, 1, 2, or years."""
    numeric = is_number(pd.Series(names, dtype="str")).tolist()
    numbers = pd.to_numeric(pd.Series(names)[numeric], errors="coerce")
    if not any(numeric) or (all(numeric) and numbers.is_monotonic_increasing and numbers.is_unique):
        return False
    return all(numeric[i] or any(cells[i : i + 1] == [name] for cells in body) for i, name in enumerate(names))
