"""Fit the forecaster behind `autoreg.extrapolate` on LCDB's learning curves.

    python studies/forecaster/fit_extrapolator.py CURVES                       remakes autoreg/needs/forecaster.npz
    python studies/forecaster/fit_extrapolator.py CURVES --folds 1 2 3 --out held_out_4.npz

CURVES is a folder with `lcdb_seeds.csv.gz` (curve_id, dataset, n_train, seed, error, train_error: one row per run),
`lcdb_mean.csv.gz` (curve_id, n_train, error: the mean of all runs) and `datasets.csv` (dataset, fold).
LCDB 1.0 is by Mohr, Viering, Loog and van Rijn (2022), under the MIT licence.

It builds a part of the package, so unlike the other studies it imports the package's inner modules.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from autoreg.needs import forecaster
from autoreg.needs.forecaster import AHEAD, LENGTHS, N_OUTPUTS, QUANTILES, Forecaster, decode, describe
from autoreg.needs.trend import Array, Trend

HORIZONS = np.arange(0, AHEAD[-1] + 0.1, 0.5)
MEMBERS, WIDTH, STEPS = 5, 64, 4000
WIDENING = 1.05
"""Quantiles fitted at their face value held the truth only 76% of the time on held-out data sets."""
VIEWS_PER_CURVE = 48
SYNTHETIC_CURVES = 15_000
TYPICAL_ERROR = 0.2


@dataclass(frozen=True)
class Curve:
    """A whole curve. `errors` and `train_errors` are (size, run), NaN where a run is missing."""

    sizes: Array
    errors: Array
    train_errors: Array
    truth: Array
    fold: int = 0


def read_curves(folder: Path) -> Iterator[Curve]:
    folds = pd.read_csv(folder / "datasets.csv").set_index("dataset").fold
    truth = pd.read_csv(folder / "lcdb_mean.csv.gz").set_index(["curve_id", "n_train"]).error.sort_index()
    for name, runs in pd.read_csv(folder / "lcdb_seeds.csv.gz").groupby("curve_id"):
        means = truth[name]
        table = runs.pivot(index="n_train", columns="seed", values=["error", "train_error"]).reindex(means.index)
        arrays = (each.to_numpy(float) for each in (means.index, table["error"], table["train_error"], means))
        yield Curve(*arrays, fold=folds[runs.dataset.iloc[0]])


def synthetic_curve(rng: np.random.Generator) -> Curve:
    """A power law with a floor, often with a slow start and a drifting rate: cleaner and longer than LCDB's."""
    doublings = np.arange(0, 20, 0.5)
    drift = rng.choice([0, 0.06, 0.15]) * rng.normal(size=doublings.size).cumsum()
    excess = 2 ** -(0.5 * np.exp(rng.normal(-0.85, 0.45) + drift)).cumsum()
    floor = excess[10] * np.exp(rng.normal(0, 1.5)) * (rng.random() < 0.85)
    if rng.random() < 0.5:  # near chance at first, then a knee
        ceiling, inverse_temperature = excess[rng.integers(1, 8)], np.exp(rng.uniform(0, 2.3))
        excess = excess / (1 + (excess / ceiling) ** inverse_temperature) ** (1 / inverse_temperature)
        floor = ceiling * rng.beta(1.2, 2.5) / rng.uniform(0.3, 1)
    truth = floor + excess
    train = (floor * rng.choice([1, rng.random(), 0]) - rng.uniform(0, 1) * excess).clip(0)
    noise = np.exp(rng.uniform(np.log(0.001), np.log(0.08))) * 2 ** (-rng.uniform(0, 0.25) * (doublings - 5))
    errors, train_errors = (
        each[:, None] * np.exp(noise[:, None] * rng.normal(size=(doublings.size, 3))) for each in (truth, train)
    )
    return Curve(2 ** (doublings + rng.uniform(4, rng.choice([9, 18]))), errors, train_errors, truth)


def in_other_units(curve: Curve, rng: np.random.Generator) -> Curve:
    """Mimic metrics such as RMSE, which sit on irreducible noise and move less than classification error."""
    floor, power = curve.truth.min() * rng.exponential(1), rng.choice([0.5, 1])
    train_floor = floor * (curve.train_errors / (curve.truth[:, None] + 1e-3)).clip(0, 1)
    return replace(
        curve,
        errors=(curve.errors + floor) ** power,
        train_errors=(curve.train_errors + train_floor) ** power,
        truth=(curve.truth + floor) ** power,
    )


def view(curve: Curve, last: int, rng: np.random.Generator) -> tuple[Array, Array, float, float] | None:
    """What a user might measure up to size number `last`, and what the forecaster should then say.

    Returns the features, the true fall in level at each of `HORIZONS`, the smoother's miss at a size in the measured
    range (the logarithm of a number of standard deviations), and the error at the largest size seen.
    """
    if rng.random() < 0.45:
        seen, runs = np.arange(last + 1), rng.choice([1, 2, 3, 3, 3, 3, 5])
    else:
        count = rng.integers(4, 9) if rng.random() < 0.9 else rng.integers(1, 4)
        seen, runs = np.arange(last, -1, -rng.choice([1, 2, 2, 3]))[:count], rng.integers(1, 4)
    chosen = np.ix_(seen, rng.permutation(curve.errors.shape[1])[:runs])
    errors, train_errors = curve.errors[chosen], curve.train_errors[chosen]
    ran = np.isfinite(errors + train_errors)
    if not errors[ran].any():
        return None
    trend = Trend(np.broadcast_to(curve.sizes[seen, None], errors.shape)[ran], errors[ran])
    features = describe(trend, train_errors[ran] if rng.random() < 0.75 else None)

    inside = rng.uniform(0, trend.back[-1])
    smooth, doubt = trend.at(np.array([0, inside]))
    ahead = np.log2(curve.sizes / trend.largest)
    truth = np.log(curve.truth + trend.offset + 1e-6)
    falls = (smooth[0] - np.interp(HORIZONS, ahead, truth, right=np.nan)).clip(-4, 6)
    miss = np.log(abs(np.interp(-inside, ahead, truth) - smooth[1]) / doubt[1] + 0.01)
    return features, falls, miss, np.exp(smooth[0])


def make_examples(folder: Path, seed: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    rows = []
    for curve in read_curves(folder):
        count = len(curve.sizes)
        for _ in range(VIEWS_PER_CURVE):
            # Half the views end near the top, where the sizes are those that users have.
            last = rng.integers(min(3, count - 2), count - 1) if rng.random() < 0.5 else count - rng.integers(5, 11)
            shown = in_other_units(curve, rng) if rng.random() < 0.15 else curve
            if example := view(shown, max(last, 0), rng):
                rows.append((*example, curve.fold))
    for _ in range(SYNTHETIC_CURVES):
        if example := view(synthetic_curve(rng), rng.integers(5, 20), rng):
            rows.append((*example[:-1], TYPICAL_ERROR, 0))
    columns = zip(*rows, strict=True)
    return dict(zip(("features", "falls", "miss", "error", "fold"), map(np.array, columns), strict=True))


def pinball(residuals: torch.Tensor, quantile: torch.Tensor | float) -> torch.Tensor:
    return torch.maximum(quantile * residuals, (quantile - 1) * residuals)


def fit(examples: dict[str, Array], folds: list[int], *, seed: int) -> Forecaster:
    """Train the members side by side, each on its own batches. Fold 0 holds the synthetic curves."""
    torch.manual_seed(seed)
    used = np.isin(examples["fold"], [0, *folds])
    data = {name: torch.tensor(values[used], dtype=torch.float32) for name, values in examples.items()}
    known, falls = data["falls"].isfinite(), data["falls"].nan_to_num()
    spread = torch.tensor(np.array([np.interp(HORIZONS, AHEAD, unit) for unit in np.eye(len(AHEAD))])).float()
    lengths = torch.tensor(LENGTHS).float()
    quantiles = 0.5 - WIDENING * (torch.tensor(QUANTILES)[:, None] - 0.5)
    # Near horizons have small misses, and would otherwise have no say.
    say = known / torch.tensor(1 + HORIZONS).float()

    sizes = pairwise([data["features"].shape[1], WIDTH, WIDTH, N_OUTPUTS])
    layers = [(torch.randn(MEMBERS, a, b) / (2 * a) ** 0.5, torch.zeros(MEMBERS, 1, b)) for a, b in sizes]
    optimizer = torch.optim.AdamW([p.requires_grad_() for layer in layers for p in layer], weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS, pct_start=0.1)
    for _ in range(STEPS):
        batch = torch.randint(len(falls), (MEMBERS, 256))
        values = data["features"][batch]
        # The real curves come from only a hundred data sets: noise keeps the networks from recognising them.
        values = values + 0.12 * torch.randn_like(values) * (data["fold"][batch] > 0)[..., None]
        for weight, bias in layers[:-1]:
            values = torch.baddbmm(bias, values, weight).relu()
        outputs = torch.baddbmm(layers[-1][1], values, layers[-1][0])
        residuals = falls[batch][..., None, :] - decode(outputs, lengths, torch.exp) @ spread
        losses = (pinball(residuals, quantiles) * say[batch][..., None, :]).sum((-1, -2))
        # The same ratio is a larger miss on a curve with a larger error.
        loss = (losses * (data["error"][batch] / TYPICAL_ERROR).sqrt()).mean()
        loss = loss + 0.05 * pinball(data["miss"][batch] - outputs[..., -1], quantiles[-1] - quantiles[0]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return Forecaster(tuple((weight.detach().numpy(), bias.detach().numpy()) for weight, bias in layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--folds", nargs="+", type=int, default=[1, 2, 3, 4], help="fit on these only")
    parser.add_argument("--out", type=Path, default=forecaster.WEIGHTS_FILE)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    fitted = fit(make_examples(args.curves, args.seed), args.folds, seed=args.seed)
    np.savez_compressed(args.out, *(array.astype(np.float16) for layer in fitted.layers for array in layer))
    print(f"Wrote {args.out} ({args.out.stat().st_size / 1000:.0f} kB), fitted on folds {args.folds}.")


if __name__ == "__main__":
    main()
