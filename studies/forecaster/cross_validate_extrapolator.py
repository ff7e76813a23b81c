"""Judge the extrapolator on LCDB: fit a forecaster on three folds of data sets, and try it on the fourth.

python studies/forecaster/cross_validate_extrapolator.py CURVES        (the folder that fit_extrapolator.py takes)
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from check_extrapolator import marks
from fit_extrapolator import Curve, fit, make_examples, read_curves

from autoreg.needs.extrapolation import LearningCurve
from autoreg.needs.forecaster import Forecaster

FOLDS = (1, 2, 3, 4)


def show(curve: Curve, seen: np.ndarray, runs: int, forecaster: Forecaster) -> LearningCurve:
    errors, train_errors = curve.errors[seen, :runs], curve.train_errors[seen, :runs]
    ran = np.isfinite(errors + train_errors)
    sizes = np.broadcast_to(curve.sizes[seen, None], errors.shape)
    return LearningCurve(sizes[ran], errors[ran], train_errors[ran], None, forecaster)


def from_an_eighth(curve: Curve, forecaster: Forecaster) -> dict:
    """Three runs at every size up to an eighth of the rows; then a forecast, a goal that was met and a hopeless one."""
    largest, final = curve.sizes[-1], curve.truth[-1]
    half, quarter, eighth = (curve.truth[curve.sizes <= largest / k] for k in (2, 4, 8))
    fitted = show(curve, np.arange(len(eighth)), 3, forecaster)
    row = {"fold": curve.fold} | marks(fitted, largest, final)
    if half[-1] <= eighth.min() - 0.01:
        answer, needed = fitted.rows_for(half[-1]), curve.sizes[np.argmax(curve.truth <= half[-1])]
        row["wrongly_unlikely"] = answer.verdict == "unlikely"
        row["rows_within_2x"] = bool(answer.rows and 0.5 <= answer.rows.value / needed <= 2)
        if answer.rows:
            row["rows_covered"] = answer.rows.low <= needed <= answer.rows.high
    if final > 0.05 and quarter[-1] - final < 0.005:
        row["rightly_unlikely"] = fitted.rows_for(final / 2).verdict == "unlikely"
    return row


def from_a_few_runs(curve: Curve, forecaster: Forecaster, rng: np.random.Generator) -> list[dict]:
    """Four to eight sizes a doubling apart, one to three runs of each; then forecasts near and far."""
    last = rng.integers(6, len(curve.sizes) - 2) if len(curve.sizes) > 8 else len(curve.sizes) - 1
    seen = np.arange(last, -1, -2)[: rng.integers(4, 9)]
    if np.isnan(curve.errors[seen, 0]).any():
        return []
    fitted = show(curve, seen, rng.integers(1, 4), forecaster)
    return [
        {"multiple": multiple} | marks(fitted, n, np.interp(np.log(n), np.log(curve.sizes), curve.truth))
        for multiple in (1 / 6, 1 / 2, 1, 2, 4, 10, 30, 100)
        if (n := multiple * curve.sizes[last]) <= curve.sizes[-1]
    ]


def report(curves: list[Curve], forecasters: dict[int, Forecaster]) -> None:
    table = pd.DataFrame([from_an_eighth(curve, forecasters[curve.fold]) for curve in curves], dtype=float)
    by_fold = pd.concat([table, table.assign(fold="all")]).groupby("fold", sort=False)
    medians = by_fold[["miss", "power_law", "no_change"]].median().add_prefix("median_")
    print(by_fold.mean().join(medians).assign(curves=by_fold.size()).T.round(4).to_string())

    rng = np.random.default_rng(0)
    rows = [row for curve in curves for row in from_a_few_runs(curve, forecasters[curve.fold], rng)]
    by_multiple = pd.DataFrame(rows).groupby("multiple")
    print(by_multiple.mean().assign(curves=by_multiple.size()).round(4).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("curves", type=Path)
    folder = parser.parse_args().curves
    examples = make_examples(folder, seed=0)
    forecasters = {fold: fit(examples, [other for other in FOLDS if other != fold], seed=0) for fold in FOLDS}
    report(list(read_curves(folder)), forecasters)


if __name__ == "__main__":
    main()
