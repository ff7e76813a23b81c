"""autoreg beside the Optuna study that an engineer writes by hand, on your CSV files or scikit-learn's bundled sets.

    python studies/benchmarks/against_optuna.py
    python studies/benchmarks/against_optuna.py churn.csv prices.csv --target y --regression prices --speedups 1 10 25

The hand-written study has 40 TPE trials over the learning rate, weight decay, width and dropout, a median pruner and
early stopping, in one process for each core. At speed-up k, `tune` gets 1/k of the time that the study took. Figures
are the loss on unseen rows (log loss or squared error) over the study's, so below 1 is better.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import joblib
import numpy as np
import optuna
import pandas as pd
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from sklearn import datasets
from torch.nn import functional as F

import autoreg
from studies import kit

MOST_ROWS = 3000


def as_tensors(table: pd.DataFrame, target: str, regression: bool) -> tuple[torch.Tensor, torch.Tensor]:
    numbers = pd.get_dummies(table.drop(columns=target), dtype=float)
    x = ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy(np.float32)
    y = table[target]
    return torch.tensor(x), torch.tensor(((y - y.mean()) / y.std()).to_numpy("f") if regression else pd.factorize(y)[0])


def network(x: torch.Tensor, y: torch.Tensor, width: int = 128, rate: float = 0.3) -> torch.nn.Module:
    return kit.mlp(x.shape[1], 1 if y.is_floating_point() else int(y.max()) + 1, width, rate)


def loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.mse_loss(output[:, 0], y) if y.is_floating_point() else F.cross_entropy(output, y)


def run_trials(x: torch.Tensor, y: torch.Tensor, rows: int, journal: str, seed: int, trials: int, epochs: int) -> list:
    """One process's share of the study: the (validation loss, model) of each trial that was not pruned."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    cut, kept = int(0.8 * rows), []

    def objective(trial: optuna.Trial) -> float:
        model = network(x, y, 64 << trial.suggest_int("size", 0, 2), trial.suggest_float("dropout", 0, 0.5))
        lr, decay = trial.suggest_float("lr", 3e-4, 2e-2, log=True), trial.suggest_float("decay", 1e-4, 1, log=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
        curve, best = [], model
        while len(curve) < epochs and (not curve or len(curve) - np.argmin(curve) <= 10):
            for batch in torch.randperm(cut).split(64):
                optimizer.zero_grad()
                loss(model.train()(x[batch]), y[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                curve.append(float(loss(model.eval()(x[cut:rows]), y[cut:rows])))
            best = copy.deepcopy(model) if curve[-1] == min(curve) else best
            trial.report(curve[-1], len(curve))
            if trial.should_prune():
                raise optuna.TrialPruned
        kept.append((min(curve), best))
        return min(curve)

    study = optuna.create_study(
        study_name="by hand",
        storage=JournalStorage(JournalFileBackend(journal)),
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=6),
        load_if_exists=True,
    )
    study.optimize(objective, callbacks=[optuna.study.MaxTrialsCallback(trials, states=None)])
    return kept


def by_hand(
    x: torch.Tensor, y: torch.Tensor, rows: int, seed: int = 0, trials: int = 40, epochs: int = 100
) -> torch.nn.Module:
    """The study's best model, from the first `rows` rows."""
    cores = min(4, joblib.cpu_count())
    with tempfile.TemporaryDirectory() as folder:
        share = joblib.delayed(run_trials)
        found = joblib.Parallel(cores)(
            share(x, y, rows, f"{folder}/log", seed * cores + i, trials, epochs) for i in range(cores)
        )
    return min((pair for pairs in found for pair in pairs), key=lambda pair: pair[0])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--target", default="target")
    parser.add_argument("--regression", nargs="*", default=["diabetes"], help="names of the files with a quantity")
    parser.add_argument("--speedups", type=float, nargs="+", default=[1, 10, 25])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    tables = {path.name.split(".")[0]: pd.read_csv(path) for path in args.files} or {
        name: getattr(datasets, f"load_{name}")(as_frame=True).frame for name in ("digits", "breast_cancer", "diabetes")
    }
    ratios: dict[float, list[float]] = {speedup: [] for speedup in args.speedups}
    for seed in range(args.seeds):
        for name, table in tables.items():
            shuffled = table.drop_duplicates().sample(frac=1, random_state=seed)
            x, y = as_tensors(shuffled, args.target, name in args.regression)
            rows = min(MOST_ROWS, int(0.7 * len(y)))
            if not any(ratios.values()):  # both sides start their workers before anything is timed
                by_hand(x, y, rows, trials=4, epochs=1)
                autoreg.tune(network(x, y), (x[:rows], y[:rows]), timeout=4, progress=False)
            started = time.perf_counter()
            theirs = by_hand(x, y, rows, seed)
            seconds = time.perf_counter() - started
            for speedup, found in ratios.items():
                options = {"timeout": seconds / speedup, "seed": seed, "progress": False}
                ours = autoreg.tune(network(x, y), (x[:rows], y[:rows]), **options).model
                with torch.no_grad():
                    found.append(float(loss(ours(x[rows:]), y[rows:]) / loss(theirs(x[rows:]), y[rows:])))
            cells = "  ".join(f"{speedup:g}x {found[-1]:.3f}" for speedup, found in ratios.items())
            print(f"{name:20} seed {seed}  study {seconds:5.1f} s  {cells}", flush=True)
    print(
        "geometric mean:", "  ".join(f"{speedup:g}x {geometric_mean(found):.3f}" for speedup, found in ratios.items())
    )


if __name__ == "__main__":
    main()
