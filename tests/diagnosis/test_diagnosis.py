import copy
import time

import numpy as np
import pandas as pd
import pytest
import torch
from optuna.distributions import FloatDistribution
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autoreg
from autoreg import Data, Training

X, Y = load_digits(return_X_y=True)
X, Y = (X[:1000] / 16).astype(np.float32), Y[:1000]
RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(800, 8)).astype(np.float32)
QUANTITY = (POINTS[:, :4].sum(1) / 2 + 0.2 * RNG.normal(size=800)).astype(np.float32)
SIDE = (POINTS[:, :4].sum(1) > 0).astype(int)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(inputs=64, outputs=10, *, units=48, between=(), after=()):
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU(), *between, nn.Linear(units, outputs), *after)


def diagnose(model, data=(X, Y), **training):
    options = (
        {"training": Training(**{"lr": 5e-3, "max_epochs": 30} | training)} if isinstance(model, nn.Module) else {}
    )
    return autoreg.diagnose(model, data, n_jobs=1, progress=False, **options)


def alarms(findings):
    return [finding.code for finding in findings if finding.severity != "info"]


def trained(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
    return model


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_harmless_habits_are_healthy_and_nothing_of_the_users_changes(tmp_path):
    model = mlp(units=128, between=[nn.Dropout(0.3), nn.Linear(128, 128), nn.ReLU()], after=[nn.LogSoftmax(1)])
    model[0].requires_grad_(False)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    findings = diagnose(model, loss=nn.CrossEntropyLoss(), max_epochs=60)
    assert alarms(findings) == [] and str(findings).startswith("Training looks healthy")
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert "Training looks healthy" in findings.report(tmp_path / "page.html").read_text()


def test_overfitting_has_its_actions_in_order_of_measured_effect():
    noisy = (POINTS[:, 0] + RNG.normal(0, 1.2, 800) > 0).astype(int)
    x = np.c_[POINTS, np.random.default_rng(1).normal(size=(800, 40))]
    finding = diagnose(mlp(48, 2, units=128), (x, noisy), patience=None)[0]
    assert (finding.code, finding.severity) == ("overfitting", "warning") and "rose" in finding.evidence
    effects = [action.effect for action in finding.actions if action.effect]
    assert len(effects) == 4 and [each.value for each in effects] == sorted((e.value for e in effects), reverse=True)
    for action in finding.actions:
        assert ("did not help" in action.text) == bool(action.effect and action.effect.value <= 0)


@pytest.mark.parametrize(
    ("code", "setting", "model", "training"),
    [
        ("underfitting", "width", lambda: mlp(units=2), {}),
        ("undertrained", "lr", mlp, {"lr": 1e-5}),
        ("undertrained", "max_epochs", mlp, {"lr": 0.01, "max_epochs": 1}),
        ("over_regularized", "weight_decay", mlp, {"weight_decay": 20}),
        ("unstable", "lr", mlp, {"lr": 1.0}),
    ],
)
def test_causes_of_high_losses_are_told_apart(code, setting, model, training):
    findings = diagnose(model(), **training)
    assert alarms(findings) == [code]
    assert list(findings[0].actions[0].params) == [setting] and findings[0].actions[0].effect.low > 0


def test_dropout_after_every_layer_is_too_much():
    model = nn.Sequential(nn.Dropout(0.5), *mlp(between=[nn.Dropout(0.5)], after=[nn.Dropout(0.5)]))
    findings = diagnose(model)
    assert alarms(findings) == ["over_regularized"] and findings[0].layers == ("0", "3", "5")
    assert "none on the outputs" in findings[0].actions[0].text and findings[0].actions[0].effect.low > 0


def test_dropout_that_feeds_batchnorm_conflicts_with_it():
    findings = diagnose(mlp(units=32, between=[nn.Dropout(0.7), nn.BatchNorm1d(32)]))
    assert alarms(findings)[0] == "conflicting_regularizers" and findings[0].layers == ("3",)


def test_a_loss_that_becomes_nan_is_an_error():
    findings = diagnose(mlp(8, 1), (POINTS, QUANTITY), optimizer=torch.optim.SGD, lr=50.0)
    assert (findings[0].code, findings[0].severity) == ("unstable", "error") and "lr" in findings[0].actions[0].params


def test_unscaled_inputs_are_named_and_explain_their_symptoms():
    findings = diagnose(mlp(8, 2), (POINTS * [1, 1, 1, 1, 1, 1, 5000, 1], SIDE))
    assert alarms(findings) == ["unscaled_data"] and findings[0].columns == ("6",)
    assert findings[0].actions[0].effect.low > 0 and findings[0].explains


def test_a_large_target_is_reported_though_autoreg_would_standardise_it():
    findings = diagnose(mlp(8, 1), (POINTS, 1e5 * (QUANTITY + 3)))
    assert alarms(findings) == ["unscaled_data"] and findings[0].actions[0].effect.low > 1e5


def test_shuffled_labels_have_no_signal():
    assert alarms(diagnose(mlp(), (X, np.random.default_rng(0).permutation(Y)))) == ["no_signal"]


def test_a_softmax_is_an_error_only_before_cross_entropy():
    finding = diagnose(mlp(after=[nn.Softmax(1)]), loss=nn.CrossEntropyLoss(), max_epochs=10)[0]
    assert (finding.code, finding.severity, finding.layers) == ("output_loss_mismatch", "error", ("3",))
    assert finding.actions[0].effect.value > 0
    assert "output_loss_mismatch" not in alarms(diagnose(mlp(after=[nn.Softmax(1)]), max_epochs=2))


@pytest.mark.parametrize("last", [nn.ReLU(inplace=True), Apply(torch.sigmoid)])
def test_a_regression_output_must_reach_its_targets(last):
    findings = diagnose(mlp(8, 1, after=[last]), (POINTS, QUANTITY), max_epochs=10)
    assert alarms(findings) == ["output_loss_mismatch"] and findings[0].actions[0].effect.low > 0


class Listed(nn.Module):
    def __init__(self, *, own_head):
        super().__init__()
        self.layers = list(mlp(outputs=10 + 6 * own_head))
        self.head = nn.Linear(16, 10) if own_head else nn.Identity()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


@pytest.mark.parametrize("own_head", [True, False])
def test_layers_in_a_plain_list_are_found_even_if_nothing_else_can_train(own_head):
    model = Listed(own_head=own_head)
    finding = diagnose(model, max_epochs=5)[0]
    assert (finding.code, finding.layers) == ("untrained_parameters", ("layers",)) and type(model.layers) is list
    assert not own_head or finding.actions[0].effect.low > 0


def test_a_detach_cuts_off_the_layers_before_it():
    finding = diagnose(mlp(between=[Apply(torch.Tensor.detach)]), max_epochs=2)[0]
    assert (finding.code, finding.layers) == ("untrained_parameters", ("0",))


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.lstm, self.head, self.read = nn.LSTM(8, 16), nn.Linear(16, 10), read

    def forward(self, x):
        return self.head(self.read(self.lstm, x))


@pytest.mark.parametrize("read", [lambda lstm, x: lstm(x)[0][:, -1], lambda lstm, x: lstm(x)[1][0][-1]])
def test_the_wrong_batch_first_mixes_rows(read):
    finding = diagnose(Reader(read), (X.reshape(-1, 8, 8), Y), max_epochs=2)[0]
    assert (finding.code, finding.layers) == ("batch_dependence", ("lstm",))


def test_time_first_on_purpose_is_no_fault():
    model = Reader(lambda lstm, x: lstm(x.transpose(0, 1))[0][-1])
    assert "batch_dependence" not in alarms(diagnose(model, (X.reshape(-1, 8, 8), Y), max_epochs=2))


def test_dropout_that_ignores_eval_is_located_in_a_dataloader_too():
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=100, shuffle=True)
    finding = diagnose(mlp(between=[Apply(F.dropout)]), loader, max_epochs=2)[0]
    assert (finding.code, finding.layers) == ("random_in_eval", ("2",))


def test_train_mode_matters_for_trained_weights_only():
    model = trained(mlp(between=[nn.Dropout(0.3)]))
    finding = diagnose(model)[0]
    assert (finding.code, finding.layers) == ("left_in_train_mode", ("2",)) and finding.actions[0].effect.low > 0
    assert model.training and alarms(diagnose(model.eval())) == []


def test_bad_statistics_in_trained_weights_are_found():
    model = trained(mlp(between=[nn.BatchNorm1d(48)])).eval()
    model[2].running_mean += 3 * torch.randn(48)
    findings = diagnose(model)
    assert alarms(findings) == ["batchnorm_mismatch"] and findings[0].actions[0].effect.low > 0


def test_dead_units_explain_a_model_that_learns_nothing():
    model = mlp()
    nn.init.constant_(model[0].bias, -20)
    findings = diagnose(model, max_epochs=10)
    assert alarms(findings) == ["dead_units"] and findings[0].layers == ("0",)


@pytest.mark.parametrize("model", [mlp, LogisticRegression, lambda: RandomForestClassifier(30)])
def test_the_rows_listed_for_label_noise_are_the_wrong_ones(model):
    rng = np.random.default_rng(0)
    wrong = rng.random(len(Y)) < 0.2
    findings = diagnose(model(), (X, np.where(wrong, (Y + rng.integers(1, 10, len(Y))) % 10, Y)))
    rows = list(next(finding.rows for finding in findings if finding.code == "label_noise"))
    assert len(rows) > 100 and wrong[rows[:100]].mean() > 0.9


def leaky_table():
    table = pd.DataFrame(X[:, 20:30]).add_prefix("pixel").assign(folder=[f"scans/{7 * y % 10}" for y in Y], digit=Y)
    return Data(table.sort_values("digit"), target="digit")


def test_a_text_column_that_gives_the_target_away_is_named():
    finding = diagnose(LogisticRegression(), leaky_table())[0]
    assert (finding.code, finding.columns) == ("leakage", ("folder",))


def test_an_easy_task_is_no_leak():
    assert "leakage" not in alarms(diagnose(LogisticRegression(), load_iris(return_X_y=True)))
    assert "leakage" not in alarms(diagnose(LogisticRegression(), (POINTS, POINTS[:, 0] > 0)))


@pytest.mark.parametrize("spread", [0.5, 1, 2])
def test_classes_that_overlap_are_not_label_noise(spread):
    y = POINTS[:, 0] + np.random.default_rng(1).normal(0, spread, 800) > 0
    assert alarms(diagnose(LogisticRegression(), (POINTS, y))) == []


def test_a_pattern_that_the_model_cannot_express_is_not_a_lack_of_signal():
    assert alarms(diagnose(LogisticRegression(), (POINTS[:, :3], POINTS[:, 0] * POINTS[:, 1] > 0))) == ["underfitting"]


def test_workers_give_the_same_findings():
    model, training = mlp(between=[nn.Dropout(0.9)]), Training(max_epochs=8, lr=5e-3)
    alone, shared = (autoreg.diagnose(model, (X, Y), training=training, n_jobs=n, progress=False) for n in (1, 2))
    assert alone == shared and alarms(alone) == ["over_regularized"]


def test_copies_of_training_rows_among_the_test_rows_are_counted():
    test = np.r_[10:40, 900:1000]
    finding = diagnose(LogisticRegression(), Data((X[:900], Y[:900]), test=(X[test], Y[test])))[0]
    assert finding.code == "leakage" and "30 of the 130 test rows" in finding.evidence
    assert finding.rows == tuple(range(10, 40))


def test_test_rows_sway_nothing_else():
    def with_test(x, y):
        return diagnose(LogisticRegression(C=1e-3), Data((X[:900], Y[:900]), test=(x, y)))

    assert with_test(X[900:], Y[900:]) == with_test(X[900:] + 50, Y[900:][::-1]) != []


def test_validation_rows_that_were_scaled_otherwise_are_a_shift():
    def with_offset(offset):
        return diagnose(Ridge(), Data((POINTS[:500], QUANTITY[:500]), (POINTS[500:] + offset, QUANTITY[500:])))

    assert with_offset(0) == []
    findings = with_offset(3 * np.eye(8)[2])
    assert alarms(findings) == ["split_shift"] and findings[0].columns == ("2",)


def test_a_rare_class_is_a_fault_only_if_it_is_missed():
    hard, easy = POINTS[:, 0] + np.random.default_rng(1).normal(0, 1.5, 800) > 2.8, POINTS[:, :4].sum(1) > 3
    assert "class_imbalance" in alarms(diagnose(LogisticRegression(), (POINTS, hard)))
    assert alarms(diagnose(LogisticRegression(C=100), (POINTS, easy))) == []


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (DecisionTreeClassifier(), ["overfitting"]),
        (LogisticRegression(C=1e-3), ["over_regularized"]),
        (GaussianNB(), ["overconfident"]),
        (LogisticRegression(), []),
        (RandomForestClassifier(30), []),
    ],
)
def test_estimators(model, expected):
    assert alarms(diagnose(model)) == expected


def test_scale_matters_to_neighbours_but_not_to_trees():
    data = POINTS * [1, 1, 1, 1, 1, 1, 5000, 1], SIDE
    assert alarms(diagnose(KNeighborsClassifier(25), data)) == ["unscaled_data"]
    assert diagnose(RandomForestClassifier(20), load_breast_cancer(return_X_y=True)).healthy


def test_few_rows_need_more_data():
    assert "needs_more_data" in [finding.code for finding in diagnose(mlp(), (X[:130], Y[:130]), max_epochs=60)]


def test_training_that_the_timeout_cuts_short_is_not_called_healthy():
    model = mlp(between=[Apply(lambda x: time.sleep(0.002) or x)])
    findings = autoreg.diagnose(model, (X, Y), timeout=0.2, n_jobs=1, progress=False)
    assert not findings.healthy and "timeout" in str(findings) and alarms(findings) == []


def test_options_of_a_search_are_refused():
    with pytest.raises(autoreg.InputError, match="no use for n_trials"):
        autoreg.diagnose(mlp(), (X, Y), n_trials=5)


def tuned(model, data, **options):
    result = autoreg.tune(model, data, **{"n_trials": 6, "n_jobs": 1, "progress": False} | options)
    assert ("no_gain" in [finding.code for finding in result.findings]) == (result.gain.low <= 0)
    return {finding.code: finding for finding in result.findings}


def test_tune_reports_what_it_cannot_cure():
    assert tuned(LogisticRegression(), leaky_table())["leakage"].columns == ("folder",)
    assert "no_signal" in tuned(Ridge(), (POINTS, QUANTITY[::-1]))
    assert "needs_more_data" in tuned(LogisticRegression(), (X[:130], Y[:130]))
    found = tuned(mlp(between=[Apply(F.dropout)]), (X, Y), n_trials=2, training=Training(max_epochs=3))
    assert found["random_in_eval"].severity == "error"


def test_tune_says_when_the_best_value_is_at_the_end_of_its_range():
    def searched(low, high):
        space = {"alpha": FloatDistribution(low, high, log=True)}
        return tuned(Ridge(1e5), (X, Y / 3 + 0.1), space=space, n_trials=16)

    assert "lower end" in searched(100, 1e5)["search_boundary"].evidence
    assert "search_boundary" not in searched(1e-6, 1e5)


def test_tune_does_not_warn_about_a_healthy_model():
    found = tuned(mlp(), (X, Y), n_trials=3, training=Training(max_epochs=20))
    assert alarms(found.values()) == []


def test_more_of_a_rare_class_among_the_validation_rows_is_no_gap():
    rng = np.random.default_rng(0)

    def rows(count, share):
        y = (np.arange(count) < share * count).astype(int)
        return rng.normal(y[:, None] * 0.8, 1, (count, 4)), y

    data = autoreg.Data(rows(2000, 0.03), rows(600, 0.055), rows(100, 0.05))
    assert "needs_more_data" not in [finding.code for finding in autoreg.diagnose(LogisticRegression(), data, n_jobs=1)]
