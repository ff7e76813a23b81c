"""Promise 9, through `tune`."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import optuna
import pytest
import torch
from optuna.trial import TrialState

import autoreg
from autoreg.storage.locations import open_storage, study_lock

QUICK = {"training": autoreg.Training(max_epochs=6), "n_jobs": 1, "progress": False}


def summary(trials):
    return [(trial.params, trial.value, trial.state) for trial in trials]


@pytest.fixture(params=["folder", "sqlite", "postgres"])
def storage(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "study") if request.param == "folder" else f"sqlite:///{tmp_path}/study.db"


def test_a_finished_study_returns_its_model_and_a_larger_budget_continues_it(rings, network, storage, tmp_path):
    options = QUICK | {"storage": storage, "study_name": tmp_path.name + str(os.getpid())}
    first, again = (autoreg.tune(network, rings, n_trials=6, **options) for _ in range(2))
    earlier = summary(first.study.trials)
    assert len(earlier) == 6 and again.best_params == first.best_params
    assert np.array_equal(again.predict_proba(rings[0]), first.predict_proba(rings[0]))

    network[0].reset_parameters()
    more = autoreg.tune(network, rings, n_trials=10, **options).study.trials
    assert summary(more[:6]) == earlier
    assert len({repr(trial.params) for trial in more}) == len(more) == 10


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y, model: {"data": (x[:600], y[:600])},
        lambda x, y, model: {"metric": "accuracy"},
        lambda x, y, model: {"training": autoreg.Training(max_epochs=6, lr=0.002)},
        lambda x, y, model: {"space": {"mixup": autoreg.OFF}},
        lambda x, y, model: {"model": model.append(torch.nn.Identity())},
    ],
)
def test_a_change_of_meaning_starts_a_new_study_from_the_old_ones_best(change, rings, network, tmp_path):
    call = QUICK | {"model": network, "data": rings, "storage": tmp_path, "n_trials": 8}
    old = autoreg.tune(**call).study
    new = autoreg.tune(**call | change(*rings, network)).study
    assert new.study_name != old.study_name and len(old.trials) == len(new.trials) == 8
    assert new.trials[1].params.items() <= old.best_params.items()


def tapered(sizes=(4,), activation=torch.nn.ReLU):
    hidden = [layer for pair in itertools.pairwise((6, *sizes)) for layer in (torch.nn.Linear(*pair), activation())]
    return torch.nn.Sequential(*hidden, torch.nn.Linear(sizes[-1], 2))


@pytest.mark.filterwarnings("ignore:.*persistent storage")
@pytest.mark.parametrize("sampler", [None, "random", "grid", "stock grid"])
def test_tuples_and_objects_are_choices_that_resume(sampler, rings, storage, tmp_path):
    def call(n_trials):
        choices = {
            "sizes": [(8,), (8, 4)],
            "activation": [torch.nn.Tanh, lambda: torch.nn.ELU(), lambda: torch.nn.GELU()],
        }
        space = {name: optuna.distributions.CategoricalDistribution(each) for name, each in choices.items()}
        given = optuna.samplers.GridSampler(choices) if sampler == "stock grid" else sampler
        options = QUICK | {"training": autoreg.Training(max_epochs=1), "study_name": tmp_path.name + str(os.getpid())}
        return autoreg.tune(
            tapered,
            rings,
            space=space | {"depth": autoreg.OFF},
            sampler=given,
            storage=storage,
            n_trials=n_trials,
            **options,
        )

    first, second = summary(call(7).study.trials), call(8)
    assert summary(second.study.trials[:7]) == first
    assert len(second.study.trials) == (7 if "grid" in str(sampler) else 8)
    sizes, activation = (second.best_params[name] for name in ("sizes", "activation"))
    assert second.study.trials[second.record.winner].params["sizes"] == repr(sizes)
    assert type(second.model[1]) is type(activation()) and len(second.model) == 2 * len(sizes) + 1
    assert second.plot("effects").data


JOB = """
import sys, numpy as np, torch, autoreg
x = np.random.default_rng(0).normal(size=(700, 6)).astype("f")
model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
autoreg.tune(model, (x, x[:, 0] * x[:, 1] > 0), storage=sys.argv[1], n_trials=int(sys.argv[2]), n_jobs=2,
             training=autoreg.Training(max_epochs=6), progress=False)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_after_kill_9_no_trial_is_lost_orphans_are_retried_and_no_worker_remains(tmp_path):
    def trials():
        storage = open_storage(tmp_path)
        return [
            t
            for s in storage.get_all_studies()
            for t in optuna.load_study(study_name=s.study_name, storage=storage).trials
        ]

    job = subprocess.Popen([sys.executable, "-c", JOB, tmp_path, "100000"], start_new_session=True)
    give_up = time.monotonic() + 120
    while len(trials()) < 25 and time.monotonic() < give_up:
        time.sleep(0.05)
    job.send_signal(signal.SIGKILL)
    job.wait()
    before = trials()
    finished = [trial for trial in before if trial.state.is_finished()]

    def survivors():
        listing = subprocess.run(["ps", "-o", "stat=", "--sid", str(job.pid)], capture_output=True, text=True)
        return [state for state in listing.stdout.split() if not state.startswith("Z")]

    while survivors() and time.monotonic() < give_up:
        time.sleep(0.1)
    assert survivors() == []

    subprocess.run([sys.executable, "-c", JOB, tmp_path, str(len(before) + 3)], check=True)
    after = trials()
    assert len(finished) > 10 and summary(after[trial.number] for trial in finished) == summary(finished)
    retried = {trial.user_attrs.get("retry_of") for trial in after}
    assert {trial.number for trial in before if not trial.state.is_finished()} <= retried
    assert sum(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in after) == len(before) + 3


def test_a_slow_model_under_a_timeout_continues_its_study(rings, network, tmp_path):
    """Its scoring rows are thinned by the clock, which must not make the data look changed."""
    network.register_forward_pre_hook(
        lambda _, inputs: time.sleep(1e-3 * len(inputs[0]) * (not torch.is_grad_enabled()))
    )
    first, second = (autoreg.tune(network, rings, timeout=t, n_trials=2, storage=tmp_path, **QUICK) for t in (1, 3))
    assert first.scores.rows < second.scores.rows
    assert first.study.study_name == second.study.study_name


def test_a_job_that_waited_for_another_still_has_its_time(tmp_path, rings, network):
    def hold():
        with study_lock(open_storage(tmp_path), "autoreg"):
            held.set()
            time.sleep(3)

    held = threading.Event()
    threading.Thread(target=hold).start()
    held.wait()
    assert autoreg.tune(network, rings, timeout=2.5, n_trials=3, storage=tmp_path, **QUICK).record.refitted
