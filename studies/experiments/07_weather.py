"""Tomorrow's mean temperature from the five days before: a published comparison of regularisers, run again.

First with its own set-up, then in time order with cross-validation, intervals and baselines, and last with `tune`.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import autoreg
from studies import kit

DAYS = 5
TEN_DAYS = pd.date_range("2018-03-01", "2018-03-10")
PUBLISHED = {"none": 3.45, "l1": 3.87, "mean": 4.18, "batch_norm": 4.29, "sum": 4.67, "autoencoder": 11.14}
"""The RMSE in °C of the publication's own predictions for those days in Seoul."""
OVER_DAYS = {
    "sum": lambda x: x.reshape(len(x), DAYS, -1).sum(1),
    "mean": lambda x: x.reshape(len(x), DAYS, -1).mean(1),
}


class ProximalAdagrad(torch.optim.Adagrad):
    """Adagrad, then a soft threshold (Duchi and Singer, 2009). Here `weight_decay` is the strength of that L1 step."""

    def __init__(self, parameters, lr, weight_decay=0.0):
        super().__init__(parameters, lr, weight_decay=weight_decay, initial_accumulator_value=0.1)

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            for weight in group["params"]:
                rate = group["lr"] * self.state[weight]["sum"].addcmul_(weight.grad, weight.grad).rsqrt()
                weight.addcmul_(rate, weight.grad, value=-1)
                if group["weight_decay"]:
                    weight.copy_(weight.sign() * (weight.abs() - rate * group["weight_decay"]).clamp_(min=0))


def network(n_features):
    return nn.Sequential(nn.Linear(n_features, 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Linear(50, 1))


def windows(path):
    """Inputs with yesterday's measures first, targets and dates. An empty cell takes the last known value."""
    days = pd.read_csv(path, index_col="date", parse_dates=True).asfreq("D")
    x = pd.concat([days.ffill().shift(back) for back in range(1, DAYS + 1)], axis=1)
    known = x.notna().all(axis=1) & days.temp_mean.notna()
    return x[known].to_numpy(np.float32), days.temp_mean[known].to_numpy(), days.index[known]


def rmse(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def baselines(x, y, train, test):
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.geomspace(0.01, 100, 9))).fit(x[train], y[train])
    return {"ridge": ridge.predict(x[test]), "same as yesterday": x[test, 0]}


def as_published(x, y, dates, compare, epochs):
    """Raw inputs, and a random 80/10/10 split whose test rows include the ten days."""
    ten, order = dates.isin(TEN_DAYS), np.random.default_rng(0).permutation(len(y))
    test, val, train = np.split(order[np.argsort(~ten[order], kind="stable")], [len(y) // 10, len(y) // 5])
    found = compare(
        autoreg.Data(*((x[rows], y[rows]) for rows in (train, val, test))),
        treatments=OVER_DAYS | {"l1": {"weight_decay": 1e-3}},
        training=autoreg.Training(ProximalAdagrad, lr=1e-4, batch_size=100, max_epochs=epochs, patience=None),
    )
    table = found.table.set_index("regularizer")[["score", "low", "high", "verdict", "seconds"]]
    if ten.any():
        table["ten days"] = pd.Series(
            {k: rmse((said[0] - y[test])[ten[test]]) for k, said in found.predictions.items()}
        )
        table["published"] = pd.Series(PUBLISHED)
    return table


def in_time_order(x, y, compare):
    """Each of the last three tenths is predicted from the days before it, with standardised inputs and AdamW."""
    tenths, errors, seconds = np.array_split(np.arange(len(y)), 10), [], []
    for fold in (7, 8, 9):
        train, val, test = np.concatenate(tenths[: fold - 1]), tenths[fold - 1], tenths[fold]
        scaled = StandardScaler().fit(x[train]).transform(x)
        found = compare(
            autoreg.Data(*((scaled[rows], y[rows]) for rows in (train, val, test))),
            treatments=OVER_DAYS,
            training=autoreg.Training(lr=3e-3, batch_size=100),
            seed=fold,
        )
        said = {name: each[0] for name, each in found.predictions.items()} | baselines(x, y, np.r_[train, val], test)
        errors.append(pd.DataFrame(said).sub(y[test], axis=0))
        seconds.append(found.table.set_index("regularizer").seconds)
    return paired(pd.concat(errors), "none").assign(seconds=sum(seconds) / len(seconds))


def paired(errors, reference):
    """RMSE, and a 95% interval for the gain over `reference` from resampling 12 stretches of consecutive days."""
    squares = (errors**2).groupby(np.arange(len(errors)) * 12 // len(errors)).mean()

    def gain(theirs, ours, axis):
        return np.sqrt(theirs.mean(axis)) - np.sqrt(ours.mean(axis))

    rows = {}
    for name in errors:
        interval = stats.bootstrap((squares[reference], squares[name]), gain, paired=True, method="percentile", rng=0)
        rows[name] = (rmse(errors[name]), rmse(errors[reference]) - rmse(errors[name]), *interval.confidence_interval)
    return pd.DataFrame(rows, ["RMSE", f"gain over {reference}", "low", "high"]).T.sort_values("RMSE")


def tuned(x, y, test, n_jobs):
    """The errors on `test` of `tune` and of the baselines, which all see only earlier days."""
    train = np.arange(test[0])
    scaled = StandardScaler().fit(x[train]).transform(x)
    result = autoreg.tune("mlp", autoreg.Data((scaled[train], y[train]), time=train), n_trials=32, n_jobs=n_jobs)
    said = {"tune": result.predict(scaled[test])} | baselines(x, y, train, test)
    return pd.DataFrame(said).sub(y[test], axis=0)


def main():
    parser = kit.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=100, help="for the published set-up")
    arguments, parts = parser.parse_args(), []
    compare = partial(
        autoreg.compare_regularizers,
        network,
        regularizers=["l1", "batch_norm", "autoencoder"],
        pairs=False,
        seeds=1,
        n_jobs=arguments.n_jobs,
    )
    for city in ("seoul", "de_bilt"):
        x, y, dates = windows(arguments.data / "weather" / f"{city}.csv.gz")
        parts += [f"{city}: the published set-up, RMSE in °C.", as_published(x, y, dates, compare, arguments.epochs)]
        parts += [f"{city}: three folds in time order.", in_time_order(x, y, compare)]
        last = np.arange(len(y) - len(y) // 10, len(y))
        parts += [f"{city}: tune, on the last tenth.", paired(tuned(x, y, last, arguments.n_jobs), "ridge")]
        if len(ten := np.flatnonzero(dates.isin(TEN_DAYS))):
            scores = tuned(x, y, ten, arguments.n_jobs).apply(rmse).to_frame("RMSE")
            parts += [f"{city}: tune, on 1 to 10 March 2018.", scores]
    kit.write_page(arguments.out / "07_weather.html", "Tomorrow's temperature", *parts)


if __name__ == "__main__":
    main()
