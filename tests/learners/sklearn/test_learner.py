import pickle
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import make_classification, make_friedman1, make_multilabel_classification
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import log_loss, r2_score, root_mean_squared_error
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from threadpoolctl import threadpool_info

import autoreg
from autoreg import Data, InputError
from autoreg.core.options import Options
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest


def tune(model, data, **options):
    return autoreg.tune(model, data, **{"n_trials": 4, "n_jobs": 1, "progress": False} | options)


def quantities(rows=500, noise=1.0):
    return make_friedman1(rows, 6, noise=noise, random_state=0)


def pets(rows=500, classes=2):
    x, y = make_classification(
        rows,
        6,
        n_informative=4,
        n_redundant=0,
        n_classes=classes,
        class_sep=1.5,
        n_clusters_per_class=1,
        random_state=0,
    )
    return x, np.array(["cat", "dog", "eel"])[y]


def shop(rows=400):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": rng.normal(1000, 100, rows), "town": rng.choice(["Ayr", "Bath", "Cork"], rows)})
    return table, np.where((table.town == "Bath") | (table.price > 1100), "yes", "no")


def booster(library, name, **params):
    return getattr(pytest.importorskip(library), name)(**params)


REGRESSORS = {
    "lasso": lambda: Lasso(),
    "svm": lambda: SVR(),
    "neighbours": lambda: KNeighborsRegressor(),
    "tree": lambda: DecisionTreeRegressor(),
    "forest": lambda: RandomForestRegressor(16),
    "boosting": lambda: GradientBoostingRegressor(),
    "histogram boosting": lambda: HistGradientBoostingRegressor(),
    "network": lambda: make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(16, 8))),
    "xgboost": lambda: booster("xgboost", "XGBRegressor"),
    "lightgbm": lambda: booster("lightgbm", "LGBMRegressor"),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("family", REGRESSORS)
def test_the_model_is_what_best_params_make_and_the_baseline_is_the_users_own(family):
    (x, y), model = quantities(), REGRESSORS[family]()
    before = pickle.dumps(model)
    rate = {"learning_rate": 0.4} if "boost" in family or family == "lightgbm" else {}  # few iterations, for speed
    result = tune(model, (x, y), n_trials=2, space=rate)
    assert pickle.dumps(model) == before
    assert all(trial.state != TrialState.FAIL for trial in result.study.trials)

    assert type(result.model) is type(model)
    assert result.best_params == {name: result.model.get_params()[name] for name in result.best_params}
    seeds = {name: 0 for name in model.get_params() if name.endswith("random_state")}
    again = clone(model).set_params(**result.best_params, **seeds).fit(x, y)
    np.testing.assert_allclose(result.predict(x), again.predict(x), rtol=1e-5)

    split = result.context.problem.split
    own = clone(model).set_params(**seeds).fit(x[split.train], y[split.train])
    assert result.baseline.value == pytest.approx(root_mean_squared_error(y[split.test], own.predict(x[split.test])))


@pytest.mark.parametrize("family", ["boosting", "histogram boosting", "xgboost", "lightgbm"])
def test_a_booster_carries_on_from_rung_to_rung_and_returns_its_best(family):
    x, y = quantities(noise=4)
    result = tune(REGRESSORS[family](), (x, y), refit=False, n_trials=2, space={"learning_rate": 0.2})
    count = "max_iter" if family == "histogram boosting" else "n_estimators"
    assert 1 < len(result.record.tuned.val_loss) < 7
    model, split = result.model, result.context.problem.split
    grown = {
        "boosting": lambda: len(model.estimators_),
        "histogram boosting": lambda: model.n_iter_,
        "xgboost": lambda: model.get_booster().num_boosted_rounds(),
        "lightgbm": lambda: model.booster_.num_trees(),
    }[family]()
    assert result.best_params[count] == model.get_params()[count] == grown
    loss = np.mean((model.predict(x[split.val]) - y[split.val]) ** 2)
    assert loss == pytest.approx(min(result.record.tuned.val_loss))


def test_best_params_as_space_give_the_same_model():
    x, y = quantities()
    first = tune(HistGradientBoostingRegressor(), (x, y), n_trials=2, space={"learning_rate": 0.4})
    second = tune(HistGradientBoostingRegressor(), (x, y), space=first.best_params)
    assert second.best_params == first.best_params
    np.testing.assert_allclose(second.predict(x), first.predict(x))


def test_a_count_in_space_is_honoured_though_fewer_would_score_better():
    space = {"max_iter": IntDistribution(60, 64), "learning_rate": 0.5}
    result = tune(HistGradientBoostingRegressor(), quantities(noise=4), space=space, n_trials=2, refit=False)
    assert min(result.record.tuned.val_loss) < result.record.tuned.val_loss[-1]
    assert 60 <= result.model.n_iter_ == result.best_params["max_iter"] <= 64


def test_tuning_cures_an_overfitted_tree():
    result = tune(DecisionTreeRegressor(), quantities(1000, noise=4), n_trials=10)
    assert result.gain.low > 0


def test_ranges_follow_the_scale_of_the_target():
    x, y = quantities()
    result = tune(SVR(), (x, 1e5 * y), n_trials=8)
    assert result.scores.companion_baseline.value < 0.1 and result.scores.companion_score.value > 0.8
    wrapped = tune(TransformedTargetRegressor(SVR(), transformer=StandardScaler()), (x, 1e5 * y))
    assert wrapped.study.trials[1].distributions["regressor__epsilon"].high < 1


class Counter(RegressorMixin, BaseEstimator):
    """Predicts the mean plus `shift`, and a little worse for every row that it has seen."""

    def __init__(self, shift=9.0, n_jobs=None):
        self.shift, self.n_jobs = shift, n_jobs

    def fit(self, x, y):
        self.rows_, self.mean_ = len(y), np.mean(y)
        self.threads_ = self.n_jobs, max(pool["num_threads"] for pool in threadpool_info())
        return self

    def predict(self, x):
        return np.full(len(x), self.mean_ + self.shift + self.rows_ / 1000)


def test_trials_are_pruned_on_rows_but_no_smaller_rung_is_a_result():
    space = {"shift": FloatDistribution(0, 5)}
    result = tune(Counter(), quantities(9000), space=space, n_trials=10, refit=False)
    pruned = result.study.get_trials(states=[TrialState.PRUNED])
    assert pruned and all(len(trial.intermediate_values) < 3 for trial in pruned)
    assert len(result.record.untuned.val_loss) == 1
    curve = result.record.tuned.val_loss
    assert len(curve) == 3 and curve[0] < curve[-1]
    assert result.model.rows_ == len(result.context.problem.split.train)


def test_a_small_share_of_the_rows_holds_every_class():
    x, y = pets(3000)
    y[:8] = "eel"
    context = set_up(LogisticRegression(), (x, y), Options())
    examples, train = context.learner.examples, context.problem.split.train
    small, large = examples.share_of(train, 100), examples.share_of(train, 300)
    assert len(small) == 100 and set(y[small]) == {"cat", "dog", "eel"} and set(small) < set(large)


def test_an_estimators_own_threads_are_limited_in_training_and_handed_back():
    model = tune(Counter(n_jobs=-1), quantities(), space={"shift": 0.0}).model
    assert model.threads_ == (1, 1) and model.n_jobs == -1


@pytest.fixture
def spend(monkeypatch):
    """Time stands still, but for what is spent through this function and a microsecond for each look."""
    now = [0.0]

    def spend(seconds=1e-6):
        now[0] += seconds
        return now[0]

    monkeypatch.setattr(time, "monotonic", spend)
    return spend


def test_a_fit_that_would_overrun_the_timeout_is_not_begun(spend):
    class Quadratic(Ridge):
        def fit(self, x, y):
            spend((len(y) / 3000) ** 2)
            return super().fit(x, y)

    result = tune(Quadratic(), quantities(30_000), timeout=10, n_trials=None)
    assert spend() < 11
    assert "cut short" in result.scores.doubt and np.isnan(result.gain.value)
    assert result.scores.companion_score.value > 0.6


def test_a_slow_forest_stops_growing_at_the_deadline(spend):
    class Slow(RandomForestRegressor):
        def fit(self, x, y):
            spend((self.n_estimators - len(getattr(self, "estimators_", ()))) * len(y) / 3000)
            return super().fit(x, y)

    context = set_up(Slow(1000), quantities(), Options(n_jobs=1))
    run, start = context.baseline(), spend()
    with context.workers():
        context.train([TrainRequest(run, 1, deadline=start + 3)])
    assert run.cut and 2.9 < spend() - start < 3.3
    assert 20 < len(context.learner.export([run]).model.estimators_) < 35


def test_a_pipeline_gets_the_table_itself_and_any_step_can_be_searched():
    table, y = shop()
    columns = make_column_transformer((OneHotEncoder(), ["town"]), (StandardScaler(), ["price"]))
    result = tune(make_pipeline(columns, LogisticRegression()), (table, y))
    assert result.preprocessor is None and list(result.best_params) == ["logisticregression__C"]
    assert (result.model.predict(table) == y).mean() > 0.97
    assert (result.predict(table[["town", "price"]]) == result.model.predict(table)).all()

    space = {"polynomialfeatures__degree": CategoricalDistribution([1, 3])}
    result = tune(make_pipeline(PolynomialFeatures(1), Ridge()), quantities(), space=space, n_trials=8)
    assert result.best_params["polynomialfeatures__degree"] == result.model[0].degree == 3


@pytest.mark.parametrize(("model", "scaled"), [(LogisticRegression(), True), (DecisionTreeClassifier(), False)])
def test_a_table_that_the_estimator_cannot_take_is_encoded(model, scaled):
    table, y = shop()
    result = tune(model, (table, y))
    encoded = result.preprocessor.transform(table)
    assert (np.abs(encoded).max() < 10) == scaled
    assert (result.model.predict(encoded) == y).mean() > 0.95 and (result.predict(table) == y).mean() > 0.95


def test_categories_and_empty_cells_go_in_unchanged_only_where_they_are_accepted():
    table, y = shop(1000)
    table.loc[997, "price"] = np.nan
    native = tune(HistGradientBoostingClassifier(), (table.astype({"town": "category"}), y), n_trials=1)
    assert native.preprocessor is None and native.model.is_categorical_.tolist() == [False, True]
    assert tune(LogisticRegression(), (table[["price"]], y)).preprocessor is not None

    x = table[["price"]].to_numpy()
    assert tune(DecisionTreeClassifier(), (x, y)).predict([[np.nan], [1500]])[1] == "yes"
    with pytest.raises(InputError, match="NaN at row 997, column 0"):
        tune(LogisticRegression(), (x, y))


def test_a_pipelines_own_mistake_is_reported_as_it_is():
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["city"])), LogisticRegression())
    with pytest.raises(InputError, match=r"(?s)could not be fitted.*column"):
        tune(model, shop())


@pytest.mark.parametrize("form", ["list", "table", "sparse"])
def test_text(form):
    rng = np.random.default_rng(0)
    y = rng.choice(["good", "bad"], 300)
    texts = [f"a {label} film about w{rng.integers(999)} and w{rng.integers(999)}" for label in y]
    model, x = make_pipeline(TfidfVectorizer(), LogisticRegression()), texts
    if form == "table":
        x = pd.DataFrame({"review": texts})
    elif form == "sparse":
        model, x = model[-1], model[0].fit_transform(texts)
        assert sparse.issparse(x)
    result = tune(model, (x, y))
    assert (result.predict(x) == y).all() and result.gain.low > 0


def test_sample_weights_reach_the_last_step():
    x = np.random.default_rng(0).normal(size=(400, 1))
    trusted = np.arange(400) % 2
    data = Data((x, np.where(trusted, 3, -3) * x[:, 0]), weight=trusted)
    result = tune(make_pipeline(StandardScaler(), Ridge()), data)
    assert result.predict([[1.0]])[0] == pytest.approx(3, abs=0.05)
    with pytest.raises(InputError, match="Leave weight out"):
        tune(KNeighborsRegressor(), data)


def test_several_outputs():
    x = np.random.default_rng(0).normal(size=(300, 3))
    y = x @ [[1, 0], [2, 100], [0, 5]]
    assert r2_score(y, tune(Ridge(), (x, y)).predict(x)) > 0.999
    with pytest.raises(InputError, match="MultiOutputRegressor"):
        tune(SVR(), (x, y))


@pytest.mark.parametrize(
    "model", [RandomForestClassifier(10), MultiOutputClassifier(LogisticRegression()), RidgeClassifier()]
)
def test_several_labels(model):
    x, y = make_multilabel_classification(300, n_classes=3, random_state=0)
    result = tune(model, (x, y))
    assert result.predict_proba(x).shape == (300, 3)
    assert (result.predict(x) == y).mean() > 0.8
    assert (result.predict(x) == result.model.predict(x)).mean() > 0.97  # they break ties differently


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("model", [LinearSVC(), SVC(), RidgeClassifier()])
def test_margins_become_probabilities_whose_log_loss_means_something(model, classes):
    x, y = pets(1000, classes)
    result = tune(model, (x[:600], y[:600]))
    x, y, usual = x[600:], y[600:], LogisticRegression().fit(x[:600], y[:600])
    assert log_loss(y, result.predict_proba(x)) < 1.4 * log_loss(y, usual.predict_proba(x))
    assert (result.predict(x) == result.model.predict(x)).mean() > 0.99


def test_a_classifier_that_gives_only_labels_is_ranked_by_its_mistakes():
    class Cut(ClassifierMixin, BaseEstimator):
        def __init__(self, at=1.0):
            self.at = at

        def fit(self, x, y):
            self.classes_ = np.unique(y)
            return self

        def predict(self, x):
            return self.classes_[(x[:, 0] > self.at).astype(int)]

    x = np.random.default_rng(0).normal(size=(500, 1))
    result = tune(Cut(), (x, np.where(x[:, 0] > 0, 7, 5)), space={"at": CategoricalDistribution([-1.0, 0.0, 1.0])})
    assert result.best_params == {"at": 0.0} and result.predict([[0.5], [-0.5]]).tolist() == [7, 5]


def test_xgboost_predicts_the_users_labels():
    x, y = pets(classes=3)
    result = tune(booster("xgboost", "XGBClassifier"), (x, y), n_trials=2)
    assert (result.model.predict(x) == y).mean() > 0.9 and (result.model.predict(x) == result.predict(x)).all()
    assert result.best_params.items() <= result.model.estimators_[0].get_params().items()


def test_a_class_that_training_never_saw_gets_a_small_probability():
    x, y = pets()
    y[-3:] = "ant"
    result = tune(LogisticRegression(), Data((x, y), time=np.arange(500)), refit=False)
    assert result.classes.tolist() == ["ant", "cat", "dog"]
    unseen, others = np.hsplit(result.predict_proba(x), [1])
    assert 0 < unseen.min() == unseen.max() < 0.01
    np.testing.assert_allclose(others, unseen + (1 - 3 * unseen) * result.model.predict_proba(x))


def test_a_blend_is_a_stock_voting_estimator():
    x, y = pets(classes=3)
    result = tune(KNeighborsClassifier(), (x, y), ensemble=3, n_trials=8)
    assert type(result.model) is VotingClassifier and len(result.model.estimators_) == 3
    mean = np.mean([member.predict_proba(x) for member in result.model.estimators_], axis=0)
    np.testing.assert_allclose(result.predict_proba(x), mean)
    assert (result.model.predict(x) == result.predict(x)).all()
    assert b"autoreg" not in pickle.dumps(result.model)
    assert type(tune(Ridge(), quantities(), ensemble=2).model) is VotingRegressor
    assert "estimator__C" in tune(CalibratedClassifierCV(LinearSVC(), cv=2), (x, y), ensemble=2).best_params


def test_the_seed_decides_the_result_with_any_number_of_workers():
    x, y = quantities()
    one, two, other = (
        tune(RandomForestRegressor(8), (x, y), seed=seed, n_jobs=n_jobs).predict(x)
        for seed, n_jobs in ((0, 1), (0, 2), (1, 1))
    )
    assert (one == two).all() and (one != other).any()


def test_a_solver_that_does_not_converge_is_mentioned_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = tune(LogisticRegression(max_iter=2), pets())
    assert not caught and str(result).count("did not converge") == 1
    assert "did not converge" not in str(tune(LogisticRegression(), pets()))


def test_lightgbm_is_quiet(capfd):
    tune(booster("lightgbm", "LGBMClassifier"), pets(), n_trials=2)
    assert capfd.readouterr().out == ""


def test_a_fixed_value_decides_which_others_are_searched():
    assert tune(SVC(), pets(), space={"kernel": "linear"}).best_params.keys() == {"C", "kernel"}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LinearRegression(), {}, "space"),
        (Ridge, {}, r"Pass an instance: Ridge\(\)"),
        (KMeans(), {}, "neither a classifier nor a regressor"),
        (Ridge(), {"training": autoreg.Training(lr=0.1)}, "training= is for PyTorch"),
        (Ridge(), {"weights": "keep"}, "weights= is for PyTorch"),
        (Ridge(), {"max_parameters": 10}, "max_parameters= is for PyTorch"),
        (Ridge(), {"space": {"alpah": 1}}, "Did you mean 'alpha'"),
        (Ridge(), {"space": {"alpha": [1, 10]}}, "Optuna distribution"),
        (Ridge(), {"space": {"alpha": FloatDistribution(-1, 1)}}, "space gives alpha=-1"),
        (Ridge(alpha=-1), {}, "alpha"),
        (LogisticRegression(), {}, "continuous"),
    ],
)
def test_mistakes_are_refused_with_their_remedy(model, options, message):
    with pytest.raises(InputError, match=message):
        tune(model, quantities(), **options)


def test_margins_cannot_be_blended():
    with pytest.raises(InputError, match="CalibratedClassifierCV"):
        tune(LinearSVC(), pets(), ensemble=2)


def test_torch_is_never_imported():
    code = (
        "import sys, autoreg; from sklearn import datasets, linear_model;"
        "x, y = datasets.load_diabetes(return_X_y=True);"
        "autoreg.TunedRegressor(linear_model.Ridge(), n_trials=3, n_jobs=1).fit(x, y).predict(x);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pipeline_tuned_on_a_frame_reads_the_same_cells_from_a_file(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "zip": rng.choice(["00501", "90210"], 300),
            "since": rng.choice(["2024-01-31", "2024-02-29"], 300),
            "autopay": rng.choice(np.array([True, False, np.nan], dtype=object), 300),
        }
    )
    y = (frame["zip"] == "00501") * 4.0 + (frame["since"] == "2024-01-31") * 2 + frame["autopay"].isna()
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge(1e-6))
    autoreg.tune(model, (frame, y), n_trials=1, n_jobs=1, progress=False).save(tmp_path / "run")
    frame.to_csv(tmp_path / "new.csv", index=False)
    assert autoreg.load(tmp_path / "run").predict(tmp_path / "new.csv") == pytest.approx(y.to_numpy(), abs=0.01)


@pytest.mark.parametrize(("library", "name"), [("lightgbm", "LGBMRegressor"), ("xgboost", "XGBRegressor")])
def test_a_booster_tuned_on_categories_predicts_from_a_file_or_a_record(tmp_path, library, name):
    settings = {"verbose": -1} if library == "lightgbm" else {"enable_categorical": True}
    model = getattr(pytest.importorskip(library), name)(**settings)
    frame = pd.DataFrame({"zip": ["90210", "00501", "10001"] * 200, "shop": [7, 3] * 300}).astype("category")
    y = (frame["zip"] == "00501") * 4.0 + (frame["shop"] == 7)
    autoreg.tune(model, (frame, y), n_trials=1, n_jobs=1, progress=False).save(tmp_path / "run")
    frame.to_csv(tmp_path / "new.csv", index=False)
    loaded = autoreg.load(tmp_path / "run")
    assert loaded.predict(tmp_path / "new.csv") == pytest.approx(y.to_numpy(), abs=0.1)
    assert loaded.predict({"zip": "00501", "shop": 7}) == pytest.approx([5], abs=0.1)
