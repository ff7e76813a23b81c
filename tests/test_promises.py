"""One test or more for each promise in docs/promises.md. Number 8 is in test_step, and 9 in test_resume."""

import copy
import gc
import logging
import random
import subprocess
import sys
import time
import warnings

import numpy as np
import optuna
import pytest
import torch
from optuna.trial import TrialState
from torch import nn

import autoreg
from autoreg.core.options import Options
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

LOG_RANGE = optuna.distributions.FloatDistribution(1e-3, 1e-1, log=True)
QUICK = {"training": autoreg.Training(max_epochs=8), "n_trials": 6, "n_jobs": 1, "progress": False}


def surroundings():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        (torch.tensor(1e-40) * 1).item(),
        torch.is_grad_enabled(),
        gc.isenabled(),
        optuna.logging.get_verbosity(),
        logging.getLogger().handlers[:],
    )


def test_1_nothing_of_the_users_changes(rings, network):
    autoreg.tune(network, rings, **QUICK)  # libraries add warning filters when first imported
    weights, data = copy.deepcopy(network.state_dict()), copy.deepcopy(rings)
    with torch.no_grad():
        before, filters = surroundings(), warnings.filters[:]
        autoreg.tune(network, rings, timeout=2, **QUICK)
        assert surroundings() == before
    assert warnings.filters == filters
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)
    assert network.training and network[2].p == 0.3 and all(p.grad is None for p in network.parameters())
    assert all(np.array_equal(*pair) for pair in zip(rings, data, strict=True))


def test_2_the_model_runs_without_autoreg(rings, network, tmp_path):
    result = autoreg.tune(network, rings, space={"width": 1.0, "depth": 0, "dropout_linear": 0.1}, **QUICK)
    assert not result.model.training and result.model[2].p == 0.1
    assert "dropout_linear" in result.record.changes
    network.load_state_dict(result.model.state_dict())
    torch.save((result.model, torch.tensor(rings[0]), torch.tensor(result.predict_proba(rings[0]))), tmp_path / "m")
    check = (
        "import sys, torch; sys.modules['autoreg'] = None; model, x, p = torch.load('m', weights_only=False);"
        "torch.testing.assert_close(model(x).softmax(1).double(), p, atol=1e-6, rtol=1e-5)"
    )
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_3_frozen_stays_frozen(rings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    model[:2].requires_grad_(False)
    result = autoreg.tune(model, rings, **QUICK)
    torch.testing.assert_close(result.model[:2].state_dict(), model[:2].state_dict(), rtol=0, atol=0)
    assert not torch.equal(result.model[3].weight, model[3].weight)
    assert "width" not in result.best_params


def test_4_test_rows_choose_nothing_and_are_never_trained_on(rings, network):
    x, y = rings
    results = [
        autoreg.tune(network, autoreg.Data((x[:500], y[:500]), test=(x[500:] + shift, labels)), **QUICK)
        for shift, labels in ((0, y[500:]), (1, 1 - y[500:]))
    ]
    assert results[0].best_params == results[1].best_params
    assert np.array_equal(*(result.predict_proba(x) for result in results))
    hits = results[0].before_refit.predict_proba(x[500:])[np.arange(200), y[500:]]
    assert results[0].score.value == pytest.approx(-np.log(hits).mean(), rel=1e-5)
    assert not np.array_equal(results[0].before_refit.predict_proba(x), results[0].predict_proba(x))


@pytest.mark.parametrize("seed", range(4))
def test_4_pure_noise_scores_at_chance_and_claims_no_gain(seed, rings, network):
    labels = np.random.default_rng(seed).integers(2, size=700)
    result = autoreg.tune(network, (rings[0], labels), metric="accuracy", **QUICK | {"n_trials": 12})
    assert result.score.value == pytest.approx(0.5, abs=0.13)
    assert result.gain.low <= 0
    assert "gain is real" not in str(result)


@pytest.mark.parametrize("timeout", [0.02, 2.0, 12.0])
def test_5_the_timeout_covers_the_whole_call(timeout, rings, network, monkeypatch):
    """On a clock that only the model advances, so that the machine's load cannot decide the test."""
    clock = [0.0]

    def tick(_, inputs):
        clock[0] += 1e-3 + len(inputs[0]) * (1e-4 if torch.is_grad_enabled() else 3e-5)

    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    network.register_forward_pre_hook(tick)
    result = autoreg.tune(network, rings, timeout=timeout, n_jobs=1, progress=False)
    assert 0.6 * timeout < clock[0] <= max(1.1 * timeout, timeout + 0.1)
    assert not torch.equal(result.model[0].weight, network[0].weight)
    if timeout < 1:
        assert np.isnan(result.gain.value) and "cut short" in str(result)


def test_6_the_same_seed_gives_the_same_result_whoever_trains(rings, network):
    options = QUICK | {"n_jobs": 2, "n_trials": 10}
    context = set_up(network, rings, Options(n_jobs=2))
    first = autoreg.tune(network, rings, **options)
    with context.workers():  # wait for the worker, which the first call may have finished without
        give_up = time.monotonic() + 120
        while context.executor.n_workers < 2 and time.monotonic() < give_up:
            time.sleep(0.1)
        assert context.executor.n_workers == 2
    time.sleep(0.2)
    second, other = (autoreg.tune(network, rings, seed=seed, **options) for seed in (0, 1))
    assert [(t.params, t.value) for t in first.study.trials] == [(t.params, t.value) for t in second.study.trials]
    assert np.array_equal(first.predict_proba(rings[0]), second.predict_proba(rings[0]))
    assert not np.array_equal(first.predict_proba(rings[0]), other.predict_proba(rings[0]))


def test_7_every_searched_parameter_acts(rings, network):
    context = set_up(network, rings, Options(n_jobs=1))
    searched = {name: each for name, each in context.learner.tunables.parameters.items() if each.searched}
    assert {"weight_decay", "l1", "dropout_linear", "dropout_input", "width", "depth", "mixup"} <= searched.keys()
    runs = {name: context.baseline(params={name: each.values[-1]}) for name, each in searched.items()}
    own = context.baseline()
    with context.workers():
        context.train([TrainRequest(run, 2) for run in (own, *runs.values())])
    assert [name for name, run in runs.items() if run.error or run.val_loss == own.val_loss] == []
    assert context.learner.tunables.left_out["dropout_conv"] == "the model has no hidden conv layer"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"data": (x, y[1:])}, "700 rows but y has 699"),
        (lambda x, y: {"data": (x[:0], y[:0])}, "empty"),
        (lambda x, y: {"data": (np.where(x == x[5, 2], np.nan, x), y)}, "NaN at row 5, column 2"),
        (lambda x, y: {"data": (x, np.arange(700) % 3)}, "3 classes, but the model has 2 outputs"),
        (lambda x, y: {"data": (x[:, :5], y)}, "forward pass failed"),
        (lambda x, y: {"space": {"wieght_decay": 0.1}}, "Did you mean 'weight_decay'"),
        (lambda x, y: {"space": {"dropout_linear": 1.5}}, "from 0 to 0.99"),
        (lambda x, y: {"space": {"lr": [0.1, 0.01]}}, "CategoricalDistribution"),
        (lambda x, y: {"space": {"dropout_conv": 0.1}}, "no hidden conv layer"),
        (lambda x, y: {"metric": "acuracy"}, "Did you mean 'accuracy'"),
        (lambda x, y: {"metric": "accuracy", "goal": 95}, "0 to 1"),
        (lambda x, y: {"target": "y"}, r"autoreg.Data\(data, target="),
        (lambda x, y: {"lr": 0.1}, r"autoreg.Training\(lr="),
        (lambda x, y: {"timeout": 0}, "above 0"),
        (lambda x, y: {"sampler": "randum"}, "Did you mean 'random'"),
        (
            lambda x, y: {"sampler": autoreg.RefiningGrid(3, 2), "space": {"lr": LOG_RANGE}, "n_trials": 5},
            "trials, but the budget is 5",
        ),
        (lambda x, y: {"max_parameters": 10}, "none that small"),
    ],
)
def test_10_a_mistake_is_reported_before_the_first_trial(change, message, rings, network):
    storage = optuna.storages.InMemoryStorage()
    with pytest.raises(autoreg.InputError, match=message):
        autoreg.tune(network, **{"data": rings, "storage": storage} | change(*rings))
    assert storage.get_all_studies() == []


def test_11_trials_are_ordinary_optuna_trials(rings, network):
    result = autoreg.tune(network, rings, **QUICK | {"n_trials": 12, "training": autoreg.Training(max_epochs=20)})
    trials = result.study.trials
    assert len(trials) == 12
    assert {t.state for t in trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert trials[0].state == TrialState.COMPLETE
    assert {"lr": 1e-3, "weight_decay": 1e-2, "dropout_linear": 0.3, "batch_size": 64}.items() <= trials[
        0
    ].params.items()
    pruned, complete = (
        [len(t.intermediate_values) for t in trials if t.state == s] for s in (TrialState.PRUNED, TrialState.COMPLETE)
    )
    assert 0 < min(pruned) <= max(pruned) < max(complete)
    assert result.study.best_value == min(result.study.best_trial.intermediate_values.values())
    assert result.study.best_params.items() <= result.best_params.items()


def test_12_rows_that_chose_settings_never_become_scoring_rows(rings, network):
    x, y = rings
    small, large = (set_up(network, (x[:n], y[:n]), Options()).problem.split for n in (300, 700))
    assert set(small.test) == {row for row in large.test if row < 300}
    assert all(not {*fold.train, *fold.val} & set(large.test) for fold in large.folds)
