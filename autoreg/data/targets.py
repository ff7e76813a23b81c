"""Infer the task, and translate between the user's labels and what a model learns."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.target import Target

_SURELY_CLASSES, _SURELY_QUANTITY = 10, 100
"""Whole numbers with up to this many, or over this many, distinct values need no `task`."""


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
