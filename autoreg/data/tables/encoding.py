"""Turn a table's columns into the numbers that a model takes, with a stock scikit-learn transformer."""

import copy
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import sklearn
from scipy import sparse
from sklearn.base import TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline, make_pipeline

from autoreg.core.errors import InputError
from autoreg.data.inputs import ColumnType, Rows, thinned
from autoreg.data.tables import branches, many_levels, money
from autoreg.data.tables.columns import MAX_LEVELS, Column, coerce, describe, level_codes
from autoreg.data.tables.dates import DAY_FIRST
from autoreg.data.tables.files import find_columns
from autoreg.data.tables.ids import find_ids
from autoreg.data.tables.level_means import Supervision

_SAMPLE_ROWS = 20_000
_CHUNK_CELLS = 1_000_000


def fit_encoder(frame: pd.DataFrame, rows: Rows, supervision: Supervision, *, scale: bool = True) -> TransformerMixin:
    """Fit a transformer for the feature columns in `frame` on `frame.iloc[rows]`.

    Kinds and levels come from every row that the refit may learn from; means, medians and vocabularies from an even
    sample of `rows`. `scale=False` leaves numbers as they are, for trees.
    """
    names = [str(name) for name in frame.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The table has two columns named {repeated[0]!r}. Rename or remove one.")
    table, rows, known = frame.set_axis(names, axis=1), np.sort(rows), supervision.split.refit
    day_first, table.attrs = table.attrs.get(DAY_FIRST, {}), {}
    numeric_ids = find_ids(table, rows, known, in_order=supervision.split.in_order)
    columns = [
        Column(name=name, kind="id") if name in numeric_ids else describe(values.iloc[known], day_first.get(name))
        for name, values in table.items()
    ]
    ids = [column.name for column in columns if column.kind == "id"]
    columns = [many_levels.with_room_for_means(column, table, supervision) for column in columns]
    notes = [note for column in columns if (note := _note(column))]
    require_features(any(column.is_used for column in columns), notes)
    # The user's network may be built for exactly the columns of a table of numbers, so its ids stay, as zeros.
    is_plain = all(values.dtype.kind in "biuf" and not values.hasnans for _, values in table.items())
    used = columns if is_plain else [column for column in columns if column.is_used]

    # More rows get fewer words, to keep a text column within about a gigabyte.
    max_terms = int(np.clip(250_000_000 // len(frame), 100, 1000))
    _check_memory(len(frame), {each.name: max_terms if each.kind == "text" else len(each.levels) or 1 for each in used})
    sample, held_out = _samples(table, rows, np.setdiff1d(known, rows), used)
    is_renamed = not all(type(name) is str for name in frame.columns)
    parts = _branches(table, sample, held_out, used, scale, max_terms, is_renamed)
    parts += many_levels.mean_branches(table, used, supervision)
    transformer = ColumnTransformer(parts, sparse_threshold=0)
    encoder = make_pipeline(*branches.renaming(names), transformer) if is_renamed else transformer
    with sklearn.config_context(transform_output="default"):
        transformer.fit(sample)
        if is_renamed:
            for _, step in encoder.steps[:-1]:
                step.fit(sample)
    for _, branch, _ in _fitted_means(encoder):  # Fitting made objects of the levels, which are costly to save.
        branch[-2].categories_ = branch[-2].categories
    # Plain values on the stock object, so that they are saved with it.
    encoder.table_columns_ = [asdict(column) for column in used]
    encoder.table_ids_ = ids
    encoder.table_notes_ = notes + (_outlier_notes(transformer, sample, ids) if scale else [])
    return encoder


def encode(encoder: TransformerMixin, frame: pd.DataFrame) -> np.ndarray:
    """What `encoder.transform` gives, as float32 of shape (rows, width), even if names and types differ."""
    columns, transformer = described_columns(encoder), _column_transformer(encoder)
    table = match_columns(frame, columns, ids=[name for name, column in columns.items() if column.kind == "id"])
    table.attrs = {}
    _check_memory(len(table), Counter(source_columns(encoder)))
    encoded = np.zeros((len(table), max(part.stop for part in transformer.output_indices_.values())), dtype=np.float32)
    for name, branch, names in fitted_branches(encoder):
        block = encoded[:, transformer.output_indices_[name]]
        if name == "categories":
            _write_one_hot(block, table, [columns[each] for each in names])
            continue
        if name.startswith(many_levels.PREFIX):
            block[:] = many_levels.means_of(branch)[level_codes(table[names[0]], many_levels.levels_of(branch))]
            continue
        values = pd.DataFrame({each: coerce(table[each], columns[each]).array for each in names}, copy=False)
        # A chunk is copied several times in double precision, so it must be a small part of the table.
        step = max(min(_CHUNK_CELLS // block.shape[1], max(len(table) // 16, 4000)), 1000)
        with sklearn.config_context(transform_output="default", assume_finite=True):
            for start in range(0, len(table), step):
                chunk = branch.transform(values.iloc[start : start + step])
                block[start : start + step] = chunk.toarray() if sparse.issparse(chunk) else chunk
    return encoded


def encode_for_training(
    encoder: TransformerMixin, frame: pd.DataFrame, supervision: Supervision
) -> tuple[np.ndarray, TransformerMixin]:
    """The encoded rows, none of which holds its own target, and the encoder for a model that was refitted on them.

    That encoder's level means come from the held-out rows too, so it knows the levels that first appear there.
    """
    encoded = encode(encoder, frame)
    if not _fitted_means(encoder):
        return encoded, encoder
    refitted = copy.deepcopy(encoder)
    for name, branch, names in _fitted_means(refitted):
        values, part = match_columns(frame, names)[names[0]], _column_transformer(encoder).output_indices_[name]
        many_levels.refit(branch, values, supervision, encoded[:, part])
    return encoded, refitted


def match_columns(frame: pd.DataFrame, names: Iterable[Hashable], ids: Collection[str] = ()) -> pd.DataFrame:
    """The columns of `frame` that `names` mean, under those names and in their order. Those in `ids` are zero."""
    names = list(names)
    needed = [name for name in names if str(name) not in ids]
    table = frame[find_columns(frame, needed, "feature")].set_axis(needed, axis=1)
    return table if needed == names else table.reindex(columns=names, fill_value=0)


def join_tables(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The rows of `frames`, one after another, under the first one's column names."""
    first, *others = tables = [match_columns(frame, frames[0].columns) for frame in frames]
    signs = first.attrs.get(money.CURRENCIES, {})
    for table in others:
        money.require_same_currencies(signs, money.currencies(table, signs))
    joined = pd.concat(tables, ignore_index=True)
    joined.attrs = first.attrs
    return joined


def require_features(has_some: bool, notes: Sequence[str]) -> None:
    if not has_some:
        raise InputError(" ".join(["The table has no feature to learn from.", *notes, "Add a column that has."]))


def id_note(name: str) -> str:
    return f"Left out {name!r}: it looks like an id or a row counter, with a different value in nearly every row."


def column_type_of(values: pd.Series) -> ColumnType:
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.categories.inferred_type in ("string", "integer"):
        return list(values.cat.categories.tolist())
    return "text" if pd.api.types.infer_dtype(values) == "string" else str(values.dtype)


def as_stored(frame: pd.DataFrame, columns: Mapping[Hashable, ColumnType], ids: Collection[str] = ()) -> pd.DataFrame:
    """`frame` for a model that takes a table unencoded, whose own encoders know cells only in their training form."""
    frame = match_columns(frame, columns, ids)
    for name, column_type in columns.items():
        values = frame[name]
        if isinstance(column_type, list):
            frame[name] = values.astype("category").cat.set_categories(column_type)
        elif values.dtype != object and (column_type == "object" or (column_type == "text" and values.isna().all())):
            # pandas reads booleans with gaps as objects, and an all-empty column of text as floats.
            frame[name] = values.astype(object).mask(values.isna(), np.nan)
    return frame


def source_columns(encoder: TransformerMixin) -> list[str]:
    """For each encoded column, the name of the table's column that it came from."""
    columns, sources = described_columns(encoder), []
    for name, branch, names in fitted_branches(encoder):
        if name == "categories":
            sources += [each for each in names for _ in range(len(columns[each].levels) + columns[each].has_empty)]
        elif name == "numbers":
            sources += [*names, *(names[position] for position in branch[-1].indicator_.features_)]
        else:
            part = _column_transformer(encoder).output_indices_[name]
            sources += names * (part.stop - part.start)
    return sources


def column_kinds(preprocessor: Any) -> dict[str, str] | None:
    """What each column is encoded as, by name. None where the model takes a table and encodes it itself."""
    if not hasattr(preprocessor, "table_columns_"):
        return None
    return {name: column.kind for name, column in described_columns(preprocessor).items() if column.is_used}


def text_columns(encoder: TransformerMixin) -> list[str]:
    """The columns that `read_table` should leave as written, for `encode` to read as they were read in training."""
    return [name for name, column in described_columns(encoder).items() if column.kind in ("category", "text", "date")]


def known_levels(encoder: TransformerMixin) -> dict[str, list[str]]:
    """By column, the values that the encoder tells apart."""
    means = {names[0]: many_levels.levels_of(branch) for _, branch, names in _fitted_means(encoder)}
    return {name: column.levels for name, column in described_columns(encoder).items()} | means


def described_columns(encoder: TransformerMixin) -> dict[str, Column]:
    return {fields["name"]: Column(**fields) for fields in encoder.table_columns_}


def _column_transformer(encoder: TransformerMixin) -> ColumnTransformer:
    return encoder[-1] if isinstance(encoder, Pipeline) else encoder


def fitted_branches(encoder: TransformerMixin) -> list[tuple[str, Pipeline, list[str]]]:
    return [each for each in _column_transformer(encoder).transformers_ if each[0] != "remainder"]


def _fitted_means(encoder: TransformerMixin) -> list[tuple[str, Pipeline, list[str]]]:
    return [each for each in fitted_branches(encoder) if each[0].startswith(many_levels.PREFIX)]


def _samples(
    table: pd.DataFrame, rows: Rows, held_out: Rows, columns: Sequence[Column]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A bounded number of `rows` and of `held_out`, coerced. In the first, each column shows values and any gap."""
    chosen = [rows if len(rows) <= _SAMPLE_ROWS else np.random.default_rng(0).choice(rows, _SAMPLE_ROWS, replace=False)]
    # Whole columns are coerced, so that a bad cell is reported now wherever it is.
    coerced = {each.name: coerce(table[each.name], each) for each in columns if each.kind != "category"}
    for values in coerced.values():
        if values.hasnans:
            empty = values.isna().to_numpy()
            chosen.append(rows[empty[rows]][:1])
            if (~empty[chosen[0]]).sum() < 100:
                source = held_out if empty[rows].all() else rows
                chosen.append(source[~empty[source]][:100])

    def at(positions: Rows) -> pd.DataFrame:
        return pd.DataFrame({name: coerced.get(name, values).array[positions] for name, values in table.items()})

    return at(np.unique(np.concatenate(chosen))), at(thinned(held_out, _SAMPLE_ROWS))


def _branches(
    table: pd.DataFrame,
    sample: pd.DataFrame,
    held_out: pd.DataFrame,
    columns: Sequence[Column],
    scale: bool,
    max_terms: int,
    is_renamed: bool,
) -> list[tuple[str, Pipeline, list[str]]]:
    """Numbers share one branch and categories another, since each branch costs milliseconds."""

    def casts_to_float(column: Column) -> bool:
        dtype = table[column.name].dtype
        if is_renamed and column.has_empty and not isinstance(dtype, np.dtype):
            return False  # Renaming passes through objects, among which pandas.NA does not cast.
        if dtype.kind in "biuf":
            return True
        return pd.api.types.infer_dtype(table[column.name], skipna=False) not in ("string", "mixed", "mixed-integer")

    found = []
    if numbers := [each.name for each in columns if each.kind in ("number", "id") and casts_to_float(each)]:
        ids = [each.name for each in columns if each.kind == "id"]
        found.append(
            ("numbers", branches.numbers(sample[numbers], held_out[numbers], scale=scale, zeroed=ids), numbers)
        )
    if categories := [each for each in columns if each.kind == "category"]:
        found.append(("categories", branches.categories(categories), [each.name for each in categories]))
    for position, column in enumerate(columns):
        if column.kind == "text":
            branch = branches.words(max_terms)
        elif column.kind in ("date", "duration"):
            from_periods = isinstance(table[column.name].dtype, pd.PeriodDtype)
            branch = branches.times(sample[column.name], column, from_periods=from_periods)
        elif column.kind == "number" and column.name not in numbers:
            branch = branches.numbers(sample[[column.name]], held_out[[column.name]], scale=scale, from_text=True)
        else:
            continue
        found.append((f"{column.kind}_{position}", branch, [column.name]))
    return found


def _write_one_hot(block: np.ndarray, table: pd.DataFrame, columns: Sequence[Column]) -> None:
    """`OneHotEncoder` looks up each cell in Python; this looks up each distinct value."""
    offset = 0
    for column in columns:
        codes = level_codes(table[column.name], column.levels, column.has_empty)
        known = np.flatnonzero(codes >= 0)
        block[known, offset + codes[known]] = 1
        offset += len(column.levels) + column.has_empty


def _note(column: Column) -> str | None:
    if column.kind == "empty":
        return f"Dropped {column.name!r}: it is empty."
    if column.kind == "id":
        return id_note(column.name)
    if column.n_levels > MAX_LEVELS:
        return f"Encoded each of the {column.n_levels:,} values of {column.name!r} by its mean target in other rows."
    return None


def _outlier_notes(transformer: ColumnTransformer, sample: pd.DataFrame, ids: Collection[str]) -> list[str]:
    capped: list[str] = []
    for name, branch, names in fitted_branches(transformer):
        if name.startswith("number"):
            bounds, values = branch[-3].kw_args, sample[names].to_numpy("float64")
            capped += np.array(names)[((values < bounds["a_min"]) | (values > bounds["a_max"])).any(axis=0)].tolist()
    capped = [name for name in capped if name not in ids]
    others = f" and {len(capped) - 3} more columns" if len(capped) > 3 else ""
    return [f"Capped extreme values of {', '.join(map(repr, capped[:3]))}{others}."] if capped else []


def _memory_bytes() -> float:
    """The machine's memory, or its container's if that is less."""
    total = int(psutil.virtual_memory().total)
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def _check_memory(n_rows: int, widths: dict[str, int]) -> None:
    """Refuse an encoding of over half the memory: training needs room for copies of parts of it."""
    needed, memory = 4 * n_rows * sum(widths.values()), _memory_bytes()
    if needed > memory / 2:
        widest = max(widths, key=widths.__getitem__)
        remedy = (
            f"Column {widest!r} alone becomes {widths[widest]:,} columns: drop it, merge its values, or use fewer rows."
            if widths[widest] > 2
            else "Use fewer rows or columns."
        )
        raise InputError(
            f"Encoding {n_rows:,} rows as {sum(widths.values()):,} columns needs {needed / 1e9:.1f} GB, "
            f"over half of this machine's {memory / 1e9:.1f} GB. {remedy}"
        )
