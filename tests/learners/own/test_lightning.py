import copy
import pickle
import signal

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autoreg
from autoreg.core.errors import InputError
from autoreg.learners.own.calls import prepare, using
from autoreg.learners.own.lightning import LightningRunner
from autoreg.learners.own.settings import Settings
from tests.learners.own.loops import X, Y, adamw, go_on, mlp, run, same_weights

L = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
ARGUMENTS = {"max_epochs": 3, "accelerator": "cpu", "accumulate_grad_batches": 2}


class Classifier(L.LightningModule):
    def __init__(self, lr=0.01, decay=0.1, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.network = mlp(dropout)

    def training_step(self, batch, number):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch, number):
        self.log("val/loss", F.cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = adamw(self, self.hparams.lr, self.hparams.decay)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Rows(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def train_dataloader(self):
        return DataLoader(TensorDataset(X[:64], Y[:64]), 16, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(TensorDataset(X[64:], Y[64:]), 32)


def fitted(module):
    L.Trainer(**ARGUMENTS, logger=False, enable_checkpointing=False, num_sanity_val_steps=0).fit(module, Rows())
    return module


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runner_of(data=None, **more):
    return LightningRunner(Classifier(), data or Rows(), ARGUMENTS | {"num_sanity_val_steps": 0} | more)


@pytest.mark.parametrize("data", [Rows(), (Rows().train_dataloader(), Rows().val_dataloader())])
def test_trials_equal_the_users_own_fits(data):
    runner = runner_of(data)
    first = run(runner)
    assert same_weights(first.model, fitted(Classifier()))
    assert len(first.curve("val_loss")) == 3 and 0.5 < first.curve("train_loss")[0] < 0.9
    assert not first.discovery.faults and "load_from_checkpoint" in first.discovery.left_out["width"]
    params = {"lr_scale": 2.0, "weight_decay": 0.5, "dropout_linear": 0.4}
    winner = run(runner, params).model
    assert same_weights(winner, fitted(Classifier(0.02, 0.5, 0.4)))
    with using(Settings(params, first.discovery)):
        assert same_weights(winner, fitted(prepare(Classifier())))


def test_callbacks_run_as_copies_nothing_is_left_and_the_winner_reloads(tmp_path):
    stopping = L.callbacks.EarlyStopping("val/loss", min_delta=9, patience=1)
    callbacks = [stopping, L.callbacks.ModelCheckpoint("mine", monitor="val/loss"), L.callbacks.LearningRateMonitor()]
    runner = runner_of(callbacks=callbacks, logger=L.loggers.CSVLogger("logs"), num_sanity_val_steps=2)
    before, digest = copy.deepcopy(runner.module), runner.digest()
    winner = run(runner, {"dropout_input": 0.1})
    assert len(winner.points) == 2 and runner.run(None, lambda point: True).stopped
    assert same_weights(runner.module, before) and stopping.wait_count == 0 and runner.digest() == digest
    assert not list(tmp_path.iterdir()) and b"autoreg" not in pickle.dumps(winner.model)
    reloaded = Classifier.load_from_checkpoint(runner.save(winner.model, tmp_path / "model.ckpt")).eval()
    loss = F.cross_entropy(reloaded.network(X[64:]), Y[64:]).item()
    assert loss == pytest.approx(min(winner.curve("val_loss")))
    assert runner_of().digest() == runner_of().digest() != runner_of(max_epochs=4).digest()


def test_ctrl_c_reaches_the_caller_and_works_again_afterwards():
    def interrupt(point):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        runner_of().run(None, interrupt)
    assert signal.getsignal(signal.SIGINT) is handler


def test_what_cannot_work_is_refused():
    with pytest.raises(InputError, match="max_epoch"):
        runner_of(max_epoch=3)
    with pytest.raises(InputError, match="as a command"):
        runner_of(devices=2)
    with pytest.raises(InputError, match=r"^Nothing was validated"):
        runner_of(limit_val_batches=0).run(None, go_on)


def test_tune_takes_arrays_datasets_and_loaders():
    def baseline(data):
        return autoreg.tune(Classifier(), data, trainer={"max_epochs": 1, "accelerator": "cpu"}, trainings=1)

    train, val = TensorDataset(X[:64], Y[:64]), TensorDataset(X[64:], Y[64:])
    given = baseline(autoreg.Data((X[:64].double().numpy(), Y[:64].int().numpy()), val))
    assert given.score.value == pytest.approx(F.cross_entropy(given.model.eval().network(X[64:]), Y[64:]).item())
    assert baseline((DataLoader(train, 64, shuffle=True), DataLoader(val, 64))).score.value == given.score.value
    assert "20% of the rows" in baseline((X, Y)).record.notes[0]
    split = LightningRunner(Classifier(), DataLoader(TensorDataset(X[:80], Y[:80]), 8, shuffle=True)).data
    assert [len(loader) for loader in split] == [8, 2]
    assert sorted(split[0].dataset.indices + split[1].dataset.indices) == list(range(80))
    with pytest.raises(InputError, match="no validation rows"):
        baseline(DataLoader(train, sampler=[1, 2, 3]))
