"""Floors, costs and the user's own metric, as flags and in a job."""

import json
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

import autoreg
from autoreg.cli.main import main

TUNE = "tune rows.csv --target y --model sklearn.linear_model:LogisticRegression --n-trials 1 --n-jobs 1 --json"
SCORER = """
from sklearn.metrics import fbeta_score, make_scorer
f2 = make_scorer(fbeta_score, beta=2)
"""


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    x = np.random.default_rng(0).normal(size=(3000, 2)).round(4)
    pd.DataFrame({"a": x[:, 0], "y": (2 * x[:, 0] + x[:, 1] > 1.5).astype(int)}).to_csv("rows.csv", index=False)

    def call(line, code=0):
        found = main(line.split())
        out, call.said = capsys.readouterr()
        assert found == code, call.said
        return json.loads(out) if out.startswith("{") else out

    return call


def test_floors_and_costs_move_the_threshold(call):
    precise = call(f"{TUNE} --min-precision 0.9")["decision"]
    thorough = call(f"{TUNE} --min-recall 0.95")["decision"]
    assert precise["precision"]["high"] > 0.9 and thorough["recall"]["high"] > 0.95
    assert thorough["threshold"] < 0.3 < 0.6 < precise["threshold"]
    assert call(f"{TUNE} --costs fp=1,fn=9 --out run")["decision"]["threshold"] == autoreg.load("run").threshold
    assert autoreg.load("run").threshold == pytest.approx(1 / (1 + 9), abs=0.07)
    call(f"{TUNE} --costs 5", code=2)
    assert "fp=COST,fn=COST" in call.said


def test_an_exported_file_keeps_the_threshold(call):
    call(f"{TUNE} --costs fp=1,fn=9 --out run")
    assert call("export run model.joblib") == "Wrote model.joblib.\n"
    rows, exported = pd.read_csv("rows.csv")[["a"]], joblib.load("model.joblib")
    assert (exported.predict(rows) == autoreg.load("run").predict(rows)).all()
    assert exported.predict(rows).mean() > 1.5 * (exported.predict_proba(rows)[:, 1] > 0.5).mean()
    call("export run --out model.pkl", code=2)
    assert ".onnx" in call.said


def test_a_job_takes_costs_and_runs_again_when_its_metric_is_edited(call):
    Path("own_metric.py").write_text(SCORER)
    lines = ['data = "rows.csv"', 'target = "y"', 'model = "sklearn.linear_model:LogisticRegression"', "n_trials = 1"]
    Path("job.toml").write_text("\n".join([*lines, "n_jobs = 1", 'metric = "own_metric.py:f2"']))
    said = call("run job.toml --json")
    assert said["metric"] == "fbeta" and said["decision"]["threshold"] < 0.4
    Path("own_metric.py").write_text(f"{SCORER}# edited")
    assert call("run job.toml --json")["run"] == 2

    Path("job.toml").write_text("\n".join([*lines, "n_jobs = 1", "costs = { fp = 9, fn = 1 }"]))
    assert call("run job.toml --json")["decision"]["threshold"] > 0.75
