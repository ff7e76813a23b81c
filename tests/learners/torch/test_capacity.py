"""Width, depth and batch_norm, on modules and through builders."""

from collections import OrderedDict

import pytest
import torch
from optuna.distributions import CategoricalDistribution
from torch import nn
from torch.nn import functional as F

from autoreg.core.errors import InputError
from tests import torch_zoo as zoo
from tests.torch_zoo import context_of, seeded, train, tune


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 16), nn.Linear(16, 8)])
        self.norms, self.out = nn.ModuleList([nn.BatchNorm1d(16), nn.BatchNorm1d(8)]), nn.Linear(8, 3)

    def forward(self, x):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = F.gelu(norm(layer(x)))
        return self.out(x)


def sizes(model):
    return [m.weight.shape[0] for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(
    ("make", "data", "params", "expected"),
    [
        (zoo.mlp, zoo.table, {"width": 2.0}, [32, 32, 3]),
        (zoo.mlp, zoo.table, {"width": 0.5, "depth": 2}, [8, 8, 8, 8, 3]),
        (zoo.mlp, zoo.table, {"depth": -1}, [16, 3]),
        (zoo.cnn, zoo.images, {"width": 2.0, "depth": 1}, [8, 16, 16, 16, 3]),
        (zoo.cnn, zoo.images, {"depth": -1}, [4, 8, 3]),
        (zoo.Net, zoo.table, {"width": 2.0, "depth": 1}, [32, 16, 16, 3]),
        (zoo.Net, zoo.table, {"depth": -1}, [16, 3]),
        (Listed, zoo.table, {"depth": 2}, [16, 8, 8, 8, 3]),
        (Listed, zoo.table, {"width": 0.5, "depth": -1}, [8, 3]),
        (zoo.ResNet, zoo.images, {"width": 2.0}, [8, 8, 8, 3]),
    ],
)
def test_layers_get_the_sizes_asked_for_and_all_of_them_train(make, data, params, expected):
    context = context_of(seeded(make), data(120))
    assert all(value in context.learner.tunables.parameters[name].values for name, value in params.items())
    first, (_, model) = context.learner.factory.build(params), train(context, **params)
    assert sizes(model) == expected
    assert isinstance(model, type(context.learner.probe.model))
    assert not any(torch.equal(a, b) for a, b in zip(first.parameters(), model.parameters(), strict=True) if a.ndim > 1)


def test_a_layer_added_to_a_class_follows_that_classs_activation():
    _, model = train(context_of(seeded(zoo.Net), zoo.table()), depth=1)
    assert [type(module) for module in model.fc2] == [nn.Linear, nn.Tanh, nn.Linear]


def test_named_layers_keep_their_names():
    named = nn.Sequential(OrderedDict(hidden=nn.Linear(5, 8), act=nn.ReLU(), head=nn.Linear(8, 3)))
    _, model = train(context_of(named, zoo.table(), weights="reset"), depth=1)
    assert (model.hidden, model.head, len(model)) == (model[0], model[-1], 5)


def test_a_recurrent_layer_is_stacked_without_waking_its_idle_dropout():
    _, model = train(context_of(seeded(zoo.Recurrent, 1, 0.3), zoo.tokens()), width=2.0, depth=1)
    assert (model.lstm.input_size, model.lstm.hidden_size, model.lstm.num_layers, model.lstm.dropout) == (16, 16, 2, 0)


@pytest.mark.parametrize("make", [zoo.mlp, zoo.Net])
def test_batch_norm_goes_after_each_hidden_layer(make):
    result = tune(seeded(make), zoo.table(), epochs=2, space={"batch_norm": True, "depth": 0})
    assert count(result.model, nn.BatchNorm1d) == 2


def test_what_cannot_act_is_refused_with_the_reason():
    class Fixed(zoo.Net):
        def forward(self, x):
            return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)).view(len(x), 16))))

    with pytest.raises(InputError, match="depends on the present sizes"):
        tune(seeded(Fixed), zoo.table(), space={"width": 2.0})
    with pytest.raises(InputError, match="would not change"):
        tune(seeded(Listed), zoo.table(), space={"batch_norm": True})
    assert "builder" in context_of(seeded(zoo.Transformer), zoo.tokens()).learner.tunables.left_out["width"]


def test_a_transformers_builder_gets_width_and_depth_through_its_arguments():
    context = context_of(zoo.Transformer, zoo.tokens())
    for params, arguments in [
        ({"width": 2.0, "depth": 1}, {"d_model": 16, "dim_feedforward": 32, "num_layers": 3}),
        ({"width": 0.25, "depth": -1}, {"d_model": 4, "dim_feedforward": 4, "num_layers": 1}),  # still four heads
    ]:
        assert context.learner.factory.structure(params) == arguments
        zoo.Transformer(**arguments).load_state_dict(train(context, **params)[1].state_dict())


def test_a_list_of_hidden_sizes_is_scaled_and_lengthened():
    def build(n_features, n_outputs, hidden_sizes=(16, 8)):
        widths = [n_features, *hidden_sizes]
        hidden = [m for pair in zip(widths, hidden_sizes, strict=False) for m in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(widths[-1], n_outputs))

    context = context_of(build, zoo.table())
    assert sizes(train(context, width=2.0, depth=1)[1]) == [32, 16, 16, 3]
    assert sizes(train(context, depth=-1)[1]) == [16, 3]


def test_a_builders_own_argument_is_searched_and_lazy_layers_are_fine():
    def build(size=4):
        return nn.Sequential(nn.LazyLinear(size), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))

    space = {"size": CategoricalDistribution([6, 10]), "width": 1.0, "depth": 0}
    result = tune(build, zoo.table(), space=space, n_trials=3, epochs=2)
    assert result.best_params["size"] in (6, 10)
    assert sizes(result.model) == [result.best_params["size"], 3]


def test_a_class_that_takes_lr_still_has_its_rate_tuned():
    def build(lr=1e-3):
        return zoo.mlp()

    context = context_of(build, zoo.table())
    assert train(context, 3, lr=0.03)[0].train_loss[-1] < 0.7 * train(context, 3)[0].train_loss[-1]


def test_a_module_that_the_builder_closes_over_is_not_trained():
    body = seeded(nn.Linear, 5, 8)
    before = body.weight.clone()
    train(
        context_of(lambda hidden=4: nn.Sequential(body, nn.Linear(8, hidden), nn.Linear(hidden, 3)), zoo.table()),
        hidden=6,
    )
    assert torch.equal(body.weight, before)


def test_a_depth_that_leaves_no_layer_is_refused_before_any_trial():
    with pytest.raises(InputError, match="no hidden layer would be left"):
        tune(seeded(zoo.mlp), zoo.table(), space={"depth": -5})


def test_the_result_names_the_builders_arguments():
    context = context_of(zoo.Transformer, zoo.tokens())
    advice = context.learner.describe(context.baseline(params={"width": 2.0, "depth": 1})).changes
    assert "d_model=16, dim_feedforward=32" in advice["width"]
    assert "num_layers=3" in advice["depth"]


def test_recurrent_dropout_still_acts_when_one_layer_is_left():
    context = context_of(seeded(zoo.Recurrent, 2, 0.3), zoo.tokens())
    with_own, without = (train(context, depth=-1, dropout_recurrent=rate)[0].train_loss for rate in (0.3, 0.0))
    assert with_own != without
