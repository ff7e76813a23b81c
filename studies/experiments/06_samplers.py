"""A refining grid, random search and the default search, each given the time that the grid took."""

import numpy as np
import pandas as pd
import plotly.express as px
from optuna.distributions import FloatDistribution

import autoreg
from studies import kit

TASKS = {"vehicle": "classification", "spambase": "classification", "abalone": "regression"}
SPACE = {"weight_decay": FloatDistribution(1e-2, 3, log=True), "lr": FloatDistribution(5e-4, 3e-2, log=True)}


def searches(data, **options):
    options |= {"refit": False, "progress": False}
    grid = autoreg.tune("mlp", data, space=SPACE, sampler=autoreg.RefiningGrid(3, 2), **options)
    options |= {"timeout": grid.seconds}
    wide = autoreg.tune("mlp", data, **options)
    two = dict.fromkeys(wide.best_params.keys() - {"patience"}, autoreg.OFF) | SPACE
    return {
        "refining grid, 2 parameters": grid,
        "random, 2 parameters": autoreg.tune("mlp", data, space=two, sampler="random", **options),
        "default, 2 parameters": autoreg.tune("mlp", data, space=two, **options),
        "random, default space": autoreg.tune("mlp", data, sampler="random", **options),
        "default, default space": wide,
    }


def main():
    arguments = kit.parser(__doc__).parse_args()
    rows = []
    for name, task in TASKS.items():
        for seed in range(3):
            frame = kit.table(arguments.data, name, seed)
            cut = min(1200, int(0.7 * len(frame)))
            data = autoreg.Data(frame[:cut], test=frame[cut:], target="target", task=task)
            results = searches(data, seed=seed, n_jobs=arguments.n_jobs)
            grid = results["refining grid, 2 parameters"]
            rows += [
                (search, name, result.score.value / grid.score.value, len(result.study.trials), result.seconds)
                for search, result in results.items()
            ]
            rows.append(("untuned", name, grid.baseline.value / grid.score.value, 1, np.nan))
    found = pd.DataFrame(rows, columns=["search", "table", "loss", "trials", "seconds"])
    summary = found.groupby("search", sort=False).agg(
        loss=("loss", "mean"), standard_error=("loss", "sem"), trials=("trials", "mean"), seconds=("seconds", "mean")
    )
    kit.write_page(
        arguments.out / "06_samplers.html",
        "Samplers at equal cost",
        "Test loss over the grid's, on three samples each of three tables.",
        summary,
        px.strip(found, "loss", "search", color="table"),
    )


if __name__ == "__main__":
    main()
