"""What autoreg costs beyond training: starting up, a folder storage, and a long study. Needs Linux."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time

from sklearn.datasets import load_digits, make_classification

import autoreg
from studies import kit

FIRST_CALL = """
import time, torch, sklearn.datasets
x, y = sklearn.datasets.load_digits(return_X_y=True)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
started = time.perf_counter()
import autoreg
autoreg.tune(model, (x / 16, y), timeout=0.5, progress=False)
print(time.perf_counter() - started - 0.5)
"""
IMPORT = "import time; started = time.perf_counter(); import autoreg; print(time.perf_counter() - started)"


def in_fresh_process(*arguments: str) -> tuple[str, float]:
    started = time.perf_counter()
    printed = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout
    return printed, time.perf_counter() - started


for label, code in (("import autoreg", IMPORT), ("first call, beyond its timeout, with our imports", FIRST_CALL)):
    print(f"{label}: {statistics.median(float(in_fresh_process('-c', code)[0]) for _ in range(3)):.3f} s")
print(f"autoreg --help: {statistics.median(in_fresh_process('-m', 'autoreg', '--help')[1] for _ in range(5)):.3f} s")

x, y = make_classification(600, 10, random_state=0)
for n_trials in (200, 200, 2000):  # the first starts the workers
    training = autoreg.Training(max_epochs=5)
    result = autoreg.tune(kit.mlp(10, 2, 16), (x, y), n_trials=n_trials, training=training, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{n_trials} trials: {1000 * result.seconds / n_trials:.2f} ms each, peak memory {peak:.0f} MB")

x, y = load_digits(return_X_y=True)
ratios = []
for _ in range(7):
    with tempfile.TemporaryDirectory() as folder:
        stored, unstored = (
            autoreg.tune(kit.mlp, (x / 16, y), n_trials=40, storage=storage, progress=False).seconds
            for storage in (folder, None)
        )
    ratios.append(stored / unstored)
print(f"a folder storage adds {statistics.median(ratios) - 1:.1%} to a search of {unstored:.1f} s")
