"""Time each feature through Python, the scikit-learn wrapper and the command line, on a small and a large table.

Beside each stands what a user would otherwise write, where there is such a thing. Every row runs in a process of its
own, so that "peak" is its own memory, imports included. Python rows leave the imports out of their time; command-line
rows cannot. The tables are synthetic, and nothing in autoreg was fitted to them. Needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SET_UP = """
import sys, time, joblib, kit, pandas as pd, torch, autoreg
from against_optuna import as_tensors, by_hand, network, run_trials
table = pd.read_csv("table.csv"); features = table.drop(columns="y"); data = autoreg.Data(table, target="y")
x, y = as_tensors(table, "y", False); n = len(y)
quiet = {"progress": False}
def plain(times):
    for seed in range(times):
        run_trials(x, y, n, f"{time.time()}.log", seed, 1, 100)
for name in autoreg.__all__: getattr(autoreg, name)
"""
LOADED = "result = autoreg.load('run'); model = result.model"
WARM = "autoreg.tune('mlp', autoreg.Data(table[:500], target='y'), timeout=3, **quiet)"
# For each feature: its interface, what to do untimed, and what to time. TIMEOUT is a tenth of the study's time.
CASES = [
    ("tune", "by hand: 40 Optuna trials", "by_hand(x, y, n, trials=2, epochs=1)", "by_hand(x, y, n)"),
    ("tune", "Python", WARM, "autoreg.tune('mlp', data, timeout=TIMEOUT, **quiet)"),
    ("tune", "wrapper", WARM, "autoreg.TunedClassifier(timeout=TIMEOUT).fit(features, table.y)"),
    ("tune", "command line", None, "tune table.csv --target y --timeout TIMEOUT --out run"),
    (
        "predict",
        "by hand: encode, forward",
        LOADED,
        "with torch.no_grad(): model(torch.tensor(result.preprocessor.transform(features)).float()).softmax(1)",
    ),
    ("predict", "Python", LOADED, "result.predict_proba(features)"),
    (
        "predict",
        "wrapper",
        "fitted = autoreg.TunedClassifier(timeout=0.5).fit(features, table.y)",
        "fitted.predict_proba(features)",
    ),
    ("predict", "command line", None, "predict run table.csv --out said.csv"),
    (
        "save, load",
        "by hand: joblib",
        LOADED,
        "joblib.dump((model, result.preprocessor, result.study), 'pickle'); joblib.load('pickle')",
    ),
    ("save, load", "Python", LOADED, "autoreg.load(result.save('copy'))"),
    ("diagnose", "by hand: 5 trainings", "plain(1)", "plain(5)"),
    ("diagnose", "Python", WARM, "autoreg.diagnose(network(x, y), (x, y), **quiet)"),
    ("diagnose", "command line", None, "diagnose table.csv --target y"),
    ("data_needs", "Python", WARM, "autoreg.data_needs(network(x, y), (x, y), **quiet)"),
    ("data_needs", "command line", None, "needs table.csv --target y"),
    (
        "sweep",
        "Python: 5 values, 3 seeds",
        WARM,
        "autoreg.sweep(network(x, y), (x, y), 'weight_decay', [0, 0.01, 0.1, 0.3, 1], **quiet)",
    ),
    ("compare_regularizers", "Python", WARM, "autoreg.compare_regularizers(network(x, y), (x, y), **quiet)"),
    ("report", "Python", LOADED, "result.report('report.html')"),
    ("report", "command line", None, "report run --out report.html"),
]


def measure(folder: str, before: str | None, timed: str) -> tuple[float, float]:
    """Seconds, and the peak memory of the main process in MB."""
    code = f"{SET_UP}\n{before}\nstarted = time.perf_counter()\n{timed}\nprint(time.perf_counter() - started)"
    command = [sys.executable, *(["-m", "autoreg", *timed.split()] if before is None else ["-c", code])]
    environment, started = os.environ | {"PYTHONPATH": str(Path(__file__).parent.resolve())}, time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {timed}")
    return time.perf_counter() - started if before is None else float(printed.split()[-1]), usage.ru_maxrss / 1024


def write_table(path: Path, rows: int) -> None:
    import pandas as pd
    from sklearn.datasets import make_classification

    x, y = make_classification(rows, 20, n_informative=8, n_classes=3, flip_y=0.05, random_state=1)
    table = pd.DataFrame(x.round(4)).add_prefix("x")
    table.assign(x0=pd.cut(table.x0, 5, labels=list("abcde")), y=[f"class {label}" for label in y]).to_csv(
        path, index=False
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 20_000])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "table.csv"), rows)
            study_seconds = 0.0
            for feature, interface, before, timed in CASES:
                seconds, peak = measure(folder, before, timed.replace("TIMEOUT", f"{study_seconds / 10:.2f}"))
                study_seconds = study_seconds or seconds
                print(f"{rows:7,} rows  {feature:21}{interface:27}{seconds:8.3f} s {peak:6.0f} MB", flush=True)
