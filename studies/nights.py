"""Five nights of growing data: does a warm start reach a cold search's loss in half its time?

    python studies/nights.py a.csv b.csv --timeout 3

A table has its label in `target`. A fifth of its rows is set aside to judge every model. The first night has 60% of
the rest, and each night adds 10%. From the second night on, three searches run: a cold one, a warm one from the
incumbent with half the budget, and a cold one with half the budget, which shows how much is owed to the warm start.
On a last night the labels are corrupted, and nothing should be promoted.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

import autoreg

SHARES = (0.6, 0.7, 0.8, 0.9, 1.0)


def loss(result: autoreg.Result, rows: pd.DataFrame) -> float:
    if result.classes is None:
        return root_mean_squared_error(rows["target"], result.predict(rows))
    return log_loss(rows["target"], result.predict_proba(rows), labels=result.classes)


def corrupted(rows: pd.DataFrame, seed: int) -> Iterator[tuple[str, pd.DataFrame]]:
    """Labels shuffled or turned upside down, in all rows or only in the latest night's."""
    labels = rows["target"].to_numpy()
    values = np.unique(labels)
    new = np.arange(len(rows)) >= SHARES[-2] * len(rows)
    for name, spoilt in (
        ("shuffled", np.random.default_rng(seed).permutation(labels)),
        ("flipped", values[::-1][np.searchsorted(values, labels)]),
    ):
        yield f"all {name}", rows.assign(target=spoilt)
        yield f"new rows {name}", rows.assign(target=np.where(new, spoilt, labels))


def simulate(path: Path, seed: int, args: argparse.Namespace) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    table = pd.read_csv(path).drop_duplicates().sample(frac=1, random_state=seed).head(args.rows)
    judge, rows = table[: len(table) // 5], table[len(table) // 5 :]
    is_quantity = table["target"].dtype.kind in "if" and table["target"].nunique() > 26

    def search(part: pd.DataFrame, share: float, incumbent: autoreg.Result | None = None) -> tuple[Any, float]:
        data = autoreg.Data(part, target="target", task="regression" if is_quantity else "classification")
        budget = {"n_trials": round(share * args.n_trials)} if args.n_trials else {"timeout": share * args.timeout}
        clock = time.process_time if args.n_jobs == 1 else time.monotonic
        started = clock()
        result = autoreg.tune("mlp", data, **budget, incumbent=incumbent, seed=seed, n_jobs=args.n_jobs, progress=False)
        return result, clock() - started

    nights, incumbent = [], search(rows[: round(SHARES[0] * len(rows))], 1)[0]
    for share in SHARES[1:]:
        part = rows[: round(share * len(rows))]
        (cold, cold_time), (hasty, _), (warm, warm_time) = (
            search(part, 1),
            search(part, 0.5),
            search(part, 0.5, incumbent),
        )
        nights.append(
            {
                "warm loss": loss(warm, judge) / loss(cold, judge),
                "half-budget cold loss": loss(hasty, judge) / loss(cold, judge),
                "warm time": warm_time / cold_time,
            }
        )
        if share < SHARES[-1] and warm.improved:  # the corrupted night stands in for the last
            incumbent = warm
    bad = []
    for name, spoilt in corrupted(rows, seed):
        result = search(spoilt, 0.5, incumbent)[0]
        bad.append({"labels": name, "promoted": result.improved, "loss": loss(result, judge) / loss(incumbent, judge)})
    return [{"table": path.name.partition(".")[0], **night} for night in nights], bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--timeout", type=float, default=3, help="of a cold search (default: 3)")
    parser.add_argument("--n-trials", type=int, help="of a cold search, in place of the timeout")
    parser.add_argument("--rows", type=int, default=5000, help="the most to take from a table (default: 5000)")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--n-jobs", type=int, help="with 1, times are CPU times")
    args = parser.parse_args()
    runs = [simulate(path, seed, args) for path in args.tables for seed in range(args.seeds)]
    nights, bad = (pd.DataFrame([line for run in runs for line in run[part]]) for part in (0, 1))
    logs = np.log(nights.set_index("table"))
    means = pd.concat([logs.groupby("table").mean(), logs.mean().to_frame("all").T])
    print(f"Over a cold search's, as geometric means of {len(nights)} nights:\n{np.exp(means).round(3)}")
    counts = bad.groupby("labels").agg(nights=("loss", "size"), promoted=("promoted", "sum"), loss=("loss", "median"))
    print(f"\nCorrupted nights, with the median loss over the incumbent's:\n{counts.round(3)}")


if __name__ == "__main__":
    main()
