"""Faults that hide from the plainest check, each beside a case that must stay quiet."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris, make_moons
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

import autoreg
from autoreg import Data
from autoreg.diagnosis.curves import curves_of
from autoreg.diagnosis.fit_rules import Fit, Network, overfitting
from autoreg.diagnosis.hypothesis import Hypothesis
from autoreg.diagnosis.ranking import rank
from autoreg.learners.inspector import ModelInfo

RNG = np.random.default_rng(0)
POINTS, NOISE = RNG.normal(size=(700, 12)).astype(np.float32), RNG.normal(size=700).astype(np.float32)
X, Y = load_digits(return_X_y=True)
X = (X / 16).astype(np.float32)
EPOCHS = np.arange(25)


def alarms(findings):
    return [finding.code for finding in findings if finding.severity != "info"]


def diagnose(model, data, **training):
    options = {"training": autoreg.Training(**training)} if training else {}
    return autoreg.diagnose(model, data, n_jobs=1, progress=False, **options)


@pytest.mark.parametrize("bend", [np.square, lambda x: np.sin(3 * x), lambda x: 3 * x + 0.7 * x**2 + 2 * POINTS[:, 1]])
def test_a_line_fitted_to_a_curve_underfits(bend):
    findings = diagnose(LinearRegression(), (POINTS, bend(POINTS[:, 0]) + 0.2 * NOISE))
    assert alarms(findings) == ["underfitting"] and "linear" in findings[0].evidence


def test_a_linear_model_underfits_only_what_is_not_linear():
    torch.manual_seed(0)
    curve = POINTS[:, 0] ** 2 + POINTS[:, 1]
    assert alarms(diagnose(nn.Linear(12, 1), (POINTS, curve), max_epochs=10)) == ["underfitting"]
    assert alarms(diagnose(LogisticRegression(), make_moons(600, noise=0.15, random_state=0))) == ["underfitting"]
    assert diagnose(LinearRegression(), (POINTS, POINTS[:, :3].sum(1) + NOISE)).healthy


@pytest.mark.parametrize(("patience", "severity"), [(None, "warning"), (10, None)])
def test_training_far_past_the_best_epoch_overfits_even_where_losses_are_small(patience, severity):
    epochs = np.arange(100)
    curves = curves_of(np.exp(-epochs / 4), np.exp(-epochs / 4) + 0.1 + 0.0006 * epochs)
    fit = Fit(train_loss=0.01, val_loss=0.12, guess_loss=2.3, accuracies=(), rows=1000, has_few_rows=False)
    found = overfitting(Network(curves, {"patience": patience}, ModelInfo(), scheduled=False), fit)
    assert (found and found.severity) == severity


@pytest.mark.parametrize(
    ("factor", "loss", "expected"), [(1, None, False), (8, nn.CrossEntropyLoss(), True), (40, None, True)]
)
def test_sharpened_logits_in_trained_weights_are_overconfident(factor, loss, expected):
    torch.manual_seed(0)
    y = (POINTS[:, 0] + NOISE > 0).astype(int)
    model = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(POINTS)), torch.tensor(y)).backward()
        optimizer.step()
    for weights in model[2].parameters():
        weights.data *= factor
    assert ("overconfident" in alarms(diagnose(model, (POINTS, y), lr=0.02, max_epochs=5, loss=loss))) == expected


def test_few_rows_are_a_fault_only_on_a_steep_curve():
    assert "needs_more_data" in alarms(diagnose(LogisticRegression(C=10), (X[::12], Y[::12])))
    assert diagnose(LogisticRegression(C=10), load_iris(return_X_y=True)).healthy


@pytest.mark.parametrize(("change", "expected"), [(np.negative, ["split_shift"]), (np.positive, [])])
def test_inverted_validation_images_are_a_shift_though_mean_and_spread_stay(change, expected):
    torch.manual_seed(0)
    order = np.random.default_rng(0).permutation(len(Y))[:700]
    images, y = ((X - X.mean()) / X.std()).reshape(-1, 1, 8, 8)[order], Y[order]
    data = Data((images[:500], y[:500]), (change(images[500:]), y[500:]))
    findings = diagnose(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), data, lr=0.02, max_epochs=8)
    assert [each.code for each in findings if each.code == "split_shift"] == expected == alarms(findings)


def test_a_common_class_that_is_never_predicted_is_named():
    y = np.where(POINTS[:, 0] > 0, "up", np.where(NOISE > 0.7, "left", "down"))
    data = POINTS[:, :3], y
    tuned = autoreg.tune(LogisticRegression(), data, n_trials=2, n_jobs=1, progress=False).findings
    for findings in (diagnose(LogisticRegression(), data), tuned):
        assert any("never predicts class 'left'" in each.evidence and each.severity == "warning" for each in findings)
    assert "never predicts" in tuned._repr_html_() and "your own settings" not in str(tuned)


@pytest.mark.parametrize("start", [[13.3], [200, 40, 6], [3.5], []])
@pytest.mark.parametrize("level", [0.693, 2.303, 3.29])
def test_a_run_that_stands_at_chance_is_not_healthy(start, level):
    train = np.r_[start, level + 0.002 * np.sin(EPOCHS)][:25]
    val = np.r_[start[1:], level + 0.002 * np.cos(EPOCHS)][:25]
    assert not autoreg.diagnose_history(train, val).healthy


@pytest.mark.parametrize("rise", [0.002, 0.01, 0.1])
def test_a_rising_training_loss_calls_for_a_lower_rate(rise):
    losses = 2.3 + rise * EPOCHS + np.random.default_rng(0).normal(0, 0.003, 25)
    [finding] = autoreg.diagnose_history(losses, losses + 0.05)
    assert finding.actions[0].text == "Lower the learning rate."
    assert "Raise the learning rate." not in [action.text for action in finding.actions]


def test_a_quick_learner_is_healthy_and_its_page_lists_the_checks():
    losses = 0.25 + 2 * np.exp(-EPOCHS / 0.7)
    findings = autoreg.diagnose_history(losses, losses + 0.03)
    assert findings.healthy and findings.checks == ["unstable", "undertrained", "underfitting", "overfitting"]
    assert "undertrained" in findings._repr_html_()
    assert "dead_units" not in diagnose(LinearRegression(), (POINTS, POINTS[:, 0] + NOISE)).checks


def test_of_two_findings_with_opposite_advice_only_the_stronger_stays():
    found = rank(
        [("underfitting", Hypothesis("a", severity="info")), ("overfitting", Hypothesis("b", severity="warning"))]
    )
    assert [each.code for each in found] == ["overfitting"]


@pytest.mark.parametrize("as_labels", [False, True])
def test_a_linear_model_with_several_outputs_underfits_a_curve_too(as_labels):
    torch.manual_seed(0)
    y = POINTS[:, :2] ** 2 * POINTS[:, 2:3] ** 2
    y = (y > 0.3).astype(int) if as_labels else np.sqrt(y)
    assert alarms(diagnose(nn.Linear(4, 2), (POINTS[:, :4], y), lr=0.03, max_epochs=8)) == ["underfitting"]


@pytest.mark.parametrize(
    ("never", "codes"), [((), ["overfitting"]), (["overfitting"], ["overfitting", "overconfident"])]
)
def test_a_fault_of_the_supplied_weights_is_no_symptom_of_further_training(never, codes):
    confidence = Hypothesis("a", severity="warning", never_symptom_of=never)
    found = rank([("overconfident", confidence), ("overfitting", Hypothesis("b", severity="warning"))])
    assert [each.code for each in found] == codes
