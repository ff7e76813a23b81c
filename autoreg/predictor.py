"""Raw inputs in; the user's labels and units out."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoreg.data.inputs import Storage, as_array, as_inputs, is_frame
from autoreg.data.targets import Target
from autoreg.errors import InputError
from autoreg.learners.protocol import Fitted


@dataclass(frozen=True)
class Predictor:
    fitted: Fitted
    target: Target
    preprocessor: Any
    columns: dict[Any, Storage] | None
    """The table's feature columns before encoding, and how each was stored."""
    threshold: float | None
    """The probability from which the positive class is predicted, if one was tuned."""

    def outputs(self, x: Any) -> np.ndarray:
        return self.fitted.outputs(x if self.columns is None else self._encoded(x, self.columns))

    def predict(self, x: Any) -> np.ndarray:
        return self.target.decode(self.outputs(x), self.threshold)

    def predict_proba(self, x: Any) -> np.ndarray:
        if not self.target.is_classification:
            raise InputError(f"There are no class probabilities, since the task is {self.target}. Use predict.")
        return self.outputs(x)

    def text_columns(self) -> list[str]:
        """The columns of a file that must stay as written, to mean what they meant in training."""
        from autoreg.data import encoding

        if self.preprocessor is not None:
            return encoding.text_columns(self.preprocessor)
        return [
            str(name)
            for name, storage in (self.columns or {}).items()
            if storage == "text" or (isinstance(storage, list) and any(isinstance(each, str) for each in storage))
        ]

    def _encoded(self, x: Any, columns: dict[Any, Storage]) -> Any:
        import pandas as pd

        from autoreg.data import encoding
        from autoreg.data.files import read_table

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
        return encoding.as_stored(x, columns) if self.preprocessor is None else encoding.encode(self.preprocessor, x)
