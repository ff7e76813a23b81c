"""Variants that diverge or end far behind, and metrics of labels."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import autoreg

QUIET = {"n_jobs": 1, "progress": False}


def line(rows=300):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 4)).astype(np.float32)
    return x, x.sum(1) + 0.3 * rng.normal(size=rows)


def linear(n_features):
    return nn.Linear(n_features, 1)


def test_a_diverged_value_is_clearly_worse_and_leaves_the_figure_readable():
    training = autoreg.Training(torch.optim.SGD, max_epochs=2, batch_size=64)
    rates = [0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.2, 3, 1e30]
    found = autoreg.sweep(linear, line(), "lr", rates, seeds=2, training=training, **QUIET)
    assert found.table.diverged.tolist()[-3:] == [False, True, True] and found.table.score[7] > 100
    assert found.lead()[1].endswith("3, 1e+30.")
    assert max(y for trace in found.plot().data for y in trace.y) < 10
    assert all(abs(end) < 1e3 for end in found.plot("gap").layout.yaxis.range)


def test_a_value_that_only_learns_little_has_not_diverged():
    training = autoreg.Training(lr=0.1, max_epochs=20)
    table = autoreg.sweep(linear, line(), "l1", [0, 10], seeds=1, training=training, **QUIET).table
    assert table.score[1] > 5 * table.score[0] and not table.diverged.any()


def test_more_rows_than_the_palette_has_colours_still_differ():
    training = autoreg.Training(max_epochs=2)
    found = autoreg.sweep(linear, line(80), "weight_decay", range(10), seeds=1, training=training, **QUIET)
    assert len({trace.line.color for trace in found.plot("gap").data}) == 10


def test_an_arm_with_twice_the_error_is_not_healthy():
    found = autoreg.compare_regularizers(
        linear,
        line(),
        regularizers=[],
        treatments={"three columns": lambda x: x[:, :3]},
        seeds=1,
        training=autoreg.Training(lr=0.05, max_epochs=40, patience=None),
        **QUIET,
    )
    table = found.table.set_index("regularizer")
    assert table.score["three columns"] > 2 * table.score["none"]
    assert table.verdict.to_dict() == {"none": "healthy", "three columns": "underfits"}


def test_sweeps_and_data_needs_score_f1_as_tune_does():
    x, y = line(5000)
    data, options = (x, y > 2.2), {"metric": "f1"} | QUIET
    model = LogisticRegression(C=3e-4)  # it ranks well, but no probability reaches a half
    tuned = autoreg.tune(model, data, n_trials=1, **options).baseline.value
    needs = autoreg.data_needs(model, data, **options)
    swept = autoreg.sweep(model, data, "C", [3e-4], seeds=1, **options)
    assert tuned > 0.7
    assert [needs.score_at(5000).value, swept.table.score[0]] == pytest.approx([tuned] * 2, abs=0.1)
