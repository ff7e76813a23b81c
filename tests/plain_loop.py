"""A training loop that owes nothing to autoreg, and a check that the baseline's curves are that loop's (promise 13)."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from autoreg import Data
from autoreg.training.requests import TrainRequest
from tests.torch_zoo import context_of


def loaders(rows, *, batch_size=16, n_val=32, collate_fn=None):
    """From a list of items or a tuple of tensors. The batches are fixed, so that both loops see the same ones."""
    items = list(TensorDataset(*rows)) if isinstance(rows, tuple) else rows
    train, val, test = items[: -2 * n_val], items[-2 * n_val : -n_val], items[-n_val:]
    batches = [part.tolist() for part in torch.arange(len(train)).flip(0).split(batch_size)]
    held_out = (DataLoader(part, n_val, collate_fn=collate_fn) for part in (val, test))
    return DataLoader(train, batch_sampler=batches, collate_fn=collate_fn), *held_out


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def plain_loop(
    model, data, epochs, make_optimizer, *, loss_of=cross_entropy, scheduler=None, after_step=False, watch=None,
    clip=None, accumulate=1, autocast=None,
):  # fmt: skip
    """Train `model`. Returns the mean loss of each epoch's batches, and the validation loss after it."""
    train, val, _ = data
    optimizers = made if isinstance(made := make_optimizer(model), list) else [made]
    schedulers = [scheduler(each) for each in optimizers] if scheduler else []
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    train_curve, val_curve = [], []
    for _ in range(epochs):
        model.train()
        losses = []
        for number, batch in enumerate(train, 1):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = loss_of(model, batch)
            scaler.scale(loss / accumulate).backward()
            losses.append(loss.item())
            if number % accumulate and number < len(train):
                continue
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
            for each in schedulers if after_step else ():
                each.step()
        model.eval()
        with torch.no_grad():
            train_curve.append(np.mean(losses))
            val_curve.append(loss_of(model, next(iter(val))).item())
            for each in () if after_step else schedulers:
                each.step(*[watch(model, next(iter(val)))] if watch else [])
    return train_curve, val_curve


def assert_baseline_matches(model, data, training, make_optimizer, *, rel=2e-3, **loop):
    """`data` comes from `loaders`, and `loop` goes to `plain_loop`. The model must have no dropout or other noise.

    Returns the context and the baseline's run.
    """
    before = copy.deepcopy(model)
    context = context_of(model, Data(data[0], val=data[1], test=data[2]), training=training)
    run = context.baseline(patience=None)
    with context.workers():
        for stop in (1, training.max_epochs):  # a search pauses the baseline too
            context.train([TrainRequest(run, stop)])
    assert run.error is None, run.traceback
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    train_curve, val_curve = plain_loop(before, data, training.max_epochs, make_optimizer, **loop)
    assert abs(train_curve[-1] / train_curve[0] - 1) > 10 * rel, "too little is learned to tell two loops apart"
    assert run.train_loss == pytest.approx(train_curve, rel=rel)
    assert run.val_loss == pytest.approx(val_curve, rel=rel)
    return context, run
