import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest

import autoreg

EPOCHS = np.arange(60)
TRAIN = np.exp(-EPOCHS / 10) + 0.1


def alarms(train, val):
    return [finding.code for finding in autoreg.diagnose_history(train, val) if finding.severity != "info"]


def noise(seed, size=0.01):
    return np.random.default_rng(seed).normal(0, size, EPOCHS.size)


@pytest.mark.parametrize("seed", range(10))
def test_a_rebound_is_overfitting_but_a_noisy_plateau_is_not(seed):
    plateau = TRAIN + 0.4 + noise(seed, 0.02)
    assert alarms(TRAIN, plateau) == []
    assert alarms(TRAIN, plateau + 0.01 * np.maximum(EPOCHS - 30, 0)) == ["overfitting"]


def test_overfitting_names_the_epoch_and_gives_the_standard_actions_in_order():
    [finding] = autoreg.diagnose_history(TRAIN, 0.8 + np.where(EPOCHS < 4, 0.1 * (4 - EPOCHS), 0.02 * (EPOCHS - 4)))
    assert "after epoch 5" in finding.evidence
    for word, action in zip(["decay", "dropout", "Augment", "smaller", "patience"], finding.actions, strict=True):
        assert word in action.text and action.effect is None
    assert json.loads(json.dumps(asdict(finding)))["code"] == "overfitting"


def test_validation_loss_below_training_loss_is_healthy():
    findings = autoreg.diagnose_history(TRAIN + 0.1, TRAIN + noise(0))
    assert findings == [] and findings.healthy and "healthy" in str(findings)


@pytest.mark.parametrize("seed", range(5))
def test_losses_that_level_off_high_differ_from_losses_still_falling(seed):
    stuck, falling = 2.1 + 0.2 * np.exp(-EPOCHS / 3), 2.3 - 0.02 * EPOCHS
    assert alarms(stuck + noise(seed), stuck + noise(seed + 9)) == ["underfitting"]
    assert alarms(falling + noise(seed), falling + noise(seed + 9)) == ["undertrained"]


def test_spikes_are_unstable():
    assert alarms(TRAIN, TRAIN + 0.1 + 0.8 * (EPOCHS % 11 == 10)) == ["unstable"]
    assert alarms(1.1**EPOCHS, 1.1**EPOCHS) == ["unstable"]


@pytest.mark.parametrize("end", [np.nan, np.inf])
def test_a_loss_that_stops_being_a_number_is_an_error_however_short(end):
    [finding] = autoreg.diagnose_history([1.0, 5.0, end], [1.0, 7.0, end])
    assert (finding.code, finding.severity) == ("unstable", "error") and "epoch 3" in finding.evidence


def test_epochs_without_a_validation_loss_are_not_divergence():
    def every_third(losses):
        return [loss if epoch % 3 == 0 else None for epoch, loss in enumerate(losses)]

    assert alarms(TRAIN, every_third(TRAIN + 0.1)) == []
    assert alarms(TRAIN, every_third(TRAIN + 0.02 * EPOCHS)) == ["overfitting"]


def test_training_loss_may_be_logged_at_every_step():
    steps = np.repeat(TRAIN, 50) * np.random.default_rng(0).lognormal(0, 0.5, 3000)
    assert alarms(steps, TRAIN + 0.1) == []
    assert alarms(steps, TRAIN + 0.02 * EPOCHS) == ["overfitting"]


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e9, 0), (1, -3)])
def test_the_units_of_the_loss_do_not_matter(scale, shift):
    assert alarms(scale * TRAIN + shift, scale * (TRAIN + 0.1) + shift) == []
    assert alarms(scale * TRAIN + shift, scale * (TRAIN + 0.02 * EPOCHS) + shift) == ["overfitting"]


@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_short_curves_get_no_verdict(length):
    findings = autoreg.diagnose_history(TRAIN[:length], list(TRAIN[:length]))
    assert "too short" in str(findings) and not findings.healthy
    assert [finding.severity for finding in findings] == ["info"]


@pytest.mark.parametrize("losses", [["a", "b"], np.ones((9, 2)), 0.5, None])
def test_what_is_not_a_curve_is_refused(losses):
    with pytest.raises(autoreg.InputError, match="train_loss"):
        autoreg.diagnose_history(losses, TRAIN)


def test_it_needs_neither_torch_nor_optuna():
    code = (
        "import sys, autoreg; print(autoreg.diagnose_history(range(20, 0, -1), range(20)));"
        "assert not {'torch', 'optuna', 'sklearn'} & set(sys.modules)"
    )
    assert (
        "overfitting" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )
