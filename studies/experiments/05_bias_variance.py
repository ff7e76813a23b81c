"""Bias and variance against capacity, for polynomials and for a network's width.

Bias needs the true function, so the rows are drawn from a sine with noise, and the data folder is not read.
"""

import numpy as np
import pandas as pd
import plotly.express as px

import autoreg
from studies import kit

ROWS, NOISE = 40, 0.3
GRID = np.linspace(-0.95, 0.95, 200)[:, None]
WIDTHS = (2, 4, 8, 32, 128)


def truth(x):
    return np.sin(1.5 * np.pi * x[:, 0])


def draw(rng):
    x = rng.uniform(-1, 1, (ROWS, 1))
    return x, truth(x) + rng.normal(0, NOISE, ROWS)


def decompose(predictions):
    """From (training sets, grid points). The mean of few sets is itself noisy, which is taken off the bias."""
    variance = np.var(predictions, axis=0, ddof=1).mean()
    bias = ((np.mean(predictions, axis=0) - truth(GRID)) ** 2).mean() - variance / len(predictions)
    return {"bias²": bias, "variance": variance, "sum": bias + variance}


def networks(seed, n_jobs):
    """Each width's predictions after training on one fresh set."""
    rng = np.random.default_rng(seed)
    return autoreg.compare_regularizers(
        kit.mlp,
        autoreg.Data(draw(rng), val=draw(rng), test=(GRID, truth(GRID))),
        regularizers=[],
        treatments={str(width): {"width": width} for width in WIDTHS},
        pairs=False,
        seeds=1,
        seed=seed,
        training=autoreg.Training(lr=1e-2, max_epochs=300, patience=None),
        n_jobs=n_jobs,
    ).predictions


def main():
    arguments = kit.parser(__doc__).parse_args()
    sets = [draw(np.random.default_rng(seed)) for seed in range(500)]
    polynomials = {
        degree: decompose([np.polynomial.Legendre.fit(x[:, 0], y, degree)(GRID[:, 0]) for x, y in sets])
        for degree in (1, 2, 3, 5, 7, 9, 12)
    }
    fits = [networks(seed, arguments.n_jobs) for seed in range(12)]
    widths = {width: decompose([fit[str(width)][0] for fit in fits]) for width in WIDTHS}
    parts = []
    for name, found in (("degree", polynomials), ("width", widths)):
        table = pd.DataFrame(found).T.rename_axis(name)
        parts += [f"By {name}.", table, px.line(table, log_x=True, log_y=True, markers=True)]
    kit.write_page(arguments.out / "05_bias_variance.html", "Bias and variance", *parts)


if __name__ == "__main__":
    main()
