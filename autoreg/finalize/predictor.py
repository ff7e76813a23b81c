"""Raw inputs in; the user's labels and units out."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoreg.core.errors import InputError, naming_sklearn_version
from autoreg.core.target import Target
from autoreg.data.inputs import ColumnType, as_array, as_inputs, is_frame
from autoreg.data.problem import Problem
from autoreg.data.tables.ranges import Ranges, unfamiliar
from autoreg.learners.protocol import Fitted


@dataclass(frozen=True)
class Predictor:
    fitted: Fitted
    target: Target
    preprocessor: Any
    columns: dict[Any, ColumnType] | None
    """The table's feature columns before encoding, and how each was stored."""
    threshold: float | None
    """The probability from which the positive class is predicted, if one was tuned."""
    ranges: Ranges | None = None
    """What the columns held in training."""
    sklearn_version: str | None = None
    """Of a loaded one that holds estimators: the scikit-learn that fitted them."""

    @classmethod
    def of(cls, problem: Problem, fitted: Fitted, threshold: float | None, *, refitted: bool) -> "Predictor":
        """`refitted` says whether the model has learned from the held-out rows too."""
        preprocessor = problem.refit_preprocessor if refitted else problem.preprocessor
        return cls(fitted, problem.target, preprocessor, problem.columns, threshold, problem.ranges)

    def outputs(self, x: Any) -> np.ndarray:
        with naming_sklearn_version(self.sklearn_version):
            if self.columns is None:
                outputs = self.fitted.outputs(x)
                doubts = unfamiliar(self.ranges, as_array(x)) if self.ranges and hasattr(x, "shape") else []
            else:
                inputs, doubts = self._from_table(self.as_table(x, self.columns), self.columns)
                outputs = self.fitted.outputs(inputs)
        if doubts:
            advice = "Predictions for such rows are guesses. Check the units and spelling, or tune on newer rows."
            warnings.warn(" ".join([*doubts, advice]), stacklevel=4)
        return outputs

    def predict(self, x: Any) -> np.ndarray:
        return self.target.decode(self.outputs(x), self.threshold)

    def predict_proba(self, x: Any) -> np.ndarray:
        if not self.target.predicted.is_classification:
            raise InputError(f"There are no class probabilities, since the task is {self.target}. Use predict.")
        return self.outputs(x)

    @property
    def encodes(self) -> bool:
        """Whether the preprocessor turns a table into numbers. If not, the model takes the table itself."""
        return hasattr(self.preprocessor, "table_columns_")

    def text_columns(self) -> list[str]:
        """The columns of a file that must stay as written, to mean what they meant in training."""
        from autoreg.data.tables import encoding

        if self.encodes:
            return encoding.text_columns(self.preprocessor)
        return [
            str(name)
            for name, column_type in (self.columns or {}).items()
            if column_type == "text"
            or (isinstance(column_type, list) and any(isinstance(each, str) for each in column_type))
        ]

    def _from_table(self, frame: Any, columns: dict[Any, ColumnType]) -> tuple[Any, list[str]]:
        """The model's inputs, and the ways in which the table is unlike the training rows."""
        from autoreg.data.tables import encoding, money

        if self.encodes:
            inputs = encoding.encode(self.preprocessor, frame)
        else:  # Any preprocessor only sets the ids to zero, which this does too.
            inputs = encoding.as_stored(frame, columns, getattr(self.preprocessor, "table_ids_", ()))
        if self.ranges is None:
            return inputs, []
        numbers = self.ranges["names"] or []
        table = encoding.match_columns(frame, [*numbers, *self.ranges["levels"]])
        money.require_same_currencies(self.ranges["currencies"], money.currencies(table, self.ranges["currencies"]))
        return inputs, unfamiliar(self.ranges, table, any_spelling=self.encodes)

    def as_table(self, x: Any, columns: dict[Any, ColumnType]) -> Any:
        import pandas as pd

        from autoreg.data.tables.files import read_table

        if isinstance(x, str | os.PathLike):
            x = read_table(os.fspath(x), text_columns=self.text_columns())
        elif isinstance(x, dict) or (isinstance(x, list) and x and isinstance(x[0], dict)):
            x = pd.DataFrame(x if isinstance(x, list) or np.ndim(next(iter(x.values()))) else [x])
        elif isinstance(x, pd.Series):
            x = pd.DataFrame([x.to_dict()]) if len(columns) > 1 else x.to_frame(next(iter(columns)))
        elif not is_frame(x := as_inputs(x)):
            array = as_array(x)
            if array.shape[1:] != (len(columns),):
                raise InputError(
                    f"x has shape {array.shape}, but the model was tuned on a table of {len(columns)} columns. "
                    "Pass a DataFrame with those columns."
                )
            x = pd.DataFrame(array, columns=list(columns)).infer_objects()
        return x
