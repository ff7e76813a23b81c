import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn import clone, config_context
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks

import autoreg
from autoreg import InputError, Training, TunedClassifier, TunedRegressor

SMALL = {"n_trials": 2, "n_jobs": 1}


@parametrize_with_checks([TunedClassifier(LogisticRegression(), **SMALL), TunedRegressor(Ridge(), **SMALL)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_checks_that_a_network_finds_hardest():
    tuned = TunedClassifier(training=Training(max_epochs=2), **SMALL)
    hardest = {"check_methods_subset_invariance", "check_classifier_data_not_an_array", "check_estimators_pickle"}
    checks = [check for _, check in estimator_checks_generator(tuned) if check.func.__name__ in hardest]
    assert {check.func.__name__ for check in checks} == hardest
    for check in checks:
        check(tuned)


def test_the_parameters_are_those_of_tune():
    def defaults(function):
        parameters = inspect.signature(function).parameters.items()
        return {name: each.default for name, each in parameters if each.kind is each.KEYWORD_ONLY}

    assert defaults(TunedClassifier) == defaults(autoreg.tune) | {"progress": False}


def test_the_default_network_works_within_a_pipeline_and_cross_validation():
    tuned = TunedClassifier(training=Training(max_epochs=15), **SMALL)
    assert cross_val_score(make_pipeline(StandardScaler(), tuned), *load_iris(return_X_y=True), cv=2).mean() > 0.8


def test_a_table_with_text_and_weights():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"town": rng.choice(["Ayr", "Bath"], 300), "size": rng.normal(size=300)})
    trusted = np.arange(300) % 2
    y = np.where(trusted, 10 * (table.town == "Bath") + table["size"], 0)
    tuned = TunedRegressor(Ridge(), **SMALL).fit(table, y, sample_weight=trusted)
    assert tuned.predict(pd.DataFrame({"town": ["Bath"], "size": [1.0]}))[0] == pytest.approx(11, abs=0.3)
    assert tuned.best_params_ == {"alpha": tuned.result_.model.alpha}
    assert tuned.feature_names_in_.tolist() == ["town", "size"]
    with pytest.raises(InputError, match="Did you mean 'groups'"):
        tuned.fit(table, y, group=trusted)


def test_raw_text():
    texts = [f"{word} day w{number}" for number in range(60) for word in ("good", "bad")]
    tuned = TunedClassifier(make_pipeline(CountVectorizer(), LogisticRegression()), **SMALL)
    assert tuned.fit(texts, ["yes", "no"] * 60).predict(["bad news", "good news"]).tolist() == ["no", "yes"]


def test_weights_are_routed_to_fit():
    x, trusted = np.random.default_rng(0).normal(size=(300, 1)), np.arange(300) % 2
    y = np.where(trusted, 5, -5) * x[:, 0]
    with config_context(enable_metadata_routing=True):
        tuned = TunedRegressor(Ridge(), metric="median_absolute_error", **SMALL).set_fit_request(sample_weight=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), clone(tuned))
        assert pipeline.fit(x, y, sample_weight=trusted).predict([[1.0]])[0] == pytest.approx(5, abs=0.2)
