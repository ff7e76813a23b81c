"""A table of predictions for a file of rows, safe to open in a spreadsheet."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from autoreg.core.errors import InputError
from autoreg.data.tables.files import find_column, read_table
from autoreg.io.folder import replace_file

if TYPE_CHECKING:
    from autoreg.result import Result

# What starts a formula (OWASP, "CSV Injection"), unless the cell is just a signed number.
_FORMULA = r"^(?![+-]\d+(\.\d+)?\Z)(?=[\t\r]|\s*[=+\-@])"


def predict_table(result: "Result", path: str, keep: Sequence[str]) -> pd.DataFrame:
    """The columns that name each row, as they were written, and then the predictions."""
    predictor, names = result.predictor, result.provenance.names
    naming = [name for role in ("id", "groups", "time") for name in names.get(role, ())]
    as_written = [*naming, *keep, *predictor.text_columns()]
    features = set(predictor.columns or ())
    if not predictor.encodes:  # the model takes these as they are, so they must keep their types
        as_written = [name for name in as_written if name not in features]
    table = read_table(path, text_columns=as_written)
    carried = [*_present(table, naming), *(find_column(table, name, "--keep") for name in keep)]
    ids = table[list(dict.fromkeys(carried))]
    if predictor.columns is None:  # tuned on arrays, so the file's columns count by their order
        table = table.drop(columns=ids.columns)
        if words := [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]:
            raise InputError(f"The model takes only numbers, and {words[0]!r} has text. Pass --keep {words[0]}.")
    said = _predictions(result, predictor.outputs(table))
    _warn_of_gaps(table[_present(table, [name for name in predictor.columns or table if name not in naming])])
    if taken := [name for name in ids if name in said]:
        raise InputError(f"The column {taken[0]!r} has the name of one that predict writes. Rename it.")
    return pd.concat([ids, said], axis=1)


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def as_text(values: Any) -> Any:
        # Python's own regular expressions, since Arrow's cannot look ahead.
        return values.astype("string[python]").str.replace(_FORMULA, "'", regex=True)

    safe = pd.DataFrame({name: as_text(each) if each.dtype.kind == "O" else each for name, each in table.items()})
    return str(safe.to_csv(index=False, header=list(as_text(table.columns)), lineterminator="\r\n"))


def write_table(table: pd.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    content = table.to_parquet(index=False) if path.suffix.lower() == ".parquet" else as_csv(table).encode()
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout, must not be replaced
        path.write_bytes(content)
    else:
        replace_file(path.resolve(), lambda file: file.write(content))


def _warn_of_gaps(features: pd.DataFrame) -> None:
    """Empty cells are filled in, which would hide a line of units or a column that an export lost."""
    empty = features.isna()
    if (rows := empty.all(axis=1).to_numpy()).any():
        print(
            f"autoreg: {rows.sum():,} of the rows have no feature at all, first row {rows.argmax() + 1} below the "
            "header. Their predictions are guesses.",
            file=sys.stderr,
        )
    if len(features) > 1 and (columns := empty.columns[empty.all()].tolist()):
        print(f"autoreg: every row is empty in {', '.join(map(repr, columns))}.", file=sys.stderr)


def _present(table: pd.DataFrame, names: Sequence[str]) -> list[Any]:
    found = []
    for name in names:
        with suppress(InputError):
            found.append(name if name in table else find_column(table, name, "id"))
    return found


def _predictions(result: "Result", outputs: Any) -> pd.DataFrame:
    target = result.predictor.target
    said = target.decode(outputs, result.threshold).reshape(len(outputs), -1)
    if target.kind == "classes" and target.classes is not None:
        chances = {f"probability_{label}": outputs[:, i] for i, label in enumerate(target.classes.tolist())}
        return pd.DataFrame({"prediction": said[:, 0], **chances})
    names = result.provenance.names.get("target", ())
    suffixes = [f"_{each}" for each in (names if len(names) == said.shape[1] else range(said.shape[1]))]
    suffixes = [""] if len(suffixes) == 1 else suffixes
    columns = {f"prediction{suffix}": said[:, i] for i, suffix in enumerate(suffixes)}
    if target.kind == "multilabel":
        chances = outputs.reshape(said.shape)
        columns |= {f"probability{suffix}": chances[:, i] for i, suffix in enumerate(suffixes)}
    return pd.DataFrame(columns)
