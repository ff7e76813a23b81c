"""Time each feature through Python, the scikit-learn wrapper and the command line, on a small and a large table.

Beside each stands what a user would otherwise write. Every row runs in a process of its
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
import time, joblib, kit, optuna, pandas as pd, torch, autoreg
from against_optuna import as_tensors, by_hand, network
table = pd.read_csv("table.csv"); features = table.drop(columns="y"); data = autoreg.Data(table, target="y")
x, y = as_tensors(table, "y", False); n = len(y); val = slice(int(0.68 * n), int(0.85 * n))
quiet, decays = {"progress": False}, [0, 0.01, 0.1, 0.3, 1]
def train(share=1, decay=0.01, rate=0.3, noise=0, max_epochs=100):
    model, rows = network(x, y, rate=rate), int(share * val.start)
    blur = (lambda batch: batch + noise * torch.randn_like(batch)) if noise else (lambda batch: batch)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    kit.train_plainly(model, optimizer, (x[:rows], y[:rows]), (x[val], y[val]), augment=blur, max_epochs=max_epochs)
for name in autoreg.__all__: getattr(autoreg, name)
"""
LOADED = "result = autoreg.load('run'); model = result.model"
WARM = "autoreg.tune('mlp', autoreg.Data(table[:500], target='y'), timeout=4, **quiet)"
WARM_LOOP = "torch.set_num_threads(1); train(max_epochs=1)"
PREDICTING_SCRIPT = """
import joblib, pandas as pd, torch
model, preprocessor, _ = joblib.load("pickle")
with torch.no_grad():
    said = model(torch.tensor(preprocessor.transform(pd.read_csv("table.csv"))).float()).softmax(1)
pd.DataFrame(said.numpy()).to_csv("said.csv")
"""
PLOTS = """
with open("plots.html", "w") as page:
    for name in ("optimization_history", "intermediate_values", "slice", "param_importances"):
        figure = getattr(optuna.visualization, f"plot_{name}")(study)
        page.write(figure.to_html(include_plotlyjs=name == "slice"))
"""
STUDIED = """
study = optuna.create_study()
for trial in autoreg.load("run").study.trials:
    if trial.intermediate_values:
        trial.state, trial.value = optuna.trial.TrialState.COMPLETE, min(trial.intermediate_values.values())
        study.add_trial(trial)
"""
# For each feature: its interface, what to do untimed, and what to time. TIMEOUT is a tenth of the study's time.
# With nothing to do untimed, the whole process is timed: a command of autoreg's, or a script.
CASES = [
    ("tune", "by hand: 40 Optuna trials", "by_hand(x, y, n, trials=2, epochs=1)", "by_hand(x, y, n)"),
    ("tune", "Python", WARM, "autoreg.tune('mlp', data, timeout=TIMEOUT, **quiet)"),
    ("tune", "wrapper", WARM, "autoreg.TunedClassifier(timeout=TIMEOUT).fit(features, table.y)"),
    ("tune", "command line", None, "autoreg tune table.csv --target y --timeout TIMEOUT --out run"),
    (
        "save, load",
        "by hand: joblib",
        LOADED,
        "joblib.load(*joblib.dump((model, result.preprocessor, result.study), 'pickle'))",
    ),
    ("save, load", "Python", LOADED, "autoreg.load(result.save('copy'))"),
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
        f"{WARM}; fitted = autoreg.TunedClassifier(timeout=TIMEOUT).fit(features, table.y)",
        "fitted.predict_proba(features)",
    ),
    ("predict", "by hand: a script", None, PREDICTING_SCRIPT),
    ("predict", "command line", None, "autoreg predict run table.csv --out said.csv"),
    ("diagnose", "by hand: 5 trainings", WARM_LOOP, "for decay in decays: train(decay=decay)"),
    ("diagnose", "Python", WARM, "autoreg.diagnose(network(x, y), (x, y), **quiet)"),
    ("diagnose", "command line", None, "autoreg diagnose table.csv --target y"),
    ("data_needs", "by hand: 5 sizes, 3 seeds", WARM_LOOP, "for turn in range(15): train(share=0.5 ** (turn % 5))"),
    ("data_needs", "Python", WARM, "autoreg.data_needs(network(x, y), (x, y), **quiet)"),
    ("data_needs", "command line", None, "autoreg needs table.csv --target y"),
    ("sweep", "by hand: 5 values, 3 seeds", WARM_LOOP, "for decay in 3 * decays: train(decay=decay)"),
    ("sweep", "Python", WARM, "autoreg.sweep(network(x, y), (x, y), 'weight_decay', decays, **quiet)"),
    (
        "compare_regularizers",
        "by hand: 3 of them, 18 runs",
        WARM_LOOP,
        # None with three seeds; each at three strengths, and then with two more seeds.
        "off = {'decay': 0, 'rate': 0}\n"
        "for changed in [{}] * 3 + [{name: s} for name in ('decay', 'rate', 'noise') for s in (.1, .3, .5, .3, .3)]:\n"
        "    train(**off | changed)",
    ),
    (
        "compare_regularizers",
        "Python: the same 3",
        WARM,
        "autoreg.compare_regularizers(network(x, y), (x, y), regularizers=['weight_decay', 'dropout', 'input_noise'], "
        "pairs=False, **quiet)",
    ),
    ("report", "by hand: 4 Optuna plots", STUDIED, PLOTS),
    ("report", "Python", LOADED, "result.report('report.html')"),
    ("report", "command line", None, "autoreg report run --out report.html"),
]


def measure(folder: str, before: str | None, timed: str) -> tuple[float, float]:
    """Seconds, and the peak memory of the main process in MB."""
    code = f"{SET_UP}\n{before}\nstarted = time.perf_counter()\n{timed}\nprint(time.perf_counter() - started)"
    is_command = timed.startswith("autoreg ")
    command = [sys.executable, *(["-m", *timed.split()] if is_command else ["-c", timed if before is None else code])]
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
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "table.csv"), rows)
            study_seconds = 0.0
            for feature, interface, before, timed in CASES:
                seconds, peak = measure(
                    folder, *(part and part.replace("TIMEOUT", f"{study_seconds / 10:.2f}") for part in (before, timed))
                )
                study_seconds = study_seconds or seconds
                print(f"{rows:7,} rows  {feature:21}{interface:29}{seconds:8.3f} s {peak:6.0f} MB", flush=True)
