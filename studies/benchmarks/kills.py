"""Kill a search again and again with SIGKILL, and check that no finished trial is lost. Needs Linux.

    python studies/benchmarks/kills.py runs sqlite:///runs.db postgresql://user:password@localhost/db --kills 50

Each job is forked after the imports, so "under way" is the time from there to its first new trial.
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storages", nargs="+")
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    random.seed(0)
    job(None, "imports", 2)
    for each in args.storages:
        survive(each, args.kills)
