"""`trainings=` where autoreg does the training, and what a call says when the baseline has no time."""

import re
import time

import pytest
import torch
from sklearn.linear_model import LogisticRegression

import autoreg

QUIET = {"n_jobs": 1, "progress": False}
SMALL = {"width": autoreg.OFF, "depth": autoreg.OFF}


def epochs_of(result):
    return [len(trial.intermediate_values) for trial in result.study.trials]


@pytest.mark.parametrize("trainings", [1, 2.5, 6])
@pytest.mark.parametrize("scheduled", [False, True])
def test_the_trials_use_the_budget_and_no_more(trainings, scheduled, rings, network):
    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    training = autoreg.Training(max_epochs=8, **{"scheduler": cosine} if scheduled else {})
    result = autoreg.tune(network, rings, trainings=trainings, training=training, space=SMALL, **QUIET)
    epochs = epochs_of(result)
    assert epochs[0] == 8 and (trainings - 1) * 8 < sum(epochs) <= trainings * 8
    assert "distilled" not in str(result.record.techniques)
    if scheduled:
        assert epochs[result.record.winner] == 8


def test_a_stored_study_spends_only_what_a_larger_budget_adds(rings, network, tmp_path):
    options = {"training": autoreg.Training(max_epochs=5), "space": SMALL, "storage": tmp_path, **QUIET}
    first, same, more = (epochs_of(autoreg.tune(network, rings, trainings=k, **options)) for k in (3, 3, 5))
    assert first == same and 20 < sum(more) <= 25


def test_for_an_estimator_a_training_is_one_fit(rings):
    assert len(autoreg.tune(LogisticRegression(), rings, trainings=4, **QUIET).study.trials) == 4


def test_a_baseline_that_is_cut_short_says_how_long_it_needs(rings, network):
    training = autoreg.Training(max_epochs=100_000, patience=None)
    result = autoreg.tune(network, rings, timeout=0.5, training=training, **QUIET)
    assert float(re.search(r"would take about (\S+) s", " ".join(result.record.notes))[1]) > 0.5


def test_with_a_schedule_the_first_trial_starts_from_the_user_s_settings(rings, network):
    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)

    training = autoreg.Training(lr=2e-3, batch_size=24, max_epochs=4, scheduler=cosine)
    first = autoreg.tune(network, rings, training=training, trainings=2, n_jobs=1, progress=False).study.trials[1]
    assert 2e-3 < first.params["lr"] <= 1e-2
    assert first.params["batch_size"] == 24 and first.params["clip_norm"] == first.params["l1"] == 0


@pytest.mark.parametrize("trainings", [3.2, 6, 12])
def test_under_a_schedule_and_a_timeout_trials_reach_the_end_and_the_winner_is_refitted(
    trainings, rings, network, monkeypatch
):
    """The clock is one that only the model's passes advance, by more if they are wider."""
    now = [0.0]

    def advance(module, inputs):
        now[0] += 1e-3 * inputs[0].numel() ** 0.9 * (isinstance(module, torch.nn.ReLU) and module.training)

    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    options = {"training": autoreg.Training(max_epochs=8, scheduler=cosine), **QUIET}
    with torch.nn.modules.module.register_module_forward_pre_hook(advance):
        timeout = trainings * autoreg.tune(network, rings, n_trials=1, refit=False, **options).seconds
        result = autoreg.tune(network, rings, timeout=timeout, **options)
    complete = [len(each.intermediate_values) for each in result.study.trials if each.state.name == "COMPLETE"]
    assert set(complete) == {8} and len(complete) >= trainings // 3
    assert result.record.refitted and result.seconds <= timeout
