import copy
import io
import pickle
from functools import partial

import pytest
import torch
from optuna.distributions import FloatDistribution, IntDistribution
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from autoreg.core.errors import InputError
from autoreg.learners.own.calls import log, prepare, suggest, using
from autoreg.learners.own.runner import FunctionRunner
from autoreg.learners.own.settings import Settings
from tests.learners.own.loops import X, Y, adamw, go_on, manifest_with, mlp, plain_step, run, same_weights, train


class Restless(nn.Module):
    """Every pass changes it, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.network, self.passes = mlp(), 0

    def forward(self, x):
        self.passes += 1
        return self.network(x + torch.randn_like(x) / self.passes)


class Functional(nn.Module):
    def __init__(self, rate=0.5, checkpointed=False):
        super().__init__()
        self.block, self.last, self.checkpointed = Block(rate), nn.Linear(16, 2), checkpointed

    def forward(self, x):
        return self.last(checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x))


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.first, self.rates = nn.Linear(6, 16), [rate]

    def forward(self, x):
        return F.dropout(self.first(x).relu(), self.rates[0], self.training)


class Parts(nn.Module):
    def __init__(self, rate=0.2):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(6, 16), nn.Dropout(rate), nn.Linear(16, 2)

    def predict(self, x):
        return self.last(self.drop(self.first(x).relu()))


@pytest.mark.parametrize("build", [mlp, Restless, Functional])
def test_trial_0_is_the_users_run_bit_for_bit(build):
    outcome = run(partial(train, build))
    assert same_weights(outcome.model, train(build))
    assert "dropout_linear" in outcome.discovery.own


def test_an_unseeded_function_starts_from_the_callers_random_state_every_time():
    def draw():
        log(val_loss=torch.rand(()))

    torch.manual_seed(5)
    runner = FunctionRunner(draw)
    curves = [runner.run(None, go_on).curve("val_loss") for _ in range(2)]
    assert curves == [[torch.rand(()).item()]] * 2


def test_the_space_has_the_users_values_and_says_what_is_left_out():
    found = run(train).discovery
    assert found.own == {
        "lr_scale": 1, "weight_decay": 0.1, "dropout_linear": 0.2, "dropout_input": 0, "width": 1, "depth": 0,
    }  # fmt: skip
    assert "conv" in found.left_out["dropout_conv"]
    assert found.training == {
        "optimizer": "AdamW", "decoupled": True, "peak_lr": 0.01, "last_lr": 0.01, "steps": 12, "pretrained": False,
    }  # fmt: skip


def test_everything_offered_acts_and_the_users_own_values_change_nothing():
    first = run(train)
    for name, parameter in first.discovery.parameters.items():
        for value in {parameter.values[0], parameter.values[-1], parameter.own}:
            outcome = FunctionRunner(train).run(Settings({name: value}, first.discovery), go_on)
            assert outcome.error is None
            assert (outcome.points == first.points) == (value == parameter.own), (name, value)


@pytest.mark.parametrize(
    ("build", "call"),
    [(mlp, None), (Functional, None), (partial(Functional, checkpointed=True), None), (Parts, Parts.predict)],
)
def test_a_dropout_rate_equals_building_the_model_with_it(build, call):
    tuned = run(partial(train, build, call=call), {"dropout_linear": 0.4}).model
    assert same_weights(tuned, train(partial(build, 0.4), call=call))


def test_added_dropout_equals_the_layer_written_by_hand():
    tuned = run(train, {"dropout_input": 0.1}).model
    by_hand = train(lambda: nn.Sequential(nn.Dropout(0.1), mlp()))[1]
    assert same_weights(tuned, by_hand)


def test_capacity_and_dropout_act_together_and_sizes_are_known_beforehand():
    params = {"width": 2.0, "depth": 1, "dropout_linear": 0.4}
    outcome = run(train, params)
    assert [m.out_features for m in outcome.model if isinstance(m, nn.Linear)] == [32, 32, 32, 2]
    assert [m.p for m in outcome.model if isinstance(m, nn.Dropout)] == [0.4] * 3
    assert outcome.discovery.n_parameters(params) == sum(p.numel() for p in outcome.model.parameters())


def test_trained_weights_keep_their_shape_even_if_loaded_after_prepare():
    trained = train().state_dict()

    def optimize(model):
        model.load_state_dict(trained)
        return adamw(model)

    found = run(partial(train, optimize=optimize)).discovery
    assert "trained weights" in found.left_out["width"] and found.training["pretrained"]


def test_using_repeats_the_winner_from_settings_or_a_folder_and_then_stops_acting(tmp_path):
    params = {"width": 0.5, "dropout_input": 0.1, "lr_scale": 3.0, "weight_decay": 1.0}
    winner, untouched = run(train, params), train()
    settings = Settings(params, winner.discovery)
    (tmp_path / "result.json").write_text(manifest_with(settings))
    for source in (settings, tmp_path, str(tmp_path)):
        with using(source):
            assert same_weights(train(), winner.model)
    assert same_weights(train(), untouched)
    for wrong in (tmp_path / "nothing", 3):
        with pytest.raises(InputError, match="own training code"), using(wrong):
            pass


@pytest.mark.parametrize("params", [None, {"dropout_input": 0.1, "dropout_linear": 0.3}])
@pytest.mark.parametrize("build", [mlp, Functional])
def test_no_copy_of_the_model_carries_anything_of_autoregs(build, params):
    kept = []

    def step(model, optimizer, loss):
        plain_step(model, optimizer, loss)
        torch.save(model, file := io.BytesIO())
        kept[:] = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]

    model = run(partial(train, build, step=step), params).model
    for each in (model, *kept):
        assert b"autoreg" not in pickle.dumps(each)
        assert not any(p._backward_hooks for p in each.parameters())


@pytest.mark.parametrize("build", [mlp, Functional])
def test_a_compiled_model_keeps_one_graph(build):
    wrap = partial(torch.compile, backend="eager", fullgraph=True)
    compiled, plain = (
        run(partial(train, build, wrap=each), {"dropout_input": 0.1, "lr_scale": 2.0}) for each in (wrap, None)
    )
    assert same_weights(compiled.model, plain.model)
    # A rate that is written into a compiled call cannot be changed.
    assert compiled.discovery.own.get("dropout_linear") == (0.2 if build is mlp else None)


def test_code_that_was_compiled_before_the_trial_gets_its_dropout():
    compiled = torch.compile(lambda model, x: model(x), backend="eager")
    settings = Settings({"dropout_input": 0.1}, run(train).discovery)
    train(call=compiled)
    with using(settings):
        assert same_weights(train(call=compiled), train())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_users_code_can_script_its_model():
    params = {"dropout_input": 0.1}
    assert torch.equal(run(lambda: torch.jit.script(train()), params).model(X), run(train, params).model(X))


def test_layers_that_change_after_prepare_keep_their_shape_and_get_their_dropout():
    outcome = run(
        partial(train, lambda: nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))),
        {"dropout_linear": 0.4},
    )
    assert outcome.model[2].p == 0.4 and "lazy" in outcome.discovery.left_out["width"]


def test_what_the_user_suggests_is_not_overruled():
    def own():
        rate, hidden = suggest("dropout", 0.2, FloatDistribution(0, 0.5)), suggest("hidden", 16, IntDistribution(4, 64))
        return train(partial(mlp, rate, hidden))

    outcome = run(own, {"dropout": 0.35, "hidden": 9})
    assert same_weights(outcome.model, train(partial(mlp, 0.35, 9)))
    assert "suggestion dropout" in outcome.discovery.left_out["dropout_linear"]
    assert "suggestion hidden" in outcome.discovery.left_out["width"]


def test_dropout_reaches_layers_that_a_suggestion_adds():
    def build():
        blocks = [
            (nn.Linear(6, 6), nn.ReLU(), nn.Dropout(0.1)) for _ in range(suggest("layers", 1, IntDistribution(1, 3)))
        ]
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(6, 2))

    model = run(partial(train, build), {"layers": 3, "dropout_linear": 0.4}).model
    assert [m.p for m in model if isinstance(m, nn.Dropout)] == [0.4] * 3


def test_a_model_that_cannot_be_copied_still_gets_its_rate_and_decay():
    def build():
        model = mlp()
        model.rows = (row for row in X)
        return model

    found = run(partial(train, build)).discovery
    assert set(found.own) == {"lr_scale", "weight_decay"} and "cannot be copied" in found.left_out["dropout_linear"]


def test_an_optimiser_made_before_prepare_is_refused_in_the_first_run():
    def early():
        model = mlp()
        optimizer = adamw(model)
        prepare(model)
        plain_step(model, optimizer, lambda: F.cross_entropy(model(X), Y))

    with pytest.raises(InputError, match="optimiser was made before prepare"):
        run(early)


def test_a_model_that_trials_would_share_is_refused():
    shared = mlp()
    with pytest.raises(InputError, match="Build the model inside your function"):
        run(partial(train, lambda: shared), {})
