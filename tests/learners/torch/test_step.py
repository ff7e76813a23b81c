"""The fast training step against the loop in every PyTorch tutorial (promise 8)."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoreg import Training
from autoreg.core.options import Options
from autoreg.core.randomness import derive
from autoreg.learners.torch.regularizers.noise import Noise
from autoreg.training.context import set_up
from autoreg.training.early_stopping import replay_patience
from autoreg.training.requests import TrainRequest

EPOCHS = 3


def dense():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2)).double()


def convolutional():
    front = [nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*front, nn.Linear(12, 2)).double()


class MaxNorm(nn.Module):
    """Gives its weights new storage in every pass, which the flat vector cannot alias."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(6, 8).double(), nn.Linear(8, 2).double()

    def forward(self, x):
        if self.training:
            self.head.weight.data = torch.renorm(self.head.weight.data, 2, 0, 50.0)
        return self.head(self.hidden(x).tanh())


def trained(model, data, training, stops=(EPOCHS,), device="cpu", **fields):
    context = set_up(model, data, Options(training=training, n_jobs=1, device=device))
    run = context.baseline(**fields)
    run = run.afresh(fold=run.spec.fold._replace(train=run.spec.fold.train[:384], val=run.spec.fold.val[:0]))
    with context.workers():
        for stop in stops:
            context.train([TrainRequest(run, stop)])
        assert run.error is None
        return run, context.learner.export([run]).model


def textbook(model, data, rows, optimizer, *, scheduler=None, before_step=None, after_step=None, **loss):
    x, y = torch.tensor(data[0]).double(), torch.tensor(data[1])
    for epoch in range(EPOCHS):
        for batch in torch.tensor(np.random.default_rng(derive(0, 0, epoch)).permutation(rows)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch], **loss).backward()
            if before_step:
                before_step()
            optimizer.step()
            if after_step:
                after_step()
        if scheduler:
            scheduler.step()
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-7, check_device=False)


@pytest.mark.parametrize("make", [dense, convolutional, MaxNorm])
def test_the_baseline_is_textbook_adamw(make, device, rings):
    torch.manual_seed(0)
    model = make()
    run, ours = trained(model, rings, Training(lr=0.01, weight_decay=0.3), device=device)
    theirs = copy.deepcopy(model)
    assert_same(
        ours,
        textbook(theirs, rings, run.spec.fold.train, torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.3)),
    )


def test_the_users_optimiser_and_scheduler_carry_on_across_rungs(rings):
    torch.manual_seed(0)
    model, make = dense(), partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-3)
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    run, ours = trained(model, rings, Training(make, scheduler=schedule), stops=(1, 2, 3))
    optimizer = make((theirs := copy.deepcopy(model)).parameters())
    assert_same(ours, textbook(theirs, rings, run.spec.fold.train, optimizer, scheduler=schedule(optimizer)))


def test_a_tuned_run_is_the_recipe_that_the_result_prints(rings):
    torch.manual_seed(0)
    model = convolutional()
    params = {"lr": 0.02, "weight_decay": 0.5, "l1": 0.002, "clip_norm": 0.3, "label_smoothing": 0.1}
    run, ours = trained(model, rings, Training(), stops=(1, 3), params=params, plain=False)

    theirs, mean, steps = copy.deepcopy(model), copy.deepcopy(model), []
    groups = [
        {"params": [p for p in theirs.parameters() if (p.ndim > 1) == decayed], "weight_decay": 0.5 * decayed}
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.02, betas=(0.9, 0.99))
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 8))

    def penalise_and_clip():
        (0.002 * theirs[1].weight.abs().sum()).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)

    @torch.no_grad()
    def average():
        warm_up.step()
        steps.append(None)
        for old, new in zip(mean.parameters(), theirs.parameters(), strict=True):
            old.lerp_(new, 9 / (len(steps) + 8))

    textbook(
        theirs,
        rings,
        run.spec.fold.train,
        optimizer,
        before_step=penalise_and_clip,
        after_step=average,
        label_smoothing=0.1,
    )
    assert_same(ours, mean)


def test_mixed_precision_tracks_single_precision(rings, monkeypatch):
    from autoreg.learners.torch.train import precision

    if not precision.has_bfloat16("cpu"):
        pytest.skip("needs a CPU with bfloat16")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 2))
    half = trained(model, rings, Training(), plain=False)[0].train_loss
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: False)
    single = trained(model, rings, Training(), plain=False)[0].train_loss
    assert half != single
    assert half == pytest.approx(single, rel=0.01)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_cheap_masks_follow_the_law_of_dropout(rate):
    noise, like = Noise(), torch.zeros(64, 32)
    masks = torch.stack([noise.mask(rate, like.shape, like) for _ in range(400)]).flatten(1)
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (masks == 0).float().mean() == pytest.approx(rate, abs=0.005)
    # Each unit is dropped as often as any other, and one step's mask says nothing of the next.
    assert (masks == 0).float().mean(0).std() == pytest.approx((rate * (1 - rate) / 400) ** 0.5, rel=0.15)
    assert torch.corrcoef(masks).diagonal(1).abs().median() < 0.03


@pytest.mark.parametrize(("patience", "min_delta"), [(3, 0.0), (3, 0.02), (None, 0.0)])
def test_the_best_weights_come_back_however_training_ends(patience, min_delta, rings, network):
    training = Training(lr=0.1, patience=patience, min_delta=min_delta)
    context = set_up(network, rings, Options(training=training, n_jobs=1))
    run = context.baseline()
    with context.workers():
        context.train([TrainRequest(run, 30)])
        model = context.learner.export([run]).model
    x, y = (torch.tensor(part[run.spec.fold.val]) for part in rings)
    assert run.best_epoch < run.epochs
    assert F.cross_entropy(model(x), y).item() == pytest.approx(min(run.val_loss), rel=1e-4)
    assert run.epochs == (replay_patience([*run.val_objective, *[9] * 9], patience, min_delta)[0] if patience else 30)


def test_min_delta_ignores_small_gains():
    curve = [1.0, 0.9, 0.89, 0.88, 0.87, 0.5]
    assert replay_patience(curve, 3) == (6, 0.5)
    assert replay_patience(curve, 3, min_delta=0.05) == (5, 0.87)
