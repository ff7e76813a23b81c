"""From the finalists to the returned model: the teachers, the distillation and the students."""

import numpy as np
import pytest
import torch
from torch import nn

import autoreg
from autoreg.finalize.distil import rows_nearby

SMALL = {"width": autoreg.OFF, "depth": autoreg.OFF}
THOROUGH = {"training": autoreg.Training(max_epochs=15), "n_trials": 18, "space": SMALL, "n_jobs": 1, "progress": False}
QUICK = THOROUGH | {"training": autoreg.Training(max_epochs=4), "n_trials": 9}
"""For tests that ask what was done, and not how well."""


def log_loss(probabilities, y):
    return -np.log(probabilities[np.arange(len(y)), y]).mean()


@pytest.fixture(scope="module")
def cut_offs():
    """The class turns on cut-offs in two long-tailed columns, which a small network blurs and a tree does not."""
    rng = np.random.default_rng(0)
    x = np.exp(1.5 * rng.normal(size=(3000, 6)))
    y = ((x[:, 0] > 0.7) & (x[:, 1] < 1.5)).astype(np.int64)
    return ((x - x.mean(0)) / x.std(0)).astype(np.float32), y


@pytest.mark.parametrize("task", ["two logits", "one logit", "large targets"])
def test_a_thorough_search_distils_its_finalists_into_one_model_of_the_winners_shape(task, rings, network):
    x, y = rings
    network[-1] = nn.Linear(24, 2 if task == "two logits" else 1)
    y = 1e6 + 1e4 * (x[:, 0] + x[:, 1] ** 2) if task == "large targets" else y
    result = autoreg.tune(network, (x[:500], y[:500]), **THOROUGH)
    assert "distilled from a blend of 8" in " ".join(result.record.techniques)
    assert repr(result.model) == repr(result.before_refit.fitted.model)
    if task == "large targets":
        assert np.std(result.predict(x[500:]) - y[500:]) < 0.25 * np.std(y)
    else:
        assert -np.log(result.predict_proba(x[500:])[np.arange(200), y[500:]]).mean() < 0.3


@pytest.mark.parametrize("ensemble", [1, 2])
def test_trees_join_the_blend_where_they_know_better(ensemble, cut_offs, network, monkeypatch):
    x, y = cut_offs
    with_trees = autoreg.tune(network, (x[:600], y[:600]), ensemble=ensemble, **THOROUGH | {"n_trials": 9})
    monkeypatch.setattr("autoreg.finalize.trees._MOST_COLUMNS", 0)
    without = autoreg.tune(network, (x[:600], y[:600]), ensemble=ensemble, **THOROUGH | {"n_trials": 9})
    assert "boosted trees" in str(with_trees.record.techniques) and "boosted trees" not in str(
        without.record.techniques
    )
    assert with_trees.score == without.score
    assert log_loss(with_trees.predict_proba(x[600:]), y[600:]) < 0.95 * log_loss(
        without.predict_proba(x[600:]), y[600:]
    )
    assert all(type(module).__module__.startswith("torch.") for module in with_trees.model.modules())


def test_weighted_rows_reach_the_trees_with_few_enough_values_to_need_no_weighted_quantiles(
    cut_offs, network, monkeypatch
):
    monkeypatch.setattr("sklearn.ensemble._hist_gradient_boosting.binning._weighted_percentile", None)
    x, y = cut_offs
    result = autoreg.tune(network, autoreg.Data((x[:600], y[:600]), weight=np.linspace(0, 2, 600)), **QUICK)
    assert "boosted trees" in str(result.record.techniques)


@pytest.mark.parametrize(("n_trials", "distilled"), [(8, False), (9, True)])
def test_on_a_table_half_a_bracket_earns_a_distillation(n_trials, distilled, cut_offs, network):
    result = autoreg.tune(network, tuple(part[:600] for part in cut_offs), **QUICK | {"n_trials": n_trials})
    assert ("distilled from a blend of 3" in str(result.record.techniques)) == distilled


def test_a_finished_study_is_distilled_again(cut_offs, network, tmp_path):
    data = tuple(part[:600] for part in cut_offs)
    first, second = (autoreg.tune(network, data, storage=tmp_path, **QUICK) for _ in range(2))
    # The winner first trained in a stack and now alone, which rounds differently.
    assert second.score.value == pytest.approx(first.score.value, rel=1e-5)
    assert "boosted trees" in str(second.record.techniques)


def test_a_fixed_penalty_holds_in_distillation(rings, network):
    def first_layer(**space):
        result = autoreg.tune(network, rings, **THOROUGH | {"space": SMALL | space})
        return result.model[0].weight[:, 2:].abs().mean()  # of the columns that are noise

    assert first_layer(l1=0.01) < 0.2 * first_layer(l1=0.0)


def test_trees_have_no_say_where_they_know_less(rings, network):
    x = rings[0]
    network[-1] = nn.Linear(24, 1)
    recipe = str(autoreg.tune(network, (x, x.sum(1)), **THOROUGH).record.techniques)
    assert "distilled" in recipe and "trees" not in recipe


def test_no_teacher_sees_the_rows_given_as_test(cut_offs, network):
    x, y = cut_offs
    first, second = (
        autoreg.tune(network, autoreg.Data((x[:500], y[:500]), test=(x[rows], labels[rows])), **QUICK)
        for rows, labels in ((slice(500, 700), y), (slice(700, 900), 1 - y))
    )
    assert "boosted trees" in str(first.record.techniques)
    assert np.array_equal(first.predict_proba(x), second.predict_proba(x))


def test_a_model_too_simple_to_follow_the_trees_is_not_harmed_by_them(cut_offs, monkeypatch):
    x, y = cut_offs
    torch.manual_seed(0)
    line = nn.Linear(6, 2)
    with_trees = autoreg.tune(line, (x[:1000], y[:1000]), **THOROUGH)
    monkeypatch.setattr("autoreg.search.constants.TEACHERS", 1)
    plain = autoreg.tune(line, (x[:1000], y[:1000]), **THOROUGH)
    assert "distilled" not in str(plain.record.techniques)
    assert log_loss(with_trees.predict_proba(x[1000:]), y[1000:]) < 1.02 * log_loss(
        plain.predict_proba(x[1000:]), y[1000:]
    )


@pytest.mark.parametrize(("dtype", "for_trees", "whole"), [("f", False, 0), ("f", True, 0.75), ("i", False, 1)])
def test_new_rows_come_only_from_the_rows_allowed(dtype, for_trees, whole):
    inputs = np.repeat(np.arange(1000), 4).reshape(1000, 4).astype(dtype)
    near, origins = rows_nearby(inputs, np.arange(500), 4000, np.random.default_rng(0), for_trees)
    assert near.max() <= 499 and np.array_equal(np.bincount(origins), [8] * 500)
    assert (near == near.round()).mean() == pytest.approx(whole, abs=0.01)
    assert 0 < np.abs(near - inputs[origins]).mean() < 0.2 * 500 / 3


@pytest.mark.parametrize(
    ("broken", "named"),
    [
        ("autoreg.finalize.distil.rows_nearby", "Distillation"),
        ("autoreg.learners.torch.learner.distillation_values", "Distillation"),
        ("autoreg.finalize.trees.grow", "Fitting trees"),
    ],
)
def test_a_failure_in_distillation_is_named_and_the_tuned_model_is_kept(broken, named, rings, network, monkeypatch):
    def fail(*_, **__):
        raise KeyError("lost")

    monkeypatch.setattr(broken, fail)
    result = autoreg.tune(network, rings, **QUICK)
    (note,) = [note for note in result.record.notes if "KeyError: 'lost'" in note]
    assert note.startswith(named) and result.record.refitted
    assert (result.predict(rings[0]) == rings[1]).mean() > 0.8
