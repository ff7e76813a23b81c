import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.datasets import load_iris
from sklearn.ensemble import VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks
from sklearn.utils.validation import has_fit_parameter

import autoreg
from autoreg import Training, TunedClassifier, TunedRegressor

SMALL = {"n_trials": 2, "n_jobs": 1}
UNLIKE_REPEATS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "weights are scaled to a mean of 1, and repeats move the folds"
    for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [TunedClassifier(LogisticRegression(), **SMALL), TunedRegressor(Ridge(), **SMALL)],
    expected_failed_checks=lambda _: UNLIKE_REPEATS,
)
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


def test_raw_text():
    texts = [f"{word} day w{number}" for number in range(60) for word in ("good", "bad")]
    tuned = TunedClassifier(make_pipeline(CountVectorizer(), LogisticRegression()), **SMALL)
    assert tuned.fit(texts, ["yes", "no"] * 60).predict(["bad news", "good news"]).tolist() == ["no", "yes"]


def test_weights_reach_fit_through_other_estimators():
    x, trusted = np.random.default_rng(0).normal(size=(300, 1)), np.arange(300) % 2
    y = np.where(trusted, 5, -5) * x[:, 0]
    tuned = TunedRegressor(Ridge(), metric="median_absolute_error", **SMALL)
    assert has_fit_parameter(tuned, "sample_weight") and has_fit_parameter(TunedClassifier(), "sample_weight")
    assert VotingRegressor([("tuned", tuned)]).fit(x, y, sample_weight=trusted).score(x, y, trusted) > 0.99
    with config_context(enable_metadata_routing=True):
        tuned.set_fit_request(sample_weight=True, groups=True).set_score_request(sample_weight=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), tuned)
        per_row = {"sample_weight": trusted, "groups": np.arange(300) // 4}
        scoring = make_scorer(r2_score).set_score_request(sample_weight=True)  # 1.6 routes none to Pipeline.score
        folds = cross_validate(pipeline, x, y, cv=2, scoring=scoring, params=per_row, return_estimator=True)
    assert min(folds["test_score"]) > 0.99
    assert "split by group" in folds["estimator"][0][-1].result_.record.split
