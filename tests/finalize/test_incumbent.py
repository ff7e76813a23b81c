import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from torch import nn

import autoreg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6000, 8)).astype("float32")
Y = (X[:, 0] * X[:, 1] + X[:, 2] + 0.2 * RNG.normal(size=6000) > 0).astype(int)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def tune(data, model=None, **options):
    training = autoreg.Training(max_epochs=8, lr=0.01, batch_size=256)
    options = {"n_trials": 2, "space": {"width": 1, "depth": 0}, "n_jobs": 1, "progress": False} | options
    return autoreg.tune(model or network(), data, training=training, **options)


@pytest.fixture(scope="module")
def weak():
    return tune((X[:300], Y[:300]))


@pytest.fixture(scope="module")
def strong():
    return tune((X[:3000], Y[:3000]))


def test_more_rows_improve_by_the_paired_gain_before_the_refits(weak):
    result = tune((X, Y), incumbent=weak)
    test = result.context.problem.split.test

    def loss(predictor):
        return -np.log(predictor.outputs(X[test])[np.arange(len(test)), Y[test]]).mean()

    assert result.improved and weak.improved is None
    assert result.comparison.rows == len(test)
    assert result.comparison.gain.value == pytest.approx(loss(weak.before_refit) - loss(result.before_refit), rel=1e-4)


def test_the_search_starts_from_the_incumbents_settings():
    settings = {"lr": 0.005, "weight_decay": 0.01, "dropout_linear": 0.4}
    first = tune((X[:600], Y[:600]), incumbent=tune((X[:300], Y[:300]), space=settings)).study.trials[1]
    assert {name: first.params[name] for name in settings} == pytest.approx(settings)


def test_an_equal_model_is_no_improvement(strong):
    result = tune((X[:3000], Y[:3000]), incumbent=strong)
    assert result.improved is False and "not clearly above zero" in result.comparison.reason


def shuffled(labels):
    return np.random.default_rng(1).permutation(labels)


def flipped(labels):
    return 1 - labels


def a_third_flipped(labels):
    return np.where(np.arange(len(labels)) % 3 == 0, 1 - labels, labels)


@pytest.mark.parametrize("corrupt", [shuffled, flipped, a_third_flipped])
@pytest.mark.parametrize(("first", "spoilt"), [(0, 0), (0, 3000), (3000, 3000)], ids=["all", "new", "only new rows"])
def test_a_night_of_corrupted_labels_is_not_promoted(strong, corrupt, first, spoilt):
    labels = np.r_[Y[:spoilt], corrupt(Y[spoilt:])]
    result = tune((X[first:], labels[first:]), incumbent=strong)

    assert result.comparison.gain.low > 0  # on bad labels, the model that learned them looks better
    assert result.improved is False


def test_rows_that_the_incumbent_learned_from_are_not_compared_on(strong):
    learned = strong.context.problem.split.train[:200]
    data = autoreg.Data((X[3000:4000], Y[3000:4000]), test=(np.r_[X[learned], X[-10:]], np.r_[Y[learned], Y[-10:]]))
    result = tune(data, incumbent=strong)
    assert result.improved is False and "only 10 rows" in result.comparison.reason


def test_an_id_is_not_mistaken_for_a_group_of_the_same_number():
    table = pd.DataFrame(X[:800]).add_prefix("x").assign(y=Y[:800], row=range(800), shop=np.arange(800) % 100)
    data = autoreg.Data(table, target="y", id="row", groups="shop")
    result = tune(data, incumbent=tune(data))
    assert result.comparison.rows == result.scores.rows


def test_an_incumbent_for_other_inputs_is_not_replaced_unasked(weak):
    result = tune((X[:1000, :4], Y[:1000]), nn.Linear(4, 2), incumbent=weak, space={})
    assert result.improved is False and "cannot predict these rows" in result.comparison.reason


def test_a_saved_incumbent_borrows_the_class_of_todays_model(tmp_path):
    class Local(nn.Sequential):
        pass

    tune((X[:300], Y[:300]), Local(*network())).save(tmp_path)
    assert tune((X, Y), Local(*network()), incumbent=tmp_path).improved
    with pytest.raises(autoreg.InputError, match="no saved result"):
        tune((X, Y), incumbent=tmp_path / "absent")
    with pytest.raises(autoreg.InputError, match="incumbent must be"):
        tune((X, Y), incumbent=network())


TABLE = pd.DataFrame(X[:1500, :4].astype(float)).add_prefix("x")
TABLE["y"] = 10 + TABLE.x0 + TABLE.x1 + 0.5 * TABLE.x2 + 0.3 * X[:1500, 7]


def tune_table(rows, model, **options):
    return autoreg.tune(model, autoreg.Data(rows, target="y"), n_trials=1, n_jobs=1, progress=False, **options)


def test_a_gained_column_does_not_get_the_incumbent_judged_on_its_own_rows():
    memoriser, rows = KNeighborsRegressor(weights="distance"), TABLE[:1200]
    old = tune_table(rows.drop(columns="x0"), memoriser)
    new = tune_table(rows, memoriser, incumbent=old)
    assert new.improved
    assert new.comparison.rows == len(np.intersect1d(old.context.problem.split.test, new.context.problem.split.test))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (TABLE.assign(paid=2 * TABLE.y), "'paid' gives the target away"),
        (TABLE.assign(x0=1000 * TABLE.x0), "'x0' is far outside"),
    ],
)
def test_a_model_that_wins_by_a_faulty_column_is_no_improvement(rows, cause):
    result = tune_table(rows, Ridge(), incumbent=tune_table(TABLE[:600], Ridge()))
    assert result.comparison.gain.low > 0 and not result.improved and cause in result.comparison.reason
