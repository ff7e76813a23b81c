from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

from tests.learners.own.loops import adamw, plain_step, run, same_weights, train


class Subclassed(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def two_groups(model, lr, decay):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0, "lr": lr / 2},
    ]
    return optim.AdamW(groups, lr)


def of_kind(kind, **settings):
    return lambda model, lr, decay: kind(model.parameters(), lr, weight_decay=decay, **settings)


OPTIMIZERS = {
    "adamw": adamw,
    "fused": of_kind(optim.AdamW, fused=True),
    "sgd": of_kind(optim.SGD, momentum=0.9),
    "subclass": of_kind(Subclassed),
    "groups": two_groups,
    "tensor rate": lambda model, lr, decay: adamw(model, torch.tensor(lr), decay),
}


@pytest.mark.parametrize("own_decay", [0, 0.125])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_rate_and_decay_equal_those_given_to_the_optimiser(name, own_decay):
    optim.SGD([torch.zeros(1)])  # now the parent class's step calls the hooks too
    loop = partial(train, schedule=partial(lr_scheduler.CosineAnnealingLR, T_max=3))
    own, wanted = (partial(OPTIMIZERS[name], lr=lr, decay=decay) for lr, decay in [(0.01, own_decay), (0.02, 0.5)])
    tuned = run(partial(loop, optimize=own), {"lr_scale": 2.0, "weight_decay": 0.5}).model
    assert same_weights(tuned, loop(optimize=wanted))


def by_hand(model, optimizer, loss, lr):
    optimizer.param_groups[0]["lr"] = lr / (1 + len(optimizer.state))
    plain_step(model, optimizer, loss)


def by_hand_in_a_closure(model, optimizer, loss, lr):
    def closure():
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


def scaled_and_accumulated(model, optimizer, loss, lr):
    optimizer.param_groups[0]["lr"], scaler = lr, torch.amp.GradScaler("cpu")
    for _ in range(2):
        with torch.autocast("cpu"):
            scaler.scale(loss() / 2).backward()
    scaler.step(optimizer)
    optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize("step", [by_hand, by_hand_in_a_closure, scaled_and_accumulated])
def test_a_rate_set_by_hand_is_scaled(step):
    outcome = run(partial(train, step=partial(step, lr=0.02)), {"lr_scale": 2.0})
    assert same_weights(outcome.model, train(step=partial(step, lr=0.04)))
    assert not outcome.discovery.faults


def test_the_users_code_sees_its_own_values_and_other_optimisers_are_left_alone():
    seen = set()

    def step(model, optimizer, loss):
        plain_step(model, optimizer, loss)
        other = torch.zeros((), requires_grad=True)
        other.grad = torch.ones(())
        optim.SGD([other], 1.0).step()
        seen.add((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"], other.item()))

    run(partial(train, step=step), {"lr_scale": 3.0, "weight_decay": 1.0})
    assert seen == {(0.01, 0.1, -1.0)}


def test_only_what_the_optimiser_has_is_offered():
    def by_formula(model, optimizer, loss):
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss(), model.parameters()), strict=True):
            weight.data -= 0.1 * gradient

    found = run(partial(train, optimize=lambda model: optim.Rprop(model.parameters()))).discovery
    assert "lr_scale" in found.own and found.left_out["weight_decay"] == "your optimiser has no weight_decay"
    found = run(partial(train, optimize=lambda model: None, step=by_formula)).discovery
    assert {"lr_scale", "weight_decay"} <= found.left_out.keys() and "dropout_linear" in found.own
