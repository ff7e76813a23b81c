"""Find the table in a CSV or TSV file, and cut it into cells."""

import csv
import io
import lzma
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from autoreg.data.cells import is_number
from autoreg.errors import InputError

_SEPARATORS = "\t;|,"  # The comma is last so that it loses ties: it also turns up in names and numbers.
_HEAD_LINES = 200


def _open(path: Path) -> pa.NativeFile:
    """The file's bytes, decompressed as its suffix says."""
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return pa.BufferReader(lzma.decompress(path.read_bytes()))
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise InputError(f"{path} holds {len(names)} files. Unpack it and pass the one with the table.")
            return pa.BufferReader(archive.read(names[0]))
    return pa.input_stream(path, compression={".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(suffix))


def _lines(path: Path) -> Iterator[str]:
    with io.TextIOWrapper(_open(path), encoding="utf-8-sig", newline="") as text:
        yield from text


def _records(lines: Iterator[str] | list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line."""
    # The csv module refuses very long cells, and its limit is global state. Only their place matters here.
    limit = csv.field_size_limit() // 2
    reader = csv.reader(
        (line if len(line) < limit else _outline(line, separator) for line in lines), delimiter=separator
    )
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield reader.line_num, stripped


def _outline(line: str, separator: str) -> str:
    return separator.join(part if len(part) < 200 else part[:100] + part[-100:] for part in line.split(separator))


def _is_comment(cells: Sequence[str]) -> bool:
    """A row that only starts with "#" may be data: "#17" or "#ff0000"."""
    return cells[0].startswith("#" if len(cells) == 1 else ("# ", "##"))


def _n_filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


@dataclass(frozen=True, kw_only=True, slots=True)
class DelimitedFile:
    """Where a file's table starts, and how its rows are split."""

    path: Path
    separator: str
    header_line: int
    names: list[str]
    """One for each cell of a row; empty where the header is."""
    quotes_text: bool
    """As R does, in whose files a bare NA is a missing value and a quoted one is a word."""

    @classmethod
    def survey(cls, path: Path) -> "DelimitedFile":
        """Work out the layout from the first lines."""
        head = list(islice(_lines(path), _HEAD_LINES))
        separator = max(_SEPARATORS, key=lambda each: _regularity(head, each))
        if not _regularity(head, separator):
            separator = "\t" if ".tsv" in path.name.lower() else ","
        records = list(_records(head, separator))
        if not records:
            raise InputError(f"{path} is empty. It needs a line of column names, then a line for each row.")
        start = _header_position([cells for _, cells in records])
        line, names = records[start]
        body = [cells for _, cells in records[start + 1 :]]
        if body and all(len(cells) == len(names) + 1 and not cells[-1] for cells in body):
            names = [*names, ""]  # Every row but the header ends with a separator.
        if _is_data(names, body):
            raise InputError(f"Line {line} of {path} holds values, not column names. Add a line of names above it.")
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"Line {line} of {path} names two columns {repeated[0]!r}. Rename or remove one.")
        quotes_text = head[line - 1].startswith('"') and any('"' in each for each in head[line:])
        return cls(path=path, separator=separator, header_line=line, names=names, quotes_text=quotes_text)

    def batches(self, positions: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """The columns at `positions` as text, some thousands of rows at a time."""
        keys = [str(position) for position in range(len(self.names))]
        block_size = max(2**20, 4096 * len(keys))  # Many rows in a batch, however wide they are.

        def on_ragged(row: pa.csv.InvalidRow) -> str:
            cells = row.text.split(self.separator)
            return "skip" if not "".join(cells).strip() or _is_comment(cells) else "error"

        try:
            with _open(self.path) as stream:
                yield from pa.csv.open_csv(
                    stream,
                    pa.csv.ReadOptions(
                        column_names=keys, skip_rows=self.header_line, block_size=block_size, use_threads=False
                    ),
                    pa.csv.ParseOptions(
                        delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged
                    ),
                    pa.csv.ConvertOptions(
                        column_types=dict.fromkeys(keys, pa.string()),
                        include_columns=[keys[position] for position in positions],
                        null_values=["", "NA"] if self.quotes_text else [""],
                        strings_can_be_null=True,
                        quoted_strings_can_be_null=False,
                    ),
                )
        except pa.ArrowInvalid:
            self.check_quotes()
            self._check_rows()
            raise

    def line_of(self, position: int, value: str) -> int | None:
        """The first line with `value` in the column at `position`."""
        return next((line for line, cells in self._rows() if cells[position : position + 1] == [value]), None)

    def check_quotes(self) -> None:
        """Refuse a quote that never closes, which swallows the rows after it."""
        opened = None
        for number, line in enumerate(_lines(self.path), start=1):
            if line.count('"') % 2 and opened:
                opened = None
            elif line.count('"') % 2 and (line.startswith('"') or f'{self.separator}"' in line):
                opened = number
        if opened:
            raise InputError(
                f"Line {opened} of {self.path} opens a quote that never closes. "
                "Close it or, if the file was cut short, copy or export it again."
            )

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        return (record for record in _records(_lines(self.path), self.separator) if record[0] > self.header_line)

    def _check_rows(self) -> None:
        rows, line = self._rows(), None
        for line, cells in rows:
            if len(cells) == len(self.names) or _is_comment(cells):
                continue
            if len(cells) > len(self.names):
                remedy = f"Put quotes round any cell that contains {self.separator!r}, or name every column."
            elif next(rows, None) is None:
                remedy = "If the file was cut short, copy or export it again; if the line is a note, delete it."
            else:
                remedy = "Add the missing cells, empty if need be, or delete the line."
            raise InputError(
                f"Line {line} of {self.path} has {len(cells)} cells ({self.separator.join(cells)[:60]!r}), "
                f"but the header on line {self.header_line} has {len(self.names)}. {remedy}"
            )
        if line is None:
            raise self.no_rows()

    def no_rows(self) -> InputError:
        """The error for a header with nothing under it."""
        return InputError(f"{self.path} has column names but no rows. Export it again with its data.")


def _regularity(head: list[str], separator: str) -> int:
    """How many of the first rows `separator` cuts into the same number of cells; 0 if it leaves most whole."""
    widths = [len(cells) for _, cells in _records(head, separator) if not _is_comment(cells)]
    counts = Counter(width for width in widths if width > 1)
    return max(counts.values()) if counts and (widths[0] > 1 or 2 * counts.total() > len(widths)) else 0


def _header_position(rows: list[list[str]]) -> int:
    """The first row that is not a title or a comment: those fill few of the table's columns."""
    width = Counter(len(cells) for cells in reversed(rows)).most_common(1)[0][0]
    used = max(_n_filled(cells) for cells in rows if len(cells) == width)
    for position, cells in enumerate(rows[:-1]):
        is_title = bool(cells[0]) and _n_filled(cells) <= used // 2
        is_remark = _is_comment(cells) and (len(cells) != width or _is_comment(rows[position + 1]))
        if not is_title and not is_remark:
            return position
    return len(rows) - 1


def _is_data(names: list[str], body: list[list[str]]) -> bool:
    """Whether a supposed header is like the rows under it. Numbers in rising order are names: 0, 1, 2, or years."""
    numeric = is_number(pd.Series(names, dtype="str")).tolist()
    numbers = pd.to_numeric(pd.Series(names)[numeric], errors="coerce")
    if not any(numeric) or (all(numeric) and numbers.is_monotonic_increasing and numbers.is_unique):
        return False
    return all(numeric[i] or any(cells[i : i + 1] == [name] for cells in body) for i, name in enumerate(names))
