"""Judge `autoreg.extrapolate` on curves that it was not fitted on: other metrics, other models, other scales.

    python studies/forecaster/check_extrapolator.py --tables a.csv b.csv --regression b --scaling google_scaling.csv.gz

A table has its label in `target`. The scaling file has curve_id, n_train, error and fit_split (1: shown, 0: hidden).
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from sklearn import ensemble, linear_model, neural_network
from sklearn.base import clone, is_classifier
from sklearn.preprocessing import StandardScaler

import autoreg

# Each model as a classifier and as a regressor.
MODELS = {
    "linear": (linear_model.LogisticRegression(max_iter=300), linear_model.Ridge()),
    "forest": (
        ensemble.RandomForestClassifier(30, min_samples_leaf=2),
        ensemble.RandomForestRegressor(30, min_samples_leaf=2, max_features=0.4),
    ),
    "network": (
        neural_network.MLPClassifier((64, 64), batch_size=64, learning_rate_init=2e-3),
        neural_network.MLPRegressor(hidden_layer_sizes=(64, 64), batch_size=64, learning_rate_init=2e-3),
    ),
}


def power_law(sizes, errors, n):
    """The usual fit, floor + scale * n ** -rate by least squares, evaluated at `n`."""
    rates = np.geomspace(0.02, 2, 60)
    fits = [nnls(np.c_[np.ones(len(sizes)), (sizes / sizes.max()) ** -rate], errors) for rate in rates]
    best = np.argmin([misfit for _, misfit in fits])
    floor, scale = fits[best][0]
    return floor + scale * (n / sizes.max()) ** -rates[best]


def marks(curve, n, truth):
    """The misses of the curve, of a power law and of assuming no change, at one size."""
    guess = curve.predict(n)
    return {
        "miss": abs(guess.value - truth),
        "power_law": abs(power_law(curve.sizes, curve.errors, n) - truth),
        "no_change": abs(curve.errors[curve.sizes == curve.sizes.max()].mean() - truth),
        "covered": guess.low <= truth <= guess.high,
    }


def errors_of(model, x, y):
    if not is_classifier(model):
        return {"rmse": np.sqrt(np.mean((model.predict(x) - y) ** 2))}
    chances, right = model.predict_proba(x), y[:, None] == model.classes_
    given = (chances * right).sum(axis=1)
    return {"log_loss": -np.log(given.clip(1e-4)).mean(), "error": np.mean(model.predict(x) != y)}


def train(model, x, y, stopping):
    """Fit a model; a network stops after ten epochs with no gain on the `stopping` rows, and keeps its best weights."""
    if not hasattr(model, "hidden_layer_sizes"):
        return model.fit(x, y)
    model.set_params(batch_size=min(model.batch_size, len(y)))
    options = {"classes": np.union1d(y, stopping[1])} if is_classifier(model) else {}
    best, lowest, best_epoch = model, np.inf, 0
    for epoch in range(300):
        loss, *_ = errors_of(model.partial_fit(x, y, **options), *stopping).values()
        if loss < lowest:
            best, lowest, best_epoch = copy.deepcopy(model), loss, epoch
        if epoch - best_epoch >= 10:
            break
    return best


def measure(path: Path, regression: bool, seed: int) -> Iterator[dict]:
    """Two runs at each of five sizes up to a quarter of the rows, and three on all of them."""
    frame = pd.read_csv(path).drop_duplicates().sample(frac=1, random_state=seed)
    target = frame.pop("target")
    x = np.nan_to_num(StandardScaler().fit_transform(pd.get_dummies(frame).dropna(axis=1, how="all")))
    y = ((target - target.mean()) / target.std()).to_numpy() if regression else pd.factorize(target)[0]
    n = min(3000, int(0.6 * len(y)))
    stop = n + min(400, len(y) // 10)
    stopping, unseen = (x[n:stop], y[n:stop]), (x[stop : stop + 2000], y[stop : stop + 2000])
    for name, pair in MODELS.items():
        for run in range(3):
            order = np.random.default_rng([seed, run]).permutation(n)
            for size in [*np.geomspace(max(n / 64, 32), n / 4, 5).astype(int)[: 5 * (run < 2)], n]:
                rows = order[:size]
                model = train(clone(pair[regression]).set_params(random_state=run), x[rows], y[rows], stopping)
                train_errors = errors_of(model, x[rows], y[rows])
                for metric, error in errors_of(model, *unseen).items():
                    about = {"table": path.name, "seed": seed, "model": name, "metric": metric}
                    yield about | {"size": size, "error": error, "train_error": train_errors[metric]}


def score_tables(runs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (_, _, model, metric), each in runs.groupby(["table", "seed", "model", "metric"]):
        n = each["size"].max()
        seen, truth = each[each["size"] < n], each.error[each["size"] == n].mean()
        curve = autoreg.extrapolate(seen["size"], seen.error, seen.train_error)
        rows.append({"model": model, "metric": metric} | marks(curve, n, truth))
    table = pd.DataFrame(rows)
    both = pd.concat([table, table.assign(model="all")]).groupby(["model", "metric"])
    return both.mean().assign(ratio=lambda means: means.miss / means.no_change, curves=both.size())


def score_scaling(path: Path) -> pd.DataFrame:
    rows = []
    for _, each in pd.read_csv(path).groupby("curve_id"):
        last = each.loc[each.n_train.idxmax()]
        cuts = {"published split": each.fit_split == 1, "an eighth": each.n_train <= last.n_train / 8}
        for shown, seen in cuts.items():
            curve = autoreg.extrapolate(each.n_train[seen], each.error[seen])
            rows.append({"shown": shown} | marks(curve, last.n_train, last.error))
    return pd.DataFrame(rows).groupby("shown").agg(["mean", "median"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", nargs="*", type=Path, default=[])
    parser.add_argument("--regression", nargs="*", default=[], help="the tables, by name, whose target is a quantity")
    parser.add_argument("--seeds", type=int, default=2, help="splits of each table")
    parser.add_argument("--scaling", type=Path)
    args = parser.parse_args()
    if args.scaling:
        print(score_scaling(args.scaling).round(4).to_string())
    if args.tables:
        runs = [
            run
            for path in args.tables
            for seed in range(args.seeds)
            for run in measure(path, path.name.split(".")[0] in args.regression, seed)
        ]
        print(score_tables(pd.DataFrame(runs)).round(3).to_string())


if __name__ == "__main__":
    main()
