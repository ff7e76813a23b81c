"""A regulariser is one class and one entry in the registry, whatever it acts on."""

import pytest
import torch
from torch import nn

import autoreg
from autoreg.core.options import Options
from autoreg.learners.parameters import Parameter
from autoreg.learners.runs import Run, RunSpec
from autoreg.learners.torch.regularizers.base import Regularizer
from autoreg.learners.torch.regularizers.registry import REGULARIZERS
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

EPOCHS = 20
TRAINING = autoreg.Training(lr=0.03, batch_size=40, max_epochs=EPOCHS, patience=None)


class New(Regularizer):
    name = "new"

    def parameter(self):
        return Parameter(0.0, (0.0, 0.2, 0.5))


class OnBatch(New):
    def on_batch(self, rows, noise):
        return rows._replace(inputs=rows.inputs + self.value)

    def code(self):
        return f"x = x + {self.value}"


class OnTargets(New):
    def on_targets(self, y):
        return y * (1 - self.value)

    def code(self):
        return f"y = y * (1 - {self.value})"


class OnLoss(New):
    def penalty(self, model, output):
        return self.value * output.square().mean()

    def code(self):
        return f"loss = loss + {self.value} * output.square().mean()"


class OnGradients(New):
    def on_gradients(self, gradients, value):
        for gradient in gradients.tensors:
            gradient += value

    def code(self):
        return f"for p in model.parameters():\n    p.grad += {self.value}"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))


X = torch.randn(3, 40, 3, generator=torch.Generator().manual_seed(0))
TRAIN, VAL, TEST = ((x, x[:, 0]) for x in X)
DATA = autoreg.Data(TRAIN, val=VAL, test=TEST)


@pytest.fixture(params=[OnBatch, OnTargets, OnLoss, OnGradients])
def unit(request):
    REGULARIZERS.append(request.param)
    yield request.param
    REGULARIZERS.remove(request.param)


def test_a_new_regulariser_acts_alike_alone_in_a_stack_and_in_the_recipe(unit):
    context = set_up(network(), DATA, Options.of({"training": TRAINING, "n_jobs": 1}))
    learner, fold = context.learner, context.problem.split.folds[0]
    alone = [Run(RunSpec(params={"new": value}, fold=fold)) for value in (0.0, 0.5)]
    with context.workers():
        for run in alone:
            context.train([TrainRequest(run, EPOCHS)])
        stacker = learner.extensions.stacker
        if unit is OnLoss:
            assert stacker.key(alone[0]) is not None and stacker.key(alone[1]) is None
        else:
            stack = stacker.open([run.afresh() for run in alone])
            last = [stack.train_epoch(epoch, lambda: 0.0) for epoch in range(EPOCHS)][-1]
            assert last == pytest.approx([run.train_loss[-1] for run in alone], rel=1e-4)
    assert alone[1].val_loss[-1] != pytest.approx(alone[0].val_loss[-1], rel=0.01)

    exec(learner.extensions.recipe(alone[1:]), names := {})
    ours, theirs = learner.export(alone[1:]).model, names["train"](network(), TRAIN, VAL)
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=1e-3, atol=1e-4)
    assert learner.describe(alone[1]).changes == {"new": unit(learner.network, 0.5).code()}
    assert list(learner.tunables.parameters)[-1] == "new" and learner.tunables.parameters["new"].searched
    swept = autoreg.sweep(network(), DATA, "new", [0.0, 0.5], seeds=1, training=TRAINING, n_jobs=1, progress=False)
    assert swept.best == 0.0
