import numpy as np
import pandas as pd
import pytest
from optuna.distributions import FloatDistribution
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import autoreg

catboost = pytest.importorskip("catboost")
RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=1500), "town": RNG.choice(["Ayr", "Bath", "Cork"], 1500)})
Y = 2 * X["size"] + 3 * (X.town == "Bath") + RNG.normal(size=1500)


def test_it_is_tuned_quietly_on_its_own_categories(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model, labels = catboost.CatBoostClassifier(iterations=15, cat_features=["town"]), np.where(Y > 1, "high", "low")
    result = autoreg.tune(model, (X, labels), n_trials=4, n_jobs=1, progress=False)
    assert set(result.best_params) == {"depth", "l2_leaf_reg", "rsm", "learning_rate"}
    assert result.preprocessor is None and (result.predict(X) == labels).mean() > 0.8
    assert model.get_params() == {"iterations": 15, "cat_features": ["town"]}
    assert not capfd.readouterr().out and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(autoreg.load(result.save("saved")).predict_proba(X), result.predict_proba(X))


def test_the_baseline_is_the_users_own_and_space_takes_any_setting():
    x = X[["size"]].to_numpy()
    model = make_pipeline(
        StandardScaler(), catboost.CatBoostRegressor(n_estimators=15, verbose=0, allow_writing_files=False)
    )
    data = autoreg.Data((x[:900], Y[:900]), val=(x[900:1200], Y[900:1200]), test=(x[1200:], Y[1200:]))
    space = {"catboostregressor__random_strength": FloatDistribution(0.1, 10)}
    result = autoreg.tune(model, data, space=space, n_trials=3, n_jobs=1)
    errors = model.fit(x[:900], Y[:900]).predict(x[1200:]) - Y[1200:]
    assert result.baseline.value == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert space.keys() <= result.best_params.keys()
