"""After a change of shape, every output keeps its shape, every layer still fits, and the change acts."""

from itertools import pairwise

import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution
from torch import nn
from torch.nn import functional as F

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.search.preparation import plan_search
from autoreg.training.context import set_up
from tests import torch_zoo as zoo
from tests.torch_zoo import context_of, seeded

RATES = FloatDistribution(0.0, 0.5)


class Heads(zoo.Net):
    def __init__(self, pack):
        super().__init__()
        self.second, self.pack = nn.Linear(8, 2), pack

    def forward(self, x):
        hidden = self.fc2(self.fc1(x).relu()).relu()
        return self.pack(self, self.fc3(hidden), hidden)


@pytest.mark.parametrize(
    "pack",
    [
        lambda model, logits, hidden: (logits, model.second(hidden)),
        lambda model, logits, hidden: {"logits": logits, "more": [model.second(hidden).exp()]},
        lambda model, logits, hidden: (logits, model.second(hidden)) if model.training else logits,
        lambda model, logits, hidden: setattr(model, "for_later", model.second(hidden)) or logits,
    ],
)
def test_a_second_head_keeps_its_outputs_while_the_body_widens(pack):
    wider = context_of(seeded(Heads, pack), zoo.table()).learner.factory.build({"width": 2.0})
    assert [layer.weight.shape for layer in wider.children()] == [(32, 5), (16, 32), (3, 16), (2, 16)]


def test_a_layer_whose_output_is_returned_keeps_its_size():
    model = seeded(Heads, lambda model, logits, hidden: (logits, hidden, model.second(hidden)))
    wider = context_of(model, zoo.table()).learner.factory.build({"width": 2.0})
    assert (wider.fc1.out_features, wider.fc2.out_features) == (32, 8)


def test_an_output_of_eval_mode_alone_is_checked_too():
    model = seeded(Heads, lambda model, logits, hidden: (logits, model.second(hidden) if model.training else hidden))
    assert "shapes of its outputs" in context_of(model, zoo.table()).learner.tunables.left_out["width"]


def test_a_builders_width_may_not_change_an_output_unless_space_names_its_argument():
    class Coded(nn.Module):
        def __init__(self, hidden=8):
            super().__init__()
            self.body, self.head = nn.Linear(5, hidden), nn.Linear(hidden, 3)

        def forward(self, x):
            return self.head(code := self.body(x).relu()), code

    assert "shapes of its outputs" in context_of(Coded, zoo.table()).learner.tunables.left_out["width"]
    chosen = context_of(Coded, zoo.table(), space={"hidden": CategoricalDistribution([4, 8])})
    assert chosen.learner.factory.build({"hidden": 4}).body.out_features == 4


def test_a_layer_that_forward_does_not_call_still_fits_every_model_on_offer():
    model = seeded(zoo.Net)
    model.decoder = nn.Linear(8, 5)
    learner = context_of(model, zoo.table()).learner
    assert "decoder.weight" in learner.tunables.left_out["width"]
    assert learner.tunables.parameters["depth"].values == (0, 1, 2)
    deeper = learner.factory.build({"depth": 2})
    assert deeper.decoder(deeper.fc2(deeper.fc1(torch.zeros(1, 5)))).shape == (1, 5)


def test_no_layer_is_taken_out_of_a_residual_block():
    assert -1 not in getattr(
        context_of(seeded(zoo.ResNet), zoo.images()).learner.tunables.parameters.get("depth"), "values", ()
    )
    with pytest.raises(ValueError, match="conv2 is part of a block"):
        context_of(seeded(zoo.ResNet), zoo.images()).learner.factory.build({"depth": -1})


class Normed(zoo.Net):
    def __init__(self, affine):
        super().__init__()
        self.fc2, self.fc3 = nn.Linear(16, 16), nn.Linear(16, 3)
        self.bn1, self.bn2 = nn.BatchNorm1d(16, affine=affine), nn.BatchNorm1d(16, affine=affine)

    def forward(self, x):
        return self.fc3(self.bn2(self.fc2(self.bn1(self.fc1(x)).relu())).relu())


def test_a_layer_goes_with_its_norm_or_not_at_all():
    shallower = context_of(seeded(Normed, True), zoo.table()).learner.factory.build({"depth": -1})
    assert [name for name, layer in shallower.named_children() if type(layer) is nn.Identity] == ["fc2", "bn2"]
    assert "norm" in context_of(seeded(Normed, False), zoo.table()).learner.factory.objection_to({"depth": -1})


class Careless(zoo.Net):
    def __init__(self, ignored=0.1, stored=0.1, uncalled=0.1, spare=4, width=8, rare=0.0, gain=1.0, rate=0.1, on=False):
        super().__init__()
        self.stored, self.drop, self.spare, self.rare = stored, nn.Dropout(uncalled), nn.Linear(5, spare), rare
        self.last = nn.Dropout(rate) if on else nn.Identity()
        self.fc2 = nn.Linear(16, 8)
        self.fc1.weight.data *= gain

    def forward(self, x):
        x = self.last(x)
        return super().forward(F.dropout(x, self.rare, self.training) if len(x) > 100 else x)


@pytest.mark.parametrize("name", ["ignored", "stored", "uncalled", "spare", "rate"])
def test_an_argument_that_nothing_reads_is_refused(name):
    space = {name: CategoricalDistribution([2, 6]) if name == "spare" else RATES}
    context = context_of(Careless, zoo.table(), space=space)
    assert "width" not in context.learner.tunables.parameters
    with pytest.raises(InputError, match=f"'{name}', which cannot act"):
        plan_search(context)


def test_an_argument_that_acts_rarely_or_on_the_first_weights_or_with_another_is_searched():
    space = {
        "rare": RATES,
        "gain": FloatDistribution(0.5, 2),
        "rate": RATES,
        "on": CategoricalDistribution([False, True]),
    }
    assert space.keys() <= plan_search(context_of(Careless, zoo.table(), space=space))[0].axes.keys()


@pytest.mark.parametrize("hidden", [(), (1,), (8,), (8, 4)])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_plain_mlp_gets_the_verdicts_that_running_each_shape_gives(hidden, hooked, rings, monkeypatch):
    sizes = [6, *hidden, 2]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
    if hooked and hidden:
        layers[1].register_forward_hook(lambda _, __, output: output.view(-1, hidden[0]))

    def verdicts():
        tunables = set_up(nn.Sequential(*layers), rings, Options(weights="reset")).learner.tunables
        return [tunables.left_out.get(name) or tunables.parameters[name].values for name in ("width", "depth")]

    quick = verdicts()
    monkeypatch.setattr("autoreg.learners.torch.models.factory.is_plain_mlp", lambda _: False)
    assert quick == verdicts()
