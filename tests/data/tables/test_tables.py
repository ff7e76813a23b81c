import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score, root_mean_squared_error
from torch import nn

import autoreg
from autoreg import Data
from autoreg.core.errors import InputError
from autoreg.learners.torch.models.mlp import mlp


def tune(data, model="mlp", epochs=15, **options):
    training = autoreg.Training(max_epochs=epochs, lr=0.01)
    return autoreg.tune(model, data, **{"n_trials": 2, "training": training, "n_jobs": 1, "progress": False} | options)


def flats(n=500, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "ref": [f"r{seed}x{i}" for i in range(n)],
            "area": rng.uniform(20, 120, n).round(1),
            "town": rng.choice(["Oslo", "Rome", "Bern"], n),
            "lift": rng.random(n) < 0.5,
            "sold": pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 300, n), "D"),
            "floor": np.where(rng.random(n) < 0.1, np.nan, rng.integers(0, 9, n)),
        }
    )
    return table.assign(price=1e6 + 1e4 * table["area"] + 5e5 * (table["town"] == "Oslo") + 2e5 * table["lift"])


@pytest.fixture(scope="module")
def priced():
    return tune(Data(flats(), target="price"))


def test_a_large_target_is_learned_and_comes_back_in_its_units(priced):
    new = flats(200, 1)
    error = root_mean_squared_error(new["price"], priced.predict(new))
    assert error < 0.1 * new["price"].std()
    assert error / 3 < priced.score.value < 3 * error
    assert priced.provenance.names == {"target": ("price",), "id": ("ref",)}


@pytest.mark.parametrize("name", ["flats.csv", "flats.csv.gz", "flats.parquet"])
def test_a_file_gives_what_its_table_gives(priced, tmp_path, name):
    table, path = flats(), tmp_path / name
    table.to_parquet(path) if name.endswith("parquet") else table.to_csv(path, index=False)
    result = tune(Data(path, target="price"))
    assert result.score == priced.score
    assert result.predict(path).tolist() == priced.predict(table).tolist()


def test_new_rows_are_matched_by_name_in_any_form(priced):
    new = flats(5, 1)
    expected = priced.predict(new)
    assert priced.predict(new.drop(columns="price").iloc[:, ::-1].assign(extra=1)) == pytest.approx(expected)
    assert priced.predict(new.to_dict("records")) == pytest.approx(expected)
    assert priced.predict(new.to_dict("list")) == pytest.approx(expected)
    assert priced.predict(new.iloc[2]) == pytest.approx(expected[2:3])
    assert priced.predict(new.iloc[2].to_dict()) == pytest.approx(expected[2:3])
    assert priced.predict(new[:0]).shape == (0,)
    with pytest.warns(UserWarning, match="'town' is unknown"):
        assert priced.predict(new.assign(town="Lima")) == pytest.approx(expected, abs=7e5)
    with pytest.raises(InputError, match="'area' is not in the table"):
        priced.predict(new.drop(columns="area"))


def test_the_encoder_learns_from_training_rows_only():
    table = flats()
    result = tune(Data(table, test=flats(100, 1).assign(town="Lima", area=1e4), target="price"), epochs=1)
    assert not any("Lima" in name for name in result.preprocessor.get_feature_names_out())
    assert abs(result.preprocessor.transform(table)[:, 0].mean()) < 0.1


def test_the_model_and_its_preprocessor_run_without_autoreg(priced, tmp_path):
    new = flats(5, 1)
    (tmp_path / "all.pickle").write_bytes(pickle.dumps((priced.model, priced.preprocessor, new)))
    script = (
        "import pickle, sys, torch; sys.modules['autoreg'] = None;"
        "model, encoder, new = pickle.load(open('all.pickle', 'rb'));"
        "print(*model(torch.tensor(encoder.transform(new)).float()).flatten().tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert list(map(float, printed.stdout.split())) == pytest.approx(priced.predict(new), rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [(["dear", "cheap"], "str"), ([7, 5], "Int64"), ([True, False], bool), (["b", "a"], "category")],
)
def test_labels_come_back_as_given(labels, dtype):
    table = flats()
    truth = np.where(table.pop("price") > 2e6, *labels)
    result = tune(Data(table.assign(kind=pd.Series(truth, dtype=dtype)), target="kind"), epochs=8)
    said, chances = result.predict(table), result.predict_proba(table)
    assert result.classes.tolist() == labels[::-1] and type(said.tolist()[0]) is type(labels[0])
    assert (said == truth).mean() > 0.93
    assert (result.classes[chances.argmax(1)] == said).all()
    assert chances.sum(1) == pytest.approx(1, abs=1e-5)


def test_the_target_may_stand_beside_the_table_or_be_decimal():
    table = flats(100)
    words = ["big" if area > 70 else "small" for area in table["area"]]
    assert tune(Data(table, target=words), epochs=1).classes.tolist() == ["big", "small"]
    assert tune(Data(table[["area"]].to_numpy(), target=words), epochs=1).classes.tolist() == ["big", "small"]
    assert tune((table, [Decimal(str(area)) for area in table["area"]]), epochs=1).classes is None


def test_several_columns_of_labels():
    table = flats().drop(columns="price")
    table = table.assign(big=table["area"] > 70, north=(table["town"] == "Oslo").astype(int))
    result = tune(Data(table, target=table.columns[-2:]), metric="f1_macro")
    assert (result.predict(table) == table[["big", "north"]].to_numpy(int)).mean() > 0.97
    assert result.predict_proba(table).shape == (500, 2)
    assert result.score.value > 0.95


def test_several_outputs_of_very_different_sizes_are_all_learned():
    table = flats().assign(rate=lambda table: 1e-3 * table["lift"] - 1e-5 * table["area"])
    truth = table[["price", "rate"]].to_numpy()
    errors = tune(Data(table, target=["price", "rate"])).predict(table) - truth
    assert (np.sqrt((errors**2).mean(0)) < 0.15 * truth.std(0)).all()


def test_weights_count_in_training_and_in_the_score():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"noise": rng.normal(size=2000), "y": rng.integers(0, 2, 2000)})
    result = tune(Data(table.assign(w=1 + 8 * table["y"]), target="y", weight="w"), epochs=5)
    assert result.predict_proba(table[["noise"]])[:, 1].mean() == pytest.approx(0.9, abs=0.03)
    assert result.score.value == pytest.approx(-0.9 * np.log(0.9) - 0.1 * np.log(0.1), abs=0.05)


def test_groups_keep_a_model_that_only_knows_patients_from_scoring_well():
    rng, patient = np.random.default_rng(0), np.arange(600) // 6
    x, y = rng.normal(size=(100, 8))[patient] + rng.normal(0, 0.01, (600, 8)), rng.normal(size=100)[patient]
    leaky, honest = tune(Data((x, y), groups=range(600))), tune(Data((x, y), groups=patient))
    assert leaky.score.value < 0.4 and honest.score.value > 0.7


@pytest.mark.parametrize(("gap", "lag"), [(0, 1), (3, 4), ("3D", 4)])
def test_the_naive_forecast_repeats_the_last_value_known_in_each_group(gap, lag):
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(200, 2)).cumsum(0)
    days = pd.date_range("2024-01-01", periods=200).repeat(2)
    table = pd.DataFrame({"day": days, "shop": ["a", "b"] * 200, "x": rng.normal(size=400), "y": walks.ravel()})
    data = Data(table.sample(frac=1, random_state=0), target="y", time="day", groups="shop", gap=gap)
    naive = tune(data, epochs=1).scores.naive
    assert naive.value == pytest.approx(np.sqrt(np.mean((walks[170:] - walks[170 - lag : -lag]) ** 2)))


def test_the_threshold_is_tuned_for_the_positive_class_and_used_by_predict():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7000, 2))
    y = np.where(x[:, 0] + rng.logistic(size=7000) > 2.5, "fraud", "fine")
    data = Data((x[:3000], y[:3000]), test=(x[3000:], y[3000:]), positive="fraud")
    result = tune(data, nn.Linear(2, 1), epochs=6, metric="f1", refit=False, weights="reset")
    said, chance = result.predict(x[3000:]), result.predict_proba(x[3000:])[:, 1]
    assert 0.08 < result.threshold < 0.35
    assert ((said == "fraud") == (chance >= result.threshold)).all()
    assert result.score.value == pytest.approx(f1_score(y[3000:], said, pos_label="fraud"))
    assert result.score.value > f1_score(y[3000:] == "fraud", chance > 0.5) + 0.1


def test_few_rows_are_cross_validated_and_a_class_of_one_row_is_kept(capsys):
    table = flats(60).assign(price=["odd"] + ["low", "high"] * 29 + ["low"])
    autoreg.plan("mlp", Data(table, target="price"), n_jobs=1)
    assert "5-fold" in capsys.readouterr().out
    assert tune(Data(table, target="price"), epochs=2).classes.tolist() == ["high", "low", "odd"]


def test_the_encoding_of_mlp_loses_nothing_and_spends_one_unit_on_a_one_hot_column():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(3, 1, 500), rng.integers(0, 4, 500), rng.random(500) < 0.1]).astype(np.float32)
    builder = mlp.fitted(x)
    codes = builder(3, 1)[:3](torch.tensor(x)).detach().double().numpy()
    design = np.column_stack([codes, np.ones(500)])
    assert design @ np.linalg.lstsq(design, x)[0] == pytest.approx(x, abs=1e-3)
    assert [ramp.column for ramp in builder.ramps].count(2) == 1
    assert codes[:, -1].tolist() == (-x[:, 2]).tolist()


@pytest.mark.parametrize("weights", ["auto", "reset"])
def test_mlp_learns_sharp_changes_along_an_unscaled_column(weights):
    rng = np.random.default_rng(0)
    x = np.column_stack([1000 + 50 * rng.integers(0, 24, 1500), rng.normal(size=1500)])
    y = x[:, 0] // 50 % 2 + x[:, 1]
    assert tune((x, y), epochs=8, weights=weights).score.value < 0.12


def test_width_depth_batch_norm_and_dropout_shape_mlp():
    space = {"width": 0.25, "depth": 1, "batch_norm": True, "dropout_linear": 0.3}
    model = tune(Data(flats(), target="price"), epochs=1, space=space).model
    assert [layer.num_features for layer in model if isinstance(layer, nn.BatchNorm1d)] == [32, 32, 32]
    assert [layer.p for layer in model if isinstance(layer, nn.Dropout)] == [0.3] * 3


def test_mlp_takes_a_table_too_wide_to_encode():
    x = np.random.default_rng(0).normal(size=(60, 600))
    assert tune((x, x[:, 0]), epochs=1).model[0].weight.requires_grad
