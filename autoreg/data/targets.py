"""Infer the task, and translate between the user's labels and what a model learns."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from autoreg.errors import InputError, did_you_mean

Kind = Literal["classes", "multilabel", "tokens", "regression", "custom"]
_SURELY_CLASSES, _SURELY_QUANTITY = 10, 100
"""Whole numbers with up to this many, or over this many, distinct values need no `task`."""
LOSS, SHARE, BLOCK, PREDICTIONS = range(4)
"""The columns of the outputs under `Target.by_loss`. A row has its batch's loss, and a share in the mean of those.
Rows of different blocks never meet in a batch. The flattened predictions follow, if metrics can use them."""


@dataclass(frozen=True)
class Hint:
    """What the model and its training say about the task."""

    task: str | None = None
    shape: tuple[int, ...] | None = None
    """Of the model's output for one row."""
    custom_loss: bool = False
    ignore_index: int = -100
    shift: int = 0
    summed: bool = False
    by_loss: bool = False
    """These three are as in `Target`."""
    aligned: bool = True
    """Whether the model's predictions answer to the labels, position by position."""
    measurable: bool = True
    """Whether, under `by_loss`, metrics can be computed from the predictions too."""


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


def infer_target(labels: np.ndarray, task: str | None, positive: Any, hint: Hint) -> Target:
    if not hint.by_loss:
        return replace(_infer(labels, task, positive, hint), summed=hint.summed)
    inner = None
    if hint.aligned:
        with suppress(_Mismatch):
            inner = _infer(labels, task, positive, replace(hint, custom_loss=False))
    measurable = inner is not None and hint.measurable
    return Target(
        "custom", shape=labels.shape[1:], summed=hint.summed, by_loss=True, inner=inner, measurable=measurable
    )


def _infer(labels: np.ndarray, task: str | None, positive: Any, hint: Hint) -> Target:
    if task and hint.task and task != hint.task and hint.shape is None:
        raise InputError(f"task is {task!r}, but the model is made for {hint.task}. Change one of them.")
    task = task or hint.task
    numeric = labels.dtype.kind in "biuf"
    if task == "regression" and not numeric:
        raise InputError(
            f"Regression needs a numeric target, got {labels.ravel()[:1].tolist()[0]!r}. "
            'Convert it to numbers, or use a classifier with task="classification".'
        )
    try:
        target = _one_column(labels, task, hint) if labels.ndim == 1 else _several_columns(labels, task, hint)
    except _Mismatch:
        if not (hint.custom_loss and numeric):
            raise
        return Target("custom", shape=labels.shape[1:])
    if target.kind == "regression" and (labels == labels[0]).all():
        raise InputError(f"The target is {labels[0]} in every row, so there is nothing to learn. Check the column.")
    if target.kind != "classes" or target.classes is None:
        if positive is not None:
            raise InputError(f"positive={positive!r} names a class, but the task is {target}. Leave it out.")
        return target
    return Target("classes", target.classes, positive=_positive(target.classes, labels, positive))


class _Mismatch(InputError):
    """The model's outputs do not fit the target, as the usual losses would need."""


def _one_column(labels: np.ndarray, task: str | None, hint: Hint) -> Target:
    distinct = np.array(sorted(set(labels)), dtype=object) if labels.dtype == object else np.unique(labels)
    numeric = labels.dtype.kind in "biuf"
    whole = labels.dtype.kind != "f" or bool((distinct == distinct.round()).all())
    width = None if hint.shape is None else int(np.prod(hint.shape))
    if hint.shape is not None and sum(size > 1 for size in hint.shape) > 1:
        raise _Mismatch(
            f"The model gives outputs of shape {hint.shape} for each row, but the target has one value for each row. "
            "Pool or flatten them before the last layer."
        )
    n_classes = width or (int(distinct[-1]) + 1 if hint.custom_loss and task == "classification" and numeric else 0)
    if numeric and whole and task != "regression" and n_classes > 1 and hint.ignore_index in distinct:
        seen = distinct[distinct != hint.ignore_index]
        if len(seen) and seen[0] >= 0 and seen[-1] < n_classes:  # each row is a sequence of one token
            return Target("tokens", np.arange(n_classes), ignore_index=hint.ignore_index)
    if task is None:
        fits = len(distinct) in (2, width) and len(distinct) > 1
        task = "classification" if not numeric or fits else _numeric_task(distinct, labels, whole, width)
        if not fits and not numeric and len(distinct) > max(_SURELY_CLASSES, len(labels) // 2):
            raise InputError(
                f"The target is text with {len(distinct):,} values in {len(labels):,} rows, like {labels.item(0)!r}. "
                'If it is a quantity, convert it to numbers. If these are classes, pass task="classification".'
            )
    if task == "regression":
        if width not in (None, 1):
            raise _Mismatch(
                f"The target is one quantity, but the model has {width} outputs. Give the last layer 1 output."
            )
        return Target("regression")
    if len(distinct) == 1:
        raise InputError(f"The target has only one class, {distinct.tolist()[0]!r}. Add rows of the other classes.")
    if not whole and len(distinct) != width and len(distinct) > min(_SURELY_CLASSES, len(labels) // 2):
        raise InputError(
            f"Unknown label type: the target is continuous, with {len(distinct):,} values such as {distinct[0]:.4g}. "
            'For a quantity, use a regressor with task="regression".'
        )
    if width is None or len(distinct) == max(width, 2):
        return Target("classes", distinct)
    if len(distinct) < width and numeric and whole and distinct[0] >= 0 and distinct[-1] < width:
        return Target("classes", np.arange(width).astype(labels.dtype if labels.dtype.kind != "b" else int))
    remedy = ' If the target is a quantity, pass Data(..., task="regression").' if width == 1 and numeric else ""
    raise _Mismatch(
        f"The target has {len(distinct)} classes, but the model has {width} output{'s' * (width > 1)}. "
        f"Give the last layer {len(distinct)} outputs.{remedy}"
    )


def _numeric_task(distinct: np.ndarray, labels: np.ndarray, whole: bool, width: int | None) -> str:
    if not whole:
        return "regression"
    if width is not None:
        few = len(distinct) <= (_SURELY_CLASSES if labels.dtype.kind != "f" else 1)
        return "classification" if width > 1 or few else "regression"
    if len(distinct) <= min(_SURELY_CLASSES, len(labels) // 2):
        return "classification"
    numbered = distinct[0] in (0, 1) and distinct[-1] - distinct[0] + 1 == len(distinct)
    if len(distinct) > len(labels) // 2 or (len(distinct) > _SURELY_QUANTITY and not numbered):
        return "regression"
    raise InputError(
        f"The target has {len(distinct)} whole numbers from {distinct[0]:g} to {distinct[-1]:g}, which could be "
        'classes or a quantity. Say which: task="classification" or task="regression".'
    )


def _several_columns(labels: np.ndarray, task: str | None, hint: Hint) -> Target:
    shape = labels.shape[1:]
    if labels.dtype.kind not in "biuf":
        raise InputError("A target of several columns must hold numbers, or 0 and 1 for labels. Encode it so.")
    if hint.shape is not None and np.prod(hint.shape) != np.prod(shape):
        n_classes = hint.shape[-1] if hint.shape[:-1] == shape else hint.shape[0] if hint.shape[1:] == shape else 0
        seen = labels[labels != hint.ignore_index]
        if not n_classes or task == "regression" or (seen != seen.round()).any():
            raise _Mismatch(
                f"The model gives outputs of shape {hint.shape} for each row, but the target has shape {shape}. "
                f"Give the last layer {int(np.prod(shape))} outputs."
            )
        if seen.size == 0 or seen.min() < 0 or seen.max() >= n_classes:
            raise InputError(
                f"Per-token targets must lie in 0 to {n_classes - 1}, the model's outputs, or be {hint.ignore_index} "
                f"to be ignored, but they run from {labels.min()} to {labels.max()}. For another padding value, pass "
                "Training(loss=nn.CrossEntropyLoss(ignore_index=...))."
            )
        return Target("tokens", np.arange(n_classes), shape, ignore_index=hint.ignore_index, shift=hint.shift)
    binary = bool(((labels == 0) | (labels == 1)).all())
    if not binary and task != "regression" and np.isin(labels, (0, 1, hint.ignore_index)).all():
        raise _Mismatch(
            f"The target is 0, 1 or {hint.ignore_index}, but nothing can be ignored with one output for each position. "
            "Give the model two outputs for each, or pass a Training(loss=...) that masks those positions."
        )
    if task == "classification" and not binary:
        raise InputError("Multi-label targets must be 0 or 1 in every column. For classes, pass one column of labels.")
    if binary and task != "regression":
        is_mask = max(len(shape), len(hint.shape or ())) > 1
        return Target("multilabel", np.arange(int(np.prod(shape))), shape, is_mask=is_mask)
    return Target("regression", shape=shape)


def _positive(classes: np.ndarray, labels: np.ndarray, positive: Any) -> int | None:
    """The class named; for two classes otherwise 1 or True if they are coded so, or else the rarer."""
    names = classes.tolist()
    if positive is not None:
        matches = [i for i, name in enumerate(names) if name == positive or str(name) == str(positive)]
        if not matches:
            raise InputError(f"positive={positive!r} is not a class of the target. {did_you_mean(positive, names)}")
        return matches[0]
    if len(names) != 2:
        return None
    return names.index(1) if 1 in names else int((labels == classes[1]).mean() <= 0.5)
