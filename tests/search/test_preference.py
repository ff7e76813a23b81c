"""`prefer` and `within`: the rule, the search for smaller models, and what the result says."""

import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from optuna.distributions import CategoricalDistribution, IntDistribution
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Lasso
from sklearn.tree import DecisionTreeRegressor
from torch import nn

import autoreg
from autoreg.cli.main import main
from autoreg.core.options import Options
from autoreg.learners.parameters import Parameter
from autoreg.report.advice import next_step, trade_verdict
from autoreg.search.preference import Preference, SizedTrial, size_ladders, with_smaller_sizes
from autoreg.search.space import build_space

QUIET = {"n_jobs": 1, "progress": False}
SHORT = autoreg.Training(max_epochs=12, batch_size=128)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 6)).astype(np.float32)
Y = (X[:, 0] - X[:, 1] + RNG.normal(0, 1, 600) > 0).astype(np.int64)
AMOUNTS = 3 * X[:, 0] + RNG.normal(0, 1, 600)


def wide(hidden=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 2))


def count(model):
    return sum(p.numel() for p in model.parameters())


def train(model=None):
    model, x, y = autoreg.prepare(model or wide()), torch.tensor(X), torch.tensor(Y)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(6):
        for rows in torch.arange(400).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        autoreg.log(val_loss=nn.functional.cross_entropy(model(x[400:]), y[400:]))
    return model


def preference(*trials, prefer="smallest", within=0.1):
    space = build_space(with_smaller_sizes({"width": Parameter(1.0, (0.5, 1.0, 2.0))}), {}, {})
    found = Preference(Options(prefer=prefer, within=within), space, size_ladders(space, None), unit="", sign=1)
    for number, (objective, size) in enumerate(trials):
        found.add(SizedTrial(number, {"width": size / 100}, objective, size))
    return found


def check_choice(result):
    """Against the study's own values: the chosen trial is near the best, and no other that is near is smaller."""
    trade = result.record.trade
    values = {trial.number: trial.value for trial in result.study.trials if trial.state.name == "COMPLETE"}
    near = [each for each in trade.trials if values[each.number] <= min(values.values()) * (1 + trade.within)]
    assert {each.number for each in trade.trials} == values.keys()
    assert trade.chosen in near and trade.chosen.size <= 1.01 * min(each.size for each in near)
    assert result.record.winner == trade.chosen.number and trade.chosen.params.items() <= result.best_params.items()
    return trade


@pytest.mark.parametrize(
    ("objectives", "chosen"),
    [
        ((1.0, 1.09, 1.11), 1),
        ((1.0, 1.11, 1.09), 2),
        ((-0.9, -0.891, -0.889), 1),  # an accuracy: a tenth more errors
        ((-0.2, -0.181, -0.179), 1),  # a low score: a tenth of it
        ((-200, -181, -179), 1),
        ((0.0, 0.0, 0.001), 1),
    ],
)
def test_the_smallest_in_the_band_is_chosen(objectives, chosen):
    found = preference(*zip(objectives, (100, 50, 25), strict=True))
    assert found.trade(found.trials).chosen.number == chosen and chosen in found.contenders()


def test_no_loss_is_traded_for_the_luck_of_a_timing():
    for prefer, chosen in (("fastest", 0), ("smallest", 1)):
        found = preference((1.0, 100), (1.05, 95), prefer=prefer)
        assert found.trade(found.trials).chosen.number == chosen


@pytest.mark.parametrize("enough", [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2])
def test_three_proposals_find_the_narrowest_width_that_is_enough(enough):
    found = preference((1.0, 200))
    for number in range(1, 4):
        for params in found.propose(1):
            found.add(SizedTrial(number, params, 1.0 if params["width"] >= enough else 2.0, 100 * params["width"]))
    assert found.trade(found.trials).chosen.params == {"width": enough}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    options = {"n_trials": 10, "training": SHORT, "storage": tmp_path_factory.mktemp("study"), **QUIET}
    # On so few validation rows, luck moves a trial's loss by about a tenth.
    return autoreg.tune(wide(), (X, Y), prefer="smallest", within=0.2, **options), options


def test_the_returned_network_is_the_small_one(stored):
    result, _ = stored
    trade, usual = check_choice(result), autoreg.tune(wide(), (X, Y), n_trials=10, training=SHORT, **QUIET)
    assert count(result.model) == count(result.before_refit.fitted.model) == trade.chosen.size < count(usual.model) / 5
    assert result.score.value < 1.15 * usual.score.value and result.record.n_trials == 10
    assert any("distilled" in each or "refitted" in each for each in result.record.techniques)
    assert usual.record.trade is None and "prefer=" in usual.plot("size").layout.annotations[0].text

    exec(result.recipe(), recipe := {})
    rows = torch.tensor(X), torch.tensor(Y)
    assert count(recipe["train"](wide(), rows, rows)) == trade.chosen.size


def test_a_saved_result_tells_and_plots_the_trade(stored, tmp_path):
    result, trade = autoreg.load(stored[0].save(tmp_path / "saved")), stored[0].record.trade
    assert result.record.trade == trade and f"{trade.chosen.size:,}" in trade_verdict(result)
    assert trade_verdict(result) in " ".join(repr(result).split()) and "untuned" not in next_step(result)
    marks = {trace.name: trace for trace in result.plot("size").data}
    assert marks["chosen"].x == (trade.chosen.size,) and marks["best"].x == (trade.best.size,)
    assert max(marks["within 20% of the best"].y) == pytest.approx(1.2 * trade.best.objective, rel=1e-5)
    assert "Score against size" in result.report(tmp_path / "report.html").read_text()


@pytest.mark.parametrize("within", [0.2, 0, 5])
def test_a_stored_study_answers_any_within_with_no_new_trial(stored, within):
    result = autoreg.tune(wide(), (X, Y), prefer="smallest", within=within, **stored[1])
    assert len(result.study.trials) == 10 and count(result.model) == check_choice(result).chosen.size


def test_smaller_models_stay_within_the_trainings():
    result = autoreg.tune(wide(), (X, Y), trainings=5, prefer="smallest", within=0.2, training=SHORT, **QUIET)
    epochs = [len(trial.intermediate_values) for trial in result.study.trials]
    assert sum(epochs) <= 5 * epochs[0] and check_choice(result).chosen.size < count(wide()) / 5


def test_every_point_of_a_grid_finishes():
    space = {"hidden": CategoricalDistribution([2, 4, 8, 16, 64])}
    options = {"sampler": "grid", "space": space, "training": SHORT, "refit": False, **QUIET}
    result = autoreg.tune(wide, (X, Y), prefer="smallest", within=5, **options)
    assert len(check_choice(result).trials) == 6 and result.best_params["hidden"] == 2


def test_a_forest_is_measured_in_bytes_or_in_seconds():
    forest, options = RandomForestRegressor(32, random_state=0), {"n_trials": 8, "within": 0.3, **QUIET}
    own = len(pickle.dumps(RandomForestRegressor(32, random_state=0).fit(X, AMOUNTS)))
    smallest = autoreg.tune(forest, (X, AMOUNTS), prefer="smallest", **options)
    assert check_choice(smallest).unit == "pickled bytes" and len(pickle.dumps(smallest.model)) < own / 10
    assert smallest.model.n_estimators == smallest.best_params["n_estimators"]
    trade = autoreg.tune(forest, (X, AMOUNTS), prefer="fastest", **options).record.trade
    assert trade.unit == "seconds per row" and trade.chosen.objective <= trade.limit
    assert any(each.params["n_estimators"] < 32 for each in trade.trials)


def test_a_linear_model_is_measured_by_the_coefficients_that_it_uses():
    result = autoreg.tune(Lasso(1e-4), (X, AMOUNTS), n_trials=10, prefer="smallest", within=0.1, **QUIET)
    assert check_choice(result).chosen.size == np.count_nonzero(result.model.coef_) == 1


def test_the_wrappers_and_the_command_line_take_the_options(tmp_path, capsys):
    wrapper = autoreg.TunedRegressor(DecisionTreeRegressor(), prefer="smallest", within=0.5, n_trials=8, n_jobs=1)
    assert check_choice(wrapper.fit(X, AMOUNTS).result_).within == 0.5
    pd.DataFrame(X).add_prefix("x").assign(y=Y).to_csv(table := tmp_path / "table.csv", index=False)
    flags = "--target y --prefer smallest --within 5 --n-trials 4 --max-epochs 2 --n-jobs 1 --json"
    assert main(["tune", str(table), *flags.split()]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert "parameters" in facts["trade"] and facts["best_params"]["width"] < 0.5


def test_own_code_returns_the_small_model_and_its_settings_travel(tmp_path):
    options = {"prefer": "smallest", "trainings": 7, "storage": tmp_path, "progress": False}
    result = autoreg.tune(train, within=0.1, **options)
    trade = check_choice(result)
    assert count(result.model) == trade.chosen.size < count(wide()) / 5 and result.score.value == trade.chosen.objective
    assert sum(trial.user_attrs["logs"] for trial in result.study.trials) <= 7 * 6
    with autoreg.using(result):
        assert all(map(torch.equal, train().parameters(), result.model.parameters()))
    for within in (0, 5):
        again = autoreg.tune(train, within=within, **options)
        assert len(again.study.trials) == len(result.study.trials)
        assert count(again.model) == check_choice(again).chosen.size


def test_a_size_that_the_code_suggests_is_counted():
    def sized():
        return train(wide(autoreg.suggest("hidden", 64, IntDistribution(2, 128))))

    result = autoreg.tune(sized, prefer="smallest", within=5, n_trials=6, progress=False)
    assert count(result.model) == check_choice(result).chosen.size and result.best_params["hidden"] < 8


def test_what_cannot_be_known_of_own_code_is_refused():
    with pytest.raises(autoreg.InputError, match="time predictions"):
        autoreg.tune(sys.exit, prefer="fastest")
    with pytest.raises(autoreg.InputError, match=r"autoreg\.prepare\(model\)"):
        autoreg.tune(lambda: autoreg.log(val_loss=autoreg.suggest("n", 2, IntDistribution(1, 9))), prefer="smallest")


@pytest.mark.parametrize("call", [autoreg.tune, autoreg.plan])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefer": "small"}, "Did you mean 'smallest'"),
        ({"prefer": True}, "smallest, fastest"),
        ({"within": 0.01}, "needs prefer="),
        ({"prefer": "smallest", "within": -0.1}, "at least 0"),
        ({"prefer": "smallest", "within": "5%"}, "must be a number"),
        ({"prefer": "fastest", "ensemble": 3}, "never the fastest"),
        ({"prefer": "smallest", "space": {"width": autoreg.OFF, "depth": 0}}, "same shape"),
    ],
)
def test_a_call_that_makes_no_sense_is_refused(call, options, message):
    with pytest.raises(autoreg.InputError, match=message):
        call(wide(), (X, Y), **options)
