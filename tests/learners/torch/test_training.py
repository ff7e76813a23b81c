"""`Training`: the user's own optimiser, scheduler, loss and step."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import TensorDataset

from autoreg import Data, Training
from autoreg.core.errors import InputError
from tests import torch_zoo as zoo
from tests.torch_zoo import accuracy, context_of, seeded, train, tune


def focal(output, target):
    losses = F.cross_entropy(output, target, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": partial(torch.optim.SGD, momentum=0.9, weight_decay=0.01)},
        {"optimizer": torch.optim.RMSprop, "scheduler": partial(StepLR, step_size=2, gamma=0.3)},
        {"optimizer": partial(torch.optim.LBFGS, max_iter=3)},
        {"loss": focal},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.1)},
        {"step": lambda model, batch: (model(batch[0]), batch[1])},
    ],
)
def test_the_baseline_is_the_users_own_loop(settings):
    model, (x, y) = seeded(zoo.mlp), zoo.table()
    context = context_of(model, (x, y), training=Training(lr=0.01, batch_size=len(x), **settings))
    run, _ = train(context, 5)

    rows, model = run.spec.fold.train, copy.deepcopy(model)
    optimizer = settings.get("optimizer", torch.optim.AdamW)(model.parameters(), lr=0.01)
    scheduler = settings.get("scheduler", partial(StepLR, step_size=100))(optimizer)

    def closure():
        optimizer.zero_grad()
        loss = settings.get("loss", F.cross_entropy)(model(torch.tensor(x[rows])), torch.tensor(y[rows]))
        loss.backward()
        return loss

    expected = []
    for _ in range(5):
        expected.append(optimizer.step(closure).item())
        scheduler.step()
    assert run.train_loss == pytest.approx(expected, rel=1e-3)


def test_a_quantile_loss_gives_that_quantile():
    x = zoo.table(1500)[0]
    y = 100 * (x[:, 0] + np.random.default_rng(1).normal(size=len(x)))

    def pinball(output, target):
        return torch.maximum(0.9 * (target - output), 0.1 * (output - target)).mean()

    result = tune(seeded(zoo.mlp, outputs=1), (x, y), training={"loss": pinball})
    assert (y < result.predict(x)).mean() == pytest.approx(0.9, abs=0.04)


def test_a_loss_over_outputs_that_only_the_user_understands():
    x = zoo.table(1000)[0]
    y = x[:, 0] + 0.5 * np.random.default_rng(1).normal(size=len(x))

    def gaussian(output, target):
        return F.gaussian_nll_loss(output[:, 0], target, output[:, 1].exp())

    output = tune(seeded(zoo.mlp, outputs=2), (x, y), training={"loss": gaussian}).predict(x)
    assert (output[:, 0] - x[:, 0]).std() < 0.2
    assert np.exp(output[:, 1] / 2).mean() == pytest.approx(0.5, abs=0.12)


def test_one_hot_targets_under_cross_entropy_are_classes():
    x, y = zoo.table()
    result = tune(seeded(zoo.mlp), (x, np.eye(3)[y]), training={"loss": nn.CrossEntropyLoss()})
    assert accuracy(result, x, y) > 0.85


def test_squared_error_on_a_classifier_is_not_swapped_for_cross_entropy():
    x, y = zoo.table()
    model, y = seeded(zoo.mlp, nn.Sigmoid(), outputs=1), y == 0
    training = Training(loss=nn.MSELoss(), batch_size=len(x))
    run, _ = train(context_of(model, Data((x, y), task="classification"), training=training))
    output = model(torch.tensor(x)).detach().numpy()[:, 0]
    assert run.train_loss[0] == pytest.approx(((output - y) ** 2)[run.spec.fold.train].mean(), rel=1e-4)


def test_a_step_may_make_its_own_targets():
    codes = zoo.table()[0][:, :2]
    x = torch.tensor(np.c_[codes, codes, -codes[:, :1]])
    step = {"step": lambda model, batch: (model(batch[0]), batch[0])}
    result = tune(seeded(zoo.mlp, outputs=5), TensorDataset(x), training=step, epochs=12)
    assert (result.predict(TensorDataset(x)) - x.numpy()).std() < 0.25
    assert result.score.value < 0.25


def test_a_step_over_arrays_predicts_from_inputs_alone():
    x, y = zoo.table()
    result = tune(seeded(zoo.mlp), (x, y), training={"step": lambda model, batch: (model(-batch[0]), batch[1])})
    assert accuracy(result, x, y) > 0.85
    assert np.array_equal(result.model(torch.tensor(-x)).argmax(1), result.predict(x))


def test_a_step_over_a_dataset_never_takes_a_row_for_a_batch():
    x, y = map(torch.tensor, zoo.table())
    step = {"step": lambda model, batch: (model(batch[0]), batch[1])}
    result = tune(seeded(zoo.mlp), TensorDataset(x, y), training=step, epochs=2)
    assert np.array_equal(result.predict(x[:9]), result.model(x[:9]).argmax(1))
    assert np.array_equal(result.predict((x[:9], y[:9])), result.predict(x[:9]))
    result = tune(seeded(zoo.mlp), TensorDataset(x, y, y), training=step, epochs=2)
    with pytest.raises(InputError, match="several parts"):
        result.predict(x[:9])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])}, "not a loss"),
        ({"step": lambda model, batch: (model(batch[0]), torch.randint(3, batch[1].shape))}, "other targets each time"),
        ({"loss": lambda output: output.sum()}, "The loss fails"),
        ({"loss": lambda output, target: (output.argmax(1) != target).float().mean()}, "loss has no gradient"),
        ({"loss": lambda output, target: (-output.abs()).log().mean()}, "The loss is nan"),
        ({"optimizer": lambda: None}, "It is called as"),
        ({"scheduler": StepLR}, "scheduler"),
    ],
)
def test_mistakes_are_named_before_any_trial(settings, message):
    with pytest.raises(InputError, match=message):
        context_of(seeded(zoo.mlp), zoo.table(), training=Training(**settings))
