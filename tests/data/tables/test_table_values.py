"""Labels and amounts as people write them, and new rows that are unlike the training rows."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import autoreg
from autoreg import Data, InputError
from autoreg.data.labels import unify_labels

pytestmark = pytest.mark.filterwarnings("error:.*Predictions for such rows")


def tune(model, data):
    return autoreg.tune(model, data, n_trials=1, n_jobs=1, progress=False)


def flats(n=200, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"area": rng.lognormal(4, 0.5, n).round(1), "town": rng.choice(["Oslo", "Rome"], n)})
    return table.assign(heating=rng.choice(["gas", "oil"], n), y=table["area"] + 20 * (table["town"] == "Oslo"))


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def test_labels_have_one_spelling_in_a_file_and_in_a_dataframe(tmp_path):
    table = flats()
    table["y"] = np.where(table["y"] > 65, ["yes", "yes", "Yes ", "YES"] * 50, ["no", "no", "no", " No"] * 50)
    parts = (table, saved(table, tmp_path / "a.csv"))
    results = [tune(LogisticRegression(), Data(part, target="y")) for part in parts]
    assert [result.classes.tolist() for result in results] == [["no", "yes"]] * 2
    assert results[0].score == results[1].score


def test_the_test_file_takes_the_spelling_of_train(tmp_path):
    train, test = flats(), flats(300, 1)
    train["y"], test["y"] = np.where(train["y"] > 65, "high", "low"), np.where(test["y"] > 65, "high.", "LOW")
    data = Data(saved(train, tmp_path / "a.csv"), test=saved(test, tmp_path / "b.csv"), target="y")
    result = tune(LogisticRegression(), data)
    assert result.classes.tolist() == ["high", "low"] and result.score.value < 0.2


def test_letters_keep_their_case_and_a_label_that_train_lacks_is_named():
    labels, notes = unify_labels(np.array(["a", "A", "A ", "a", "hihg"]), n_train=4)
    assert labels.tolist() == ["a", "A", "A", "a", "hihg"]
    assert "'A ' as 'A'" in notes[0] and "No row of train has the label 'hihg'" in notes[1]


def test_later_rows_must_be_in_the_currency_of_training(tmp_path):
    table = flats()
    dollars, yen = (table.assign(area=sign + table["area"].astype("str")) for sign in "$¥")
    train, other = saved(dollars, tmp_path / "a.csv"), saved(yen, tmp_path / "b.csv")
    result = tune(Ridge(), Data(train, target="y"))
    assert result.predict(dollars).tolist() == result.predict(train).tolist() == result.predict(table).tolist()
    for attempt in (
        lambda: result.predict(other),
        lambda: result.predict(yen),
        lambda: tune(Ridge(), Data(train, test=other, target="y")),
    ):
        with pytest.raises(InputError, match=r"'area' is in ¥ here, but in \$"):
            attempt()


@pytest.fixture(scope="module", params=["encoded", "own encoder"])
def fitted(request):
    one_hot = (OneHotEncoder(handle_unknown="ignore"), ["town", "heating"])
    own = make_pipeline(make_column_transformer(one_hot, remainder="passthrough"), Ridge())
    return tune(Ridge() if request.param == "encoded" else own, Data(flats(), target="y"))


def test_predict_is_quiet_on_ordinary_new_rows(fitted):
    new = flats(2000, 1)
    new.loc[0, "town"], new.loc[1, "area"] = "Lima", 3 * new["area"].max()
    assert [len(fitted.predict(rows)) for rows in (new, new[:1], new[:2], new[5:6])] == [2000, 1, 2, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new.assign(area=1e4 * new["area"]), "'area' is far outside .* in 20 of 20 rows"),
        (lambda new: new.assign(area=[-1e6, *new["area"][1:]]), "'area' is far outside .* in 1 of 20 rows"),
        (lambda new: new.assign(town=new["town"].str[:2]), "Every category in column 'town' is unknown"),
        (lambda new: new[:1].assign(town="Lima", heating="none"), "Every category is unknown in 1 of 1 rows"),
    ],
)
def test_predict_warns_of_rows_unlike_the_training_rows(fitted, change, message):
    with pytest.warns(UserWarning, match=message):
        fitted.predict(change(flats(20, 1)))


def test_the_columns_of_an_array_are_checked_too():
    x = np.random.default_rng(0).normal(size=(100, 3))
    result = tune(Ridge(), (x, x[:, 0]))
    assert result.predict(2 * x) == pytest.approx(2 * x[:, 0], abs=0.2)
    with pytest.warns(UserWarning, match="Column 2 is far outside"):
        result.predict(x * [1, 1, 1e4])


def test_the_command_line_warns_too(tmp_path):
    tune(Ridge(), Data(flats(), target="y")).save(tmp_path / "saved")
    new = saved(flats(20, 1).assign(area=1e7, town="Lima"), tmp_path / "new.csv")
    command = [sys.executable, "-m", "autoreg", "predict", tmp_path / "saved", new]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "'area' is far outside" in done.stderr and "column 'town' is unknown" in done.stderr
    assert len(done.stdout.splitlines()) == 21
