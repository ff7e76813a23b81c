"""Tune HistGradientBoosting in a third of the time of a 40-trial RandomizedSearchCV, and compare test losses.

    python studies/benchmarks/against_randomized_search.py tables/*.csv.gz --regression abalone bike_sharing \\
        --cache peer.json

Each table has its target in a column named "target". Both sides read the same CSV file of at most `--rows` rows, use
one core, and are timed in CPU seconds. They are scored on up to 3,000 other rows, by log loss or mean squared error.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from scipy.stats import loguniform, uniform
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, make_scorer, mean_squared_error
from sklearn.model_selection import RandomizedSearchCV
from threadpoolctl import threadpool_limits

import autoreg
from studies import kit

PEER_SPACE = {
    "learning_rate": loguniform(0.02, 0.3),
    "max_leaf_nodes": [4, 8, 16, 31, 64],
    "min_samples_leaf": [5, 10, 20, 50, 100],
    "l2_regularization": loguniform(1e-3, 10),
    "max_features": uniform(0.3, 0.7),
}


def loss(model, predictor, test, classes):
    x, y = test.drop(columns="target"), test["target"]
    if not is_classifier(model):
        return mean_squared_error(y, predictor.predict(x))
    known = y.isin(classes)
    return log_loss(y[known], predictor.predict_proba(x[known]), labels=classes)


def with_categories(frame):
    return frame.astype({name: "category" for name in frame.select_dtypes(exclude="number") if name != "target"})


def run_peer(model, path, test, folds, seed):
    start = time.process_time()
    x = with_categories(pd.read_csv(path))
    y = x.pop("target")
    scoring = "neg_mean_squared_error"
    if is_classifier(model):  # a fold may lack a rare class
        scoring = make_scorer(log_loss, greater_is_better=False, response_method="predict_proba", labels=np.unique(y))
    search = RandomizedSearchCV(model, PEER_SPACE, n_iter=40, cv=folds, scoring=scoring, random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        search.fit(x, y)
    seconds = time.process_time() - start
    return {"seconds": seconds, "loss": loss(model, search, with_categories(test), np.unique(y))}


def run_autoreg(model, path, test, timeout, seed):
    start = time.process_time()
    # On the CPU's clock, other work on the machine takes nothing from the timeout.
    with mock.patch("time.monotonic", time.process_time):
        data = autoreg.Data(path, target="target")
        result = autoreg.tune(model, data, timeout=timeout, n_jobs=1, seed=seed, progress=False)
    return {"seconds": time.process_time() - start, "loss": loss(model, result, test, result.classes)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--regression", nargs="*", default=[], help="names of the tables whose target is a quantity")
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--folds", type=int, default=3, help="of the peer's cross-validation")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the peer's time that autoreg gets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the peer's results between runs")
    args = parser.parse_args()
    cache = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    ratios = []
    print(f"{'table':20}{'peer s':>8}{'ours s':>8}{'peer loss':>12}{'our loss':>12}{'ratio':>7}")
    for table in args.tables:
        name = table.name.split(".")[0]
        kind = HistGradientBoostingRegressor if name in args.regression else HistGradientBoostingClassifier
        model, (train, test) = kind(random_state=args.seed), kit.train_and_test(table, args.rows, args.seed)
        key = f"{name} {args.rows} {args.folds} {args.seed}"
        with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
            train.to_csv(path := Path(folder) / "train.csv", index=False)
            if key not in cache:
                cache[key] = run_peer(model, path, test, args.folds, args.seed)
                if args.cache:
                    args.cache.write_text(json.dumps(cache, indent=1))
            peer = cache[key]
            ours = run_autoreg(model, path, test, args.share * peer["seconds"], args.seed)
        ratios.append((ours["seconds"] / peer["seconds"], ours["loss"] / peer["loss"]))
        times, losses = f"{peer['seconds']:8.1f}{ours['seconds']:8.1f}", f"{peer['loss']:12.4g}{ours['loss']:12.4g}"
        print(f"{name:20}{times}{losses}{ratios[-1][1]:7.3f}", flush=True)
    seconds, losses = np.exp(np.log(ratios).mean(0))
    print(f"Geometric means, autoreg over the peer: time {seconds:.2f}, loss {losses:.3f}")


if __name__ == "__main__":
    main()
