"""Nightly jobs on real tables: are faulty exports refused, clean ones accepted, and lasting changes taken up?

    python studies/benchmarks/nights.py FOLDER --seed 0

FOLDER holds the tables named in `TABLES`, as NAME.csv.gz, each with its label in `target`. For each table a job runs on
a growing export, through the same code as `autoreg run`. Each faulty night and each lasting change then starts from a
copy of that job's folder. Models are judged on clean rows that no export held.
"""

import argparse
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

import autoreg
from autoreg.cli.jobs.job import Job
from autoreg.cli.jobs.running import run_job

# Whether the target is a quantity, and the columns that the job names. Bike rentals keep their real order in time.
TABLES = {
    "abalone": (True, ()),
    "bike_sharing": (True, ("time",)),
    "california_housing": (True, ("id",)),
    "adult": (False, ("id", "time")),
    "magic": (False, ()),
    "hypothyroid": (False, ("id",)),
    "vehicle": (False, ()),
}
FIRST_ROWS, GROWTH, CLEAN_NIGHTS = 1200, 0.15, 7
Frame = pd.DataFrame


@dataclass
class Table:
    name: str
    rows: Frame
    unseen: Frame
    is_quantity: bool
    roles: tuple[str, ...]
    column: str
    """The numeric input that matters most."""
    first: int
    seed: int

    @classmethod
    def read(cls, folder: Path, name: str, seed: int) -> "Table":
        is_quantity, roles = TABLES[name]
        rows = pd.read_csv(next(folder.rglob(f"{name}.csv.gz"))).drop_duplicates()
        first = min(FIRST_ROWS, len(rows) * 2 // 5)
        count = min(len(rows), round(1.3 * first * (1 + GROWTH * (CLEAN_NIGHTS + 2))))
        rows = rows.sample(count, random_state=seed)
        rows = rows.sort_index() if name == "bike_sharing" else rows
        rows = rows.reset_index(drop=True)
        if not is_quantity:
            rows["target"] = rows["target"].map("class {}".format)
        numbers = rows.drop(columns="target").select_dtypes("number").fillna(0)
        y = rows["target"] if is_quantity else pd.get_dummies(rows["target"])
        importances = ExtraTreesRegressor(10, min_samples_leaf=5, random_state=0).fit(numbers, y).feature_importances_
        if "id" in roles:
            rows["id"] = [f"row {number}" for number in range(count)]
        if "time" in roles:
            rows["time"] = pd.date_range("2020-01-01", periods=count, freq="h")
        unseen = rows.sample(frac=0.2, random_state=seed).sort_index()
        column = numbers.columns[importances.argmax()]
        return cls(name, rows.drop(unseen.index), unseen, is_quantity, roles, column, first, seed)

    def size(self, night: int) -> int:
        return round(self.first + night * min(GROWTH * self.first, (len(self.rows) - self.first) / (CLEAN_NIGHTS + 1)))

    def export(self, night: int) -> Frame:
        return self.rows[: self.size(night)].copy()

    def loss(self, folder: Path, change: Callable[[Frame], Frame] = lambda rows: rows) -> float:
        """RMSE or log loss of the current model on the unseen rows, or infinity if it cannot predict them."""
        model, rows = autoreg.load(folder / "out/current"), change(self.unseen)
        try:
            if self.is_quantity:
                return float(np.sqrt(np.mean((model.predict(rows) - rows["target"]) ** 2)))
            chances = (model.predict_proba(rows) * (rows[["target"]].to_numpy() == model.classes)).sum(1)
            return float(-np.log(chances.clip(1e-6)).mean())
        except autoreg.InputError:
            return np.inf

    def run(self, folder: Path, export: Frame) -> dict[str, Any]:
        folder.mkdir(exist_ok=True)
        export.to_csv(folder / "rows.csv", index=False)
        task = "regression" if self.is_quantity else "classification"
        lines = ['data = "rows.csv"', 'target = "target"', 'out = "out"', f'task = "{task}"', f"seed = {self.seed}"]
        lines += ["n_trials = 1", "n_jobs = 1", "max_epochs = 8", "batch_size = 128", "lr = 0.01"]
        lines += [f'{role} = "{role}"' for role in self.roles]
        (folder / "job.toml").write_text("\n".join(lines))
        try:
            return run_job(Job.read(str(folder / "job.toml")), (), force=False, progress=False).facts
        except autoreg.InputError as error:  # such as a single class; the command exits with 2
            return {"status": "refused", "suspect": str(error)}


def faults(table: Table, rows: Frame, known: int) -> Iterator[tuple[str, Frame]]:
    """Faulty versions of an export, of which the first `known` rows were in the last one."""
    rng, y, column, place = np.random.default_rng(table.seed), rows["target"], table.column, np.arange(len(rows))
    default = 0 if table.is_quantity else y.mode()[0]
    shuffled, values = rng.permutation(y), np.unique(y)

    def labels(where: np.ndarray, others: Any) -> Frame:
        return rows.assign(target=y.mask(where, others))

    yield "all labels shuffled", rows.assign(target=shuffled)
    yield "a third of the labels shuffled", labels(rng.random(len(rows)) < 1 / 3, shuffled)
    yield "new labels shuffled", labels(place >= known, shuffled)
    yield "labels reversed", rows.assign(target=values[::-1][np.searchsorted(values, y)])
    yield "the last 60 labels a default", labels(place >= len(rows) - 60, default)
    yield "sorted by label and cut to 30%", rows.sort_values("target")[: len(rows) * 3 // 10]
    yield "cut to 30%", rows[: len(rows) * 3 // 10]
    yield "filtered by label", rows[y < y.quantile(0.8) if table.is_quantity else y != y.value_counts().index[1]]
    yield "a leaked column", leaked(table, rows)
    yield "a leak into an old column", rows.assign(**{column: leaked(table, rows)["outcome"]})
    yield "a column times 1,000", rows.assign(**{column: rows[column] * 1000})
    yield "a column times 2.2", rows.assign(**{column: rows[column] * 2.2})
    yield "wrong units in the new rows", rows.assign(**{column: rows[column] * np.where(place >= known, 100, 1)})
    yield "a column emptied", rows.assign(**{column: np.nan})
    yield "a column shuffled", rows.assign(**{column: rng.permutation(rows[column])})
    yield "a column dropped", rows.drop(columns=column)


def leaked(table: Table, rows: Frame) -> Frame:
    y = rows["target"] if table.is_quantity else rows["target"].rank(method="dense")
    noise = np.random.default_rng(table.seed).normal(0, 0.1 * y.std(), len(rows))
    return rows.assign(outcome=(y + noise).round(3))


def lasting_changes(table: Table) -> dict[str, Callable[[Frame], Frame]]:
    column, high = table.column, table.rows[table.column].quantile(0.8)
    changes = {
        "new units": lambda rows: rows.assign(**{column: rows[column] * 1000}),
        "a renamed column": lambda rows: rows.rename(columns={column: "renamed"}),
    }
    if table.is_quantity:
        return changes | {"new units of the target": lambda rows: rows.assign(target=rows["target"] * 100)}
    return changes | {"a new class": lambda rows: rows.assign(target=rows["target"].mask(rows[column] > high, "new"))}


def simulate(table: Table, home: Path) -> Iterator[dict[str, Any]]:
    job, base, copy = home / "job", home / "base", home / "copy"

    def line(group: str, kind: str, facts: dict[str, Any], **more: Any) -> dict[str, Any]:
        found = {"suspect": bool(facts["suspect"]), "promoted": facts["status"] == "promoted"}
        return {"table": table.name, "group": group, "kind": kind, **found, **more, "why": facts["suspect"]}

    def branch(source: Path | None) -> Path:
        shutil.rmtree(copy, ignore_errors=True)
        return shutil.copytree(source, copy) if source else copy

    for night in range(CLEAN_NIGHTS):
        yield line("clean", f"night {night}", table.run(job, table.export(night)))
        if night == 1:
            shutil.copytree(job, base)
    usual = table.loss(base)
    for kind, export in faults(table, table.export(2), table.size(1)):
        facts = table.run(branch(base), export)
        yield line("faulty", kind, facts, harm=facts["status"] == "promoted" and table.loss(copy) > 1.05 * usual)
    for kind, export in faults(table, table.export(1), 0):
        if kind in ("all labels shuffled", "a leaked column"):
            facts = table.run(branch(None), export)
            harm = facts["status"] == "promoted" and table.loss(copy) > 1.05 * usual
            yield line("faulty", f"first night: {kind}", facts, harm=harm)
    for kind, change in lasting_changes(table).items():
        branch(base)
        for exports in (1, 2, 3):
            if (facts := table.run(copy, change(table.export(1 + exports))))["status"] == "promoted":
                break
        yield line("lasting", kind, facts, exports=exports)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each night")
    args, lines = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in args.tables:
        with tempfile.TemporaryDirectory() as home:
            for line in simulate(Table.read(args.folder, name, args.seed), Path(home)):
                lines.append(line)
                if args.verbose:
                    print(*line.values(), sep=" | ", flush=True)
    faulty, clean, lasting = (
        Frame([each for each in lines if each["group"] == g]) for g in ("faulty", "clean", "lasting")
    )
    counts = {"nights": ("harm", "size")} | {name: (name, "sum") for name in ("suspect", "promoted", "harm")}
    print(faulty.groupby("kind", sort=False).agg(**counts).rename(columns={"harm": "over 5% worse"}), end="\n\n")
    print(f"Faulty nights: {len(faulty)}; suspect: {faulty.suspect.sum()}; promoted: {faulty.promoted.sum()}; ", end="")
    print(f"promoted and over 5% worse: {faulty.harm.sum()}")
    print(f"Clean nights: {len(clean)}; suspect: {clean.suspect.sum()}")
    print(f"Lasting changes: {len(lasting)}; taken up within three exports: {lasting.promoted.sum()}")
    print(f"CPU time: {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
