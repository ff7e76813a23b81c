"""Time and memory from 100,000 to 1,000,000 rows of 50 columns. Needs Linux and psutil.

    python studies/benchmarks/scaling.py --timeout 60

Each case runs in a process of its own, after a small call that does the imports. "Prepare" is the shortest call that
`tune` can make: it checks, splits and encodes the rows, and takes one training step. "Peak" counts the data and the
workers, and leaves out what the small call needed.
"""

import argparse
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import psutil

import autoreg

COLUMNS = 50
FORMS = ("arrays", "table", "mixed")


def make_data(form: str, rows: int) -> tuple[autoreg.Data, int]:
    """The data and its bytes. Arrays and the table hold float32; the mixed table has float64, words and empty cells."""
    rng = np.random.default_rng(0)
    n_numbers = COLUMNS - 10 * (form == "mixed")
    x = rng.standard_normal((rows, n_numbers), dtype=np.float64 if form == "mixed" else np.float32)
    y = (x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + rng.normal(0, 0.5, rows) > 0).astype(np.int64)
    if form == "arrays":
        return autoreg.Data((x, y)), x.nbytes + y.nbytes
    if form == "mixed":
        x[::20, 3] = np.nan
    table = pd.DataFrame(x, columns=[f"number_{i}" for i in range(n_numbers)], copy=False)
    words = pd.array(["north", "south", "east", "west"], dtype="str")
    for i in range(COLUMNS - n_numbers):
        table[f"word_{i}"] = words.take(rng.integers(0, 4, rows))
    table["label"] = words.take(y) if form == "mixed" else y
    return autoreg.Data(table, target="label"), int(table.memory_usage(deep=True).sum())


@contextmanager
def watching_memory() -> Iterator[np.ndarray]:
    """Fills in two peaks, in bytes: this process's own, which is exact, and a sampled one that counts its workers."""
    peaks, done, process = np.zeros(2), threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.25):
            with suppress(psutil.Error):  # a worker has just ended
                family = [process, *process.children(recursive=True)]
                peaks[1] = max(peaks[1], sum(each.memory_full_info().pss for each in family))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
        peaks[0] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(form: str, rows: int, timeout: float, n_jobs: int | None) -> None:
    options = {"n_jobs": n_jobs, "device": "cpu", "progress": False}
    with watching_memory() as imports:
        autoreg.tune("mlp", make_data(form, 1000)[0], timeout=1 if n_jobs == 1 else 10, **options)
    data, size = make_data(form, rows)
    with watching_memory() as peaks:
        started = time.process_time()
        autoreg.tune("mlp", data, timeout=0.001, **options | {"n_jobs": 1})
        preparing, started = time.process_time() - started, time.monotonic()
        result = autoreg.tune("mlp", data, timeout=timeout, **options)
        seconds = time.monotonic() - started
    peak = (peaks - imports).max()
    print(
        f"{form:8}{rows:10,}{size / 1e6:9.0f}{preparing:15.2f}{peak / 1e6:9.0f}{peak / size:11.2f}{seconds:8.1f}"
        f"{result.score.value:10.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timeout", type=float, default=10)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--n-jobs", type=int, default=-1)
    args = parser.parse_args()
    cases = [(form, rows) for form in args.forms for rows in args.rows]
    if len(cases) == 1:
        measure(*cases[0], args.timeout, args.n_jobs)
        return
    print("form          rows  data MB  prepare CPU s  peak MB  peak/data  call s  log loss", flush=True)
    for form, rows in cases:
        case = [f"--forms={form}", f"--rows={rows}", f"--timeout={args.timeout}", f"--n-jobs={args.n_jobs}"]
        subprocess.run([sys.executable, __file__, *case], check=True)


if __name__ == "__main__":
    main()
