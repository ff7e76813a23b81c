"""LightGBM's other names for its settings, and the early stopping of LightGBM and XGBoost."""

import numpy as np
import pytest
from optuna.distributions import IntDistribution
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import autoreg
from autoreg import Data, InputError
from autoreg.core.options import Options
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
pytestmark = pytest.mark.filterwarnings("ignore:.*eval_set.*")
X, Y = make_friedman1(600, 6, noise=2.0, random_state=0)
COMMON = {"n_estimators": 5000, "learning_rate": 0.3, "max_depth": 3, "n_jobs": 1, "random_state": 0}
STOPPING = {
    "lightgbm": lambda: lightgbm.LGBMRegressor(early_stopping_rounds=5, verbose=-1, **COMMON),
    "lightgbm alias": lambda: lightgbm.LGBMRegressor(early_stopping_round=5, num_round=4000, verbose=-1, **COMMON),
    "xgboost": lambda: xgboost.XGBRegressor(early_stopping_rounds=5, **COMMON),
    "xgboost callback": lambda: xgboost.XGBRegressor(callbacks=[xgboost.callback.EarlyStopping(rounds=5)], **COMMON),
    "xgboost dart": lambda: xgboost.XGBRegressor(early_stopping_rounds=5, booster="dart", **COMMON),
}


def tune(model, data=(X, Y), **options):
    return autoreg.tune(model, data, **{"n_trials": 3, "n_jobs": 1, "progress": False} | options)


@pytest.mark.parametrize("alias", ["num_iterations", "num_boost_round", "n_iter"])
def test_the_number_of_trees_is_the_one_reported_under_any_name(alias):
    model = lightgbm.LGBMRegressor(**{alias: 7})
    result = tune(model)
    assert result.model.booster_.num_trees() == result.best_params[alias] > 7
    assert "n_estimators" not in result.best_params
    assert tune(model, space={alias: autoreg.OFF}).model.booster_.num_trees() == 7
    with pytest.raises(InputError, match=f"Name {alias} instead"):
        tune(model, space={"n_estimators": IntDistribution(5, 50)})


def test_a_setting_that_an_alias_overrides_is_not_searched():
    model = lightgbm.LGBMRegressor(min_data=9, sub_feature=0.8, bagging_freq=1, boosting="dart", num_threads=8)
    learner = (context := set_up(model, (X, Y), Options(n_jobs=1))).learner
    assert learner.tunables.left_out.keys() == {"min_child_samples", "colsample_bytree"}
    assert learner.tunables.parameters["subsample"].searched and learner.growth is None
    assert learner.configure(context.baseline()).num_threads == 1


@pytest.mark.parametrize("make", STOPPING.values(), ids=STOPPING)
def test_the_baseline_stops_where_the_users_own_fit_does(make):
    train, val = (X[:400], Y[:400]), (X[400:500], Y[400:500])
    own = make().fit(*train, eval_set=[val])
    context = set_up(make(), Data(train, val=val, test=(X[500:], Y[500:])), Options(n_jobs=1))
    with context.workers():
        context.train([TrainRequest(run := context.baseline(), 1)])
        model = context.learner.export([run]).model
    np.testing.assert_allclose(model.predict(X), own.predict(X), rtol=1e-6)
    np.testing.assert_allclose(clone(model).fit(*train).predict(X), own.predict(X), rtol=1e-6)


@pytest.mark.parametrize("space", [{}, {"n_estimators": autoreg.OFF}])
@pytest.mark.parametrize("name", ["lightgbm", "xgboost"])
def test_a_booster_with_early_stopping_is_tuned_and_refitted(name, space):
    result = tune(STOPPING[name](), space=space)
    assert all(trial.state.name != "FAIL" for trial in result.study.trials)
    assert result.best_params["n_estimators"] == result.model.n_estimators < COMMON["n_estimators"]
    assert result.predictor is not result.before_refit
    np.testing.assert_allclose(clone(result.model).fit(X, Y).predict(X), result.predict(X), atol=4)


@pytest.mark.parametrize("kind", [lightgbm.LGBMClassifier, xgboost.XGBClassifier])
def test_early_stopping_takes_a_pipeline_labels_and_weights(kind):
    labels = np.array(["low", "mid", "high"])[np.digitize(Y, [12, 17])]
    model = make_pipeline(StandardScaler(), kind(early_stopping_rounds=5, **COMMON))
    result = tune(model, Data((X, labels), weight=1 + X[:, 5]), n_trials=2)
    assert result.baseline.value < 0.9 and (result.predict(X) == labels).mean() > 0.7


def test_a_wrapper_that_cannot_pass_validation_rows_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="without early stopping"):
        tune(MultiOutputRegressor(STOPPING["xgboost"]()), (X, np.c_[Y, -Y]))
