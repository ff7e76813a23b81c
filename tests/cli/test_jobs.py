import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from autoreg.cli.jobs import history
from autoreg.cli.main import main
from autoreg.result import load_without_models

JOB = """
data = "train.csv"
target = "y"
model = "night_model:build"
out = "out"
n_trials = 3
n_jobs = 1
max_epochs = 4
"""
QUICK = JOB.replace("night_model:build", "sklearn.linear_model:LogisticRegression").replace("max_epochs = 4", "")
QUICK = QUICK.replace("n_trials = 3", "n_trials = 1")
MODEL = """
import os, pathlib, signal
from torch import nn
from night_sizes import HIDDEN

class Net(nn.Sequential):
    steps = 0

    def forward(self, x):
        Net.steps += self.training
        if Net.steps == 60 and pathlib.Path("stop").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(x)

def build(n_features, n_outputs):
    return Net(nn.Linear(n_features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, n_outputs))
"""


def rows(count):
    x = np.random.default_rng(0).normal(size=(3000, 8))[:count].round(4)
    return pd.DataFrame(x).add_prefix("x").assign(y=np.where(x[:, 0] * x[:, 1] + x[:, 2] > 0, "yes", "no"))


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "night_model.py").write_text(MODEL)
    (tmp_path / "night_sizes.py").write_text("HIDDEN = 32")
    rows(400).to_csv(tmp_path / "train.csv", index=False)
    return tmp_path


@pytest.fixture
def run(job, capsys):
    def run(*flags, code=0):
        assert main(["run", str(job / "job.toml"), "--json", *flags]) == code, capsys.readouterr().err
        for name in ("night_model", "night_sizes"):  # each night is a new process
            sys.modules.pop(name, None)
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    return run


def current(job):
    return json.loads((job / "out/current/result.json").read_text())["result"]


def kept(job, number):
    return json.loads((job / f"out/runs/{number:04}/result.json").read_text())["result"]


def test_nights_promote_only_a_better_model(job, run):
    assert run("--fail-on", "no-improvement")["status"] == "promoted"
    rows(400).to_csv(job / "train.csv", index=False)
    assert run()["status"] == "unchanged"

    rows(3000).to_csv(job / "train.csv", index=False)
    second = run()
    assert second["status"] == "promoted" and second["comparison"]["gain"]["low"] > 0
    assert current(job) == kept(job, 2)

    rows(3000).assign(y=lambda t: t.y.map({"yes": "no", "no": "yes"})).to_csv(job / "train.csv", index=False)
    assert run("--fail-on", "no-improvement", code=3)["status"] == "rejected"
    assert current(job) == kept(job, 2) != kept(job, 3)
    assert "other labels" in run(code=3)["suspect"]

    table = pd.read_csv(job / "out/history.csv")
    assert table["status"].tolist() == ["promoted", "promoted", "rejected"]
    assert table["rows"].tolist() == [400, 3000, 3000]
    assert table["score"][1] == pytest.approx(load_without_models(job / "out/current").score.value)

    assert run("--promote", "1")["status"] == "promoted" and current(job) == kept(job, 1)
    assert run(code=3)["status"] == "unchanged" and current(job) == kept(job, 1)
    assert [entry["run"] for entry in run("--history")["runs"]] == [1, 2, 3, 1]
    assert "no run 9" in run("--promote", "9", code=2)


def test_a_change_to_the_job_its_code_or_a_watched_file_runs_it_again(job, run):
    (job / "job.toml").write_text(f'watch = "notes.txt"\n{JOB}'.replace("n_trials = 3", "n_trials = 1"))
    (job / "notes.txt").write_text("one")
    run()
    for number, name in enumerate(("job.toml", "night_sizes.py", "notes.txt"), 2):
        (job / name).write_text((job / name).read_text() + "\n# changed")
        assert (run()["status"], run()) == ("rejected", run() | {"status": "unchanged", "run": number})
    assert run("--force")["run"] == 5


def test_an_incumbent_is_still_compared_after_the_job_names_another_model(job, run):
    run()
    (job / "job.toml").write_text(QUICK)
    assert run()["comparison"]["rows"] > 20


def test_sigterm_keeps_the_run_unpromoted_and_the_next_call_finishes_it(job, run):
    rows(1000).to_csv(job / "train.csv", index=False)
    (job / "stop").touch()
    assert run(code=1)["status"] == "interrupted"
    assert not (job / "out/current").exists()

    (job / "stop").unlink()
    again = run()
    assert (again["status"], again["run"]) == ("promoted", 2)
    assert any("Continued the study" in note for note in again["notes"])


def test_a_promotion_that_was_broken_into_is_finished_by_the_next_call(job, run, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (job / "job.toml").write_text(QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(history, "copy_result", full_disk)
        assert "No space" in run(code=1)
    assert run()["status"] == "unchanged"
    assert current(job) == kept(job, 1) and run("--history")["runs"][0]["status"] == "promoted"


def test_a_tripped_gate_holds_back_even_a_first_model(job, run):
    (job / "job.toml").write_text(f'{QUICK}goal = 0.001\nfail_on = "goal"')
    assert (run(code=3)["current"], run()["status"]) == (None, "unchanged")


def test_of_two_runs_at_once_one_works_and_the_other_imports_nothing_heavy(job):
    (job / "job.toml").write_text(QUICK)
    command = [sys.executable, "-X", "importtime", "-m", "autoreg", "run", str(job / "job.toml"), "--json"]
    with (job / "0.log").open("w") as first, (job / "1.log").open("w") as second:
        both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) for log in (first, second)]
        statuses = [json.loads(each.communicate()[0])["status"] for each in both]

    assert sorted(statuses) == ["promoted", "unchanged"]
    assert "numpy" not in (job / f"{statuses.index('unchanged')}.log").read_text()
    assert [each.name for each in (job / "out/runs").iterdir()] == ["0001"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{JOB}timeuot = 5", "unknown key 'timeuot'. Did you mean 'timeout'"),
        (f'{JOB}timeout = "5"', "timeout must be a number"),
        (f"{JOB}seed = true", "seed must be a whole number"),
        (f"{JOB}metric = f1", "not valid TOML"),
        (f'{JOB}fail_on = ["goal"]', "needs a goal"),
        (f"{JOB}keep_runs = 0", "keep_runs must be at least 1"),
        (f'{JOB}watch = ["gone.pt"]', "gone.pt, which does not exist"),
        (f"{JOB}[space]\nwieght_decay = 0.1", "Did you mean 'weight_decay'"),
        ('target = "y"', "has no data"),
        (JOB.replace("train.csv", "gone.csv"), "no file gone.csv"),
    ],
)
def test_a_faulty_job_file_is_refused(job, run, text, message):
    (job / "job.toml").write_text(text)
    assert message in run(code=2)
    assert not (job / "out/history.json").exists()
