"""Which changes to the user's functions start a new study, and which do not."""

import itertools
import os
import time
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoreg
from autoreg.learners.identity import describe_code, first_format
from autoreg.storage.studies import open_study

OUT, Y = torch.tensor([[0.0, 1.0], [2.0, 0.0]]), torch.tensor([0, 1])


def with_globals(source, **values):
    exec(source, scope := {"F": F, "torch": torch, "time": time, **values})
    return scope["loss"]


def captured(weight):
    return lambda out, y: F.cross_entropy(out, y, weight=torch.as_tensor(weight).float())


def through_a_method(weight):
    return lambda out, y: F.cross_entropy(out, y, weight=weight.to(out.device))


class Moved(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self._weight, self.calls, self.history = weight, 0, []

    def forward(self, out, y):
        self._weight = self._weight.to(out.device)
        self.calls += 1
        self.history.append(self.calls)
        return F.cross_entropy(out, y, weight=self._weight)


class Wrapped(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(weight)

    def forward(self, out, y):
        return self.inner(out, y)


def taught_by(weight):
    teacher = nn.Linear(2, 2, bias=False).eval()
    teacher.weight.data = weight.diag()
    return lambda out, y: F.mse_loss(out, teacher(out))


GLOBAL = "def loss(out, y): return F.cross_entropy(out, y, weight=W)"
HELPER = "def each(y): return sum(W[i] for i in y)\ndef loss(out, y): return each(y) * out.sum()"
CONFIG = "def loss(out, y): return config.weights['all'][y].sum() * out.sum()"
WEIGHTED = {
    "tensor": captured,
    "array": lambda w: captured(w.numpy()),
    "list": lambda w: captured(w.tolist()),
    "series": lambda w: captured(pd.Series(w.numpy())),
    "method": through_a_method,
    "global": lambda w: with_globals(GLOBAL, W=w),
    "helper": lambda w: with_globals(HELPER, W=w),
    "config": lambda w: with_globals(CONFIG, config=SimpleNamespace(weights={"all": w}, began=time.time())),
    "default": lambda w: lambda out, y, *, w=w: F.cross_entropy(out, y, w),
    "partial": lambda w: partial(F.cross_entropy, weight=w),
    "decorated": lambda w: torch.enable_grad()(captured(w)),
    "module": Moved,
    "bound": lambda w: Moved(w).forward,
    "nested": Wrapped,
    "teacher": taught_by,
}


@pytest.mark.parametrize("make", WEIGHTED.values(), ids=WEIGHTED)
def test_a_function_is_told_apart_by_what_it_reads(make):
    first, same, other = (make(torch.tensor([1.0, last])) for last in (2, 2, 50))
    first(OUT, Y)
    assert describe_code(first) == describe_code(same) != describe_code(other)


def test_a_function_that_keeps_records_stays_the_same():
    calls, log, by_name, ticks, total = 0, [], defaultdict(list), itertools.count(), torch.zeros(())
    stats, box, counts = {"calls": 0, "scale": 2}, SimpleNamespace(calls=0), np.zeros(2)

    def loss(out, y, seen=[]):  # noqa: B006
        nonlocal calls
        calls += 1
        stats["calls"] += 1
        box.calls = box.calls + 1
        counts[y[0]] += 1
        total.add_(1)
        seen.append(next(ticks))
        by_name["loss"].append(calls)
        if len(log) % 2 == 0 or stats["calls"] > box.calls:
            log.append(calls)
        return stats["scale"] * F.cross_entropy(out, y)

    timed = "def loss(out, y):\n global n; n += 1; print(n, time.time() - began)\n return out.sum()"
    functions = [loss, with_globals(timed, n=0, began=1.0), lambda out, y: log.append(1) or out.sum()]
    before = describe_code(functions)
    for function in functions:
        function(OUT, Y)
    functions[1].__globals__["began"] = 2.0
    assert describe_code(functions) == before
    stats["scale"] = 3
    assert describe_code(functions) != before


def test_only_an_environment_variable_that_is_named_counts(monkeypatch):
    def loss(out, y):
        return float(os.environ["SCALE"]) * out.sum() if os.environ.get("MODE") else out.sum()

    monkeypatch.setenv("SCALE", "1")
    first = describe_code(loss)
    monkeypatch.setenv("ANOTHER", "shell")
    same = describe_code(loss)
    monkeypatch.setenv("SCALE", "2")
    assert first == same != describe_code(loss)


def test_an_optimiser_that_closes_over_a_fresh_model_stays_the_same():
    def factory(model, betas):
        return lambda _: torch.optim.AdamW(model.parameters(), betas=betas)

    first, same, other = (describe_code(factory(nn.Linear(2, 2), (0.9, last))) for last in (0.99, 0.99, 0.95))
    assert first == same != other


def test_a_changed_class_weight_starts_a_study_and_a_growing_log_does_not(rings, network, tmp_path):
    log, weight = [], torch.ones(2)

    def loss(out, y):
        log.append(len(y))
        return F.cross_entropy(out, y, weight=weight)

    def study_name():
        training = autoreg.Training(max_epochs=1, loss=loss)
        options = {"n_trials": 1, "n_jobs": 1, "progress": False, "refit": False}
        return autoreg.tune(network, rings, training=training, storage=tmp_path, **options).study.study_name

    first, again = study_name(), study_name()
    weight[1] = 50
    assert first == again != study_name()


def test_a_study_of_the_first_format_continues_and_then_notices_captured_values(tmp_path, monkeypatch):
    def study_name(last):
        options = {"direction": "minimize", "sampler": None, "pruner": None}
        loss = captured(torch.tensor([1.0, last]))
        with open_study(tmp_path, None, identity=lambda: {"training": describe_code(loss)}, **options) as opened:
            return opened.study.study_name

    with monkeypatch.context() as patch, first_format():
        patch.setattr("autoreg.storage.studies.FORMAT_VERSION", 1)
        old = study_name(2)
    assert old == study_name(2) != study_name(50)
