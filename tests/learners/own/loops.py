"""A small training loop, with each part open to change."""

import json

import torch
from torch import nn
from torch.nn import functional as F

from autoreg.learners.own.calls import log, prepare
from autoreg.learners.own.runner import FunctionRunner
from autoreg.learners.own.settings import Settings

X = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()


def mlp(dropout=0.2, hidden=16):
    layers = [nn.Linear(6, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, 2))


def adamw(model, lr=0.01, decay=0.1):
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)


def plain_step(model, optimizer, loss):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def train(build=mlp, optimize=adamw, step=plain_step, schedule=None, wrap=None, call=None, epochs=3):
    torch.manual_seed(0)
    model = prepare(build())
    optimizer = optimize(model)
    scheduler = schedule and schedule(optimizer)
    forward = wrap(model) if wrap else (lambda x: call(model, x)) if call else model
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(64).split(16):
            step(model, optimizer, lambda rows=rows: F.cross_entropy(forward(X[rows]), Y[rows]))
        if scheduler:
            scheduler.step()
        model.eval()
        with torch.no_grad():
            log(val_loss=F.cross_entropy(forward(X[64:]), Y[64:]))
    return model


def go_on(point):
    return False


def run(runner, params=None):
    """Trial 0 and, with `params`, a second trial whose settings have been through JSON. The last outcome."""
    runner = FunctionRunner(runner) if callable(runner) else runner
    outcome = runner.run(None, go_on)
    assert outcome.error is None, outcome.error
    if params is not None:
        assert params.keys() <= outcome.discovery.own.keys(), outcome.discovery.left_out
        outcome = runner.run(Settings.from_json(Settings(params, outcome.discovery).to_json()), go_on)
        assert outcome.error is None, outcome.error
    return outcome


def same_weights(one, other):
    first, second = one.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def manifest_with(settings):
    return json.dumps({"result": {"fields": {"settings_json": settings.to_json()}}})
