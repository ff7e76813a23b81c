import os
import threading
import time
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState
from torch import nn

import autoreg
from autoreg.core.options import Options
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

QUICK = {"training": autoreg.Training(max_epochs=6), "n_trials": 8, "progress": False}


class Deadly(nn.Module):
    """Ends any process but its owner's that trains it."""

    def __init__(self, owner, deadly=False):
        super().__init__()
        self.owner, self.deadly, self.layer = owner, deadly, nn.Linear(6, 2)

    def forward(self, x):
        if self.deadly and os.getpid() != self.owner:
            os._exit(1)
        time.sleep(0.02 * (os.getpid() == self.owner and torch.is_grad_enabled()))
        return self.layer(x)


class Tally:
    """Leaves a line in a file each time that a process receives it."""

    def __init__(self, path):
        self.path = path

    def __deepcopy__(self, _):
        return self

    def __setstate__(self, state):
        self.path = state["path"]
        with Path(self.path).open("a") as file:
            print(os.getpid(), file=file)


def test_a_lost_worker_costs_only_its_own_run(rings):
    context = set_up(Deadly(os.getpid(), deadly=True), rings, Options(n_jobs=2))
    runs = [context.baseline(repeat=repeat) for repeat in range(4)]
    with context.workers():
        give_up = time.monotonic() + 120
        while context.executor.n_workers < 2 and time.monotonic() < give_up:
            time.sleep(0.1)
        context.train([TrainRequest(run, 2) for run in runs])
    assert sorted(run.epochs for run in runs) == [0, 2, 2, 2]
    assert ["died" in run.error for run in runs if run.error] == [True]


def test_a_model_that_cannot_be_sent_trains_here(rings, network):
    lock = threading.Lock()
    network.register_forward_pre_hook(lambda *_: lock.locked() or None)
    result = autoreg.tune(network, rings, n_jobs=2, **QUICK)
    assert TrialState.FAIL not in [trial.state for trial in result.study.trials]
    assert "Not every core could be used" in str(result)


@pytest.fixture(scope="module")
def dask_cluster():
    distributed = pytest.importorskip("distributed", reason="needs Dask")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        yield client


def test_on_dask_the_data_goes_to_each_worker_once_and_the_result_is_the_same(
    dask_cluster, postgres_url, rings, network, tmp_path
):
    here = autoreg.tune(network, rings, n_jobs=1, **QUICK)
    network.tally = Tally(str(tmp_path / "received"))
    with joblib.parallel_config("dask"):
        there = autoreg.tune(network, rings, storage=postgres_url, study_name=f"dask-{os.getpid()}", **QUICK)
    received = (tmp_path / "received").read_text().split()
    assert len(received) == len(set(received)) == 2 and str(os.getpid()) not in received
    np.testing.assert_allclose(there.predict_proba(rings[0]), here.predict_proba(rings[0]), atol=1e-6)


def test_on_dask_a_trial_that_kills_its_worker_fails_alone(dask_cluster, rings):
    dask_cluster.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    space = {"owner": os.getpid(), "deadly": CategoricalDistribution([False, True])}
    with joblib.parallel_config("dask"):
        result = autoreg.tune(Deadly, rings, space=space, sampler="grid", **QUICK)
    states = {trial.params["deadly"]: trial.state for trial in result.study.trials}
    assert states == {False: TrialState.COMPLETE, True: TrialState.FAIL}
