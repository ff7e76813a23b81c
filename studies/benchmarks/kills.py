"""Kill a search again and again with SIGKILL, and check that no finished trial is lost. Needs Linux.

    python studies/benchmarks/kills.py runs sqlite:///runs.db postgresql://user:password@localhost/db --kills 50

Each job is forked after the imports, so "under way" is the time from there to its first new trial.

Then three longer calls are each timed without storage, with it, and as a call that follows a kill at 60% of its time.
"""

import argparse
import multiprocessing
import os
import random
import time

import numpy as np
import optuna
import torch

import autoreg
from autoreg.storage.locations import open_storage, redact

X = np.random.default_rng(0).normal(size=(600, 6)).astype("f")


def job(storage: str | None, name: str, n_trials: int) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    options = {"training": autoreg.Training(max_epochs=4), "n_jobs": 1, "progress": False}
    autoreg.tune(model, (X, X[:, 0] * X[:, 1] > 0), storage=storage, study_name=name, n_trials=n_trials, **options)


def survive(storage: str, kills: int) -> None:
    name, reader, known, waits = f"kills-{os.getpid()}", open_storage(storage), {}, []
    job(storage, name, 2)
    study = optuna.load_study(study_name=name, storage=reader)
    for _ in range(kills):
        count, started = reader.get_n_trials(study._study_id), time.monotonic()
        (process := multiprocessing.get_context("fork").Process(target=job, args=(storage, name, 10**6))).start()
        if random.random() < 0.7:  # the others die while opening the study, or soon after
            while reader.get_n_trials(study._study_id) == count:
                assert process.is_alive(), "the job failed"
                time.sleep(0.05)
            waits.append(time.monotonic() - started)
        time.sleep(random.uniform(0, 1.2))
        seen = study.get_trials(deepcopy=False)
        process.kill()
        process.join()
        known |= {trial.number: (trial.state, trial.value, trial.params) for trial in seen if trial.state.is_finished()}
    job(storage, name, len(study.trials) + 2)
    trials = optuna.load_study(study_name=name, storage=open_storage(storage)).trials
    lost = sum((trials[n].state, trials[n].value, trials[n].params) != was for n, was in known.items())
    done = [repr(trial.params) for trial in trials if trial.state.name in ("COMPLETE", "PRUNED")]
    print(
        f"{redact(storage)}: {kills} kills, {len(done)} trials done, {lost} lost, "
        f"{len(done) - len(set(done))} repeated, "
        f"{sum(not trial.state.is_finished() for trial in trials)} unfinished; under way within {max(waits):.2f} s"
    )


def costly_job(storage: str | None, name: str, budget: dict) -> autoreg.Result:
    x = np.random.default_rng(0).normal(size=(12_000, 32)).astype("f")
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()
    model, options = torch.nn.Sequential(*layers, torch.nn.Linear(256, 2)), {"progress": False} | budget
    return autoreg.tune(model, (x, x[:, 0] * x[:, 1] > x[:, 2]), storage=storage, study_name=name, **options)


BUDGETS = {
    "one run": {"n_trials": 1, "n_jobs": 1, "refit": False, "training": autoreg.Training(max_epochs=80, patience=80)},
    "trainings=5": {"trainings": 5, "n_jobs": 2, "training": autoreg.Training(max_epochs=20, patience=20)},
    "timeout=15": {"timeout": 15, "n_jobs": 2},
}


def resume(storage: str, label: str) -> None:
    def timed(storage: str | None, name: str, kill_at: float | None = None) -> tuple[float, float]:
        """The seconds and the score."""
        forking, name = multiprocessing.get_context("fork"), f"{label}-{name}-{os.getpid()}"
        score, started = forking.Value("d"), time.monotonic()
        process = forking.Process(
            target=lambda: setattr(score, "value", float(costly_job(storage, name, BUDGETS[label]).score))
        )
        process.start()
        process.join(kill_at)
        assert process.exitcode == (None if kill_at else 0), "the job failed, or ended before its kill"
        process.kill()
        process.join()
        return time.monotonic() - started, score.value

    (plain, _), (whole, score) = timed(None, "plain"), timed(storage, "whole")
    killed_at, _ = timed(storage, "killed", 0.6 * whole)
    resumed, again = timed(storage, "killed")
    print(
        f"{redact(storage)}, {label}: {plain:.1f} s without storage and {whole:.1f} s with it; killed at "
        f"{killed_at:.1f} s, it resumed in {resumed:.1f} s and scored {again:.6f}, against {score:.6f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storages", nargs="+")
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    random.seed(0)
    job(None, "imports", 2)
    for each in args.storages:
        if args.kills:
            survive(each, args.kills)
        for budget in BUDGETS:
            resume(each, budget)
