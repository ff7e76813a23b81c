import re
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from torch import nn

import autoreg
from autoreg import Data, InputError, Training

onnxruntime = pytest.importorskip("onnxruntime")
QUICK = {"n_trials": 2, "n_jobs": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*Predictions for such rows")


def table(n, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "customer_id": rng.permutation(n) + n * seed,
            "age (years)": np.where(rng.random(n) < 0.1, np.nan, rng.normal(40, 9, n)),
            "visits": rng.poisson(3, n),
            "member": rng.random(n) < 0.5,
            "plan": rng.choice(["basic", "Plus", "pro", None], n),
            "floor": pd.Categorical(rng.choice([1, 2, 3], n)),
            "shop": [f"s{each}" for each in rng.integers(0, 130 + 20 * seed, n)],
        }
    )
    odds = frame["age (years)"].fillna(60) / 9 - 6 + (frame.plan == "pro") + frame.shop.str.endswith("1") * 2
    return frame, odds + rng.logistic(size=n)


X, AMOUNT = table(700, 0)
CHURN, NEW = np.where(AMOUNT > 0, "leaves", "stays"), table(300, 1)[0]
NEW.loc[:2, "plan"], NEW.loc[3, "age (years)"] = ["PRO", "gold", "plus"], 1e6


def run(path, rows):
    """As someone would who has only the file."""
    session, feed = onnxruntime.InferenceSession(path), {}
    for each in session.get_inputs():
        if not isinstance(rows, pd.DataFrame):
            feed[each.name] = rows
        elif each.type == "tensor(string)":
            feed[each.name] = rows[[each.name]].astype("str").fillna("").to_numpy(object)
        else:
            feed[each.name] = rows[[each.name]].to_numpy("float64")
    return session.run(None, feed)


def assert_exports(result, rows, folder):
    said, *chances = run(result.export(folder / "m.onnx"), rows)
    if chances:
        np.testing.assert_array_equal(said, result.predict(rows))
        np.testing.assert_allclose(chances[0], result.predict_proba(rows), atol=1e-4)
    else:
        np.testing.assert_allclose(said, result.predict(rows), atol=1e-4, rtol=1e-5)
    if np.ndim(rows) == 2:
        model = joblib.load(result.export(folder / "m.joblib"))
        assert model.predict(rows).tolist() == pytest.approx(result.predict(rows).tolist(), abs=1e-4)
        if chances:
            np.testing.assert_allclose(model.predict_proba(rows), result.predict_proba(rows), atol=1e-5)


def test_a_network_on_a_table_runs_where_autoreg_cannot_be_imported(tmp_path):
    tuned = autoreg.tune("mlp", (X, CHURN), min_recall=0.9, training=Training(max_epochs=3), **QUICK)
    result = autoreg.load(tuned.save(tmp_path / "saved"))
    assert (result.predict(NEW) != result.classes[result.predict_proba(NEW).argmax(1)]).any()
    assert_exports(result, NEW, tmp_path)
    linear = autoreg.tune(LogisticRegression(), (X, CHURN), costs={"fp": 1, "fn": 5}, **QUICK)
    linear.export(tmp_path / "linear.joblib")
    NEW.drop(columns="customer_id").iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False)
    script = (
        "import sys; sys.modules['autoreg'] = None; import joblib, pandas\n"
        "for name in ('m', 'linear'): print(*joblib.load(name + '.joblib').predict(pandas.read_csv('new.csv')))"
    )
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == [*result.predict(NEW), *linear.predict(NEW)]


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (LogisticRegression(), CHURN, {"metric": "f1", "ensemble": 2}),
        (HistGradientBoostingClassifier(max_iter=8), AMOUNT > 0, {"space": {"max_iter": autoreg.OFF}}),
        (SVC(), CHURN, {}),
        (LinearSVC(), np.digitize(AMOUNT, [-1, 1]), {}),
        (RandomForestRegressor(8), AMOUNT, {}),
    ],
)
def test_estimators_on_a_table(model, y, options, tmp_path):
    assert_exports(autoreg.tune(model, (X, y), **options, **QUICK), NEW, tmp_path)


@pytest.mark.parametrize(("module", "name"), [("xgboost", "XGBClassifier"), ("lightgbm", "LGBMClassifier")])
def test_boosters(module, name, tmp_path):
    model = getattr(pytest.importorskip(module), name)(n_estimators=8)
    columns = ["age (years)", "visits", "floor" if module == "lightgbm" else "member"]  # both go in unencoded
    result = autoreg.tune(model, (X[columns], CHURN), space={"n_estimators": autoreg.OFF}, **QUICK)
    assert_exports(result, NEW, tmp_path)


def test_a_pipeline_that_reads_the_table_itself(tmp_path):
    one_hot = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer(
        (one_hot, ["shop", "plan"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), one_hot), ["plan"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age (years)", "visits"]),
    )
    assert_exports(autoreg.tune(make_pipeline(columns, Ridge()), (X, AMOUNT), **QUICK), NEW, tmp_path)


def test_tables_and_matrices_of_numbers(tmp_path):
    rows = X[["customer_id", "age (years)", "visits", "member"]]
    assert_exports(autoreg.tune(RandomForestRegressor(8), (rows, AMOUNT), **QUICK), NEW, tmp_path)
    matrix = np.random.default_rng(0).normal(size=(700, 3)).astype(np.float32)
    result = autoreg.tune(Ridge(), (matrix, AMOUNT), **QUICK)
    assert_exports(autoreg.load(result.save(tmp_path / "saved")), matrix, tmp_path)


def test_a_network_on_images(tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 1, 6, 6)).astype(np.float32)
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 1))
    tuned = autoreg.tune(network, (x, 1000 + 50 * x[:, 0, 0, 0]), training=Training(max_epochs=2), **QUICK)
    assert_exports(tuned, x, tmp_path)
    with pytest.raises(InputError, match="Pass example="):
        autoreg.load(tuned.save(tmp_path / "saved")).export(tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"to a \.onnx file"):
        tuned.export(tmp_path / "m.joblib")


def test_what_onnx_cannot_hold_is_refused_and_goes_to_joblib(tmp_path):
    dated = X.assign(born=pd.Timestamp("1980-01-01") + pd.to_timedelta(np.arange(700) * 37 % 9000, "D"))
    odd = make_pipeline(FunctionTransformer(np.log1p), Ridge())
    for model, rows, cause in [(Ridge(), dated, "'born'"), (odd, X[["visits"]], "FunctionTransformer")]:
        result = autoreg.tune(model, Data((rows, AMOUNT), time=False), **QUICK)
        with pytest.raises(InputError, match=rf"{cause}.*\.joblib"):
            result.export(tmp_path / "m.onnx")
        assert not (tmp_path / "m.onnx").exists()
        model = joblib.load(result.export(tmp_path / "m.joblib"))
        np.testing.assert_allclose(model.predict(rows), result.predict(rows), atol=1e-5)
    native = autoreg.tune(HistGradientBoostingClassifier(), (X[["floor", "age (years)"]], X.floor == 2), n_trials=1)
    with pytest.raises(InputError, match=r"\.joblib"):
        native.export(tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"must end in \.onnx or \.joblib"):
        result.export(tmp_path / "m.pkl")


def test_the_manuals_examples_that_need_other_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow, names = pytest.importorskip("mlflow"), {}
    page = (Path(__file__).parents[2] / "docs/export.md").read_text()
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"^```py\w*\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(block, names)
    result, run_id = names["result"], names["run"].info.run_id
    assert mlflow.get_run(run_id).data.metrics["score"] == result.score.value
    logged = joblib.load(mlflow.artifacts.download_artifacts(run_id=run_id, artifact_path="model.joblib"))
    assert logged.predict(names["x"]).tolist() == names["labels"].tolist() == result.predict(names["x"]).tolist()
