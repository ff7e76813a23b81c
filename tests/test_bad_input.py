import gzip

import numpy as np
import pandas as pd
import pytest
from torch import nn

import autoreg
from autoreg import Data
from autoreg.core.errors import InputError
from autoreg.data.tables import encoding

N = 60
X = np.random.default_rng(0).normal(size=(N, 3))
Y = np.arange(N) % 2
TABLE = pd.DataFrame({"age": X[:, 0], "town": np.resize(["Oslo", "Rome", "Bern"], N), "price": X[:, 1]})


def with_cell(values, row, cell):
    changed = np.array(values, dtype=float if isinstance(cell, float) and values.dtype != "str" else object)
    changed[row] = cell
    return changed


def edited(column, cell, **roles):
    return Data(TABLE.assign(**{column: with_cell(TABLE[column], 17, cell)}), **{"target": "price"} | roles)


CASES = {
    "misspelt target": (Data(TABLE, target="prize"), "target column 'prize'.*Did you mean 'price'"),
    "no target": (TABLE, 'no target.*target="column"'),
    "only a target": (Data(TABLE[["price"]], target="price"), "no feature columns"),
    "empty target": (edited("price", np.nan), "'price' is empty.* row 17.*Drop those rows"),
    "empty label": (edited("town", None, target="town"), "'town' is empty.* row 17"),
    "blank label": (edited("town", "", target="town"), "'town' is empty.* row 17"),
    "infinite target": (edited("price", np.inf), "'price' is infinite at row 17"),
    "word in target": (edited("price", "n/a"), "'price' is text among numbers at row 17"),
    "numbers as text": (Data(TABLE.astype({"price": str}), target="price"), "convert it to numbers"),
    "dates as target": ((X, pd.date_range("2024-01-01", periods=N)), "datetime64.*Convert it"),
    "constant target": (Data((X, np.full(N, 2.5)), task="regression"), "2.5 in every row"),
    "one class": ((X, ["a"] * N), "only one class, 'a'"),
    "one class early on": (Data((X, np.arange(N) > 55), time=np.arange(N)), "training rows hold only one class"),
    "infinite cell": (edited("age", -np.inf), "'age'.*17.*infinite"),
    "list in a cell": (Data(TABLE.assign(tags=[["a"]] * N), target="price"), "'tags'.*several values"),
    "infinite in array": ((with_cell(X, (17, 2), np.inf), Y), "infinite value at row 17, column 2"),
    "NaN in array": ((with_cell(X, (17, 2), np.nan), Y), "NaN at row 17, column 2.*DataFrame"),
    "text in array": ((with_cell(X, (17, 2), "tall"), Y), "must hold numbers.*DataFrame"),
    "ragged list": (([[1, 2]] * 17 + [[1]] * (N - 17), Y), "ragged: row 17.*Pad"),
    "ragged Series": ((pd.Series([[1, 2]] * 17 + [[1]] * (N - 17)), Y), "ragged: row 17.*Pad"),
    "lengths differ": ((X, Y[:-1]), "60 rows but y has 59"),
    "no rows": (Data(TABLE[:0], target="price"), "is empty"),
    "too few rows": ((X[:3], Y[:3]), "3 rows.*at least 5"),
    "three things": ((X, Y, Y), r"Pass \(x, y\)"),
    "repeated column": (Data(TABLE[["age", "age", "price"]], target="price"), "two columns named 'age'"),
    "val lacks a column": (Data(TABLE, TABLE.drop(columns="town"), target="price"), "'town' is not in the table"),
    "val is narrower": (Data((X, Y), (X[:, :2], Y)), r"val has x \(60, 2\)"),
    "val has other labels": (Data((X, Y), (X, Y.astype(str))), "labels such as 0, but the val data has '0'"),
    "one group": (Data((X, Y), groups=np.zeros(N)), "at least three groups"),
    "empty group": (edited("town", None, groups="town"), "groups is empty at row 17"),
    "short groups": (Data((X, Y), groups=[1, 2]), "60 rows. Give one value for each"),
    "name beside arrays": (Data((X, Y), groups="shop"), "not a table"),
    "empty time": (edited("age", np.nan, time="age"), "'age' is empty in row 17"),
    "gap too long": (Data((X, Y), time=np.arange(N), gap=50), "gap much shorter"),
    "negative weight": (Data((X, Y), weight=with_cell(np.ones(N), 17, -1.0)), "weight is -1.0 at row 17"),
    "no weight in training": (
        Data((X[:40], Y[:40]), (X[40:], Y[40:]), weight=np.arange(N) >= 40),
        "train rows all have weight zero",
    ),
    "unknown positive": (Data(TABLE, target="town", positive="Olso"), "Did you mean 'Oslo'"),
    "missing file": (Data("no_such_table.csv", target="price"), "no_such_table.csv"),
}


@pytest.mark.parametrize(("data", "message"), CASES.values(), ids=CASES)
def test_the_error_names_the_cause_and_the_remedy(data, message):
    with pytest.raises(InputError, match=message):
        autoreg.tune("mlp", data, n_trials=1, n_jobs=1, progress=False)


def test_a_truncated_file_is_refused(tmp_path):
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(TABLE.to_csv(index=False).encode())[:-200])
    with pytest.raises(InputError, match=r"table\.csv\.gz"):
        autoreg.tune("mlp", Data(path, target="price"))


def test_an_encoding_too_large_for_memory_names_its_widest_column(monkeypatch):
    monkeypatch.setattr(encoding, "_memory_bytes", lambda: 1000)
    with pytest.raises(InputError, match="'town' alone becomes 3 columns"):
        autoreg.tune("mlp", Data(TABLE, target="price"))


def test_a_network_of_the_wrong_width_is_told_the_width_and_shown_a_builder():
    with pytest.raises(InputError, match=r"(?s)4 columns wide.*def build\(n_features, n_outputs\)"):
        autoreg.tune(nn.Linear(2, 1), Data(TABLE, target="price"))
