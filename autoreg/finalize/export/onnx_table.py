"""A table's columns as the inputs of an ONNX graph, and the encoder as its first operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from autoreg.core.errors import InputError
from autoreg.data.tables import cells, encoding, many_levels
from autoreg.data.tables.columns import spelt
from autoreg.finalize.export.graph import Graph
from autoreg.finalize.export.parts import spelling_codes, table_of
from autoreg.finalize.predictor import Predictor


def add_columns(graph: Graph, predictor: Predictor, sample: pd.DataFrame) -> tuple[dict[str, str], dict[str, Any]]:
    """An input for each column that the model uses. Returns every column's value, and `sample` as those inputs."""
    table, kinds = table_of(predictor), encoding.column_kinds(predictor.preprocessor)
    sample = encoding.match_columns(sample, [name for name in table.columns if name not in table.unused])
    feed = {}
    for name, values in sample.rename(columns=str).items():
        own_kind = {"O": "category", "M": "date", "m": "duration"}.get(values.dtype.kind, "number")
        kind = own_kind if kinds is None else kinds[name]
        if kind not in ("number", "category"):
            raise InputError(
                f"The column {name!r} is of the kind {kind!r}, and an ONNX export takes only numbers and categories. "
                "Export to a .joblib file, or turn the column into numbers before you tune."
            )
        column = cells.as_numbers(values).to_numpy("float64") if kind == "number" else spelt(values).fillna("")
        feed[name] = np.asarray(column, np.float64 if kind == "number" else object)[:, None]
        graph.input(name, feed[name].dtype, [1])
    zeros = graph.cast(graph.apply("ConstantOfShape", graph.apply("Shape", next(iter(feed)))), np.float64)
    return {str(name): zeros if name in table.unused else str(name) for name in table.columns}, feed


def add_matrix(graph: Graph, columns: dict[str, str], categories: Mapping[Any, Sequence[Any]]) -> str:
    """The columns side by side, with categories as their codes, which is how boosters read a table."""
    coded = {
        str(name): _look_up(graph, str(name), list(map(str, levels)), False, np.c_[[*range(len(levels)), np.nan]])
        for name, levels in categories.items()
    }
    return graph.apply("Concat", *(graph.cast(each, np.float32) for each in (columns | coded).values()), axis=1)


def add_encoder(graph: Graph, encoder: Any, columns: dict[str, str]) -> str:
    """What `encoding.encode` gives."""
    described, blocks = encoding.described_columns(encoder), []
    for name, branch, names in encoding.fitted_branches(encoder):
        if name == "categories":
            for column in (described[each] for each in names):
                width = len(column.levels) + column.has_empty
                one_hot = np.eye(width + 1, width)
                blocks.append(_look_up(graph, columns[column.name], column.levels, column.has_empty, one_hot))
        elif name.startswith(many_levels.PREFIX):
            levels, means = many_levels.levels_of(branch), many_levels.means_of(branch)
            blocks.append(_look_up(graph, columns[names[0]], levels, False, means))
        else:
            blocks += _numbers(graph, graph.apply("Concat", *(columns[each] for each in names), axis=1), branch)
    return graph.apply("Concat", *(graph.cast(block, np.float32) for block in blocks), axis=1)


def _look_up(graph: Graph, column: str, levels: Sequence[str], has_empty: bool, table: np.ndarray) -> str:
    """Each cell's row of `table`, whose last row is for unknown cells."""
    codes = spelling_codes(levels, has_empty=has_empty)
    found = graph.apply(
        "LabelEncoder",
        graph.apply("Reshape", column, np.array([-1])),
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=len(table) - 1,
    )
    return graph.apply("Gather", table.astype(np.float32), found)


def _numbers(graph: Graph, values: str, branch: Pipeline) -> list[str]:
    """The steps of `branches.numbers`."""
    empty, imputer, is_scaled = graph.apply("IsNaN", values), branch[-1], isinstance(branch[-2], StandardScaler)
    bounds = branch[-2 - is_scaled].kw_args
    values = graph.apply("Min", graph.apply("Max", values, bounds["a_min"]), bounds["a_max"])
    if is_scaled:
        values = graph.apply("Div", graph.apply("Sub", values, branch[-2].mean_), branch[-2].scale_)
    marked = imputer.indicator_.features_
    marks = [graph.apply("Gather", empty, marked, axis=1)] if len(marked) else []
    return [graph.apply("Where", empty, imputer.statistics_, values), *marks]
