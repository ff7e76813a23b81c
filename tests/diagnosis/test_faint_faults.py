"""Faults that leave only a faint mark, each beside a case that must stay quiet."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import autoreg
from autoreg.diagnosis.curves import curves_of
from autoreg.diagnosis.data_rules import Predictions, never_predicted
from autoreg.diagnosis.fit_rules import Fit, Network, unstable
from autoreg.diagnosis.label_rules import label_noise
from autoreg.learners.inspector import ModelInfo

EPOCHS = np.arange(30)


def problem_of(y):
    target = SimpleNamespace(classes=np.unique(y), n_outputs=len(np.unique(y)))
    return SimpleNamespace(y=y, target=target, places=None)


def overlapping(share, seed):
    """Two classes that overlap, and which of their labels were flipped."""
    rng = np.random.default_rng(seed)
    x, flipped = rng.normal(size=(1500, 4)), rng.random(1500) < share
    return x, ((x[:, 0] + 0.5 * rng.normal(size=1500) > 0) ^ flipped).astype(int), flipped


def predictions_of(chance):
    return Predictions(np.arange(len(chance)), np.c_[1 - chance, chance], len(chance), False)


@pytest.mark.parametrize("share", [0, 0.2])
def test_flipped_labels_are_found_though_the_model_has_learned_little(share):
    x, y, _ = overlapping(share, 0)
    x[:, 0] /= 30  # the penalty hides this column from the model, but not from a forest
    findings = autoreg.diagnose(LogisticRegression(C=0.01), (x, y), n_jobs=1, progress=False)
    found = [each for each in findings if "label_noise" in (each.code, *each.explains)]
    assert bool(found) == bool(share)


@pytest.mark.parametrize("seed", range(3))
def test_a_forests_floor_counts_only_if_the_model_does_not_get_under_it(seed):
    x, y, flipped = overlapping(0.2, seed)
    forest, lost = (predictions_of(1 / (1 + np.exp(-x[:, column]))) for column in (0, 1))
    found = label_noise(problem_of(y), lost, forest)
    assert flipped[list(found.rows[:100])].mean() > 0.85 and 0.14 < len(found.rows) / len(y) < 0.26
    assert label_noise(problem_of(y), predictions_of(np.where(y, 0.9, 0.1)), forest) is None


@pytest.mark.parametrize(("said", "held", "severity"), [(5, 35, "warning"), (15, 35, None), (2, 12, None)])
def test_a_class_that_is_seldom_predicted_is_named_if_luck_cannot_explain_it(said, held, severity):
    rows = np.arange(200)
    found = never_predicted(problem_of((rows < held).astype(int)), predictions_of(np.where(rows < said, 0.9, 0.1)))
    assert (found and found.severity) == severity


@pytest.mark.parametrize(("lr", "first", "severity"), [(1.0, 13, "warning"), (1.0, 1, None), (1e-3, 13, None)])
def test_a_rate_that_throws_the_loss_far_above_a_guess_is_unstable_even_if_it_recovers(lr, first, severity):
    losses = 0.1 + first * np.exp(-EPOCHS / 2)
    network = Network(curves_of(losses, losses), {"lr": lr}, ModelInfo(usual_lr=1e-3), scheduled=False)
    fit = Fit(train_loss=0.1, val_loss=0.1, guess_loss=1, accuracies=(), rows=1000, has_few_rows=False)
    found = unstable(network, fit)
    assert (found and found.severity) == severity


@pytest.mark.parametrize(("level", "healthy"), [(np.log(2), False), (np.log(10), False), (0.5, True)])
def test_a_slow_descent_to_chance_is_not_healthy(level, healthy):
    train, val = level + 0.8 * np.exp(-EPOCHS / 3) + np.random.default_rng(0).normal(0, 0.005, (2, 30))
    assert autoreg.diagnose_history(train, val).healthy == healthy


def test_a_training_loss_that_falls_and_then_creeps_up_calls_for_a_lower_rate():
    train, val = 0.5 + np.exp(-EPOCHS / 2) + 0.006 * EPOCHS + np.random.default_rng(0).normal(0, 0.005, (2, 30))
    [finding] = autoreg.diagnose_history(train, val)
    assert (finding.code, finding.actions[0].text) == ("unstable", "Lower the learning rate.")
