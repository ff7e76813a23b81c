"""Supplied weights: telling trained from fresh, keeping or resetting them, and leaving frozen parts alone."""

import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import autoreg
from autoreg.core.errors import InputError
from autoreg.learners.torch.inspect.init import looks_pretrained
from tests import torch_zoo as zoo
from tests.torch_zoo import context_of, seeded, train, tune


def fitted(model, x, y, loss=F.cross_entropy, steps=80, lr=0.02):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(torch.as_tensor(x)), torch.as_tensor(y)).backward()
        optimizer.step()
    return model


@pytest.fixture(scope="module")
def trained():
    return fitted(seeded(zoo.mlp), *zoo.table())


@pytest.mark.parametrize("seed", range(10))
def test_fresh_weights_do_not_look_pretrained(seed):
    def initialised(init):
        model = zoo.mlp(outputs=1)
        for layer in model[::2]:
            init(layer.weight)
            nn.init.zeros_(layer.bias)
        return model

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        models = [make() for make in (zoo.mlp, zoo.cnn, zoo.ResNet, zoo.Recurrent, zoo.Transformer)]
        models += [initialised(init) for init in (nn.init.kaiming_normal_, nn.init.orthogonal_)]
        models += [zoo.mlp().bfloat16().float(), zoo.mlp(), zoo.ResNet()]
        nn.init.xavier_normal_(models[-2][4].weight), nn.init.kaiming_normal_(models[-1].conv1.weight)
        models += [nn.Embedding(*shape) for shape in ((2, 1), (2, 2), (3, 2), (5, 3), (2, 64), (5000, 100))]
    assert [model for model in models if looks_pretrained(model)] == []


@pytest.mark.parametrize("make", [zoo.mlp, zoo.Net, lambda: nn.Linear(5, 3)])
def test_trained_weights_do(make):
    assert looks_pretrained(fitted(seeded(make), *zoo.table(), steps=200, lr=0.003))


def test_word_vectors_that_may_train_are_not_thrown_away():
    rng, model = np.random.default_rng(0), seeded(zoo.Recurrent)
    vectors = rng.normal(size=(500, 8)) + rng.normal(size=8)
    model.embed = nn.Embedding.from_pretrained(torch.tensor(vectors).float(), freeze=False)
    assert "supplied weights are kept" in context_of(model, zoo.tokens()).learner.tunables.left_out["width"]


def test_weights_that_predict_the_data_stop_the_call(trained):
    with pytest.raises(InputError, match=r'already predict.*"reset".*"keep"'):
        tune(trained, zoo.table())
    x = zoo.table()[0]
    regressor = fitted(seeded(zoo.mlp, outputs=1), x, x[:, :1], F.mse_loss, steps=150, lr=0.002)
    with pytest.raises(InputError, match="already predict"):
        tune(regressor, (x, x[:, 0]))


def test_keep_and_val_start_from_the_weights_and_reset_does_not(trained):
    def first_loss(data, **options):
        learner = (context := context_of(trained, data, **options)).learner
        return (
            train(context)[0].train_loss[0],
            "width" in learner.tunables.parameters,
            "trainable_layers" in learner.tunables.parameters,
        )

    for loss, *capacity in (
        first_loss(zoo.table(), weights="keep"),
        first_loss(autoreg.Data(zoo.table(), val=zoo.table(100, seed=1))),
    ):
        assert loss < 0.1
        assert capacity == [False, True]
    loss, *capacity = first_loss(zoo.table(), weights="reset")
    assert loss > 0.9
    assert capacity == [True, False]


def test_weights_from_another_task_are_fine_tuned_gently_and_in_part(trained):
    x, y = zoo.table()
    context = context_of(trained, (x, (y + 1) % 3))
    _, model = train(context, trainable_layers=1)
    assert [torch.equal(model[i].weight, trained[i].weight) for i in (0, 2, 4)] == [True, True, False]
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert max(context.learner.tunables.parameters["lr"].values) < max(
        context_of(zoo.mlp, (x, y)).learner.tunables.parameters["lr"].values
    )


def test_reset_reaches_attention_and_bare_parameters():
    model = seeded(zoo.Transformer)
    nn.init.normal_(model.places)
    fresh = context_of(model, zoo.tokens(), weights="reset").learner.probe.model
    same = [name for name, p in fresh.named_parameters() if p.ndim > 1 and torch.equal(p, model.get_parameter(name))]
    assert same == []


@pytest.mark.parametrize("weights", ["auto", "reset"])
@pytest.mark.parametrize("affine", [True, False])
def test_frozen_layers_and_their_statistics_stay(weights, affine):
    body = seeded(lambda: nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16, affine=affine), nn.ReLU()))
    body[1].running_mean.fill_(0.25)
    model = nn.Sequential(body.requires_grad_(False), *seeded(zoo.mlp)[2:])
    before = copy.deepcopy(body.state_dict())
    result = tune(model, zoo.table(), weights=weights, n_trials=4, space={"width": 2.0} if weights == "reset" else {})
    assert zoo.same_weights(result.model[0], before)
    assert not any(parameter.requires_grad for parameter in result.model[0].parameters())
    assert zoo.accuracy(result, *zoo.table(seed=1)) > 0.8


def test_a_batch_norm_put_in_eval_mode_keeps_its_statistics():
    model = seeded(zoo.cnn)
    model[1].eval()
    assert train(context_of(model, zoo.images()))[1][1].running_mean.tolist() == [0] * 4
    assert train(context_of(seeded(zoo.cnn), zoo.images()))[1][1].running_mean.all()


def test_a_lucky_fresh_head_does_not_stop_the_call():
    def build():
        body = nn.Linear(64, 128).requires_grad_(False)
        return nn.Sequential(body, nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    x, y = load_digits(return_X_y=True)
    assert "trainable_layers" in context_of(seeded(build), (x[:1000] / 16, y[:1000])).learner.tunables.parameters


def test_an_overconfident_model_that_is_mostly_right_does(trained):
    model, (x, y) = copy.deepcopy(trained), zoo.table()
    model[4].weight.data *= 20
    with pytest.raises(InputError, match="already predict"):
        context_of(model, (x, np.where(np.arange(len(y)) % 3, y, (y + 1) % 3)))
