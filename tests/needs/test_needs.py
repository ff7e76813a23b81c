import dataclasses
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import autoreg
from autoreg.needs.answer import DataNeeds
from autoreg.needs.subsets import nested_subsets

QUIET = {"n_jobs": 1, "progress": False}
QUICK = autoreg.Training(lr=1e-2, max_epochs=12, patience=4)
SIZES = np.repeat([50, 100, 200, 400, 800], 3)


def made(errors, train_errors, **changes):
    """An answer for accuracy, where 800 of 1,000 rows train."""
    fields = {
        "metric": "accuracy", "greater_is_better": True, "lowest": 0.0, "highest": 1.0, "goal": None,
        "supplied": 1000, "trained": 800, "most_held_out": 40_000, "sizes": SIZES.tolist(),
        "scores": (1 - errors).tolist(), "train_scores": (1 - train_errors).tolist(), "could_fit_more": False,
        "chance": 0.1, "standard_error": 0.0, "notes": [], "seconds": 1.0,
    }  # fmt: skip
    return DataNeeds(**fields | changes)


def falling(**changes):
    """The error halves with four times the rows, and is 0.1 today."""
    return made(0.1 * (SIZES / 800) ** -0.5, 0.0 * SIZES, **changes)


def linear(rows, features=20, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, features)).astype(np.float32)
    return x, (x.sum(1) > 0).astype(int)


def test_rows_are_counted_as_supplied_and_not_as_trained_on():
    needs = falling(goal=0.93)
    curve = autoreg.extrapolate(SIZES, 1 - np.array(needs.scores), 0.0 * SIZES, chance=0.9)
    assert needs.score_at(1000).value == pytest.approx(0.9, abs=0.004)
    assert needs.score_at(4000).value == pytest.approx(1 - curve.predict(3200).value)
    assert needs.rows.value == pytest.approx(curve.rows_for(0.07).rows.value / 0.8, abs=1)
    assert needs.additional.value == needs.rows.value - 1000
    assert needs.multiple.value == pytest.approx((0.1 / 0.07) ** 2, rel=0.3)
    assert (needs.verdict, needs.advice) == ("reachable", "gather")
    assert str(needs).startswith("Gather about")


def test_the_rows_are_where_the_drawn_forecast_crosses_the_goal():
    curve = falling(standard_error=0.02)
    answers = [curve.for_goal(goal) for goal in np.linspace(0.91, 0.995, 18)]
    assert {needs.verdict for needs in answers} >= {"reachable", "unknown"}
    for needs in answers:
        assert (needs.rows is not None) == (needs.score_at(100_000).value >= needs.goal)
        if needs.rows:
            assert needs.score_at(needs.rows.value).value == pytest.approx(needs.goal, abs=2e-4)
            (mark,) = (trace for trace in needs.plot().data if trace.name == "goal reached")
            assert mark.x == (needs.rows.value,)


def test_a_network_that_runs_out_of_epochs_is_forecast_to_gain_from_the_steps_that_more_rows_bring():
    x, _ = linear(4000, 8)
    y, options = x.sum(1), {"training": autoreg.Training(lr=1e-2, max_epochs=4), **QUIET}
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    needs = autoreg.data_needs(model, (x[:1000], y[:1000]), **options)
    assert needs.scores_at_max_epochs[0] > 1.5 * needs.scores[0]
    assert needs.score_at(2000).value < 0.85 * needs.score_at(1000).value


def test_the_held_out_rows_stop_growing():
    assert falling(most_held_out=200).score_at(4000) == falling().score_at(3800 / 0.8)


def test_advice_comes_in_an_engineers_order():
    met = falling(goal=0.85)
    assert (met.advice, met.verdict, met.additional.value) == ("done", "reachable", 0)
    flat = 0.2 + 0.5 / SIZES
    stuck = made(flat, flat - 0.005, goal=0.95)
    assert (stuck.advice, stuck.verdict, stuck.rows) == ("fit_first", "unlikely", None)
    said = " ".join(stuck.sentences())
    assert said.index("learning-rate") < said.index("larger model") < said.index("noisy")
    assert made(flat, 0 * flat, goal=0.99).advice == "regularize"
    assert made(flat, flat - 0.02, goal=0.99, could_fit_more=True).advice == "regularize"


def test_a_curve_at_chance_is_unknown():
    needs = made(0.9 + 0.0 * SIZES, 0.0 * SIZES, goal=0.5)
    assert (needs.verdict, needs.rows, needs.probability) == ("unknown", None, None)
    assert "guessing" in str(needs)


def test_without_a_goal_it_says_what_more_rows_bring():
    needs = falling()
    assert needs.verdict is None and needs.rows is None
    for multiple in (2, 4, 10):
        assert f"{needs.score_at(1000 * multiple):.3g} with {multiple} times" in " ".join(needs.sentences())


def test_scores_stay_in_the_metrics_range():
    assert falling().score_at(1).low == 0
    assert falling().score_at(1e12).high <= 1


def test_shared_sampling_error_widens_the_band_and_keeps_the_forecast():
    sure, unsure = falling().score_at(1000), falling(standard_error=0.02).score_at(1000)
    assert unsure.value == pytest.approx(sure.value)
    assert sure.high - sure.low < 0.02
    assert unsure.value - unsure.low == pytest.approx(1.28 * 0.02, rel=0.15)


def test_a_loss_that_goes_below_zero_still_has_a_curve():
    scores = -2 + 10 / np.sqrt(SIZES)
    needs = made(1 - scores, 3.0 + 0 * scores, greater_is_better=False, lowest=None, highest=None, chance=None)
    assert needs.score_at(4000).value == pytest.approx(-2 + 10 / np.sqrt(3200), abs=0.08)


def test_the_plot_has_a_log_axis_the_band_and_the_goal(tmp_path):
    needs = falling(goal=0.93)
    figure = needs.plot()
    traces = {trace.name: trace for trace in figure.data}
    assert figure.layout.xaxis.type == "log" and "80% interval" in traces
    assert traces["goal"].y == (0.93, 0.93) and max(traces["unseen rows"].x) == 1000
    assert "Gather about" in needs.report(tmp_path / "needs.html").read_text()


def problem_of(y, units, *, in_order=False):
    return SimpleNamespace(
        y=y, target=SimpleNamespace(kind="classes"), split=SimpleNamespace(units=units, in_order=in_order)
    )


def test_subsets_are_nested_and_keep_the_class_shares():
    y = np.repeat([0, 1, 2], [600, 197, 3])
    subsets = nested_subsets(problem_of(y, np.arange(800)), np.arange(800), [0.05, 0.25, 1], np.random.default_rng(0))
    assert [len(rows) for rows in subsets] == [40, 200, 800]
    assert set(subsets[0]) < set(subsets[1])
    assert np.bincount(y[subsets[0]]) == pytest.approx([30, 10, 1], abs=1) and 2 in y[subsets[0]]


def test_subsets_keep_groups_whole_and_take_the_latest_times():
    rows, rng = np.arange(200), np.random.default_rng(0)
    (some,) = nested_subsets(problem_of(rows % 2, rows // 8), rows, [0.3], rng)
    assert set(np.unique(some // 8, return_counts=True)[1]) == {8} and len(some) == 64
    (latest,) = nested_subsets(problem_of(rows % 2, rows // 8, in_order=True), rows, [0.2], rng)
    assert latest.tolist() == list(range(160, 200))


def test_the_forecast_holds_for_a_real_model():
    needs = autoreg.data_needs(LogisticRegression(), linear(400), goal=0.975, metric="accuracy", **QUIET)
    truth = LogisticRegression().fit(*linear(int(0.68 * 1600), seed=1)).score(*linear(20_000, seed=2))
    assert needs.score_at(1600).low < truth < needs.score_at(1600).high
    assert abs(needs.score_at(1600).value - truth) < abs(needs.score_at(400).value - truth)
    assert needs.advice == "gather" and needs.supplied == 400


def test_a_linear_model_on_xor_is_told_to_fit_first():
    x, _ = linear(600, 2)
    needs = autoreg.data_needs(nn.Linear(2, 2), (x, x[:, 0] * x[:, 1] > 0), goal=0.2, training=QUICK, **QUIET)
    assert needs.advice == "fit_first" and needs.rows is None


def test_subsets_too_small_for_the_model_are_left_out():
    needs = autoreg.data_needs(KNeighborsClassifier(25), linear(400, 3), metric="accuracy", **QUIET)
    assert min(needs.sizes) >= 25 and "gave no score" in " ".join(needs.notes)


class Watched(nn.Linear):
    """Notes the first input, which marks the row, of everything that it learns from."""

    learned = []  # noqa: RUF012

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            Watched.learned.append(x[:, 0].tolist())
        return super().forward(x)


def test_test_rows_are_never_trained_on_or_counted():
    (x, y), (x_test, y_test) = linear(300, 4), linear(100, 4, seed=1)
    x_test[:, 0] = 77
    Watched.learned.clear()
    needs = autoreg.data_needs(Watched(4, 2), autoreg.Data((x, y), test=(x_test, y_test)), training=QUICK, **QUIET)
    assert Watched.learned and not any(77 in batch for batch in Watched.learned)
    assert (needs.supplied, max(needs.sizes)) == (300, 240)


def test_small_subsets_get_as_many_steps_as_they_need():
    x, _ = linear(1500, 2)
    training = autoreg.Training(lr=2e-2, batch_size=64, max_epochs=8)
    torch.manual_seed(0)
    needs = autoreg.data_needs(nn.Linear(2, 1), (x, x @ [0.6, -0.8]), training=training, **QUIET)
    assert needs.sizes[0] < 70 and max(needs.scores) < 0.05  # eight steps would leave an RMSE near 1


def test_the_answer_is_repeatable_and_survives_json():
    one, two = (autoreg.data_needs("mlp", linear(200), goal=0.1, training=QUICK, **QUIET) for _ in range(2))
    assert one.scores == two.scores
    copy = DataNeeds(**json.loads(json.dumps(dataclasses.asdict(one), allow_nan=False)))
    assert copy == one and str(copy) == str(one)


def test_a_timeout_that_leaves_no_run_answers_unknown():
    needs = autoreg.data_needs("mlp", linear(200), goal=0.1, timeout=1e-4, **QUIET)
    assert needs.verdict == "unknown" and "timeout" in str(needs)
    with pytest.raises(autoreg.InputError, match="no curve"):
        needs.score_at(1000)


def test_a_result_measures_its_own_settings_and_keeps_the_curve():
    data, space = linear(300), {"lr": 1e-7}
    result = autoreg.tune("mlp", data, n_trials=2, space=space, training=QUICK, goal=0.3, **QUIET)
    with pytest.raises(autoreg.InputError, match="before saving"):
        pickle.loads(pickle.dumps(result)).data_needs()
    needs = result.data_needs()
    assert needs.goal == 0.3 and min(needs.scores) > 0.5  # at this rate it learns next to nothing
    assert pickle.loads(pickle.dumps(result)).data_needs(goal=0.2) == needs.for_goal(0.2)
    with pytest.raises(autoreg.InputError, match="outside the range"):
        result.data_needs(goal=-1)
    with pytest.raises(autoreg.InputError, match="not metric"):
        result.data_needs(metric="accuracy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": 95, "metric": "accuracy"}, "outside the range of accuracy"),
        ({"goal": float("nan")}, "goal must be a number"),
        ({"n_trials": 3}, "would do nothing in data_needs"),
        ({"space": {"dropuot_linear": 0.1}}, "dropout_linear"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(autoreg.InputError, match=message):
        autoreg.data_needs("mlp", linear(100), **options, **QUIET)
