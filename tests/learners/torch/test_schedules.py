"""Schedules are stepped as they are meant, in the baseline and in runs with other numbers of steps."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, TensorDataset

from autoreg import Data, Training
from autoreg.core.errors import InputError
from autoreg.learners.torch.train.schedule_interval import Duration
from autoreg.learners.torch.train.schedules import Schedule
from autoreg.training.requests import TrainRequest
from tests import torch_zoo as zoo
from tests.torch_zoo import context_of, seeded, train

EPOCHS, STEPS = 10, 20


def schedule_of(scheduler, epochs=EPOCHS, steps=STEPS, **settings):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1, momentum=0.9)
    duration = Duration(epochs, steps, steps - 1, round(1.5 * steps))
    return Schedule.of(Training(scheduler=scheduler, max_epochs=epochs, **settings), optimizer, duration)


def factor(function):
    return partial(LambdaLR, lr_lambda=function)


def warm_cosine(warm_up, total):
    def make(optimizer):
        first = schedulers.LinearLR(optimizer, 0.1, total_iters=warm_up)
        return schedulers.SequentialLR(optimizer, [first, CosineAnnealingLR(optimizer, total - warm_up)], [warm_up])

    return make


class Noam(schedulers.LRScheduler):
    def get_lr(self):
        return [base * min((self.last_epoch + 1) ** -0.5, (self.last_epoch + 1) * 50**-1.5) for base in self.base_lrs]


BY_STEP = {
    "one cycle": partial(OneCycleLR, max_lr=0.1, total_steps=200),
    "one cycle, asking": partial(OneCycleLR, max_lr=0.1),
    "one cycle, without the last batch": partial(OneCycleLR, max_lr=0.1, epochs=10, steps_per_epoch=19),
    "cyclic": partial(schedulers.CyclicLR, base_lr=0.01, max_lr=0.1),
    "cosine": partial(CosineAnnealingLR, T_max=200),
    "cosine, counted on all rows": partial(CosineAnnealingLR, T_max=300),
    "cosine, asking": lambda optimizer, total_steps: CosineAnnealingLR(optimizer, total_steps),
    "polynomial": partial(schedulers.PolynomialLR, total_iters=200),
    "linear decay": partial(schedulers.LinearLR, start_factor=1.0, end_factor=0.0, total_iters=200),
    "linear warm-up": partial(schedulers.LinearLR, total_iters=50),
    "sequence": warm_cosine(20, 200),
    "short warm-up": factor(lambda step: min(1, (step + 1) / 5)),
    "long warm-up": factor(lambda t: min(1, (t + 1) / 40)),
    "misnamed": factor(lambda epoch: 0.5 + 0.5 * math.cos(math.pi * epoch / 200)),
    "a class of the user's": Noam,
}
BY_EPOCH = {
    "one cycle": partial(OneCycleLR, max_lr=0.1, total_steps=10),
    "cosine": partial(CosineAnnealingLR, T_max=10),
    "short cosine": partial(CosineAnnealingLR, T_max=4),
    "cosine, asking": lambda optimizer, epochs: CosineAnnealingLR(optimizer, epochs),
    "stairs": partial(StepLR, step_size=3),
    "gentle stairs": partial(StepLR, step_size=5, gamma=0.9),
    "milestones": partial(schedulers.MultiStepLR, milestones=[5, 8]),
    "exponential": partial(schedulers.ExponentialLR, gamma=0.99),
    "restarts": partial(schedulers.CosineAnnealingWarmRestarts, T_0=5),
    "linear warm-up": schedulers.LinearLR,
    "sequence": warm_cosine(2, 10),
    "warm-up": factor(lambda epoch: min(1, (epoch + 1) / 8)),
    "decay": factor(lambda n: 0.9**n),
    "misnamed": factor(lambda step: max(0, 1 - step / 10)),
    "plateau": ReduceLROnPlateau,
}


@pytest.mark.parametrize(("interval", "name"), [*(("step", n) for n in BY_STEP), *(("epoch", n) for n in BY_EPOCH)])
def test_the_interval_is_inferred(interval, name):
    assert schedule_of((BY_STEP if interval == "step" else BY_EPOCH)[name]).interval == interval


def test_a_schedule_of_millions_of_steps_is_inferred():
    for scheduler in (partial(CosineAnnealingLR, T_max=10**7), factor(lambda t: max(0, 1 - t / 10**7))):
        assert schedule_of(scheduler, steps=10**6).calls_by(EPOCHS) == 10**7


@pytest.mark.parametrize("scheduler", [partial(CosineAnnealingLR, T_max=60), partial(StepLR, step_size=30)])
def test_a_schedule_that_fits_neither_is_refused_until_the_user_says(scheduler):
    with pytest.raises(InputError, match="scheduler_interval"):
        schedule_of(scheduler)
    assert schedule_of(scheduler, scheduler_interval="step").calls_by(1) == STEPS
    assert schedule_of(scheduler, scheduler_interval="epoch").calls_by(1) == 1


def test_mistakes_are_named():
    with pytest.raises(InputError, match="ends after 200 steps, but max_epochs=100"):
        schedule_of(BY_STEP["one cycle"], epochs=100)
    theirs = StepLR(torch.optim.SGD(zoo.mlp().parameters()), 1)
    with pytest.raises(InputError, match="another optimiser"):
        schedule_of(lambda optimizer: theirs)
    assert theirs.last_epoch == 0


@pytest.fixture
def rates():
    """The rate of every update that any optimiser makes."""
    seen = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer.param_groups[0]["lr"])):
        yield seen


def given_rows():
    return Data(zoo.table(128), val=zoo.table(40, 1), test=zoo.table(40, 2))


def test_the_rate_multiplies_a_schedule_that_keeps_its_shape_at_any_batch_size(rates):
    cycle = partial(OneCycleLR, max_lr=0.02, total_steps=24)
    context = context_of(seeded(zoo.mlp), given_rows(), training=Training(scheduler=cycle, batch_size=16, max_epochs=3))

    def rates_of(**params):
        rates.clear()
        train(context, 3, **params)
        return np.array(rates)

    own = rates_of()
    assert (len(own), own[0], own.max()) == pytest.approx((24, 0.02 / 25, 0.02), rel=0.01)
    assert own[-1] < 1e-6
    assert context.learner.tunables.parameters["lr"].own == 0.02
    assert rates_of(lr=0.06) == pytest.approx(3 * own)
    assert rates_of(batch_size=32) == pytest.approx(own[::2])
    small = rates_of(batch_size=4)
    assert small[::4] == pytest.approx(own) and small[-1] == own[-1]
    train(context, 5)  # as a diagnosis may; OneCycleLR raises if it is stepped past its end
    assert rates[-1] == own[-1]
    assert context.learner.describe(context.baseline(params={"lr": 0.06})).changes["lr"].endswith("by 3")


def test_a_schedule_counted_on_all_rows_still_ends_when_some_are_held_out(rates):
    cosine = partial(CosineAnnealingLR, T_max=3 * 25)
    context = context_of(
        seeded(zoo.mlp), zoo.table(400), training=Training(scheduler=cosine, batch_size=16, max_epochs=3)
    )
    rates.clear()
    train(context, 3)
    assert len(rates) < 65 and rates[-1] < 0.005 * rates[0]


def test_the_total_steps_leave_out_a_batch_that_the_loader_drops(rates):
    loader = DataLoader(TensorDataset(*map(torch.tensor, zoo.table(72))), 16, shuffle=True, drop_last=True)
    data = Data(loader, val=DataLoader(TensorDataset(*map(torch.tensor, zoo.table(90, 1)))))
    training = Training(
        lr=0.1,
        scheduler=lambda optimizer, total_steps: LambdaLR(optimizer, lambda n: 1 - n / total_steps),
        max_epochs=2,
    )
    context = context_of(seeded(zoo.mlp), data, training=training)
    rates.clear()
    train(context, 2)
    assert rates == pytest.approx(0.1 * (1 - np.arange(len(rates)) / len(rates)))


def test_a_refit_follows_the_rates_that_the_validation_rows_gave(rates):
    stalls = partial(ReduceLROnPlateau, patience=0, threshold=0.15, factor=0.8)
    context = context_of(seeded(zoo.mlp), given_rows(), training=Training(lr=0.05, scheduler=stalls, batch_size=256))
    rates.clear()
    run, _ = train(context, 10)
    chosen = rates.copy()
    refit, epochs = context.learner.refit([run], context.problem.split.refit, seconds=math.inf, repeat=0)
    with context.workers():
        context.train([TrainRequest(refit, epochs)])
    assert rates[10:] == chosen[:epochs] and rates[-1] < rates[0]


def test_a_whole_search_with_a_rate_for_each_group():
    def make(model, lr):
        return torch.optim.AdamW([{"params": model[:2].parameters()}, {"params": model[2:].parameters()}], lr)

    settings = {"optimizer": make, "scheduler": partial(OneCycleLR, max_lr=[0.01, 0.03]), "batch_size": 16}
    result = zoo.tune(seeded(zoo.mlp), zoo.table(), training=settings, n_trials=4)
    assert "FAIL" not in [trial.state.name for trial in result.study.trials]
    assert len({trial.params["lr"] for trial in result.study.trials if "lr" in trial.params}) > 1
    assert zoo.accuracy(result, *zoo.table(seed=1)) > 0.85
