"""Gather from a context the plain samples and figures that the rules judge. Nothing here trains."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autoreg.core.metrics import Metric
from autoreg.core.randomness import mix
from autoreg.data.inputs import Rows
from autoreg.data.problem import Problem
from autoreg.diagnosis import data_rules
from autoreg.diagnosis.data_rules import Columns
from autoreg.diagnosis.fit_rules import Fit
from autoreg.diagnosis.verdicts import Suspicion
from autoreg.learners.inspector import Inspector
from autoreg.learners.runs import Run
from autoreg.training.context import Context

_MOST_VALUES = 4_000_000


def some(rows: Rows, most: int) -> Rows:
    """In an order that owes nothing to the file's, which may be sorted by class."""
    rows = rows[:: max(1, len(rows) // (4 * most))]
    return rows[np.argsort(mix(rows))[:most]]


def as_given(problem: Problem, rows: Rows) -> Rows:
    """Positions in the user's data."""
    if problem.places is None:
        return rows
    return np.where(rows < len(problem.places), problem.places[rows.clip(max=len(problem.places) - 1)], rows)


class RowSamples:
    """Reads the columns of at most so many rows."""

    def __init__(self, problem: Problem, inspector: Inspector, most: int) -> None:
        self.problem, self.inspector = problem, inspector
        first = inspector.inputs(problem.split.train[:2])
        most = min(most, max(50, _MOST_VALUES // (1 if first is None else first[0].size)))
        self.train, self.val = some(problem.split.train, most), some(problem.split.val, most)
        self.inputs = None if first is None else inspector.inputs(self.train)
        """For the rows `train`, as the model takes them."""

    def as_taken(self) -> Columns | None:
        """Images and sequences count as one column. None where autoreg's own encoder made the numbers."""
        if self.inputs is None or self.problem.preprocessor is not None:
            return None
        if self.inputs.ndim != 2:
            values = self.inputs.ravel()
            return Columns(values[:: 1 + 2 * (len(values) // 40_000), None], ["x"])
        return self._columns(self.inputs)

    def table(self, rows: Rows) -> Columns | None:
        """The columns as the user gave them. None unless the data is a table or a matrix."""
        if (table := self.problem.table) is not None:
            return self._columns(np.column_stack([_numbers(column) for _, column in table.iloc[rows].items()]))
        if self.inputs is None or self.inputs.ndim != 2:
            return None
        inputs = self.inputs if rows is self.train else self.inspector.inputs(rows)
        return None if inputs is None else self._columns(inputs)

    def comparable(self) -> tuple[Columns, Columns] | None:
        """The quantities of the training and of the validation rows, the target among them."""
        problem, parts = self.problem, []
        for rows in (self.train, self.val):
            found: dict[str, np.ndarray] = {}
            if (columns := self.table(rows)) is not None:
                dtypes = () if problem.table is None else problem.table.dtypes.items()
                text = {str(name) for name, dtype in dtypes if dtype.kind not in "biuf"}
                pairs = zip(columns.names, columns.values.T, strict=True)
                found |= {f"column {name}": values for name, values in pairs if name not in text}
            elif self.inputs is not None and (inputs := self.inspector.inputs(rows)) is not None:
                flat = inputs.reshape(len(rows), -1)
                found |= {"each row's mean": flat.mean(1), "each row's spread": flat.std(1)}
            if problem.target.kind == "classes" and problem.target.classes is not None:
                names = enumerate(problem.target.classes[:100].tolist())
                found |= {f"the share of class {name!r}": problem.y[rows] == code for code, name in names}
            elif problem.target.kind == "regression" and problem.y.ndim == 1:
                found["the target"] = problem.y[rows]
            if not found:
                return None
            parts.append(Columns(np.column_stack(list(found.values())).astype(float), list(found)))
        return (parts[0], parts[1]) if parts[0].names == parts[1].names else None

    def _columns(self, values: np.ndarray) -> Columns:
        if not (finite := np.isfinite(values)).all():  # empty cells come just before the lowest value
            values = np.where(finite, values, np.where(finite, values, 0).min(0) - 1e-3)
        named = self.problem.columns is not None and len(self.problem.columns) == values.shape[1]
        return Columns(values, list(map(str, self.problem.columns if named else range(values.shape[1]))))  # type: ignore[arg-type]


def _numbers(column: Any) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    try:
        return column.factorize(sort=column.dtype.kind == "M")[0]
    except TypeError:  # cells that hold lists
        return np.zeros(len(column))


def copies(problem: Problem) -> Iterator[Suspicion | None]:
    """autoreg's own split keeps copies together, so only parts that the user gave can share rows."""
    end = size = problem.sizes["train"]
    for part, name in (("val", "validation"), ("test", "test")):
        if count := problem.sizes.get(part, 0):
            held_out, end = problem.keys[end : end + count], end + count
            yield data_rules.shared_rows(problem.keys[:size], held_out, as_given(problem, np.arange(size)), name)


def leak(sampler: RowSamples) -> Suspicion | None:
    problem, kind = sampler.problem, sampler.problem.target.kind
    if kind not in ("classes", "regression") or problem.y.ndim > 1 or not (columns := sampler.table(sampler.train)):
        return None
    return data_rules.leaking_column(
        columns, problem.y[sampler.train], classes=kind == "classes", in_order=problem.split.in_order
    )


def shift(sampler: RowSamples, fit: Fit, run: Run) -> Suspicion | None:
    """Rows that autoreg split at random differ only by chance."""
    problem = sampler.problem
    if not ("val" in problem.sizes or problem.split.in_order) or not (parts := sampler.comparable()):
        return None
    # A shift makes the best epoch an early one, before the gap has opened.
    gap = max(fit.gap, (run.val_loss[-1] - run.train_loss[-1]) / abs(fit.guess_loss))
    # Seasons come and go, so rows in time order must do worse before that is called harm.
    return data_rules.split_shift(
        *parts, harmed=gap > (0.3 if problem.split.in_order else 0.1), in_order=problem.split.in_order
    )


def scale(sampler: RowSamples) -> Suspicion | None:
    columns = sampler.as_taken() if sampler.inspector.minds_scale else None
    return data_rules.unscaled_inputs(columns) if columns else None


def fit_of(context: Context, loss: Metric, run: Run, rows: Rows, outputs: np.ndarray) -> Fit:
    """`outputs` are the run's for `rows`, some of those that it trained on."""
    assert run.outputs is not None
    problem, evaluator, val = context.problem, context.evaluator, run.spec.fold.val
    accuracies = None
    if problem.target.kind == "classes":
        hits = (said.argmax(1) == problem.y[part] for part, said in ((rows, outputs), (val, run.outputs)))
        accuracies = tuple(float(each.mean()) for each in hits)
    guess = run.val_loss[0] if problem.target.kind == "custom" else evaluator.score(loss, val, context.guess(val))
    is_binary = problem.target.kind == "classes" and problem.target.n_outputs == 2
    return Fit(
        train_loss=evaluator.score(loss, rows, outputs),
        val_loss=evaluator.score(loss, val, run.outputs),
        guess_loss=guess or 1e-12,
        accuracies=accuracies,  # type: ignore[arg-type]
        rows=len(run.spec.fold.train),
        luck=guess - evaluator.score(loss, rows, context.guess(rows)) if is_binary else 0.0,
    )


def labels_beat_chance(problem: Problem, rows: Rows, outputs: np.ndarray) -> bool:
    """An overconfident model can have a worse loss than a guess, and yet know much."""
    if problem.target.kind != "classes":
        return False
    y, said, count = problem.y[rows], outputs.argmax(1), problem.target.n_outputs
    chance = np.bincount(y, minlength=count) @ np.bincount(said, minlength=count) / len(y) ** 2
    return bool((said == y).mean() > chance + 3.5 * np.sqrt(chance * (1 - chance) / len(y)))


def class_suspicions(context: Context, rows: Rows, outputs: np.ndarray, held_out: int) -> list[Suspicion | None]:
    """From predictions for `rows`, of which the first `held_out` were not trained on."""
    problem, metric = context.problem, context.metric
    if problem.target.kind != "classes":
        return []
    y, target = problem.y[rows], problem.target
    noise = data_rules.label_noise(target, y, outputs, as_given(problem, rows))
    if metric.has_threshold and metric.scorer:  # such as F1, which is the cure for imbalance
        return [noise]
    said = outputs[:held_out].argmax(1)
    return [data_rules.class_imbalance(target, problem.y[problem.split.train], y[:held_out], said), noise]
