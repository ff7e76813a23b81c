"""Local workers: they stay warm, get the caller's settings, and end with their parent."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import autoreg
from autoreg.core.options import Options
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])


class Signed(Ridge):
    """Slow in its owner's process, so that a worker takes some of the runs."""

    def fit(self, x, y):
        print("what a model prints must not disturb its worker", flush=True)
        time.sleep(0.2 * (os.getpid() == self.max_iter))
        self.process_ = os.getpid()
        return super().fit(x, y)


def runs_on_two_cores(model):
    context = set_up(model, (TABLE, TABLE["a"] * 2), Options(n_jobs=2))
    runs = [context.baseline() for _ in range(4)]
    with context.workers():
        give_up = time.monotonic() + 120
        while not context.executor.trouble and context.executor.n_workers < 2 and time.monotonic() < give_up:
            time.sleep(0.05)
        context.train([TrainRequest(run, 1) for run in runs])
    assert [run.error for run in runs] == [None] * 4
    return runs, {run.state.best.last.process_ for run in runs}


def test_a_worker_has_the_callers_scikit_learn_settings_for_that_call_only_and_stays_warm():
    by_name = make_pipeline(
        StandardScaler(), make_column_transformer(("passthrough", ["a"])), Signed(max_iter=os.getpid())
    )
    with sklearn.config_context(transform_output="pandas"):
        runs, first = runs_on_two_cores(by_name)
    assert len(first) == 2 and len({run.val_loss[0] for run in runs}) == 1
    runs, second = runs_on_two_cores(make_pipeline(StandardScaler(), Signed(max_iter=os.getpid())))
    assert second == first
    assert not any(hasattr(run.state.best.last, "feature_names_in_") for run in runs)


PARENT = """
import os, time
from autoreg.training.executors.local import _workers_for
(worker,) = _workers_for([{}])
worker.warm("time")
if not (child := os.fork()):
    time.sleep(60)
    os._exit(0)
print(worker.process.pid, child, flush=True)
worker.call(time.sleep, 600)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_busy_worker_ends_with_a_killed_parent_even_if_a_forked_child_lives_on():
    psutil = pytest.importorskip("psutil")
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        worker, child = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        parent.kill()
    give_up = time.monotonic() + 30
    try:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < give_up
                time.sleep(0.05)
    finally:
        child.kill()


def test_a_dask_cluster_of_threads_in_this_process_gives_the_local_result():
    distributed = pytest.importorskip("distributed", reason="needs Dask")
    data, options = (TABLE, TABLE["a"] + TABLE["b"] ** 2), {"n_trials": 4, "progress": False}
    here = autoreg.tune(Ridge(), data, n_jobs=1, **options)
    cluster = {
        "processes": False,
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "n_workers": 1,
        "threads_per_worker": 2,
    }
    with distributed.Client(**cluster), joblib.parallel_config("dask"):
        there = autoreg.tune(Ridge(), data, **options)
    assert [trial.value for trial in there.study.trials] == [trial.value for trial in here.study.trials]
