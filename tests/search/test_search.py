import weakref

import numpy as np
import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from torch import nn

import autoreg
from autoreg.learners.calibration import fit_inverse_temperature, with_temperature
from autoreg.training.early_stopping import replay_patience

QUICK = {"training": autoreg.Training(max_epochs=6), "n_trials": 8, "n_jobs": 1, "progress": False}


def test_with_no_budget_it_ends_by_itself_and_beats_the_untuned_model(rings, network):
    result = autoreg.tune(network, rings, training=autoreg.Training(max_epochs=15), n_jobs=1, progress=False)
    assert result.gain.low > 0
    assert result.gain.value == pytest.approx(result.baseline.value - result.score.value)
    assert {"weight_decay", "dropout_linear", "width", "depth", "patience"} <= result.best_params.keys()
    assert 0 in result.study.trials[1].distributions["weight_decay"].choices
    text = str(result)
    assert "The gain is real" in text and f"lr={result.best_params['lr']:g}" in text and len(text.splitlines()) < 45


def test_space_searches_fixes_and_switches_off(rings, network):
    space = {
        "lr": FloatDistribution(0.05, 0.1, log=True),
        "weight_decay": 0.25,
        "width": autoreg.OFF,
        "depth": autoreg.OFF,
    }
    result = autoreg.tune(network, rings, space=space | {"dropout_linear": autoreg.OFF}, **QUICK)
    rates = [trial.params["lr"] for trial in result.study.trials[1:]]
    assert all(0.05 <= rate <= 0.1 for rate in rates) and len(set(rates)) > 3
    assert result.best_params["weight_decay"] == 0.25 and "width" not in result.best_params
    assert repr(result.model) == repr(network)


def test_the_users_settings_cannot_win_from_outside_their_space(rings, network):
    result = autoreg.tune(
        network, rings, space={"lr": 1e-7}, **QUICK | {"training": autoreg.Training(lr=0.03, max_epochs=6)}
    )
    assert result.best_params["lr"] == 1e-7
    assert result.gain.high < 0 and result.study.best_trial.number != 0


def test_best_params_retrain_with_no_search(rings, network):
    first = autoreg.tune(network, rings, **QUICK)
    again = autoreg.tune(network, rings, space=first.best_params, **QUICK | {"n_trials": None})
    assert again.best_params == first.best_params
    assert len(again.study.trials) == 2
    assert repr(again.model) == repr(first.model)


def test_one_trial_is_the_baseline(rings, network):
    result = autoreg.tune(network, rings, **QUICK | {"n_trials": 1})
    assert len(result.study.trials) == 1 and result.best_params["dropout_linear"] == 0.3
    assert result.score == result.baseline and result.gain.value == 0
    assert "no_gain" in [finding.code for finding in result.findings]


def test_patience_is_the_shortest_that_loses_nothing(rings, network):
    result = autoreg.tune(network, rings, **QUICK | {"training": autoreg.Training(max_epochs=40)})
    curve = result.record.tuned.val_loss
    losing = [patience for patience in (3, 5, 10, 20, 50) if replay_patience(curve, patience)[1] > min(curve)]
    assert result.best_params["patience"] == (3, 5, 10, 20, 50)[len(losing)]


def test_a_patience_in_space_is_honoured(rings, network):
    options = QUICK | {"training": autoreg.Training(max_epochs=60), "pruner": optuna.pruners.NopPruner(), "n_trials": 4}
    result = autoreg.tune(network, rings, space={"patience": IntDistribution(1, 2), "lr": 0.1}, **options)
    for trial in result.study.trials[1:]:
        assert len(trial.intermediate_values) - trial.user_attrs["best_epoch"] == trial.params["patience"]


@pytest.mark.parametrize("sampler", ["random", optuna.samplers.TPESampler(seed=0, n_startup_trials=3)])
@pytest.mark.parametrize("pruner", [None, optuna.pruners.MedianPruner(1), optuna.pruners.HyperbandPruner(1, 6)])
def test_any_sampler_and_pruner(sampler, pruner, rings, network):
    result = autoreg.tune(network, rings, sampler=sampler, pruner=pruner, **QUICK | {"n_trials": 12})
    states = [trial.state for trial in result.study.trials]
    assert len(states) == 12 and set(states) == {TrialState.COMPLETE, TrialState.PRUNED}
    assert isinstance(result.study.sampler, optuna.samplers.RandomSampler if sampler == "random" else type(sampler))


def test_a_sampler_is_told_each_result_before_it_is_asked_again(rings, network):
    class Watched(optuna.samplers.TPESampler):
        def before_trial(self, study, trial):
            told.append(sum(each.state.is_finished() for each in study.trials[1:]))

    told, space = [], {"lr": FloatDistribution(1e-7, 0.05, log=True)}
    options = QUICK | {"n_trials": 12, "refit": False, "training": autoreg.Training(max_epochs=3)}
    modelled, drawn = (
        [
            trial.params["lr"]
            for trial in autoreg.tune(network, rings, sampler=each, space=space, **options).study.trials
        ]
        for each in (Watched(seed=0, n_startup_trials=4), optuna.samplers.RandomSampler(0))
    )
    assert told == [0, *range(11)]
    assert modelled[:4] == drawn[:4] and not set(modelled[4:]) & set(drawn)


@pytest.mark.parametrize(
    "sampler", ["grid", optuna.samplers.GridSampler({"l1": [0.0, 1e-3], "lr": [0.01, 0.02, 0.03]})]
)
def test_a_grid_trains_each_point_once(sampler, rings, network):
    space = {"l1": CategoricalDistribution([0.0, 1e-3]), "lr": CategoricalDistribution([0.01, 0.02, 0.03])}
    result = autoreg.tune(network, rings, sampler=sampler, space=space, **QUICK | {"n_trials": None})
    points = sorted((trial.params["l1"], trial.params["lr"]) for trial in result.study.trials[1:])
    assert points == [(l1, lr) for l1 in (0, 1e-3) for lr in (0.01, 0.02, 0.03)]


def test_a_refining_grid_goes_between_the_best_values_neighbours(rings, network):
    space = {"dropout_linear": FloatDistribution(0, 0.8)}
    result = autoreg.tune(network, rings, sampler=autoreg.RefiningGrid(3, 2), space=space, **QUICK)
    rates = [trial.params["dropout_linear"] for trial in result.study.trials[1:]]
    assert rates == pytest.approx([0, 0.4, 0.8, 0.1, 0.2, 0.3])


def test_max_parameters(rings, network):
    result = autoreg.tune(network, rings, max_parameters=500, **QUICK)
    assert sum(p.numel() for p in result.model.parameters()) <= 500


def test_max_parameters_counts_the_whole_ensemble(rings, network, tmp_path):
    options = QUICK | {"max_parameters": 900, "storage": tmp_path}
    alone, blend = (autoreg.tune(network, rings, ensemble=n, **options | {"n_trials": 4 * n}) for n in (1, 3))
    assert alone.study.study_name == blend.study.study_name
    assert len(list(blend.model.children())) == 3 and sum(p.numel() for p in blend.model.parameters()) <= 900
    with pytest.raises(autoreg.InputError, match="ensemble of 2 such models has 1,636"):
        autoreg.tune(network, rings, ensemble=2, space={"width": 1.0, "depth": 0}, **options)


def test_without_patience_a_trial_on_a_plateau_trains_to_the_end(rings, network):
    options = QUICK | {"training": autoreg.Training(max_epochs=20, patience=None), "n_trials": 2, "refit": False}
    result = autoreg.tune(network, rings, space={"lr": 1e-30}, **options)
    assert [len(trial.intermediate_values) >= 20 for trial in result.study.trials] == [True, True]
    assert result.record.tuned.best_epoch < 10 and result.record.tuned.stop is None


class Fragile(nn.Module):
    def __init__(self, fault="none"):
        super().__init__()
        self.fault, self.layer = fault, nn.Linear(6, 2)

    def forward(self, x):
        if (training := self.training and len(x) > 16) and self.fault == "memory":
            raise torch.OutOfMemoryError("out of memory")
        return self.layer(x) * (torch.nan if training and self.fault == "nan" else 1)


def test_a_trial_that_diverges_or_runs_out_of_memory_ends_alone(rings):
    result = autoreg.tune(Fragile, rings, space={"fault": CategoricalDistribution(["none", "memory", "nan"])}, **QUICK)
    states = {trial.params["fault"]: trial.state for trial in result.study.trials}
    assert (states["memory"], states["nan"]) == (TrialState.FAIL, TrialState.PRUNED)
    assert result.best_params["fault"] == "none"


def test_if_all_trials_fail_the_error_groups_the_causes(rings):
    with pytest.raises(RuntimeError, match="8 x OutOfMemoryError: out of memory"):
        autoreg.tune(Fragile("memory"), rings, **QUICK)


def test_ctrl_c_returns_the_best_model_so_far(rings, network):
    calls = []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 400:
            raise KeyboardInterrupt

    network.register_forward_pre_hook(interrupt)
    result = autoreg.tune(network, rings, **QUICK | {"n_trials": 500, "training": None})
    assert result.record.interrupted and len(result.study.trials) < 50
    assert all(trial.state.is_finished() for trial in result.study.trials)
    assert (result.predict(rings[0]) == rings[1]).mean() > 0.7


def test_ctrl_c_is_not_blamed_on_the_timeout(rings, network, monkeypatch):
    def interrupt(_, search):
        if search.baseline.epochs:
            raise KeyboardInterrupt

    monkeypatch.setattr("autoreg.tuning._show", interrupt)
    monkeypatch.setattr("autoreg.search.constants.BASELINE_SHARE", 1e-9)
    result = autoreg.tune(network, rings, timeout=1000, **QUICK)
    assert "interrupt" in result.scores.doubt and "timeout" not in result.scores.doubt


def test_an_ensemble_blends_probabilities_in_a_plain_module(rings, network):
    result = autoreg.tune(network, rings, ensemble=3, **QUICK)
    x = torch.tensor(rings[0])
    members = [member(x).softmax(1).detach() for member in result.model.children()]
    assert len(members) == 3 and not torch.equal(members[0], members[1])
    np.testing.assert_allclose(result.predict_proba(x), np.mean(members, axis=0), atol=1e-6)
    np.testing.assert_allclose(result.model(x).softmax(1).detach(), result.predict_proba(x), atol=1e-6)


def test_few_rows_are_cross_validated(rings, network):
    result = autoreg.tune(network, (rings[0][:120], rings[1][:120]), **QUICK)
    assert "5-fold cross-validation" in result.record.split


def test_calibration_finds_the_factor_that_undoes_overconfidence():
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.ones(4), 20_000)
    y = (rng.random((len(truth), 1)) > truth.cumsum(1)).sum(1)
    factor = 1.0
    for _ in range(8):
        factor = fit_inverse_temperature(with_temperature(truth, 2), y, None, factor)
    assert factor == pytest.approx(0.5, abs=0.02)


def test_plan_prints_the_split_the_space_and_the_time(rings, network, capsys):
    plan = autoreg.plan(network, rings, timeout=0.5, space={"l1": autoreg.OFF})
    printed = capsys.readouterr().out
    assert plan.seconds <= 0.5 and "l1" not in plan.space
    assert all(word in printed for word in ("validation", "weight_decay", "dropout_linear", "Expected time"))
    with pytest.raises(autoreg.InputError, match="Did you mean 'timeout'"):
        autoreg.plan(network, rings, timout=1)


@pytest.mark.parametrize(("n_trials", "points"), [(3, 2), (8, 4), (10, 9)])
def test_the_usual_grid_fits_the_budget(n_trials, points, rings, network):
    result = autoreg.tune(network, rings, sampler="grid", **QUICK | {"n_trials": n_trials})
    assert len({repr(trial.params) for trial in result.study.trials[1:]}) == len(result.study.trials) - 1 == points


def test_brute_force_covers_its_space(rings, network):
    options = QUICK | {"n_trials": None, "seed": np.int64(1), "sampler": optuna.samplers.BruteForceSampler()}
    result = autoreg.tune(network, rings, space={"dropout_linear": FloatDistribution(0, 0.2, step=0.1)}, **options)
    assert sorted(trial.params["dropout_linear"] for trial in result.study.trials[1:]) == pytest.approx([0, 0.1, 0.2])


def test_a_pruner_with_no_budget_gets_a_full_search(rings, network):
    result = autoreg.tune(network, rings, pruner=optuna.pruners.MedianPruner(), **QUICK | {"n_trials": None})
    assert len(result.study.trials) > 30


def test_ctrl_c_while_concluding_still_returns_the_model(rings, network, monkeypatch):
    from autoreg import tuning

    def interrupt(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    expected = autoreg.tune(network, rings, **QUICK).predict_proba(rings[0])
    monkeypatch.setattr(tuning, "explain", interrupt)
    assert np.array_equal(autoreg.tune(network, rings, **QUICK).predict_proba(rings[0]), expected)


def test_large_trials_free_their_weights_once_they_are_beaten(rings, network, monkeypatch):
    from autoreg.learners.torch.train.weights import FlatWeights

    def counted(self, make=FlatWeights.new_state):
        alive.add(state := make(self))
        counts.append(len(alive))
        return state

    alive, counts, options = weakref.WeakSet(), [], QUICK | {"n_trials": 17, "refit": False}
    expected = autoreg.tune(network, rings, **options).predict_proba(rings[0])
    monkeypatch.setattr(FlatWeights, "new_state", counted)
    monkeypatch.setattr("autoreg.learners.torch.learner._SHARED_UP_TO", 0)
    assert np.array_equal(autoreg.tune(network, rings, **options).predict_proba(rings[0]), expected)
    assert len(counts) >= 17 and max(counts) <= 10


def test_the_printed_result_fits_a_narrow_terminal(rings, network, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    assert max(map(len, str(autoreg.tune(network, rings, **QUICK)).splitlines())) <= 70
