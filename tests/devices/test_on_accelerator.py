"""These run on the machine's accelerator, and `test_devices` runs them on the second device."""

import os
import time

import numpy as np
import pytest
import torch
from optuna.trial import TrialState
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import autoreg
from autoreg import Data, Training
from autoreg.core import device
from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.data.folds import Fold
from autoreg.learners.runs import DistillationSet
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest
from tests.torch_zoo import seeded

KIND = torch.accelerator.current_accelerator().type
MODULE = torch.get_device_module(KIND)
RNG = np.random.default_rng(0)
X = torch.from_numpy(RNG.normal(size=(560, 2, 6)).astype(np.float32))
Y = (X[:, 0, 0] > 0).long()
LENGTHS = torch.from_numpy(RNG.integers(1, 3, len(X)))


class Net(nn.Module):
    """`body(net, x, ...)` makes what the last layer reads."""

    def __init__(self, body=lambda net, x: x.flatten(1), recurrent=False, outputs=2):
        super().__init__()
        self.body, self.head = body, nn.Linear(12, outputs)
        self.rnn = nn.GRU(6, 12, batch_first=True) if recurrent else None

    def forward(self, x, *others):
        return self.head(self.body(self, x, *others))


def baseline(model, data=(X, Y), device=None, **training):
    """The user's own run, and the kind of device that it trained on."""
    context = set_up(
        model, data, Options(device=device, n_jobs=1, training=Training(lr=0.03, batch_size=200, **training))
    )
    with context.workers():
        context.train([TrainRequest(run := context.baseline(), 2)])
        assert run.error is None, run.traceback
        return run.val_loss, run.state.vectors.device.type


def tune(model, data=(X, Y), training=None, **options):
    training = Training(lr=0.1, max_epochs=3, batch_size=128, **training or {})
    options = {"n_trials": 2, "n_jobs": 1, "refit": False, "progress": False} | options
    options["space"] = {"batch_size": 128, "lr": 0.1} | options.get("space", {})
    result = autoreg.tune(model, data, training=training, **options)
    assert TrialState.FAIL not in [trial.state for trial in result.study.trials]
    return result


def assert_trains_as(on_device, on_cpu):
    assert (on_device[1], on_cpu[1]) == (KIND, "cpu")
    np.testing.assert_allclose(on_device[0], on_cpu[0], rtol=5e-3)


def with_first_state(place):
    return seeded(Net, lambda net, x: net.rnn(x, torch.zeros(1, len(x), 12).to(place))[1][0], True), {}


def with_plain_tensor(place):
    model = seeded(Net, lambda net, x: x.flatten(1) * net.scale)
    model.scale = torch.linspace(1, 2, 12).to(place)
    return model.to(place), {}


def with_moving_step(place):
    return seeded(Net), {"step": lambda model, batch: (model(batch[0].to(place)), batch[1].to(place))}


def with_class_weights(place):
    weight = torch.tensor([1.0, 3.0]).to(place)
    return seeded(Net), {"loss": lambda output, y: F.cross_entropy(output, y, weight)}


def with_own_loss(place):
    class Own(Net):
        def forward(self, x, labels=None):
            logits, weight = super().forward(x), torch.tensor([1.0, 3.0]).to(place)
            return {"logits": logits} | ({} if labels is None else {"loss": F.cross_entropy(logits, labels, weight)})

    return seeded(Own), {}


def with_cached_tensor(_):
    def body(net, x):
        return x.flatten(1) * vars(net).setdefault("scale", torch.linspace(1, 2, 12).to(x.device))

    return seeded(Net, body), {}


NAMING_A_DEVICE = [with_first_state, with_plain_tensor, with_moving_step, with_class_weights, with_own_loss]


@pytest.mark.parametrize("make", [*NAMING_A_DEVICE, with_cached_tensor])
def test_code_written_for_the_device_trains_there_as_it_would_on_the_cpu(make):
    (model, training), (twin, twins_training) = make(KIND), make("cpu")
    assert_trains_as(baseline(model, **training), baseline(twin, device="cpu", **twins_training))


@pytest.mark.parametrize("make", [with_first_state, with_moving_step])
def test_such_a_model_is_tuned_and_predicts(make):
    model, training = make(KIND)
    result = tune(model, training=training)
    assert next(result.model.parameters()).device.type == KIND
    assert (result.predict(X) == Y.numpy()).mean() > 0.75


@pytest.mark.parametrize("make", NAMING_A_DEVICE)
def test_code_written_for_the_cpu_trains_there_unless_the_device_was_asked_for(make):
    model, training = make("cpu")
    assert baseline(model, **training) == baseline(model, device="cpu", **training)
    with pytest.raises(InputError, match="though it works on the CPU"):
        baseline(model, device=KIND, **training)


def test_a_result_says_why_it_was_trained_on_the_cpu():
    result = tune(seeded(Net, lambda net, x: torch.from_numpy(np.tanh(x.numpy())).flatten(1)))
    assert "so it was trained on the CPU" in " ".join(str(result).split())


def test_code_for_the_device_is_refused_on_the_cpu_for_that_reason():
    with pytest.raises(InputError, match="on the device of its inputs"):
        baseline(with_first_state(KIND)[0], device="cpu")


def test_an_id_out_of_range_never_reaches_the_device():
    seen, model = set(), nn.Sequential(nn.Embedding(2, 2), nn.Flatten(), nn.Linear(2, 2))
    model.register_forward_pre_hook(lambda _, args: seen.add(args[0].device.type))
    with pytest.raises(InputError, match="too large for its"):
        baseline(model.to(KIND), (LENGTHS[:, None], Y))
    assert seen == {"cpu"}


def packed(net, x, lengths, sign):
    return net.rnn(pack_padded_sequence(x, lengths, True, False))[1][0] * sign[:, None]


def test_lengths_stay_on_the_host_and_other_integers_do_not():
    model, inputs = seeded(Net, packed, True), (X, LENGTHS, torch.ones_like(Y))
    assert_trains_as(baseline(model, (inputs, Y)), baseline(model, (inputs, Y), "cpu"))
    step, rows = (lambda model, batch: (model(*batch[:3]), batch[3])), TensorDataset(*inputs, Y)
    assert_trains_as(baseline(model, rows, step=step), baseline(model, rows, "cpu", step=step))
    result = tune(model.to(KIND), (inputs, Y), n_trials=1)
    expected = result.model(X.to(KIND), LENGTHS, inputs[2].to(KIND)).softmax(1).detach().cpu()
    np.testing.assert_allclose(result.predict_proba(inputs), expected, atol=1e-4)


@pytest.mark.parametrize("asked", [None, "cpu"])
def test_the_device_may_be_torchs_default(asked):
    def build():
        return Net(lambda net, x: x.flatten(1) + torch.zeros(12))

    with torch.device(KIND):
        result = tune(build, TensorDataset(X.to(KIND), Y.to(KIND)), device=asked, space={"mixup": 0.1})
        assert (result.predict(X) == Y.cpu().numpy()).mean() > 0.75
        assert torch.get_default_device().type == KIND


@pytest.mark.skipif(KIND == "mps", reason="the sampler keeps its weights in float64")
def test_a_samplers_weights_may_be_on_the_device():
    weights = (torch.arange(200) < 150).float().to(KIND)
    loader = DataLoader(TensorDataset(X[:200], Y[:200]), 32, sampler=WeightedRandomSampler(weights, 200))
    data = Data(loader, val=(X[200:], Y[200:]))
    assert set_up(seeded(Net), data, Options()).problem.sizes["train"] == 150
    assert baseline(seeded(Net), data)[1] == KIND


def test_a_slow_first_call_is_not_taken_for_the_models_speed(monkeypatch):
    met, clock = set(), time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 100 * len(met))

    def body(net, x):
        if not x.is_cpu:
            met.add(len(x))  # each new shape takes 100 s, as when cuDNN picks its kernels
        return x.flatten(1)

    val = torch.randn(2040, 2, 6, generator=torch.Generator().manual_seed(0))
    data = Data((X, Y), val=(val, (val[:, 0, 0] > 0).long()))
    split = set_up(seeded(Net, body), data, Options(timeout=1000)).problem.split
    assert len(split.val) + len(split.test) == 2040 and met


def test_batches_are_sized_for_the_device(monkeypatch):
    monkeypatch.setattr(device, "memory", lambda _: (8 << 30, 8 << 30))
    model = nn.Sequential(nn.Conv2d(1, 128, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 2))
    images = RNG.normal(size=(1500, 1, 16, 16)).astype(np.float32)
    options = {"space": {"width": autoreg.OFF, "depth": autoreg.OFF}, "weights": "keep"}
    for name, rows, batch in (("cpu", 16, 64), (KIND, 256, 256)):
        learner = set_up(model, (images, np.arange(1500) % 2), Options(device=name, **options)).learner
        assert learner.task.loss.call_spec.rows_at_once == rows
        assert max(learner.tunables.parameters["batch_size"].values) == batch


class Jittered(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(2, 6), Y[index]


class SignIn:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, _):
        (self.folder / str(os.getpid())).touch()


def test_a_loaders_workers_start_once_pin_their_batches_and_end_with_the_call(tmp_path):
    psutil = pytest.importorskip("psutil")
    loader = DataLoader(Jittered(), 128, True, num_workers=2, pin_memory=True, worker_init_fn=SignIn(tmp_path))
    context = set_up(seeded(Net), loader, Options(n_jobs=1))
    runs = [context.baseline(), context.baseline()]
    with context.workers():
        context.train([TrainRequest(run, 2) for run in runs])
        pinned = [batch[0].is_pinned() for batch, _ in context.problem.inputs.read(np.arange(64), 32)]
    assert pinned == [device.can_pin_memory()] * 2
    assert runs[0].val_loss == runs[1].val_loss and runs[0].epochs == 2
    workers = [int(file.name) for file in tmp_path.iterdir()]
    assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))


def distilled(model, data, name):
    """The training loss of a student of the baseline."""
    context = set_up(model, data, Options(device=name, n_jobs=1, training=Training(batch_size=200)))
    distiller, x, rows = context.learner.extensions.distiller, context.problem.inputs[:50], np.arange(50)
    with context.workers():
        context.train([TrainRequest(teacher := context.baseline(), 1)])
        answers = DistillationSet(x, distiller.outputs(teacher, x)[::-1].copy(), None, 1, 0.0, frozenset())
        context.train([TrainRequest(student := distiller.student(teacher, answers, Fold(rows, rows[:0]), 2), 2)])
    assert student.error is None, student.traceback
    return student.train_loss


def test_without_float64_regression_works_and_is_distilled(monkeypatch):
    monkeypatch.setattr(MODULE, "has_float64", False, raising=False)
    x = X.flatten(1).double().numpy()
    data = Data((x, 100 + 30 * x[:, 0]), weight=np.linspace(1, 2, len(x)))
    model = seeded(lambda: nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 1)))
    assert_trains_as(baseline(model, data), baseline(model, data, "cpu"))
    for rows in (data, (x, Y)):
        model[2] = nn.Linear(16, 1 if rows is data else 2)
        np.testing.assert_allclose(distilled(model, rows, KIND), distilled(model, rows, "cpu"), rtol=5e-3)


def test_a_seed_repeats_and_the_devices_random_state_is_put_back():
    modes = set()

    def body(net, x):
        modes.add((x.device.type, torch.are_deterministic_algorithms_enabled()))
        return F.dropout(x.flatten(1), 0.3, net.training)

    found = []
    for seed in (1, 2):
        device.seed(seed)
        expected = torch.rand(3, device=KIND).tolist()
        device.seed(seed)
        found.append(tune(seeded(Net, body)).predict_proba(X))
        assert torch.rand(3, device=KIND).tolist() == expected
    np.testing.assert_array_equal(*found)
    assert (KIND, True) in modes and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("recurrent", [False, True])
def test_recurrent_layers_are_never_autocast(recurrent, monkeypatch):
    monkeypatch.setattr("autoreg.learners.torch.train.precision._WORTHWHILE_WORK", 0)
    seen = set()

    def body(net, x):
        seen.add(torch.is_grad_enabled() and torch.is_autocast_enabled(KIND))
        return net.rnn(x)[1][0] if recurrent else x.flatten(1)

    context = set_up(seeded(Net, body, recurrent), (X, Y), Options(n_jobs=1))
    with context.workers():
        context.train([TrainRequest(run := context.baseline(plain=False), 1)])
    assert run.error is None and (True in seen) == (device.has_bfloat16(KIND) and not recurrent)


def test_each_trial_finds_the_same_memory_and_the_call_leaves_none_behind():
    allocated = getattr(MODULE, "memory_allocated", None) or MODULE.current_allocated_memory
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 64), nn.BatchNorm1d(64), nn.Linear(64, 2)))
    options = Options(n_jobs=1, training=Training(optimizer=torch.optim.RMSprop))
    baseline(model)  # cuBLAS keeps a workspace from its first call on
    device.free_memory()
    before, after_each = allocated(), []
    context = set_up(model, (X, Y), options)
    runs = [context.baseline(params={"width": width}) for width in (1, 2, 0.5, 1)]
    with context.workers():
        context.train([TrainRequest(run, 1) for run in runs], lambda: after_each.append(allocated()))
    assert before < after_each[0] == after_each[3] < after_each[1]
    assert allocated() == before
    with context.workers():
        context.train([TrainRequest(runs[0], 2), TrainRequest(whole := context.baseline(), 2)])
    assert runs[0].val_loss == whole.val_loss


@pytest.mark.parametrize("devices", [["cpu", KIND], *[None] * (MODULE.device_count() > 1)])
def test_each_device_trains_some_of_the_runs(devices, tmp_path):
    def body(net, x):
        if torch.is_grad_enabled() and len(x) == 64:
            (tmp_path / f"{os.getpid()} {x.device.type}").touch()
            give_up = time.monotonic() + 120
            while len(list(tmp_path.iterdir())) < count and time.monotonic() < give_up:  # so all train at once
                time.sleep(0.02)
        return x.flatten(1)

    count = len(devices or range(MODULE.device_count()))
    context = set_up(seeded(Net, body), (X, Y), Options(device=devices, training=Training(torch.optim.Adam)))
    runs = [context.baseline() for _ in range(count)]
    with context.workers():
        context.train([TrainRequest(run, 1) for run in runs])
        context.train([TrainRequest(run, 2) for run in runs[::-1]])  # each carries on where it did not start
    assert context.executor.trouble is None
    assert sorted(file.name.split()[1] for file in tmp_path.iterdir()) == sorted(devices or [KIND] * count)
    np.testing.assert_allclose([run.val_loss for run in runs], [runs[0].val_loss] * count, rtol=5e-3)
    assert runs[0].epochs == 2
