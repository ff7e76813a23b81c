"""`tune("mlp")` against pytabkit's RealMLP with its tuned defaults (Holzmüller et al., 2024), at equal time.

    python studies/benchmarks/against_realmlp.py FOLDER --regression abalone bike_sharing california_housing

FOLDER holds CSV files whose label is in the column `target`. Each side gets one core and the same rows. RealMLP runs
first, and its CPU time becomes autoreg's `timeout`, so a busy machine can only harm autoreg. The loss is log loss or
RMSE on rows that neither saw. For classes, RealMLP gets the two settings that its authors advise for log loss.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import log_loss, root_mean_squared_error

import autoreg
from studies import kit


def parts(path: Path, rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    train, test = kit.train_and_test(path, rows, seed)
    if pd.api.types.is_string_dtype(train["target"]):  # no model can be scored on a class that it never saw
        test = test[test["target"].isin(train["target"])]
    return train, test


def loss_of(model, x: pd.DataFrame, y: pd.Series, classes: np.ndarray | None) -> float:
    if classes is None:
        return root_mean_squared_error(y, model.predict(x))
    return log_loss(y, model.predict_proba(x), labels=classes)


def realmlp(train: pd.DataFrame, test: pd.DataFrame, regression: bool, seed: int) -> dict[str, float]:
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    features = train.drop(columns="target").dropna(axis=1, how="all")
    medians = features.median(numeric_only=True)  # RealMLP takes no empty cells among numbers
    words = dict.fromkeys(features.columns.difference(medians.index), "category")

    def filled(table: pd.DataFrame) -> pd.DataFrame:
        return table[features.columns].fillna(medians).astype(words)

    settings = {"device": "cpu", "n_threads": 1, "random_state": seed}
    if regression:
        model = RealMLP_TD_Regressor(**settings)
    else:
        model = RealMLP_TD_Classifier(**settings, val_metric_name="cross_entropy", use_ls=False)
    started = time.process_time()
    model.fit(filled(train), train["target"].to_numpy(float if regression else None))
    seconds = time.process_time() - started
    loss = loss_of(model, filled(test), test["target"], None if regression else model.classes_)
    return {"loss": loss, "seconds": seconds}


def ours(train: pd.DataFrame, test: pd.DataFrame, regression: bool, seed: int, timeout: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(path := Path(folder) / "train.csv", index=False)
        data = autoreg.Data(path, target="target", task="regression" if regression else "classification")
        started = time.process_time()
        result = autoreg.tune("mlp", data, timeout=timeout, n_jobs=1, device="cpu", seed=seed, progress=False)
        seconds = time.process_time() - started
    return {"loss": loss_of(result, test, test["target"], result.classes), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--regression", nargs="*", default=[], help="the tables whose target is a quantity")
    parser.add_argument("--only", nargs="*", help="the tables to run; by default all")
    parser.add_argument("--rows", type=int, default=3000, help="the most training rows from a table")
    parser.add_argument("--share", type=float, default=1.0, help="of RealMLP's time that autoreg gets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps RealMLP's results between runs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cache = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    ratios = []
    print(f"{'table':20}{'RealMLP':>11}{'CPU s':>7}{'autoreg':>11}{'CPU s':>7}{'ratio':>7}")
    for path in sorted(args.folder.glob("*.csv*")):
        name = path.name.partition(".")[0]
        if args.only and name not in args.only:
            continue
        task = (*parts(path, args.rows, args.seed), name in args.regression, args.seed)
        if (key := f"{name}/{args.rows}/{args.seed}") not in cache:
            cache[key] = realmlp(*task)
            if args.cache:
                args.cache.write_text(json.dumps(cache))
        peer = cache[key]
        tuned = ours(*task, timeout=args.share * peer["seconds"])
        ratios.append(tuned["loss"] / peer["loss"])
        both = "".join(f"{side['loss']:11.5g}{side['seconds']:7.1f}" for side in (peer, tuned))
        print(f"{name:20}{both}{ratios[-1]:7.3f}", flush=True)
    wins = sum(ratio < 1 for ratio in ratios)
    print(f"Geometric mean of the ratios: {np.exp(np.log(ratios).mean()):.3f}; lower on {wins} of {len(ratios)}.")


if __name__ == "__main__":
    main()
