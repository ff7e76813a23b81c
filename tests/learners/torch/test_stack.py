"""A stack trains each member as it would train alone (promise 8), and gives way where it cannot."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import autoreg
from autoreg.core.options import Options
from autoreg.learners.torch.regularizers import noise
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest, grouped

SETTINGS = [
    {"lr": 0.02, "weight_decay": 0.5, "l1": 0.002},
    {"lr": 0.003, "weight_decay": 0.0, "clip_norm": 0.3, "label_smoothing": 0.1},
    {"lr": 0.01, "mixup": 0.2},
]
NOISY = [{"dropout_linear": 0.4}, {"dropout_linear": 0.0, "dropout_input": 0.1}, {"input_noise": 0.2}]


class Skipping(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.norm, self.branch = nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 12)
        self.gain, self.head = nn.Parameter(torch.tensor(1.0)), nn.Linear(12, outputs)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.head(hidden + self.gain * self.branch(self.norm(hidden))).squeeze(-1)


class Watched(nn.Sequential):
    """Notes whether each pass in training was stacked, and may object to it."""

    passes = None
    objection = None

    def forward(self, x):
        if self.training and torch.is_grad_enabled() and Watched.passes is not None:
            members = len(torch._C._functorch.get_unwrapped(x)) if torch._C._functorch.is_batchedtensor(x) else 1
            Watched.passes.append(members)
            if Watched.objection:
                Watched.objection(members, x)
        return super().forward(x)


@pytest.fixture
def passes(monkeypatch):
    monkeypatch.setattr(Watched, "passes", [])
    return Watched.passes


def train(model, data, settings, *, stacked, device="cpu", stops=(1, 3), **fields):
    with mock.patch.object(Watched, "passes", None):  # setting up takes a few steps of its own
        context = set_up(model, data, Options(n_jobs=1, device=device))
    runs = [context.baseline(params=each, repeat=place % 2, **fields) for place, each in enumerate(settings)]
    with context.workers():
        for stop in stops:
            requests = [TrainRequest(run, stop) for run in runs]
            for group in [requests] if stacked else [[request] for request in requests]:
                context.executor.trainer.run_group(group)
        return runs, [context.learner.export([run]).model if run.best_epoch else None for run in runs]


def assert_as_alone(model, data, settings, **fields):
    (runs, models), (lone_runs, lone_models) = (
        train(model, data, settings, stacked=s, **fields) for s in (True, False)
    )
    for run, lone, trained, expected in zip(runs, lone_runs, models, lone_models, strict=True):
        assert (run.error, run.stop, run.best_epoch) == (None, lone.stop, lone.best_epoch)
        assert run.train_loss == pytest.approx(lone.train_loss, rel=1e-5)
        assert run.val_loss == pytest.approx(lone.val_loss, rel=1e-5)
        torch.testing.assert_close(trained.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)
    return runs


@pytest.mark.parametrize("plain", [True, False])
def test_members_with_every_regulariser_train_as_they_would_alone(plain, rings, network, passes):
    settings = [each | more for each, more in zip(SETTINGS, NOISY, strict=True)]
    assert_as_alone(Watched(*network).double(), rings, settings, plain=plain)
    assert passes.count(3) * 3 == passes.count(1) > 0


@pytest.mark.parametrize("task", ["two logits", "one logit", "quantity", "labels"])
def test_each_kind_of_target_with_weights(task, device, rings, monkeypatch):
    from autoreg.learners.torch.train.step import Session

    x, y = rings
    y = {"quantity": 500 + 100 * x[:, 0] * x[:, 1], "labels": (x[:, :3] > 0).astype(int)}.get(task, y)
    torch.manual_seed(0)
    model = Skipping({"two logits": 2, "labels": 3}.get(task, 1)).double()
    data = autoreg.Data((x, y), weight=np.linspace(0.5, 2, len(x)))
    assert_as_alone(model, data, SETTINGS, plain=False, device=device)
    monkeypatch.delattr(Session, "train_epoch")  # so the stack above did not quietly give way
    assert not any(run.error for run in train(model, data, SETTINGS, stacked=True, device=device)[0])


def test_a_member_that_stops_or_diverges_leaves_the_others_as_they_were(rings, network):
    settings = [{"lr": lr} for lr in (1e-3, 0.5, 1e-2, 0.2)]
    runs = assert_as_alone(network.double(), rings, settings, stops=(8,), patience=1)
    assert len({run.epochs for run in runs}) > 1
    (sound, diverged, _), _ = train(network.float(), rings, [{"lr": lr} for lr in (0.01, 1e30, 0.02)], stacked=True)
    assert diverged.stop == "diverged" and sound.epochs == 3 and np.isfinite(sound.val_loss).all()


def test_without_a_pool_of_masks_each_member_still_gets_its_own_rate(monkeypatch):
    monkeypatch.setattr(noise, "_LARGEST_POOL", 0)  # as on a GPU
    source = noise.Noise()

    def mask(place, like):
        source.place = place
        return source.mask((0.0, 0.2, 0.5), like.shape, like)

    torch.manual_seed(0)
    masks = torch.func.vmap(mask, randomness="different")(torch.arange(3), torch.zeros(3, 200, 100)).flatten(1)
    assert (masks == 0).float().mean(1).tolist() == pytest.approx([0, 0.2, 0.5], abs=0.01)
    assert masks.mean(1).tolist() == pytest.approx([1, 1, 1], abs=0.02)


def test_a_model_that_vmap_refuses_falls_back(rings, network, passes, monkeypatch):
    monkeypatch.setattr(Watched, "objection", lambda _, x: x.sum().item())
    assert_as_alone(Watched(*network).double(), rings, SETTINGS)
    assert 3 in passes


class Checking(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        assert self.training or not output.isnan().any()
        return output


def test_a_stack_that_fails_in_validation_leaves_no_training_behind(rings):
    assert_as_alone(Checking(6, 2).double(), rings, SETTINGS)


class Remembering(nn.Linear):
    seen = 0.0

    def forward(self, x):
        self.seen = self.seen + x.detach().mean()
        return super().forward(x)


def test_a_model_that_keeps_a_tensor_between_passes_falls_back(rings):
    runs, _ = train(Remembering(6, 2), rings, SETTINGS, stacked=True)
    assert [(run.error, run.epochs) for run in runs] == [(None, 3)] * 3


def test_masks_first_drawn_in_a_stack_serve_lone_runs_too(rings, network):
    for cached in (noise._draws, noise._masks):
        cached.cache_clear()
    assert_as_alone(network.double(), rings, NOISY)


def test_a_stack_that_runs_out_of_memory_halves(rings, network, passes, monkeypatch):
    def room_for_two(members, _):
        if members > 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Watched, "objection", room_for_two)
    runs, _ = train(Watched(*network), rings, [{"lr": 0.001 * n} for n in range(1, 9)], stacked=True, stops=(2,))
    assert [run.epochs for run in runs] == [2] * 8
    assert set(passes) == {8, 4, 2}


@pytest.mark.parametrize(("shortages", "stop"), [(1, None), (2, "failed")])
def test_a_lone_run_that_runs_out_of_memory_is_tried_once_more(shortages, stop, rings, network, passes, monkeypatch):
    def short_at_first(*_):
        if len(passes) <= shortages:
            raise torch.OutOfMemoryError

    context = set_up(Watched(*network), rings, Options(n_jobs=1))
    passes.clear()
    monkeypatch.setattr(Watched, "objection", short_at_first)
    with context.workers():
        context.train([TrainRequest(run := context.baseline(), 2)])
    assert (run.stop, run.epochs) == (stop, 0 if stop else 2)


def test_the_rule_stacks_many_small_runs_and_nothing_else(rings, network):
    def sizes(model, count, cores=1, **params):
        context = set_up(model, rings, Options(n_jobs=1, device="cpu"))
        requests = [TrainRequest(context.baseline(params=params, repeat=repeat), 5) for repeat in range(count)]
        return [len(group) for group in grouped(requests, context.learner.extensions.stacker, cores)]

    normalised = copy.deepcopy(network).insert(1, nn.BatchNorm1d(24))
    assert sizes(network, 16) == [16]
    assert sizes(network, 16, cores=2) == [8, 8]
    assert sizes(network, 3) == [1] * 3
    assert sizes(network, 16, cores=8) == sizes(network, 16, width=16.0) == sizes(normalised, 16) == [1] * 16


def test_the_order_of_the_requests_does_not_change_the_stacks(rings, network):
    context = set_up(network, rings, Options(n_jobs=1, device="cpu"))
    requests = [TrainRequest(context.baseline(params={"lr": 0.001 * n}), 5) for n in range(1, 17)]
    stacks = [
        grouped(each, context.learner.extensions.stacker, 2) for each in (requests, [*requests[3:], *requests[2::-1]])
    ]
    assert set(map(tuple, stacks[0])) == set(map(tuple, stacks[1]))


def test_settings_that_make_no_model_fail_as_trials(rings):
    def build(hidden=8):
        return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 2))

    context = set_up(build, rings, Options(n_jobs=1))
    runs = [context.baseline(params={"hidden": -1}, repeat=repeat) for repeat in range(8)]
    with context.workers():
        context.train([TrainRequest(run, 1) for run in runs])
    assert all("The builder fails" in run.error for run in runs)


def test_a_comparison_falls_back_too(rings, network, passes, monkeypatch):
    monkeypatch.setattr(Watched, "objection", lambda _, x: x.sum().item())
    options = {"training": autoreg.Training(max_epochs=2), "n_jobs": 1, "progress": False, "seeds": 1, "pairs": False}
    names, own = ["weight_decay", "l1", "dropout"], {"halved": lambda x: x / 2}
    autoreg.compare_regularizers(Watched(*network), rings, regularizers=names, treatments=own, **options)
    assert max(passes) == 1 + 4 + 4 + 3  # none, and each strength; the run on other inputs stays out


def test_a_sweep_is_stacked(rings, network, passes):
    options = {"training": autoreg.Training(max_epochs=3), "n_jobs": 1, "progress": False}
    autoreg.sweep(Watched(*network), rings, "dropout_linear", [0, 0.1, 0.3, 0.5], **options)
    assert passes.count(12) > 20
