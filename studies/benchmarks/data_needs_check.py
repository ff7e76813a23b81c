"""How well does `data_needs`, given a quarter of the rows, foresee a network's score with all of them?

The truth is the mean score of two trainings on all the rows, on further rows that neither saw.
"""

from functools import partial

import numpy as np
import pandas as pd

import autoreg
from studies import kit

CLASSIFICATION = ("adult", "credit_g", "hypothyroid", "letter", "magic", "spambase", "vehicle")
REGRESSION = ("abalone", "bike_sharing", "california_housing")
SET_UPS = ((3000, 100), (8000, 25))
"""The most rows and `max_epochs`. Patience mostly ends the first training, and the limit on epochs the second."""
NOT_TESTED = 0.85
"""`tune` keeps 15% of the rows for its score, unless it is given test rows."""


def compare(model, take, rows, total, metric, epochs, **options):
    """`take(train, test)` makes the Data for two slices of the rows."""
    options |= {"metric": metric, "progress": False, "training": autoreg.Training(batch_size=128, max_epochs=epochs)}
    needs = autoreg.data_needs(model, take(slice(rows // 4), None), **options)
    everything = take(slice(round(NOT_TESTED * rows)), slice(rows, min(total, rows + 3000)))
    runs = [autoreg.tune(model, everything, n_trials=1, refit=False, seed=seed, **options).baseline for seed in (1, 2)]
    truth, forecast = np.mean([run.value for run in runs]), needs.score_at(rows)
    return {
        "truth": truth,
        "forecast": f"{forecast:.4g}",
        "miss": abs(forecast.value - truth) / scale(metric, truth),
        "no change": abs(np.mean(needs.scores[-3:]) - truth) / scale(metric, truth),
        "covered": forecast.low <= truth <= forecast.high,
        "too gloomy": truth > forecast.high if needs.greater_is_better else truth < forecast.low,
    }


def scale(metric, truth):
    """Accuracy's misses are in points, and those of the losses in per cent, so that tables can be averaged."""
    return 0.01 if metric == "accuracy" else 0.01 * truth


def main():
    parser = kit.parser(__doc__)
    parser.add_argument("--splits", type=int, default=2, help="samples of each table")
    parser.add_argument("--seed", type=int, default=0, help="of the first sample")
    arguments = parser.parse_args()
    folder, cases = arguments.data, {}
    for name in (*CLASSIFICATION, *REGRESSION):
        task, metrics = ("regression", ["rmse"]) if name in REGRESSION else ("classification", ["accuracy", "log_loss"])
        for split in range(arguments.splits):
            frame = kit.table(folder, name, arguments.seed + split)

            def take(train, test, frame=frame, task=task):
                return autoreg.Data(frame[train], test=test and frame[test], target="target", task=task)

            for metric in metrics:
                (most, epochs), model = SET_UPS[split % 2], partial(kit.mlp, width=64, rate=0.2)
                rows = min(most, int(0.7 * len(frame)))
                cases[name, split, metric] = compare(
                    model, take, rows, len(frame), metric, epochs, n_jobs=arguments.n_jobs
                )
                print(name, split, metric, cases[name, split, metric], flush=True)
    x, y = kit.eurosat(folder, 4000, arguments.seed)

    def tiles(train, test):
        return autoreg.Data((x[train], y[train]), test=test and (x[test], y[test]))

    for metric in ("accuracy", "log_loss"):
        cases["eurosat", 0, metric] = compare(kit.cnn, tiles, 1200, len(y), metric, 25, n_jobs=arguments.n_jobs)

    found = pd.DataFrame(cases.values(), index=pd.MultiIndex.from_tuples(cases, names=["data", "sample", "metric"]))
    by_metric = found.drop(columns=["truth", "forecast"]).groupby("metric")
    summary = by_metric.mean().assign(cases=by_metric.size(), ratio=lambda means: means.miss / means["no change"])
    kit.write_page(arguments.out / "data_needs_check.html", "Forecasts from a quarter of the rows", found, summary)


if __name__ == "__main__":
    main()
