"""Time the report of a search of 2,000 trials, and measure its size.

A short real search is padded with copies of its trials, each with a curve of 100 epochs. That is more to draw than a
real search gives, where most trials are pruned early.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import optuna
from sklearn.datasets import load_digits
from torch import nn

import autoreg

TRIALS, EPOCHS = 2000, 100

x, y = load_digits(return_X_y=True)
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
result = autoreg.tune(model, (x / 16, y), n_trials=18, n_jobs=1, progress=False)

rng, real = np.random.default_rng(0), result.study.trials[1:]
for number in range(TRIALS - len(result.study.trials)):
    like = real[number % len(real)]
    curve = 2 * np.exp(-np.arange(EPOCHS) / 10) + rng.uniform(0.1, 0.3) + rng.normal(0, 0.01, EPOCHS)
    padding = optuna.trial.create_trial(
        state=optuna.trial.TrialState.PRUNED,
        params=like.params,
        distributions=like.distributions,
        intermediate_values=dict(enumerate(curve.tolist(), 1)),
    )
    result.study.add_trial(padding)

with tempfile.TemporaryDirectory() as folder:
    for call in ("first call, imports included", "second call"):
        wall, cpu = time.perf_counter(), time.process_time()
        size = result.report(Path(folder, "report.html")).stat().st_size
        print(
            f"{call}: {time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s CPU), {size / 1e6:.1f} MB"
        )
