"""Tuning a script, from the command line and in a job."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import autoreg
from autoreg.cli.main import main

# The best `size` is the table's mean of `a`, and the least loss is the variance of `y`.
SCRIPT = """
import csv, os, pathlib, signal, statistics, time
import autoreg
from optuna.distributions import CategoricalDistribution

rows = list(csv.DictReader(open("rows.csv")))
best, floor = statistics.mean(float(r["a"]) for r in rows), statistics.variance(float(r["y"]) for r in rows)
size = autoreg.suggest("size", 1, CategoricalDistribution([1, 2]))
if size == 2 and os.environ.get("STOP"):
    pathlib.Path("pid").write_text(str(os.getpid()))
    os.kill(int(os.environ["CALLER"]), int(os.environ["STOP"]))
    time.sleep(60)
loss = floor * (1 + 0.3 * abs(size - best))
autoreg.log(val_loss=loss, fitness=-loss, test_loss=2 * loss)
print(loss)
"""
RANKS = """
import torch, torch.distributed as dist
import autoreg
from optuna.distributions import FloatDistribution

dist.init_process_group("gloo")
rate, weight = autoreg.suggest("rate", 0.01, FloatDistribution(0.1, 0.4)), torch.zeros(1)
for epoch in range(4):
    dist.all_reduce(gradient := weight - dist.get_rank())
    weight -= rate * gradient
    autoreg.log(val_loss=(loss := (weight - 0.5).square().item()))
open(f"rank{dist.get_rank()}", "w").write(repr(loss))
dist.destroy_process_group()
"""
OVERFITS = """
import autoreg

with open("log.csv", "w") as log:
    print("fit,held", file=log)
    for epoch in range(40):
        fit, held = 0.8**epoch, 0.8**epoch + epoch / 40
        autoreg.log(train_loss=fit, val_loss=held)
        print(fit, held, sep=",", file=log)
"""
COMMAND = [sys.executable, "train.py"]


def write_rows(count=300, a=2.0, scale=1.0, leak=False):
    noise = np.random.default_rng(0).normal(size=(1000, 3))[:count].round(4)
    rows = pd.DataFrame({"a": a + noise[:, 0] - noise[:, 0].mean().round(1), "b": noise[:, 1]})
    rows["y"] = scale * (noise[:, 0] + noise[:, 1] + noise[:, 2] / 2)
    (rows.assign(paid=3 * rows.y) if leak else rows).to_csv("rows.csv", index=False)
    return rows.y.var()


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(Path(autoreg.__file__).parents[1]))
    Path("train.py").write_text(SCRIPT)
    write_rows()

    def call(line, *command, code=0):
        found = main([*line.split(), *command])
        out, call.said = capsys.readouterr()
        assert found == code, call.said
        return json.loads(out) if out.startswith("{") else out

    return call


def rerun(command, folder):
    env = os.environ | {"AUTOREG_SETTINGS": folder}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_a_script_is_tuned_by_any_logged_name_and_its_study_goes_on(call):
    flags = "--metric fitness --direction maximize --n-trials 2 --storage study --fail-on no-improvement"
    said = call(f"tune {flags} --json --", *COMMAND)
    assert said["best_params"] == {"size": 2} and said["score"]["value"] == pytest.approx(-write_rows(), rel=0.02)
    assert said["logged"]["test_loss"]["tuned"] == -2 * said["score"]["value"] and "no test" in said["score_basis"]

    Path("rows.csv").unlink()  # so any further run would fail
    assert f"AUTOREG_SETTINGS=run {sys.executable} train.py" in call(f"tune {flags} --out run --", *COMMAND)
    assert call("report run --json")["score"] == said["score"]
    call("predict run train.py", code=2)
    assert "AUTOREG_SETTINGS=run" in call.said


def test_two_ranks_get_the_same_settings_and_the_folder_repeats_the_winner(call, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    Path("ranks.py").write_text(RANKS)
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 ranks.py"
    command = [sys.executable, *launcher.split()]
    said = call("tune --trainings 2 --out run --json --", *command)
    assert said["gain"]["value"] > 0.1

    for name in ("rank0", "rank1"):
        Path(name).unlink()
    rerun(command, "run")
    assert float(Path("rank0").read_text()) == float(Path("rank1").read_text()) == said["score"]["value"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_script_and_saves_the_best_so_far(call, monkeypatch, stop):
    monkeypatch.setenv("STOP", str(int(stop)))
    monkeypatch.setenv("CALLER", str(os.getpid()))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job
    try:
        said = call("tune --n-trials 2 --out run --json --", *COMMAND, code=1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert said["interrupted"] and autoreg.load("run").best_params == {"size": 1}
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune --lr 0.1 -- python train.py", "--lr does not apply to a command"),
        ("tune --target y -- python train.py", "--target does not apply to a command"),
        ("tune rows.csv -- python train.py", "leave rows.csv out"),
        ("tune python train.py", "put -- before it"),
        ("tune --", "or a command after --"),
        ("tune -- no-such-program train.py", "a program that can be found"),
        ("diagnose --log rows.csv --lr 0.1", "--log only reads"),
        ("needs rows.csv", "needs a table and --target"),
    ],
)
def test_a_wrong_call_names_its_remedy(call, line, message):
    call(line, code=2)
    assert message in call.said


def test_a_script_and_the_log_that_it_wrote_are_diagnosed_alike(call):
    Path("train.py").write_text(OVERFITS)
    watched = call("diagnose --json --fail-on warning --", *COMMAND, code=3)
    read = call("diagnose --log log.csv --names fit held --json")
    assert watched["findings"][0]["code"] == read["findings"][0]["code"] == "overfitting"


def job(more=""):
    Path("job.toml").write_text(
        f'command = {json.dumps(COMMAND)}\ndata = "rows.csv"\nout = "out"\nn_trials = 2\n{more}'
    )


def test_a_job_promotes_settings_that_beat_the_current_ones_on_tonights_data(call):
    job()
    assert call("run job.toml --json")["status"] == "promoted"
    assert call("run job.toml --json")["status"] == "unchanged"

    write_rows(scale=0.1)  # as a leak would, it makes every score look better
    assert "unchanged command scores" in call("run job.toml --json", code=3)["suspect"]
    call("run job.toml", code=3)

    floor = write_rows(a=1.0)
    said = call("run job.toml --json")
    assert said["status"] == "promoted" and f"current settings give {1.3 * floor:.2g}" in said["reason"]
    assert float(rerun(COMMAND, "out/current")) == said["score"]["value"] == pytest.approx(floor, rel=0.02)


def test_a_job_with_a_target_has_its_table_checked(call):
    job('target = "y"')
    write_rows(leak=True)
    assert "'paid' gives the target away" in call("run job.toml --json", code=3)["suspect"]
    assert not Path("out/current").exists()

    job("lr = 0.1")
    call("run job.toml", code=2)
    assert "lr does not apply to a command" in call.said
