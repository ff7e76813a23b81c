"""Following `result.recipe()` gives the model that was scored."""

import ast
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset

import autoreg
from autoreg import Data, Training
from autoreg.core.options import Options
from autoreg.learners.runs import Run, RunSpec
from autoreg.learners.source import Script
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

ROWS, EPOCHS = 48, 12
SHARPNESS = 2.0


def names_of(source):
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not any("autoreg" in ast.unparse(node) for node in imports)
    exec(source, names := {"__name__": "recipe"})
    return names


def rows(kind, n, seed):
    x = torch.randn(n, 4, generator=torch.Generator().manual_seed(seed))
    ys = {
        "classes": x[:, :3].argmax(1),
        "binary": (x[:, 0] > 0).long(),
        "named": 10 * x[:, :3].argmax(1) + 5,
        "prices": 500 + 100 * x[:, 0] * x[:, 1],
        "labels": (x[:, :3] > 0).float(),
    }
    return x, ys[kind]


def network(outputs, *middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def trained(model, data, params, *, plain=False, calibrate=False, epochs=EPOCHS, **training):
    """One run with these settings: its predictor's model, and its recipe."""
    options = Options.of({"training": Training(max_epochs=epochs, patience=None, **training), "n_jobs": 1})
    context = set_up(model, data, options)
    run = Run(RunSpec(params=params, fold=context.problem.split.folds[0], plain=plain, calibrate=calibrate))
    with context.workers():
        context.train([TrainRequest(run, epochs)])
    assert run.error is None
    return context.learner.export([run]).model, context.learner.extensions.recipe([run])


def two_rates(model, lr):
    return torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": lr / 2}, {"params": model[-1].parameters()}], lr, 0.9
    )


TUNED = {"lr": 0.03, "weight_decay": 0.5, "l1": 0.01, "clip_norm": 0.3}
EXACT = {
    "the baseline": ("classes", 3, {}, {"plain": True}),
    "smoothed labels": ("classes", 3, TUNED | {"label_smoothing": 0.1}, {}),
    "labels that are no indices": ("named", 3, TUNED, {}),
    "one logit": ("binary", 1, TUNED | {"label_smoothing": 0.1}, {}),
    "several labels": ("labels", 3, TUNED, {}),
    "a scaled target": ("prices", 1, TUNED, {}),
    "an own loss": ("prices", 1, TUNED, {"loss": nn.HuberLoss(delta=30.0)}),
    "an own step": ("classes", 3, TUNED, {"step": lambda model, batch: (SHARPNESS * model(batch[0]), batch[1])}),
    "groups and a schedule": (
        "classes",
        3,
        {"lr": 0.3, "weight_decay": 0.01},
        {
            "optimizer": two_rates,
            "lr": 0.1,
            "scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=4, gamma=0.5),
        },
    ),
    "one cycle": ("classes", 3, TUNED, {"scheduler": partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.01)}),
    "a closure": ("classes", 3, {"lr": 0.3}, {"optimizer": partial(torch.optim.LBFGS, max_iter=2), "epochs": 4}),
}


@pytest.mark.parametrize("case", EXACT)
def test_where_nothing_is_random_the_recipe_makes_the_same_model(case):
    kind, outputs, params, training = EXACT[case]
    train, val, test = (rows(kind, ROWS, seed) for seed in range(3))
    ours, source = trained(network(outputs), Data(train, val=val, test=test), params, batch_size=ROWS, **training)
    theirs = names_of(source)["train"](network(outputs), train, val)
    assert not torch.allclose(ours(test[0]), network(outputs)(test[0]), atol=0.01)
    torch.testing.assert_close(theirs(test[0]), ours(test[0]), rtol=1e-3, atol=1e-3)


def test_the_recipe_calibrates_as_the_search_did():
    train, val, test = (rows("classes", 200, seed) for seed in range(3))
    data, params = Data(train, val=val, test=test), {"lr": 0.03, "batch_size": 200}
    ours, source = trained(network(3), data, params, calibrate=True)
    theirs = names_of(source)["train"](network(3), train, val)
    raw = trained(network(3), data, params)[0]
    assert ours[-1].weight.norm() > 1.5 * raw[-1].weight.norm()
    torch.testing.assert_close(theirs[-1].weight, ours[-1].weight, rtol=0.1, atol=1e-3)


class Reader(nn.Module):
    def __init__(self, hidden=6):
        super().__init__()
        self.words, self.rnn = nn.Embedding(9, 4), nn.GRU(4, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 2)

    def forward(self, tokens, extra):
        return {"logits": self.head(F.dropout(self.rnn(self.words(tokens))[0][:, -1], 0.2, self.training)) + extra}


def images():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 3), nn.ReLU())
    return model.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(8, 2)]), torch.randn(
        60, 1, 8, 8
    )


def tokens():
    return Reader(), {"tokens": torch.randint(9, (60, 5)), "extra": torch.randn(60, 2)}


NOISY = {"mixup": 0.2, "input_noise": 0.1, "dropout_input": 0.1, "dropout_linear": 0.1}
SHAPES = {
    "deeper": (lambda: (network(2), torch.randn(60, 4)), NOISY | {"width": 2.0, "depth": 2}),
    "images": (images, NOISY | {"width": 2.0, "depth": -1, "augment": "flips", "dropout_conv": 0.1}),
    "tokens": (tokens, {"width": 2.0, "depth": 1, "dropout_embedding": 0.1, "dropout_linear": 0.4, "input_noise": 0.1}),
    "a builder": (lambda: (Reader, tokens()[1]), {"width": 2.0}),
    "mlp": (lambda: ("mlp", torch.randn(60, 4)), {"width": 0.5, "dropout_linear": 0.2}),
}


@pytest.mark.parametrize("case", SHAPES)
def test_the_recipe_rebuilds_the_tuned_shape_and_rates(case):
    torch.manual_seed(0)
    make, params = SHAPES[case]
    (model, x), y = make(), torch.arange(60) % 2
    ours, source = trained(model, (x, y), params, epochs=1)
    untrained = None if model == "mlp" else model() if model is Reader else model
    before = repr(untrained)
    theirs = names_of(source)["train"](untrained, (x, y), (x, y))
    assert repr(theirs).replace("inplace=True", "") == repr(ours).replace("inplace=True", "") != before
    assert repr(untrained) == before
    for mine, other in zip(theirs.parameters(), ours.parameters(), strict=True):
        assert mine.requires_grad == other.requires_grad and (mine.requires_grad or torch.equal(mine, other))


def test_added_dropout_acts_in_the_recipes_training_only():
    train, val, test = (rows("classes", ROWS, seed) for seed in range(3))
    source = trained(network(3), Data(train, val=val, test=test), {"dropout_linear": 0.5}, epochs=1)[1]
    names, seen = names_of(source), []
    names["criterion"] = lambda output, y: seen.append(output.detach()) or F.cross_entropy(output, y)
    model = names["train"](network(3), (torch.ones(ROWS, 4), train[1]), (torch.ones(ROWS, 4), val[1]))
    assert seen[0].std(0).min() > 0.01 and seen[1].std(0).max() < 1e-6
    assert not any(each._forward_pre_hooks for each in model.modules())


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network(3)

    def forward(self, x, labels=None):
        logits = self.net(x)
        return {
            "logits": logits,
            "loss": None if labels is None else F.cross_entropy(logits, labels) + logits.square().mean(),
        }


def test_a_models_own_loss_and_a_loader_travel():
    train, val, test = (
        DataLoader(StackDataset(x=x, labels=y), ROWS) for x, y in (rows("classes", ROWS, s) for s in range(3))
    )
    ours, source = trained(WithLoss(), Data(train, val=val, test=test), TUNED)
    theirs = names_of(source)["train"](WithLoss(), train, val)
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=1e-3, atol=1e-3)


def test_row_weights_travel():
    (x, y), weight = rows("classes", 150, 0), np.tile([0.2, 1.8], 75)
    source = trained(network(3), Data((x, y), weight=weight), {"mixup": 0.2}, epochs=1)[1]
    names = names_of(source)
    output, weights = network(3)(x), torch.tensor(weight).float()
    assert names["criterion"](output, y, weights) == (F.cross_entropy(output, y, reduction="none") * weights).mean()
    names["train"](network(3), (x, y, weight), (x, y, weight))


def test_local_functions_are_copied_with_what_they_use_and_data_is_left_to_fill_in():
    class Scaled:
        def __init__(self, factor=1):
            self.factor = factor

        def __call__(self, x):
            return self.factor * np.sqrt(x)

    offset, scaled, table = 3, Scaled(5), np.zeros(5000)
    _, wanted, too_large = lambda x: -x, lambda x, k=offset: scaled(x) + k * SHARPNESS, lambda i: table[i]
    script = Script()
    script.constant("WANTED", wanted, "")
    script.constant("LOOK_UP", too_large, "your table")
    names = names_of(source := script.text("About."))
    assert names["WANTED"](4) == 16 and names["LOOK_UP"] is ... and "Fill in your table" in source


def test_a_loaded_blend_has_its_recipe_and_the_gain_is_accounted_for(tmp_path):
    train, val, test = (rows("classes", 150, seed) for seed in range(3))
    options = {"n_trials": 4, "ensemble": 2, "n_jobs": 1, "progress": False}
    result = autoreg.tune(network(3), Data(train, val=val, test=test), training=Training(max_epochs=4), **options)
    loaded = autoreg.load(result.save(tmp_path / "result"))
    assert loaded.recipe() == result.recipe() and loaded.scores == result.scores
    blend = names_of(loaded.recipe())["train"](network(3), train, val)
    assert len(blend.members) == 2
    assert F.cross_entropy(blend(test[0]), test[1]).item() == pytest.approx(result.score.value, rel=0.3)

    scores, returned = result.scores, F.cross_entropy(result.model(test[0]), test[1]).item()
    assert scores.returned.value == pytest.approx(returned, rel=1e-4)
    assert [name.split()[0] for name in scores.gain_sources] == ["settings", "averaging", "refitting"]
    assert sum(each.value for each in scores.gain_sources.values()) == pytest.approx(
        scores.baseline.value - returned, rel=1e-4
    )


def test_the_settings_share_is_that_of_the_weights_without_their_average():
    train, val, test = (rows("classes", ROWS, seed) for seed in range(3))
    space = dict.fromkeys(autoreg.plan(network(3), train).space, autoreg.OFF) | {"lr": 0.05, "weight_decay": 0.0}
    training = Training(max_epochs=6, batch_size=ROWS)
    result = autoreg.tune(
        network(3),
        Data(train, val=val, test=test),
        space=space,
        training=training,
        refit=False,
        n_jobs=1,
        progress=False,
    )
    model = network(3)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99))
    for step in range(result.record.tuned.best_epoch):
        optimizer.param_groups[0]["lr"] = 0.05 * min(1, (step + 1) / 8)
        optimizer.zero_grad()
        F.cross_entropy(model(train[0]), train[1]).backward()
        optimizer.step()
    gain = result.baseline.value - F.cross_entropy(model(test[0]), test[1]).item()
    assert result.scores.gain_sources["settings"].value == pytest.approx(gain, rel=1e-3)


def test_an_estimators_recipe_fits_the_scored_model_and_a_refit_on_the_test_rows_is_not_scored():
    x, y = (part.numpy() for part in rows("prices", 300, 0))
    result = autoreg.tune(DecisionTreeRegressor(random_state=0), (x, y), n_trials=3, n_jobs=1, progress=False)
    seen = result.context.problem.split.train
    model = names_of(result.recipe())["train"](DecisionTreeRegressor(random_state=0), (x[seen], y[seen]))
    np.testing.assert_allclose(model.predict(x), result.before_refit.predict(x), rtol=1e-5)
    assert result.scores.returned is None and np.isnan(result.scores.gain_sources["refitting"].value)


def test_the_returned_model_is_scored_with_its_own_encoding_of_many_levels():
    rng = np.random.default_rng(0)
    shop = rng.integers(150, size=900)
    table, y = pd.DataFrame({"shop": [f"s{each}" for each in shop]}), shop % 7 + rng.normal(size=900)
    data = Data((table[:700], y[:700]), test=(table[700:], y[700:]))
    result = autoreg.tune(Ridge(), data, n_trials=2, n_jobs=1, progress=False)
    assert result.preprocessor is not result.before_refit.preprocessor
    with warnings.catch_warnings(action="ignore"):
        errors = result.predict(table[700:]) - y[700:]
    assert result.scores.returned.value == pytest.approx(np.sqrt(np.mean(errors**2)))
