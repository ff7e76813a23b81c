"""Promise 17: a killed call carries on from where its training stood."""

import errno
import multiprocessing
import os
import shutil
import signal
import sys
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

import autoreg
from autoreg.core.options import Options
from autoreg.io import checkpoints as files
from autoreg.learners.runs import Run
from autoreg.search import constants
from autoreg.search.loop import Search
from autoreg.search.preparation import study_of
from autoreg.training import checkpoints, trainer
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks")
X = np.random.default_rng(0).normal(size=(500, 6)).astype("f")
Y = X[:, 0] * X[:, 1] > 0


def network():
    """Its BatchNorm keeps it out of stacks, whose rounding depends on their members."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def tune(storage, model=None, data=(X, Y), **options):
    usual = {"training": autoreg.Training(max_epochs=5, batch_size=128), "n_jobs": 1, "progress": False}
    return autoreg.tune(network() if model is None else model, data, storage=storage, **usual | options)


class Epoch(NamedTuple):
    run: Run
    number: int


@pytest.fixture
def epochs(monkeypatch, tmp_path):
    """Those trained in this process. Each is saved, as a costly model's would be."""
    trained, stop = [], trainer.Trainer._stop

    def noting(self, run, *args, **kwargs):
        trained.append(Epoch(run, run.epochs))
        return stop(self, run, *args, **kwargs)

    monkeypatch.setattr(trainer.Trainer, "_stop", noting)
    monkeypatch.setattr(checkpoints, "_MOST_TRAINING", 0.0)
    monkeypatch.setattr(checkpoints, "_MOST_WAITING", 1e-4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return trained


def kill_during(call, when):
    """Make the call in a process that gets SIGKILL in the first epoch for which `when(count, run)` holds."""

    def child():
        stop, seen = trainer.Trainer._stop, []

        def killing(self, run, *args, **kwargs):
            seen.append(run)
            if when(len(seen), run):
                os.kill(os.getpid(), signal.SIGKILL)
            return stop(self, run, *args, **kwargs)

        trainer.Trainer._stop = killing
        call()

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def at(epoch):
    return lambda count, _: count == epoch


def in_refit(_, run):
    return not len(run.spec.fold.val) and run.epochs == 3


def assert_same(result, whole):
    def trials(each):
        return sorted(repr((t.params, t.value)) for t in each.study.trials if t.state.name != "FAIL")

    assert trials(result) == trials(whole) and result.score == whole.score
    assert np.array_equal(result.predict_proba(X), whole.predict_proba(X))


def saved(folder):
    return sorted(folder.rglob("*.checkpoint"))


def test_kills_at_every_stage_cost_an_epoch_each_and_change_nothing(epochs, tmp_path, monkeypatch):
    """Two brackets, two further folds, the refits and the distillation."""
    for name, value in {"BRACKET": 4, "FINALISTS": 3, "TEACHERS": 2, "CHECKED_FOLDS": 2}.items():
        monkeypatch.setattr(constants, name, value)
    call = partial(tune, n_trials=8, training=autoreg.Training(max_epochs=3), space={"batch_size": 512})
    whole, stages = call(None), {}
    for count, (run, number) in enumerate(epochs, 1):
        if number == 2 and not run.spec.plain:
            stages.setdefault((run.spec.fold.val.tobytes(), run.spec.distillation_set is None, count // 40), count)
    assert {distils for _, distils, _ in stages} == {True, False} and len(stages) >= 5
    total, done = len(epochs), 0
    for count in stages.values():
        kill_during(partial(call, tmp_path), at(count - done))
        done = count - 1
    epochs.clear()
    assert_same(call(tmp_path), whole)
    assert len(epochs) == total - done
    assert not list(tmp_path.glob("*.checkpoints"))


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_baseline_carries_on_with_its_optimiser_and_schedule(kind, epochs, tmp_path, request):
    storage = f"sqlite:///{tmp_path}/runs.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    training = autoreg.Training(
        optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        scheduler=partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 4]),
        max_epochs=5,
        batch_size=128,
    )
    call = partial(tune, trainings=3, training=training, study_name=f"{tmp_path.name}{os.getpid()}")
    whole, total = call(None), len(epochs)
    kill_during(partial(call, storage), at(4))
    assert len(saved(tmp_path)) == 1
    epochs.clear()
    assert_same(call(storage), whole)
    assert len(epochs) == total - 3 and not saved(tmp_path)


def test_an_estimator_with_the_users_own_function_carries_on(epochs, tmp_path):
    model = make_pipeline(FunctionTransformer(lambda x: 2 * x), HistGradientBoostingClassifier(max_iter=5))
    space = {"histgradientboostingclassifier__max_iter": 6}
    call = partial(autoreg.tune, model, (X, Y), space=space, n_trials=2, n_jobs=1, progress=False)
    whole, total = call(), len(epochs)
    kill_during(partial(call, storage=tmp_path), at(total - 1))
    epochs.clear()
    assert_same(call(storage=tmp_path), whole)
    assert len(epochs) == 2


def test_a_call_with_a_timeout_goes_on_with_its_refit_in_the_time_that_was_left(epochs, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "TEACHERS", 1)
    call = partial(tune, tmp_path, n_trials=2, timeout=200)
    kill_during(call, in_refit)
    resume, shortened = Search._resume, []

    def noting(search):
        deadline = search.deadline
        resume(search)
        shortened.append(search.deadline < deadline)

    monkeypatch.setattr(Search, "_resume", noting)
    assert call().record.refitted and shortened == [True]
    assert epochs[0].number == 3 and len({run for run, _ in epochs}) == 1


def test_a_worker_saves_the_run_that_it_trains(tmp_path):
    context = set_up(network(), (X, Y), Options(storage=tmp_path, n_jobs=2))
    with study_of(context) as study, files.checkpointed(context, study.opened):
        context.checkpoints.saver.seconds = 0.0
        with context.workers():
            while context.executor.n_workers < 2:
                assert not context.executor.trouble
                time.sleep(0.05)
            here, there = context.baseline(), context.baseline(repeat=1)

            def wait_for_the_worker():
                while not there.epochs:
                    time.sleep(0.05)

            context.train([TrainRequest(here, 1), TrainRequest(there, 1)], wait_for_the_worker)
    progress = files.read_checkpoint(next(tmp_path.rglob(there.checkpoint)))
    assert progress["val_loss"] == there.val_loss and torch.equal(progress["state"].vectors, there.state.vectors)


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[content.index(b"train_loss") + 17] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_byte, lambda file: file.unlink()])
def test_damaged_or_missing_checkpoints_only_cost_time(harm, epochs, tmp_path):
    whole, total = tune(None, n_trials=3), len(epochs)
    kill_during(partial(tune, tmp_path, n_trials=3), in_refit)
    assert saved(tmp_path)
    for file in saved(tmp_path):
        harm(file)
    epochs.clear()
    assert_same(tune(tmp_path, n_trials=3), whole)
    assert len(epochs) == total


def frozen(seed):
    model = network()
    nn.init.normal_(model[0].bias.requires_grad_(False), std=0.1, generator=torch.Generator().manual_seed(seed))
    return model


@pytest.mark.parametrize("change", [{"seed": 1}, {"data": (X + 1, Y)}, {"model": frozen(1)}])
def test_another_trainings_checkpoints_are_not_used_and_are_deleted(change, epochs, tmp_path):
    call = partial(tune, tmp_path, model=frozen(0), n_trials=1)
    kill_during(call, at(4))
    assert saved(tmp_path)
    call(**change)
    assert epochs[0].number == 1 and not saved(tmp_path)


def test_a_checkpoint_under_anothers_name_is_not_used(epochs, tmp_path):
    whole = tune(None, n_trials=3)
    kill_during(partial(tune, tmp_path, n_trials=3), in_refit)
    first, *others = saved(tmp_path)
    for other in others:
        shutil.copy(first, other)
    assert_same(tune(tmp_path, n_trials=3), whole)


def test_a_full_disk_loses_only_the_checkpoints(epochs, tmp_path, monkeypatch, caplog):
    def fill(self):
        def write(file):
            file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return {"npz": write}

    monkeypatch.setattr(files._Packer, "writers", fill)
    assert_same(tune(tmp_path, n_trials=2), tune(None, n_trials=2))
    assert caplog.text.count("No space left") == 1 and not list(tmp_path.glob("*.checkpoints"))


def test_saves_take_a_fiftieth_of_the_time_but_come_once_a_minute(tmp_path):
    def is_due(unsaved, saving, epoch=1.0):
        saver = checkpoints.Saver(tmp_path, files.write_checkpoint, 0, saving, began=0, deadline=np.inf)
        return saver.is_due([Run(None, unsaved_seconds=unsaved)], epoch)

    assert is_due(5.1, saving=0.1) and not is_due(4.9, saving=0.1)
    assert is_due(59, saving=10) and not is_due(50, saving=10) and is_due(40, saving=10, epoch=40)
