"""What a `.joblib` export holds. This module's code goes into the file, so it must import nothing of autoreg's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Model:
    """A tuned model, from raw rows to labels."""

    prepare: Callable[[Any], Any]
    outputs: Callable[[Any], np.ndarray]
    classes_: np.ndarray | None
    is_multilabel: bool
    positive: int | None
    threshold: float | None

    def predict_proba(self, x: Any) -> np.ndarray:
        if self.classes_ is None:
            raise ValueError("A regressor has no class probabilities. Use predict.")
        return self.outputs(self.prepare(x))

    def predict(self, x: Any) -> np.ndarray:
        outputs = self.outputs(self.prepare(x))
        if self.is_multilabel:
            return (outputs > 0.5 if self.threshold is None else outputs >= self.threshold).astype(np.int64)
        if self.classes_ is None:
            return outputs
        if self.threshold is not None:
            outputs[:, self.positive] = np.where(outputs[:, self.positive] >= self.threshold, 2, -1)
        return self.classes_[outputs.argmax(-1)]


@dataclass
class Table:
    """From a DataFrame, or what pandas makes one of, to the model's inputs."""

    columns: Sequence[Any]
    unused: Sequence[Any]
    """Such as ids, which new rows need not have."""
    spellings: Mapping[Any, Mapping[str, Any]]
    categories: Mapping[Any, Sequence[Any]]
    encoder: Any

    def __call__(self, x: Any) -> Any:
        import pandas as pd

        table = pd.DataFrame(x, columns=self.columns if isinstance(x, np.ndarray) else None)
        table = table[[name for name in self.columns if name not in self.unused]]
        table = table.reindex(columns=self.columns, fill_value=0)
        for name, usual in self.spellings.items():
            cells = table[name].astype(object).astype("str")
            table[name] = cells.mask(cells.isin(usual), cells.map(usual))
        for name, levels in self.categories.items():
            table[name] = table[name].astype("category").cat.set_categories(levels)
        return table if self.encoder is None else np.asarray(self.encoder.transform(table), np.float32)


@dataclass
class Estimator:
    """The outputs of a scikit-learn estimator, as `FittedEstimator` gives them."""

    model: Any
    reads_text: bool
    kind: str
    shape: tuple[int, ...]
    inverse_temperature: float | None
    spread: np.ndarray | None
    """From the probabilities of the classes that it knows to those of all."""

    def __call__(self, x: Any) -> np.ndarray:
        from scipy.special import expit, softmax

        x = x.iloc[:, 0].fillna("").to_numpy(object) if self.reads_text and hasattr(x, "columns") else x
        if self.kind == "regression":
            return np.asarray(self.model.predict(x), np.float64).reshape(-1, *self.shape)
        if self.inverse_temperature is not None:
            logits = self.inverse_temperature * self.model.decision_function(x)
            logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
            said = expit(logits) if self.kind == "multilabel" else softmax(logits, axis=1)
        elif isinstance(said := self.model.predict_proba(x), list):
            said = np.column_stack([each @ (known == 1) for each, known in zip(said, self.model.classes_, strict=True)])
        return said if self.spread is None else said @ self.spread


@dataclass
class Network:
    """The outputs of a network, or the mean of several, as `FittedNetwork` gives them."""

    members: Sequence[Any]
    float_type: Any
    integers_as_floats: bool
    kind: str
    shape: tuple[int, ...]
    link: str
    classes_first: bool
    shift: list[float]
    scale: list[float]

    def __call__(self, x: Any) -> np.ndarray:
        import torch

        x = torch.tensor(np.asarray(x))
        batches = x.to(self.float_type if x.is_floating_point() or self.integers_as_floats else torch.long).split(1024)
        with torch.no_grad():
            return torch.cat([self.blend([each(x.clone()) for each in self.members], len(x)) for x in batches]).numpy()

    def blend(self, returned: Sequence[Any], rows: int) -> Any:
        """`returned` has each member's tensor for one batch."""
        return sum(self._read(each.double(), rows) for each in returned) / len(returned)

    def _read(self, output: Any, rows: int) -> Any:
        import torch

        if self.kind == "custom":
            return output
        if self.kind == "regression":
            output = output.reshape(rows, *self.shape)
            scale, shift = (output.new_tensor(each) for each in (self.scale, self.shift))
            return output * scale.view(self.shape) + shift.view(self.shape) if self.scale else output
        if self.kind == "multilabel":
            return (output.sigmoid() if self.link == "none" else output).reshape(rows, *self.shape)
        if self.kind == "tokens":
            output = output.movedim(1, -1) if self.classes_first else output
        else:
            output = output.reshape(rows, -1)
        if self.link == "softmax":
            return output
        logits = output.logit(1e-7) if self.link == "sigmoid" else output
        return (torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits).softmax(-1)


def unchanged(x: Any) -> Any:
    return x
