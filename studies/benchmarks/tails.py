"""How often the interval of RMSE holds the truth, with light and heavy tails, and how much wider it is for them.

    python studies/benchmarks/tails.py

The model is the true mean, so the truth is its RMSE on a million fresh rows. Of each data set, 15% are test rows.
"""

import numpy as np

from autoreg.core.intervals import Scored
from autoreg.core.metrics import resolve_metric
from autoreg.core.target import Target
from autoreg.finalize.tails import Errors, allowing_for_tails

RMSE = resolve_metric("rmse", Target("regression"))
REPEATS = 400

# From a generator and a standard normal signal, the targets and the predictions.
KINDS = {
    "normal": lambda rng, s: (2 * s + rng.normal(size=len(s)), 2 * s),
    "Laplace": lambda rng, s: (2 * s + rng.laplace(size=len(s)), 2 * s),
    "counts": lambda rng, s: (rng.poisson(np.exp(s / 2)) * 1.0, np.exp(s / 2)),
    "skewed, well fitted": lambda rng, s: (np.exp(1.5 * s) + rng.normal(size=len(s)), np.exp(1.5 * s)),
    "Student's t, 3": lambda rng, s: (5 * s + rng.standard_t(3, len(s)), 5 * s),
    "log-normal, 1": lambda rng, s: (rng.lognormal(0.7 * s, 1), np.exp(0.7 * s + 0.5)),
    "log-normal, 1.5": lambda rng, s: (rng.lognormal(0.7 * s, 1.5), np.exp(0.7 * s + 1.125)),
    "Pareto, 2.2": lambda rng, s: (s + rng.pareto(2.2, len(s)), s + 1 / 1.2),
    "rare spikes": lambda rng, s: (rng.normal(s) + (rng.random(len(s)) < 0.004) * rng.exponential(60, len(s)), s),
}


def main() -> None:
    rng = np.random.default_rng(1)
    print(f"{'errors':22}{'rows':>6}{'jackknife':>11}{'with tails':>12}{'width':>8}")
    for name, draw in KINDS.items():
        truth = RMSE.score(*draw(rng, rng.normal(size=10**6)))
        for rows in (300, 2000):
            # Few rows are cross-validated, so every one has a held-out prediction.
            n_test, held_out = round(0.15 * rows), rows if rows < 440 else round(0.32 * rows)
            found = []
            for _ in range(REPEATS):
                y, said = draw(rng, rng.normal(size=rows))
                plain = Scored.of(RMSE, y[:n_test], said[:n_test], np.arange(n_test) % 30).estimate()
                wide = allowing_for_tails(plain, RMSE.name, Errors(y[:held_out], said[:held_out], n_test), y)
                holds = (each.low <= truth <= each.high for each in (plain, wide))
                found.append([*holds, (wide.high - wide.low) / (plain.high - plain.low)])
            (before, after, _), width = np.mean(found, axis=0), np.median(found, axis=0)[2]
            print(f"{name:22}{rows:6}{before:11.0%}{after:12.0%}{width:8.2f}")


if __name__ == "__main__":
    main()
