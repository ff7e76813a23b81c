import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import autoreg

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(3000, 2)), columns=["noise", "size"])
X["row_id"], X["town"] = np.arange(3000), RNG.choice(["Ayr", "Bath", "Cork"], 3000)
Y = 3 * X["size"] + 2 * (X.town == "Bath") + RNG.normal(size=3000)


def test_each_column_costs_what_theory_says(tmp_path):
    result = autoreg.tune(Ridge(), (X, Y), n_trials=2, n_jobs=1)
    found = result.column_importances()
    assert list(found)[:2] == ["size", "town"] and set(found) == set(X)
    # Shuffling adds twice a term's variance to the squared error.
    for name, variance in {"size": 9, "town": 4 * 2 / 9, "noise": 0, "row_id": 0}.items():
        assert found[name].low - 0.01 <= np.sqrt(1 + 2 * variance) - 1 <= found[name].high + 0.01
    assert found["town"].low > 0
    assert autoreg.load(result.save(tmp_path / "saved")).column_importances() == found


@pytest.mark.parametrize(("x", "first"), [(X[["noise", "size"]], "size"), (X[["noise", "size"]].to_numpy(), 1)])
def test_inputs_that_go_in_unencoded(x, first, tmp_path):
    result = autoreg.tune(Ridge(), (x, Y), n_trials=2, n_jobs=1)
    assert next(iter(autoreg.load(result.save(tmp_path / "saved")).column_importances())) == first


def test_the_report_draws_them(tmp_path):
    result = autoreg.tune(Ridge(), (X, Y), n_trials=2, n_jobs=1)
    assert "Which columns matter" in result.report(tmp_path / "report.html").read_text()
    drawn = [each.value for each in result.column_importances().values()]
    assert result.plot("columns").data[0].x == pytest.approx(drawn, rel=1e-4)
