"""What it costs to shuffle each column of the test rows (permutation importance; Breiman, 2001)."""

import math
import warnings
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.core.metrics import default_metric
from autoreg.data.inputs import Rows, is_frame, take, thinned
from autoreg.data.problem import Problem
from autoreg.finalize.tuned import Tuned
from autoreg.training.context import Context

_ROWS, _MOST_SHUFFLES = 3000, 5
"""Predicted for each column. Fewer test rows are shuffled several times."""
_SECONDS_PER_COLUMN = 0.005


def column_importances(result: Tuned) -> dict[Any, Estimate]:
    """The rise in log loss or RMSE, largest first, for the model from before the refit: it has not seen these rows."""
    from autoreg.data.tables import encoding

    if (context := result.context) is None:
        raise InputError("A loaded result has no rows to shuffle. Call column_importances() before you save it.")
    problem, predictor, rng = context.problem, result.before_refit, np.random.default_rng(context.options.seed)
    if not (names := _columns(problem)):
        raise InputError("column_importances needs a table or a dense matrix, and a model that predicts its target.")
    rows, metric = _rows(problem), default_metric(problem.target.predicted)
    inputs = take(problem.inputs, rows)
    # A column's encoded columns are shuffled together, which is the same as encoding the shuffled table.
    sources = np.array(encoding.source_columns(problem.preprocessor) if predictor.encodes else list(map(str, names)))
    order, found = rng.permutation(len(rows)), {}
    with warnings.catch_warnings(action="ignore"):
        intact = context.scored(rows, predictor.fitted.outputs(inputs), metric)
        for name in names:
            shuffled, places = inputs.copy(), np.flatnonzero(sources == str(name))
            if is_frame(inputs):
                shuffled[name] = inputs[name].array[order]
            else:
                shuffled[:, places] = inputs[np.ix_(order, places)]
            found[name] = intact.gain_over(context.scored(rows, predictor.fitted.outputs(shuffled), metric))
    return dict(sorted(found.items(), key=lambda pair: -pair[1].value))


def importances_within(result: Tuned, seconds: float) -> dict[Any, Estimate] | None:
    """None where there are no columns, or measuring them would likely take longer."""
    if result.context is None or not 0 < _likely_seconds(result.context) < seconds:
        return None
    return column_importances(result)


def _likely_seconds(context: Context) -> float:
    each_row = context.options.ensemble * context.learner.traits.seconds_per_row
    return len(_columns(context.problem)) * (_SECONDS_PER_COLUMN + len(_rows(context.problem)) * each_row)


def _columns(problem: Problem) -> list[Any]:
    """A matrix's are numbered."""
    if problem.target.predicted.kind == "custom":
        return []
    return list(problem.columns or range(problem.inputs.shape[1] if problem.is_matrix else 0))


def _rows(problem: Problem) -> Rows:
    rows = thinned(problem.split.test, _ROWS)
    return np.tile(rows, min(_MOST_SHUFFLES, math.ceil(_ROWS / len(rows))))
