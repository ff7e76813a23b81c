"""Calls from several threads give what they give alone, and calls within calls do not wait for each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import autoreg
from autoreg.core.exclusive import exclusive
from autoreg.core.randomness import private_randomness, random_state

QUICK = {"training": autoreg.Training(max_epochs=3), "n_jobs": 1, "progress": False}


def test_calls_in_threads_give_what_they_give_alone_and_leave_the_generators(rings, network):
    calls = [
        lambda: autoreg.tune(network, rings, n_trials=2, seed=0, **QUICK).predict_proba(rings[0]),
        lambda: autoreg.tune(network, rings, n_trials=2, seed=1, **QUICK).predict_proba(rings[0]),
        lambda: str(autoreg.sweep(network, rings, "dropout_linear", [0.1, 0.5], seeds=2, **QUICK).table["score"]),
    ]
    alone, before = [call() for call in calls], random_state()
    with ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(lambda call: call(), calls))
    assert random_state() == before
    assert all(map(np.array_equal, alone, together))


class Sampling(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))


class Dithered(Ridge):
    def predict(self, x):
        return super().predict(x) + np.random.normal(0, 0.01, len(x))


def test_a_prediction_that_draws_repeats_and_leaves_the_generators(rings, network):
    for result in (
        autoreg.tune(Sampling(*network), rings, n_trials=1, **QUICK),
        autoreg.tune(Dithered(), rings, n_trials=1, n_jobs=1, progress=False),
    ):
        before = random_state()
        assert np.array_equal(result.predictor.outputs(rings[0]), result.predictor.outputs(rings[0]))
        assert random_state() == before


def draw():
    with private_randomness(1):
        return np.random.random()


def in_a_pool():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(draw).result()


def in_a_thread():
    drawn = []
    (thread := threading.Thread(target=lambda: drawn.append(draw()), daemon=True)).start()
    thread.join()
    return drawn[0]


def in_joblib():
    return joblib.Parallel(2, prefer="threads")(joblib.delayed(draw)() for _ in range(2))[1]


@pytest.mark.parametrize("inner", [draw, in_a_pool, in_a_thread, in_joblib])
def test_a_call_within_a_call_gets_its_own_numbers_and_leaves_the_outer_ones(inner):
    with private_randomness(0):
        drawn = [np.random.random(), inner(), np.random.random()]
    outer = np.random.RandomState(0).random(2)
    assert drawn == [outer[0], np.random.RandomState(1).random(), outer[1]]


def test_a_prediction_that_draws_nothing_does_not_wait_for_a_running_call(rings):
    result, done = autoreg.tune(Ridge(), rings, n_trials=1, n_jobs=1, progress=False), threading.Event()
    with exclusive():
        threading.Thread(target=lambda: (result.predict(rings[0]), done.set()), daemon=True).start()
        assert done.wait(30)
