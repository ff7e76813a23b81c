"""What the rules may ask for by name, in `diagnose` and in `tune` alike. Nothing here trains."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from autoreg.core.estimate import Estimate
from autoreg.core.metrics import Metric
from autoreg.core.randomness import mix
from autoreg.data.inputs import Rows
from autoreg.diagnosis.curves import Curves, curves_of
from autoreg.diagnosis.data_rules import Columns, Predictions
from autoreg.diagnosis.fit_rules import Fit
from autoreg.learners.inspector import Inspector, ModelInfo
from autoreg.learners.runs import Run
from autoreg.training.context import Context

FEWEST_ROWS, _MOST_VALUES = 50, 4_000_000


class Evidence:
    """Each piece is gathered when a rule first asks for it, and is None where it does not apply or the time is up.

    `runs` are one model's trainings, a fold each. At most `most_rows` rows are read, and none after `deadline`.
    """

    def __init__(
        self, context: Context, runs: Sequence[Run], loss: Metric, most_rows: float, deadline: float = math.inf
    ) -> None:
        self.context, self.runs, self.loss, self.most_rows, self.deadline = context, runs, loss, most_rows, deadline
        self.problem, self.target = context.problem, context.problem.target
        self.is_network = context.learner.traits.has_epochs

    @cached_property
    def inspector(self) -> Inspector:
        return self.context.inspector()

    @property
    def _has_time(self) -> bool:
        return self.most_rows >= FEWEST_ROWS and time.monotonic() < self.deadline

    @cached_property
    def rows(self) -> Rows:
        """A sample of the training rows."""
        first = self.inspector.inputs(self.problem.split.train[:2]) if self._has_time else None
        most = min(self.most_rows, _MOST_VALUES // (1 if first is None else first[0].size))
        return some(self.problem.split.train, int(max(FEWEST_ROWS, most)))

    @property
    def y(self) -> np.ndarray:
        return self.problem.y[self.rows]

    @cached_property
    def inputs(self) -> np.ndarray | None:
        """For `rows`, as the model takes them."""
        return self.inspector.inputs(self.rows) if self._has_time else None

    @cached_property
    def columns(self) -> Columns | None:
        """For `rows` of a table or a matrix, as the user gave them."""
        return self._table(self.rows, self.inputs) if self._has_time else None

    @property
    def raw_inputs(self) -> Columns | None:
        """`inputs`, if the user scaled them and their scale can matter. Images and sequences count as one column."""
        if self.inputs is None or self.problem.preprocessor is not None or not self.inspector.minds_scale:
            return None
        if self.inputs.ndim == 2:
            return self._named(self.inputs)
        return Columns(self.inputs.ravel()[:: 1 + 2 * (self.inputs.size // 40_000), None], ["x"])

    @property
    def parts(self) -> tuple[Columns, Columns] | None:
        """The quantities of training and of validation rows, unless autoreg split them at random."""
        if not ("val" in self.problem.sizes or self.problem.split.in_order) or not self._has_time:
            return None
        val = some(self.problem.split.val, len(self.rows))
        one, other = self._quantities(self.rows, self.inputs), self._quantities(val, self.inspector.inputs(val))
        if not one or list(one) != list(other):
            return None
        train, new = (Columns(np.column_stack([*each.values()]).astype(float), list(each)) for each in (one, other))
        return train, new

    def _quantities(self, rows: Rows, inputs: np.ndarray | None) -> dict[str, np.ndarray]:
        problem, found = self.problem, dict[str, np.ndarray]()
        if (columns := self._table(rows, inputs)) is not None:
            dtypes = () if problem.table is None else problem.table.dtypes.items()
            text = {str(name) for name, dtype in dtypes if dtype.kind not in "biuf"}
            pairs = zip(columns.names, columns.values.T, strict=True)
            found |= {f"column {name}": values for name, values in pairs if name not in text}
        elif inputs is not None:
            flat = inputs.reshape(len(rows), -1)
            found |= {"each row's mean": flat.mean(1), "each row's spread": flat.std(1)}
            if self.inputs is not None and self.inputs.shape[1:] == inputs.shape[1:]:
                found |= _patterns(flat, self.inputs.reshape(len(self.inputs), -1), are_among=rows is self.rows)
        if problem.target.kind == "classes" and problem.target.classes is not None:
            names = enumerate(problem.target.classes[:100].tolist())
            found |= {f"the share of class {name!r}": problem.y[rows] == code for code, name in names}
        elif problem.target.kind == "regression" and problem.y.ndim == 1:
            found["the target"] = problem.y[rows]
        return found

    def _table(self, rows: Rows, inputs: np.ndarray | None) -> Columns | None:
        if (table := self.problem.table) is not None:
            return self._named(np.column_stack([_numbers(column) for _, column in table.iloc[rows].items()]))
        return self._named(inputs) if inputs is not None and inputs.ndim == 2 else None

    def _named(self, values: np.ndarray) -> Columns:
        if not (finite := np.isfinite(values)).all():  # empty cells come just before the lowest value
            values = np.where(finite, values, np.where(finite, values, 0).min(0) - 1e-3)
        named = self.problem.columns is not None and len(self.problem.columns) == values.shape[1]
        return Columns(values, list(map(str, self.problem.columns if named else range(values.shape[1]))))  # type: ignore[arg-type]

    @cached_property
    def model_info(self) -> ModelInfo | None:
        """How a network is put together."""
        return self.inspector.model_info() if self.is_network and self._has_time else None

    @cached_property
    def curves(self) -> Curves | None:
        return self.curves_of(self.runs[0]) if self.runs else None

    @cached_property
    def fit(self) -> Fit | None:
        if not (self.runs and self._has_time):
            return None
        context, run, rows, loss = self.context, self.runs[0], self.rows, self.loss
        score, val = context.evaluator.score, run.spec.fold.val
        parts = (rows, context.learner.outputs(run, rows)), (val, np.asarray(run.outputs))
        guess = run.val_loss[0] if self.target.kind == "custom" else score(loss, val, context.guess(val))
        has_classes = self.target.kind == "classes"
        hits = [float((said.argmax(1) == self.problem.y[part]).mean()) for part, said in parts if has_classes]
        return Fit(
            train_loss=score(loss, *parts[0]),
            val_loss=score(loss, *parts[1]),
            guess_loss=guess or 1e-12,
            accuracies=hits,
            rows=len(run.spec.fold.train),
            has_few_rows=len(run.spec.fold.train) < max(300, 20 * self.target.n_outputs * has_classes),
            luck=guess - score(loss, rows, context.guess(rows)) if has_classes and self.target.n_outputs == 2 else 0.0,
            last_gap=(run.val_loss[-1] - run.train_loss[-1]) / abs(guess or 1e-12),
        )

    @cached_property
    def validated(self) -> tuple[Rows, np.ndarray]:
        """The validation rows of all `runs`, and their outputs."""
        return out_of_sample(self.runs)

    @cached_property
    def predictions(self) -> Predictions | None:
        if not self.runs or self.target.kind != "classes":
            return None
        metric, held_out = self.context.metric, len(self.validated[0])
        return Predictions(
            *self._predicted(), held_out, bool(metric.has_threshold and (metric.scorer or metric.required))
        )

    def _predicted(self) -> tuple[Rows, np.ndarray]:
        return self.validated

    def curves_of(self, run: Run) -> Curves | None:
        return curves_of(np.array(run.train_loss), np.array(run.val_loss)) if self.is_network else None

    def gain_over_guess(self, rows: Rows, outputs: np.ndarray, metric: Metric) -> Estimate:
        context = self.context
        return context.scored(rows, outputs, metric).gain_over(context.scored(rows, context.guess(rows), metric))

    def beats_chance(self) -> bool:
        """By its labels. An overconfident model can have a worse loss than a guess, and yet know much."""
        if self.target.kind != "classes":
            return False
        y, said, count = self.problem.y[self.validated[0]], self.validated[1].argmax(1), self.target.n_outputs
        chance = np.bincount(y, minlength=count) @ np.bincount(said, minlength=count) / len(y) ** 2
        return bool((said == y).mean() > chance + 3.5 * np.sqrt(chance * (1 - chance) / len(y)))


def out_of_sample(runs: Sequence[Run]) -> tuple[Rows, np.ndarray]:
    done = [(run.spec.fold.val, run.outputs) for run in runs if run.outputs is not None]
    return np.concatenate([rows for rows, _ in done]), np.concatenate([outputs for _, outputs in done])


def some(rows: Rows, most: int) -> Rows:
    """In an order that owes nothing to the file's, which may be sorted by class."""
    rows = rows[:: max(1, len(rows) // (4 * most))]
    return rows[np.argsort(mix(rows))[:most]]


def _patterns(rows: np.ndarray, train: np.ndarray, *, are_among: bool) -> dict[str, np.ndarray]:
    """What inverting, flipping or swapping the channels of images changes, even if they are standardised afterwards."""
    # A training row is left out of the sum that it is compared with, since it would resemble itself.
    typical = train.sum(0, dtype=float) - (rows if are_among else 0)
    rows, typical = (
        (each - each.mean(-1, keepdims=True)) / (each.std(-1, keepdims=True) + 1e-12) for each in (rows, typical)
    )
    return {"each row's skew": (rows**3).mean(1), "each row's correlation with the mean": (rows * typical).mean(1)}


def _numbers(column: Any) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    try:
        return column.factorize(sort=column.dtype.kind == "M")[0]
    except TypeError:  # cells that hold lists
        return np.zeros(len(column))
