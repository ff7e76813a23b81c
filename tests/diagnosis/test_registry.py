import numpy as np
from sklearn.linear_model import Ridge

import autoreg
from autoreg.diagnosis import registry
from autoreg.diagnosis.hypothesis import Hypothesis, Remedy


def constant_column(columns):
    names = [name for name, values in zip(columns.names, columns.values.T, strict=True) if np.ptp(values) == 0]
    return Hypothesis("A column never varies.", [Remedy("Drop it.")], "info", columns=names) if names else None


def test_one_rule_and_one_entry_reach_diagnose_and_tune(monkeypatch):
    entry = registry.Diagnosis("constant_column", [constant_column])
    monkeypatch.setitem(registry.DIAGNOSES, entry.code, entry)
    x = np.c_[np.random.default_rng(0).normal(size=(200, 3)), np.ones(200)]
    data, options = (x, x.sum(1)), {"n_jobs": 1, "progress": False}
    for found in (
        autoreg.diagnose(Ridge(), data, **options),
        autoreg.tune(Ridge(), data, n_trials=2, **options).findings,
    ):
        assert [each.columns for each in found if each.code == "constant_column"] == [("3",)]
    assert autoreg.diagnose_history(0.8 ** np.arange(40), 0.8 ** np.arange(40)) == []
