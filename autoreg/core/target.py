"""What a model predicts, and how that translates to and from the user's labels."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from autoreg.core.errors import InputError

Kind = Literal["classes", "multilabel", "tokens", "regression", "custom"]
LOSS, SHARE, BLOCK, PREDICTIONS = range(4)
"""The columns of the outputs under `Target.by_loss`. A row has its batch's loss, and a share in the mean of those.
Rows of different blocks never meet in a batch. The flattened predictions follow, if metrics can use them."""


@dataclass(frozen=True)
class Target:
    """The task. Whatever the model, its *outputs* take one form for each kind:

    - classes: probabilities, (rows, classes); tokens: the same for each position, (rows, ..., classes);
    - multilabel: probabilities, (rows, labels); regression: values in the target's units and shape;
    - custom: as the model gives them, for a loss that only the user understands. But see `by_loss`.
    """

    kind: Kind
    classes: np.ndarray | None = None
    shape: tuple[int, ...] = ()
    """Of one row's target."""
    positive: int | None = None
    """The index of the class of interest."""
    ignore_index: int = -100
    shift: int = 0
    """1 where each position predicts the label of the next, as in a causal language model."""
    is_mask: bool = False
    """Whether the labels of a multilabel target are the pixels of one mask, to be scored as so many rows."""
    summed: bool = False
    """Whether the loss adds up its rows. It is then reported for one row."""
    by_loss: bool = False
    """Whether the loss needs more than the predictions, so that it is computed as the model runs (see `LOSS`)."""
    inner: "Target | None" = None
    """Under `by_loss`, the task of the predictions, if they answer to the labels."""
    measurable: bool = False
    """Whether the outputs then hold the predictions too."""

    @property
    def predicted(self) -> "Target":
        """What a trained model's predictions mean."""
        return self.inner or self

    def predictions_in(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs of this task, from those of the `by_loss` task round it."""
        per_class = (self.n_outputs,) if self.kind in ("classes", "tokens") else ()
        return outputs[:, PREDICTIONS:].reshape(len(outputs), *self.shape, *per_class)

    @property
    def n_values(self) -> int:
        """The size of one row's outputs."""
        if self.by_loss:
            return PREDICTIONS + (self.predicted.n_values if self.measurable else 0)
        return self.n_outputs * (math.prod(self.shape) if self.kind == "tokens" else 1)

    @property
    def n_outputs(self) -> int:
        return int(np.prod(self.shape)) if self.classes is None else len(self.classes)

    @property
    def is_classification(self) -> bool:
        return self.classes is not None

    def encode(self, labels: np.ndarray) -> np.ndarray:
        if self.inner:
            return self.inner.encode(labels)
        if self.shift:
            labels = np.pad(labels[:, 1:].astype(np.int64), [(0, 0), (0, 1)], constant_values=self.ignore_index)
        if self.kind == "classes":
            assert self.classes is not None
            if labels.dtype == object:  # a search that compares Python strings is ten times slower
                code_of = {label: code for code, label in enumerate(self.classes.tolist())}
                codes = np.array([code_of.get(label, 0) for label in labels], dtype=np.int64)
            else:
                codes = np.searchsorted(self.classes, labels).clip(max=len(self.classes) - 1)
            if (unknown := self.classes[codes] != labels).any():
                raise InputError(f"The label {labels[unknown].tolist()[0]!r} is not among the model's classes.")
            return codes
        return labels if self.kind == "custom" else labels.astype(np.int64 if self.kind == "tokens" else np.float64)

    def of_positive(self, y: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row is of the positive class, and the probability that the outputs give it."""
        return y == self.positive, outputs[:, self.positive]

    def decide(self, outputs: np.ndarray, threshold: float | None = None) -> np.ndarray:
        """Encoded predictions. `threshold` is the probability from which the positive class is predicted."""
        if self.kind == "multilabel":
            return (outputs > 0.5 if threshold is None else outputs >= threshold).astype(np.int64)
        if self.classes is None:
            return outputs
        if threshold is None or self.positive is None:
            return outputs.argmax(-1)
        others = np.where(np.arange(len(self.classes)) == self.positive, -1, outputs).argmax(-1)
        return np.where(outputs[..., self.positive] >= threshold, self.positive, others)

    def decode(self, outputs: np.ndarray, threshold: float | None = None) -> np.ndarray:
        """Predictions as the user's labels, or in the user's units."""
        if self.inner:
            return self.inner.decode(outputs, threshold)
        decided = self.decide(outputs, threshold)
        return self.classes[decided] if self.kind == "classes" and self.classes is not None else decided

    def guess(self, y: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """The best output for one row without looking at it: the class shares, or the mean."""
        if self.inner:
            return np.r_[np.nan, 1, 0, self.inner.guess(y, weight).ravel()]
        if self.kind in ("classes", "tokens"):
            seen = y[y != self.ignore_index]
            counts = np.bincount(seen, weight if self.kind == "classes" else None, self.n_outputs) + 0.5
            return np.broadcast_to(counts / counts.sum(), (*y.shape[1:], self.n_outputs))
        return np.average(y, axis=0, weights=weight)

    def __str__(self) -> str:
        if self.inner:
            return f"{self.inner}, by your own loss"
        if self.is_mask:
            return "binary classification of each pixel"
        if self.kind == "tokens" and not self.shape:
            return f"classification, {self.n_outputs} classes"
        return {
            "classes": "binary classification" if self.n_outputs == 2 else f"classification, {self.n_outputs} classes",
            "multilabel": f"multi-label classification, {self.n_outputs} labels",
            "tokens": f"per-token classification, {self.n_outputs} classes",
            "regression": "regression" + (f", {self.n_outputs} outputs" if self.n_outputs > 1 else ""),
            "custom": "your own loss",
        }[self.kind]
