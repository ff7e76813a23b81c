"""Estimators on many classes or rows end in time, and beat a guess. The clock is one that only their fits advance."""

import time

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import autoreg


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]

    def look():
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr(time, "monotonic", look)
    return now


def blobs(rows, classes, seed=0):
    centres, rng = np.random.default_rng(0).normal(size=(classes, 8)), np.random.default_rng(seed + 1)
    y = rng.integers(classes, size=rows)
    return centres[y] + rng.normal(0, 0.3 if classes > 2 else 1.5, (rows, 8)), y


def costly(kind, clock, seconds_per_cell):
    """Each new tree, or else each fit, takes this long for every row and class."""

    class Costly(kind):
        def fit(self, x, y):
            trees = getattr(self, "n_estimators", 1) - len(getattr(self, "estimators_", ()))
            clock[0] += seconds_per_cell * trees * len(y) * len(set(y))
            return super().fit(x, y)

    return Costly()


@pytest.mark.parametrize(
    ("kind", "rows", "classes", "seconds_per_cell"),
    [
        (RandomForestClassifier, 4000, 300, 1.5e-6),
        (RandomForestClassifier, 20_000, 2, 1e-4),
        (GradientBoostingClassifier, 20_000, 2, 3e-4),
        (LogisticRegression, 8000, 1000, 4e-6),
    ],
)
def test_a_fit_too_large_for_the_timeout_ends_in_time_and_beats_a_guess(clock, kind, rows, classes, seconds_per_cell):
    model = costly(kind, clock, seconds_per_cell)
    result = autoreg.tune(model, blobs(rows, classes), timeout=10, n_trials=2, n_jobs=1, progress=False)
    assert clock[0] < 11
    assert "for lack of time" in " ".join(str(result).split())
    x, y = blobs(1000, classes, seed=1)
    known = np.isin(y, result.classes)
    assert log_loss(y[known], result.predict_proba(x[known]), labels=result.classes) < 0.9 * np.log(classes)


def test_classes_that_only_held_out_rows_have_are_not_ruled_out(tmp_path):
    x, y = blobs(1200, 30)
    train = y[:600] < 20
    data = autoreg.Data((x[:600][train], y[:600][train]), val=(x[600:900], y[600:900]), test=(x[900:], y[900:]))
    result = autoreg.tune(LogisticRegression(), data, n_trials=2, n_jobs=1, refit=False, progress=False)
    assert max(result.score.value, result.baseline.value) < np.log(30)
    probabilities = autoreg.load(result.save(tmp_path / "run")).predict_proba(x[900:])
    assert log_loss(y[900:], probabilities) == pytest.approx(result.score.value)
    assert np.array_equal(result.predict(x), result.model.predict(x))
