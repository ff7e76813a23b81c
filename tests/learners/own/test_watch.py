from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from autoreg.learners.own.calls import log, prepare
from tests.learners.own.loops import X, Y, adamw, mlp, run


def loop(build=mlp, clears=True, trains=True, evaluates=True, schedule=None, steps_schedule=True, no_grad=True):
    torch.manual_seed(0)
    model = prepare(build())
    optimizer = adamw(model)
    scheduler = schedule and schedule(optimizer)
    for _ in range(3):
        if trains:
            model.train()
        for rows in torch.arange(64).split(16):
            F.cross_entropy(model(X[rows]), Y[rows]).backward()
            optimizer.step()
            if clears:
                optimizer.zero_grad(set_to_none=False)
        if scheduler and steps_schedule:
            scheduler.step()
        if evaluates:
            model.eval()
        with torch.set_grad_enabled(not no_grad):
            log(val_loss=F.cross_entropy(model(X[64:]), Y[64:]))


COSINE = partial(lr_scheduler.CosineAnnealingLR, T_max=3)


@pytest.mark.parametrize(
    ("mistake", "code", "evidence"),
    [
        ({"clears": False}, "stale_gradients", "12 steps of AdamW"),
        ({"trains": False}, "wrong_mode", "8 of 12 training steps ran in eval mode"),
        ({"evaluates": False}, "wrong_mode", "3 of 3 validations ran in train mode"),
        ({"evaluates": False, "no_grad": False}, "wrong_mode", "3 of 3 validations"),
        ({"schedule": COSINE, "steps_schedule": False}, "stuck_schedule", "never called"),
        ({"schedule": lr_scheduler.ReduceLROnPlateau, "steps_schedule": False}, "stuck_schedule", "never called"),
        ({"schedule": partial(lr_scheduler.StepLR, step_size=30)}, "stuck_schedule", "ends before"),
    ],
)
def test_a_fault_of_the_loop_is_seen(mistake, code, evidence):
    faults = run(partial(loop, **mistake)).discovery.faults
    assert list(faults) == [code] and evidence in faults[code]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"no_grad": False},
        {"schedule": COSINE},
        {"schedule": partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 1)},
        {"build": partial(nn.Linear, 6, 2), "trains": False},
        {"build": partial(nn.Linear, 6, 2), "evaluates": False},
    ],
)
def test_a_sound_loop_has_no_fault(variant):
    assert run(partial(loop, **variant)).discovery.faults == {}


def test_dropout_is_not_offered_to_a_loop_that_trains_in_eval_mode():
    found = run(partial(loop, build=lambda: mlp().eval(), trains=False)).discovery
    assert not any(name.startswith("dropout") for name in found.own)
