"""Columns of many levels, levels that arrive late, ids, and series that grow."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import autoreg
from autoreg import Data
from autoreg.data.gather import gather
from autoreg.data.splits import split_rows
from autoreg.data.tables.encoding import fit_encoder
from autoreg.data.tables.features import encode_table
from autoreg.data.tables.ids import find_ids
from autoreg.data.tables.level_means import Supervision


def tune(model, data, **options):
    if isinstance(model, str | nn.Module):
        options["training"] = autoreg.Training(max_epochs=8, lr=0.01)
    return autoreg.tune(model, data, n_trials=2, n_jobs=1, progress=False, **options)


def sales(n_products, n_rows, name="p{}"):
    rng = np.random.default_rng(0)
    product, effect = rng.integers(n_products, size=n_rows), rng.normal(0, 10, n_products)
    table = pd.DataFrame({"product": list(map(name.format, product)), "size": rng.normal(size=n_rows)})
    return table.assign(y=effect[product] + table["size"])


def rmse(model, table):
    return np.sqrt(np.mean((model.predict(table) - table["y"]) ** 2))


def encoded(table, **roles):
    gathered = gather(Data(table, target="y", **roles), deadline=np.inf, own_step=False, ignore_index=-100)
    supervision = Supervision(split_rows(gathered), gathered.y)
    return encode_table(gathered.x, fit_encoder, supervision), supervision.split


@pytest.mark.parametrize(
    ("model", "name"), [("mlp", "p{}"), (Ridge(), "p{}"), (Ridge(), "the blue widget of size no{}")]
)
def test_three_hundred_products_each_count(model, name):
    table = sales(300, 5000, name)
    result = tune(model, Data(table[:4000], target="y"))
    assert rmse(result, table[4000:]) < 2
    assert result.score.value == pytest.approx(rmse(result.before_refit, table[4000:]), rel=0.5)


def test_thirty_thousand_products_take_a_hundred_columns():
    table = sales(30_000, 150_000)
    done, split = encoded(table)
    assert done.inputs.shape == (150_000, 101)
    assert np.corrcoef(done.inputs[split.test, -1], table["y"][split.test])[0, 1] > 0.95


@pytest.mark.parametrize("roles", [{}, {"time": "day"}])
def test_no_held_out_row_has_its_own_target_in_its_features(roles):
    table = sales(300, 1500).assign(day=np.arange(1500) // 3)
    before, split = encoded(table, **roles)
    for rows in (split.val, split.test):
        changed = table.assign(y=table["y"].mask(table.index.isin(rows), 1e3))
        np.testing.assert_array_equal(encoded(changed, **roles)[0].inputs, before.inputs)
    # Swapping targets keeps the training rows' mean and spread, so a further fold's rows must not change either.
    assert len(split.folds) > 1
    for fold in split.folds[1:]:
        y = table["y"].to_numpy().copy()
        y[fold.val] = y[fold.val[::-1]]
        after = encoded(table.assign(y=y), **roles)[0]
        np.testing.assert_allclose(after.inputs[fold.val], before.inputs[fold.val], atol=1e-5)


@pytest.mark.parametrize("kind", ["words", "numbers", "many classes", "outputs"])
def test_level_means_tell_any_kind_of_target_apart_in_few_columns(kind):
    rng = np.random.default_rng(0)
    level = rng.integers(200, size=4000)
    group = level % (50 if kind == "many classes" else 4)
    labels = {"words": group.astype(str), "outputs": rng.normal(size=(4, 40))[group % 4]}.get(kind, group)
    table = pd.DataFrame({"level": [f"l{each}" for each in level], "x": rng.normal(size=4000)})
    split = split_rows(gather(Data((table, labels)), deadline=np.inf, own_step=False, ignore_index=-100))
    supervision = Supervision(split, labels)
    means = encode_table(table, fit_encoder, supervision).inputs[:, -supervision.targets.shape[1] :]
    assert means.shape[1] <= 16
    neighbours = KNeighborsClassifier().fit(means[split.train], group[split.train])
    assert neighbours.score(means[split.test], group[split.test]) > 0.99


def test_level_means_are_stock_and_survive_saving(tmp_path):
    table = sales(300, 2000)
    result = tune(Ridge(), Data(table, target="y"))
    new = table[:20].assign(product=["new", None, *table["product"][2:20]]).drop(columns="y")
    assert b"autoreg" not in pickle.dumps(result.preprocessor)
    assert result.model.predict(result.preprocessor.transform(new)) == pytest.approx(result.predict(new), abs=1e-4)
    result.save(tmp_path / "saved")
    assert autoreg.load(tmp_path / "saved").predict(new).tolist() == result.predict(new).tolist()


@pytest.mark.parametrize(("model", "n_products"), [("mlp", 5), (Ridge(), 5), (Ridge(), 150)])
def test_the_refit_learns_a_level_that_first_appears_in_the_latest_rows(model, n_products):
    table = sales(n_products, 2000).assign(day=np.arange(2000))
    late = (table["day"] > 1800) & (table["day"] % 4 == 0)
    table.loc[late, "product"], table.loc[late, "y"] = "launched", 25 + table["size"]
    result = tune(model, Data(table, target="y", time="day"))
    assert rmse(result, table[late]) < 4
    assert rmse(result.before_refit, table[late]) > 15


@pytest.mark.parametrize("as_arrays", [False, True])
def test_mlp_follows_a_series_that_doubles_each_year(as_arrays):
    y = 100 * 2 ** (np.arange(521) / 52) * np.random.default_rng(0).normal(1, 0.02, 521)
    table = pd.DataFrame({"week": np.arange(520), "last": y[:-1], "y": y[1:]})
    past, future = table[:-52], table[-52:]
    data = Data((past[["last"]].to_numpy(), past["y"]), time=past["week"].to_numpy())
    result = tune("mlp", data if as_arrays else Data(past, target="y", time="week"))
    said = result.predict(future[["last"]].to_numpy() if as_arrays else future)
    assert said == pytest.approx(future["y"].to_numpy(), rel=0.25)


def sorted_by_class(name, first_id):
    rng = np.random.default_rng(first_id)
    y = np.repeat([0, 1, 2], 150)
    table = pd.DataFrame(2 * np.eye(3)[y] + rng.normal(size=(450, 3)), columns=["a", "b", "c"])
    return table.assign(**{name: first_id + np.arange(450)}, y=y)


BY_POSITION = make_pipeline(make_column_transformer((StandardScaler(), [0, 1, 2, 3])), LogisticRegression())


@pytest.mark.parametrize(
    ("model", "name"),
    [("mlp", "id"), (nn.Linear(4, 3), "n"), (KNeighborsClassifier(), "Unnamed: 0"), (BY_POSITION, "entry")],
)
def test_an_id_or_a_row_counter_is_no_feature(model, name, tmp_path):
    result, fresh = tune(model, Data(sorted_by_class(name, 0), target="y")), sorted_by_class(name, 450)
    assert np.mean(result.predict(fresh) == fresh["y"]) > 0.78
    assert result.predict_proba(fresh.drop(columns=name)).tolist() == result.predict_proba(fresh).tolist()
    if hasattr(model, "fit"):
        result.save(tmp_path / "saved")
        loaded = autoreg.load(tmp_path / "saved")
        alone = loaded.model.predict(loaded.preprocessor.transform(fresh.drop(columns="y")))
        assert alone.tolist() == result.predict(fresh).tolist()


def test_quantities_are_not_taken_for_ids_and_a_counter_in_time_order_is_a_trend():
    rng, rows = np.random.default_rng(0), np.arange(100)
    table = pd.DataFrame({"step": rows, "price": rng.permutation(10_000)[:100], "x": rows * 1.0, "shop_id": rows % 30})
    table = table.assign(order_id=rng.permutation(10_000)[:100])
    assert find_ids(table, rows, rows, in_order=False) == ["step", "order_id"]
    assert find_ids(table, rows, rows, in_order=True) == ["order_id"]
    assert find_ids(pd.concat([table, table]), rows, np.arange(200), in_order=False) == ["step", "order_id"]


def test_a_flag_or_a_column_that_starts_in_the_latest_rows_reaches_the_refit():
    day = np.arange(400)
    table = pd.DataFrame({"day": day, "flag": 1.0 * (day > 396), "late": np.where(day > 380, day, np.nan), "y": day})
    done, _ = encoded(table, time="day")
    assert np.corrcoef(done.inputs[:, 0], table["flag"])[0, 1] > 0.999
    assert np.corrcoef(done.inputs[381:, 1], day[381:])[0, 1] > 0.999
