"""Models as they come: their inputs, outputs and oddities, and what `result.model` is."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoreg
from autoreg.core.errors import InputError
from tests import torch_zoo as zoo
from tests.torch_zoo import accuracy, seeded, tune

AS_IT_IS = {"width": autoreg.OFF, "depth": autoreg.OFF}


class Odd(zoo.Net):
    """`before` and `after` wrap the forward pass."""

    def __init__(self, before=lambda self, x: x, after=lambda self, output: output):
        super().__init__()
        self.before, self.after = before, after

    def forward(self, x):
        return self.after(self, super().forward(self.before(self, x)))


def remember(model, output):
    model.last = {"outputs": [output]}
    return output


def with_cached_activation():
    model = Odd(after=remember)
    model(torch.ones(2, 5))
    return model


def old_weight_norm():
    model = zoo.mlp()
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model[0]), nn.utils.weight_norm(model[4])
    return model


def shared_batch_norm():
    norm = nn.BatchNorm1d(16)
    return nn.Sequential(nn.Linear(5, 16), norm, nn.ReLU(), nn.Linear(16, 16), norm, nn.ReLU(), nn.Linear(16, 3))


ODDITIES = {
    "cached activation": with_cached_activation,
    "old weight_norm": old_weight_norm,
    "weight_norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 16)), *zoo.mlp()[1:]),
    "shared batch norm": shared_batch_norm,
    "in place": lambda: Odd(before=lambda _, x: x.mul_(2).add_(1)),
    "squeezes": lambda: Odd(after=lambda _, output: output.squeeze()),
    "softmax": lambda: zoo.mlp(nn.Softmax(1)),
    "log-softmax": lambda: zoo.mlp(nn.LogSoftmax(1)),
    "float64": lambda: zoo.mlp().double(),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_an_odd_model_learns_and_is_left_as_it_was(name):
    model, (x, y) = seeded(ODDITIES[name]), zoo.table()
    state = copy.deepcopy(model.state_dict())
    result = tune(model, (x, y), space=AS_IT_IS)
    assert zoo.same_weights(model, state)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert np.array_equal(x, zoo.table()[0])

    x, y = zoo.table(seed=1)
    assert accuracy(result, x, y) > 0.8
    assert not any(module.training for module in result.model.modules())
    model.load_state_dict(result.model.state_dict())
    output = model.eval()(torch.tensor(x, dtype=next(model.parameters()).dtype)).detach()
    assert result.predict_proba(x) == pytest.approx(
        (output if name == "softmax" else output.softmax(1)).numpy(), abs=1e-5
    )
    assert result.predict_proba(x[:1]) == pytest.approx(result.predict_proba(x)[:1], abs=1e-5)


def test_a_call_under_no_grad_still_trains():
    with torch.no_grad():
        result = tune(seeded(zoo.mlp), zoo.table())
    assert accuracy(result, *zoo.table(seed=1)) > 0.8


def test_a_lazy_model_is_tuned_and_the_users_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))
    assert accuracy(tune(model, zoo.table()), *zoo.table(seed=1)) > 0.8
    assert model[0].has_uninitialized_params()


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapped_model_comes_back_as_the_users_own(wrap):
    assert type(tune(wrap(seeded(zoo.Net)), zoo.table(), epochs=1).model) is zoo.Net


def test_a_last_batch_of_one_row_under_batch_norm():
    x, y = zoo.table(129)
    data = autoreg.Data((x, y), val=zoo.table(300, seed=1))
    result = tune(seeded(shared_batch_norm), data, space={"batch_size": 64}, epochs=15)
    assert accuracy(result, x, y) > 0.8


@pytest.mark.parametrize("end", [(), (nn.Sigmoid(),), (nn.Flatten(0),)])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_gives_two_columns_and_the_users_labels(end, shape):
    x = zoo.table()[0].astype(np.float64)
    y = np.where(x[:, 0] > 0, 7, 5).astype(np.int32)
    result = tune(seeded(zoo.mlp, *end, outputs=1), (x, y.reshape(shape)), epochs=5)
    assert accuracy(result, x, y) > 0.9
    output = result.model(torch.tensor(x).float()).detach().flatten()
    expected = output if end and isinstance(end[0], nn.Sigmoid) else output.sigmoid()
    assert result.predict_proba(x)[:, 1] == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("loss", [None, nn.L1Loss()])
@pytest.mark.parametrize("outputs", [1, 2])
def test_large_targets_train_as_well_as_small_and_come_in_their_own_units(outputs, loss):
    x = zoo.table()[0]
    spread = np.array([5e4, 0.01])[:outputs]
    y = x[:, :outputs] * spread + np.array([1e6, -3])[:outputs]
    result = tune(seeded(zoo.mlp, outputs=outputs), (x, y), training={"loss": loss}, epochs=12)
    output = result.model(torch.tensor(x)).detach().numpy()
    assert (output - y).std(0)[0] < 0.15 * spread[0]
    assert np.abs((output - y).mean(0))[0] < 0.15 * spread[0]
    assert result.predict(x).reshape(y.shape) == pytest.approx(output, rel=1e-6)


def test_large_targets_under_a_final_relu():
    x, model = zoo.table()[0], seeded(zoo.mlp, nn.ReLU(), outputs=1)
    nn.init.constant_(model[4].bias, 0.2)
    y = 1e5 + 2e4 * x[:, 0]
    assert np.abs(tune(model, (x, y), epochs=15).model(torch.tensor(x)).detach().numpy()[:, 0] - y).mean() < 4e3


@pytest.mark.parametrize("classes_first", [False, True])
@pytest.mark.parametrize("n_classes", [3, zoo.LENGTH])
def test_per_token_targets_skip_the_ignored_places(classes_first, n_classes):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(zoo.VOCABULARY, 16), nn.Linear(16, n_classes)

        def forward(self, x):
            return self.head(self.embed(x)).mT if classes_first else self.head(self.embed(x))

    x = zoo.tokens()[0]
    y = np.where(np.arange(zoo.LENGTH) < 4, x % n_classes, -1)
    result = tune(seeded(Tagger), (x, y), training={"loss": nn.CrossEntropyLoss(ignore_index=-1)})
    assert np.array_equal(result.predict(x), x % n_classes)
    assert result.score.value < 0.3


def test_tied_weights_stay_tied():
    model = seeded(
        lambda: nn.Sequential(nn.Embedding(zoo.VOCABULARY, 16), nn.Linear(16, 16), nn.Linear(16, zoo.VOCABULARY))
    )
    model[2].weight, x = model[0].weight, zoo.tokens()[0]
    result = tune(model, (x, (x + 1) % zoo.VOCABULARY))
    assert result.model[2].weight is result.model[0].weight
    assert np.array_equal(result.predict(x), (x + 1) % zoo.VOCABULARY)


class TwoInputs(nn.Module):
    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        self.embed, self.body, self.wrap = nn.Embedding(3, 2), zoo.mlp(), wrap

    def forward(self, numbers, kind):
        return self.wrap(self.body(torch.cat([numbers, self.embed(kind)], 1)))


@pytest.mark.parametrize("ensemble", [1, 2])
@pytest.mark.parametrize("by_name", [False, True])
def test_tuple_and_mapping_inputs_and_outputs(by_name, ensemble):
    x = zoo.table()[0][:, :3]
    kind = np.arange(len(x), dtype=np.int32) % 3
    y, inputs = np.where(x[:, 0] > 0, kind, 0), {"kind": kind, "numbers": x} if by_name else (x, kind)
    wrap = (lambda z: {"size": z.norm(), "logits": z}) if by_name else lambda z: (z, z.mean())
    result = tune(seeded(TwoInputs, wrap), (inputs, y), ensemble=ensemble)
    assert accuracy(result, inputs, y) > 0.85
    x, kind = torch.tensor(x), torch.tensor(kind)
    output = result.model(numbers=x, kind=kind) if by_name else result.model(x, kind)
    logits = output if torch.is_tensor(output) else output["logits" if by_name else 0]
    assert result.predict_proba(inputs) == pytest.approx(logits.softmax(1).detach().numpy(), abs=1e-5)


def test_a_lightning_module_after_a_fit():
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self, hidden=16, lr=1e-3):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(5, hidden), nn.ReLU(), nn.Linear(hidden, 3))

        def forward(self, x):
            return self.net(x)

    model = seeded(Lit)
    model.trainer = lightning.Trainer(logger=False, accelerator="cpu")
    for given in (model, Lit):
        result = tune(given, zoo.table())
        assert isinstance(result.model, Lit)
        assert result.model._trainer is None
        assert accuracy(result, *zoo.table(seed=1)) > 0.8


TUNING = """
import torch, autoreg
from torch import nn
from tests import torch_zoo as zoo

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.drop, self.fc2 = nn.Linear(5, 16), nn.Dropout(0.1), nn.Linear(16, 3)
    def forward(self, x):
        return self.fc2(self.drop(self.fc1(x).relu()))

x, y = zoo.table()
space = {"dropout_linear": 0.2, "dropout_input": 0.05, "depth": 1}
results = [zoo.tune(zoo.seeded(Mine), (x, y), space=space, ensemble=k, n_jobs=k) for k in (1, 2)]
cases = [(r.model, torch.tensor(x), torch.tensor(r.predict_proba(x)), zoo.accuracy(r, x, y)) for r in results]
torch.save(cases, sys.argv[1])
"""
SERVING = """
for model, x, expected, accuracy in torch.load(sys.argv[1], weights_only=False):
    assert accuracy > 0.8 and torch.allclose(model(x).softmax(1).double(), expected, atol=1e-5)
assert "autoreg" not in sys.modules
"""


def test_a_class_in_main_comes_back_as_a_model_that_runs_without_autoreg(tmp_path):
    definition = TUNING[TUNING.index("class Mine") : TUNING.index("x, y =")]
    for script in (TUNING, f"import torch\nfrom torch import nn\n{definition}{SERVING}"):
        command = [sys.executable, "-c", f"import sys\n{script}", tmp_path / "models.pt"]
        done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


class NoForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)


def one_large_id():
    x, y = zoo.tokens()
    x[250, 2] = zoo.VOCABULARY
    return x, y


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (lambda: nn.Linear(4, 3), zoo.table, r"forward pass failed on a batch of torch.float32 \[7, 5\]"),
        (lambda: zoo.mlp(outputs=2), zoo.table, "3 classes, but the model has 2 outputs"),
        (lambda: zoo.mlp().requires_grad_(False), zoo.table, "no trainable parameters"),
        (lambda: Odd(after=lambda _, output: output.T), zoo.table, "first dimension must be the rows"),
        (lambda: Odd(after=lambda _, output: output / 0), zoo.table, "NaN or infinite before any training"),
        (lambda: Odd(after=lambda _, output: output.detach()), zoo.table, "outputs have no gradient"),
        (lambda: Odd(after=lambda _, output: "text"), zoo.table, "no tensor of predictions"),
        (NoForward, zoo.table, "NoForward has no forward method"),
        (zoo.Recurrent, one_large_id, "too large for its nn.Embedding"),
        (lambda: lambda size: zoo.mlp(), zoo.table, "needs the argument 'size'"),
        (lambda: lambda: F.relu, zoo.table, "must return an nn.Module"),
        (lambda: lambda: nn.Linear(5), zoo.table, "The builder fails"),
    ],
)
def test_mistakes_are_named_before_any_trial(make, data, message):
    with pytest.raises(InputError, match=message):
        zoo.context_of(seeded(make), data())


def test_a_language_model_given_raw_text_asks_for_tokens():
    model = nn.Linear(2, 2)
    model.main_input_name = "input_ids"  # how Hugging Face models say what they take
    texts, labels = [f"please pay bill {i % 7} of month {i}" for i in range(200)], np.arange(200) % 2
    for x in (texts, pd.DataFrame({"text": texts})):
        with pytest.raises(InputError, match=r"tokenizer\(texts"):
            tune(model, (x, labels))
