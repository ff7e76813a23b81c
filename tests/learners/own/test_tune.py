import math
import os
import time
from functools import partial

import joblib
import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from torch.nn import functional as F

import autoreg
from autoreg import InputError
from tests.learners.own.loops import X, Y, adamw, mlp, plain_step, same_weights, train

tune = partial(autoreg.tune, progress=False)
EPOCHS = 6


def bowl(calls=None, fail=None):
    """Its loss ends at (x - 0.8) ** 2 + 0.1."""
    x = autoreg.suggest("x", 0.1, FloatDistribution(0, 1))
    for epoch in range(1, EPOCHS + 1):
        if calls is not None:
            calls.append(x)
        if fail:
            fail(x)
        loss = (x - 0.8) ** 2 + 0.6 / epoch
        autoreg.log(val_loss=loss, val_acc=1 - loss, test_loss=-loss)


def val_loss(model):
    return F.cross_entropy(model.eval()(X[64:]), Y[64:]).item()


def overfitting(*, restore, patience=math.inf, calls=None):
    torch.manual_seed(0)
    model, best = autoreg.prepare(mlp(0.0)), (math.inf, 0, None)
    optimizer = adamw(model, 0.05)
    for epoch in range(14):
        plain_step(model.train(), optimizer, lambda: F.cross_entropy(model(X[:16]), Y[:16]))
        if calls is not None:
            calls.append(epoch)
        autoreg.log(val_loss=(loss := val_loss(model)))
        if loss < best[0]:
            best = loss, epoch, {name: each.clone() for name, each in model.state_dict().items()}
        elif epoch - best[1] >= patience:
            break
    if restore:
        model.load_state_dict(best[2])
    return model


def test_the_baseline_is_the_users_run_and_the_winner_repeats_from_a_result_or_its_folder(tmp_path):
    result = tune(train, trainings=4)
    assert result.baseline.value == val_loss(train())
    assert result.gain.value == result.baseline.value - result.score.value > 0
    assert result.score.value == val_loss(result.model) == result.study.best_value
    assert math.isnan(result.score.low) and str(result.score) == f"{result.score.value:.4g}"
    loaded = autoreg.load(result.save(tmp_path / "run"))
    assert same_weights(loaded.model, result.model) and loaded.best_params == result.best_params
    for source in (result, loaded, tmp_path / "run"):
        with autoreg.using(source):
            assert same_weights(train(), result.model)
    with pytest.warns(UserWarning, match="had no effect"), autoreg.using(result):
        mlp()
    assert "no test score" in " ".join(str(loaded).split()) and "interval" not in str(loaded)
    assert "no test score" in loaded.report(tmp_path / "report.html").read_text()
    assert str(loaded) == str(result)
    assert list(loaded.plot("curves").data)
    for method in (result.predict, result.data_needs, result.export):
        with pytest.raises(InputError, match=r"autoreg\.using"):
            method(X)


@pytest.mark.parametrize("restore", [False, True])
def test_the_score_is_that_of_the_weights_that_the_code_leaves(restore):
    result = tune(partial(overfitting, restore=restore), trainings=1)
    curve = result.record.untuned.val_loss
    assert min(curve) < 0.9 * curve[-1]
    assert result.score.value == val_loss(result.model) == (min(curve) if restore else curve[-1])
    assert ("was better at log" in str(result)) != restore
    assert result.record.stopping[-1].value == min(curve)


@pytest.mark.parametrize("trainings", [1, 2, 3.5, 8])
def test_the_budget_is_used_and_never_overspent(trainings):
    tune(partial(bowl, calls := []), trainings=trainings)
    assert (trainings - 1) * EPOCHS < len(calls) <= trainings * EPOCHS


def test_a_leader_that_would_train_past_the_budget_is_stopped_before_it_logs_again():
    def longer():
        epochs = autoreg.suggest("epochs", 3, IntDistribution(3, 9))
        optimizer = adamw(model := autoreg.prepare(mlp()))
        for _ in range(epochs):
            plain_step(model, optimizer, lambda: model(X).sum())
            calls.append(epochs)
            autoreg.log(val_loss=1 / epochs)

    calls = []
    with pytest.raises(autoreg.SearchError):
        tune(longer, trainings=2, space={"epochs": 9})
    assert calls == [3, 3, 3, 9, 9, 9]


def test_any_logged_name_can_steer_but_a_test_score_is_only_reported():
    result = tune(bowl, trainings=10, metric="val_acc")
    x = result.best_params["x"]
    assert abs(x - 0.8) < 0.15 and result.score.value == pytest.approx(0.9 - (x - 0.8) ** 2)
    assert result.record.logged["test_loss"] == pytest.approx((-0.59, result.score.value - 1))
    assert tune(bowl, trainings=10, metric="val_acc", direction="minimize").best_params["x"] <= 0.1


def test_a_space_a_sampler_and_a_pruner_of_the_users_act():
    grid = tune(bowl, sampler="grid", space={"x": CategoricalDistribution([0.5, 0.75, 1.0])})
    assert grid.best_params == {"x": 0.75} and len(grid.study.trials) == 4
    pruned = tune(bowl, n_trials=8, sampler="random", pruner=optuna.pruners.ThresholdPruner(upper=0.7))
    for trial in pruned.study.trials[1:]:
        assert (trial.state == TrialState.PRUNED) == ((trial.params["x"] - 0.8) ** 2 > 0.1)
    assert {trial.state for trial in pruned.study.trials[1:]} == {TrialState.PRUNED, TrialState.COMPLETE}


def test_no_model_over_max_parameters_is_returned():
    most = sum(each.numel() for each in mlp().parameters()) - 1
    assert sum(each.numel() for each in tune(train, trainings=2, max_parameters=most).model.parameters()) <= most


def test_a_stored_study_goes_on_without_repeating_the_baseline(tmp_path):
    def counted():
        runs.append(1)
        return train()

    runs = []
    first = tune(counted, n_trials=3, storage=tmp_path)
    again = tune(counted, n_trials=3, storage=tmp_path)
    assert len(runs) == 4 and same_weights(again.model, first.model)  # the fourth gave the winner's model
    more = tune(counted, n_trials=5, storage=tmp_path)
    assert len(more.study.trials) == 5 and more.baseline.value == first.baseline.value
    assert val_loss(more.model) == more.score.value <= first.score.value
    changed = tune(partial(train, epochs=2), n_trials=1, storage=tmp_path)
    assert changed.study.study_name != first.study.study_name


def test_a_failure_ends_one_trial_and_ctrl_c_gives_the_best_so_far():
    def fail(x):
        if len(calls) == EPOCHS + 1:
            raise MemoryError("no room")
        if len(calls) == 3 * EPOCHS:
            raise KeyboardInterrupt

    result = tune(partial(bowl, calls := [], fail), n_trials=20)
    failed = result.study.trials[1]
    assert failed.state == TrialState.FAIL and failed.user_attrs["error"] == "MemoryError: no room"
    assert "in fail" in failed.user_attrs["traceback"]
    assert result.record.interrupted and len(calls) == 3 * EPOCHS
    assert all(trial.state.is_finished() for trial in result.study.trials)


def test_a_run_that_diverges_late_is_cured_but_no_gain_is_claimed():
    def diverging():
        scale = autoreg.suggest("scale", 1.0, FloatDistribution(0, 1))
        optimizer = adamw(model := autoreg.prepare(mlp()))
        for epoch in range(1, 5):
            plain_step(model, optimizer, lambda: model(X).sum())
            autoreg.log(val_loss=math.nan if epoch > 2 and scale > 0.95 else 1 / epoch)

    result = tune(diverging, trainings=6)
    assert result.score.value == 0.25 and math.isnan(result.gain.value) and "diverged" in result.scores.doubt


def test_a_fault_of_the_loop_is_among_the_findings_of_a_saved_result(tmp_path):
    def never_cleared(model, optimizer, loss):
        loss().backward()
        optimizer.step()

    result = tune(partial(train, step=never_cleared), trainings=1)
    assert autoreg.load(result.save(tmp_path)).findings[0].code == "stale_gradients"


def test_a_timeout_within_the_users_own_run_claims_no_gain_and_stores_nothing(tmp_path):
    result = tune(partial(train, epochs=10**9), timeout=0.3, storage=tmp_path)
    assert math.isnan(result.gain.value) and result.model is None and "did not finish" in str(result)
    assert result.report(tmp_path / "report.html").exists()


class Cluster(joblib.parallel.ThreadingBackend):
    """Any backend but joblib's own counts as a cluster."""


def test_workers_run_trials_at_once_and_a_cluster_gives_the_same_ones(tmp_path):
    def meet(x):
        if x != 0.1:
            (tmp_path / str(os.getpid())).touch()
            while len(list(tmp_path.iterdir())) < 2:
                time.sleep(0.01)

    local = tune(partial(bowl, fail=meet), n_trials=5, n_jobs=2)
    with joblib.parallel_config(backend=Cluster()):
        cluster = tune(bowl, n_trials=5, n_jobs=2)
    assert [(t.params, t.value) for t in local.study.trials] == [(t.params, t.value) for t in cluster.study.trials]
    assert local.gain.value > 0 and not local.record.notes


def test_plan_shows_the_space_after_one_run():
    assert autoreg.plan(partial(bowl, calls := []), trainings=3).space == {"x": "0 to 1"}
    assert len(calls) <= EPOCHS


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        (bowl, {"ensemble": 2}, "ensemble= does not apply"),
        (bowl, {"training": autoreg.Training(lr=0.1)}, "training= does not apply"),
        (bowl, {"trainer": {}}, "LightningModule"),
        (bowl, {"metric": "test_loss"}, "cannot be the metric"),
        (bowl, {"metric": "val_score"}, "which way"),
        (bowl, {"metric": "valid_loss"}, "Did you mean 'val_loss'"),
        (bowl, {"space": {"y": 1}}, "does not have"),
        (bowl, {"trainings": 0.5}, "at least 1"),
        (train, {"max_parameters": 5}, "none that small"),
        (lambda: None, {}, "without logging"),
        (lambda: autoreg.log(val_loss=1), {}, "nothing to tune"),
        (lambda config: None, {}, "functools.partial"),
        (mlp(), {}, "no data"),
        ("python train.py", {}, "as a list"),
    ],
)
def test_what_cannot_work_is_refused(code, options, message):
    with pytest.raises(InputError, match=message):
        tune(code, **options)


def test_settings_that_are_fixed_train_to_the_end_even_if_they_are_worse():
    result = tune(bowl, trainings=3, sampler="random", space={"x": -5.0})
    assert result.score.value == pytest.approx(5.8**2 + 0.1) and result.gain.value < 0
