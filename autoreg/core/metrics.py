"""Metrics in their natural units, computed from a model's outputs on all rows at once."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.scorers import QUICK, TINY, replay_class, weighted_mean
from autoreg.core.target import LOSS, SHARE, Target
from autoreg.core.thresholds import Cuts, Requirements

_ROWS, _POSITIVES = 200, 10
"""Of the made-up rows that show what a scorer cares about."""
_MOST_LABELS = 200_000
"""Of a multilabel target, to choose its one threshold by."""
_ALIASES = {"rmse": "root_mean_squared_error", "mse": "mean_squared_error", "mae": "mean_absolute_error"}
_ALIASES |= {"auc": "roc_auc", "mcc": "matthews_corrcoef", "logloss": "log_loss"}
_LABELS = {"root_mean_squared_error": "RMSE", "mean_squared_error": "MSE", "mean_absolute_error": "MAE", "r2": "R²"}
_LABELS |= {"roc_auc": "ROC AUC", "f1": "F1"}
_SHARES = ("accuracy", "precision", "recall", "f1", "fbeta", "jaccard", "auc")
_AT_MOST_ONE = ("r2", "d2_", "explained_variance", "matthews", "kappa")
_PIXEL = Target("classes", np.arange(2), positive=1)
_FOR_REGRESSION = ("error", "r2", "deviance", "explained_variance", "pinball", "tweedie")


@dataclass(frozen=True)
class Metric:
    """A way to score outputs. `name` is scikit-learn's, without `neg_`."""

    name: str
    greater_is_better: bool
    target: Target
    scorer: Any = None
    """The scikit-learn scorer, for a metric with no quick form here."""
    loss: Callable[[np.ndarray, np.ndarray, np.ndarray | None], float] | None = None
    """The user's own loss of (y, outputs, weight), where that is the metric."""
    on_labels: bool = False
    """Whether it scores predicted labels, and not probabilities or values."""
    nested: bool = False
    """Whether `target` is the inner task of one that is scored by its loss, whose outputs hold more."""
    required: Requirements | None = None
    """What the threshold must meet."""

    @property
    def label(self) -> str:
        return _LABELS.get(self.name, self.name.replace("_", " "))

    @property
    def sign(self) -> int:
        """Multiplies a score into something to minimise."""
        return -1 if self.greater_is_better else 1

    @property
    def bounds(self) -> tuple[float, float]:
        if self.loss or not self.is_stock:
            return (-math.inf, math.inf)
        if not self.greater_is_better:
            return (0.0, math.inf)
        if any(word in self.name for word in _AT_MOST_ONE):
            return (-math.inf, 1.0)
        return (0.0, 1.0) if any(word in self.name for word in _SHARES) else (-math.inf, math.inf)

    @property
    def is_stock(self) -> bool:
        """Whether it is one of scikit-learn's, and not a function of the user's."""
        function = getattr(self.scorer, "_score_func", self.scorer)
        return function is None or getattr(function, "__module__", "").startswith("sklearn.")

    @property
    def has_threshold(self) -> bool:
        decides = self.on_labels or self.required is not None
        return decides and (self.target.positive is not None or self.target.kind == "multilabel")

    @cached_property
    def ignored_mistake(self) -> str | None:
        """The kind of mistake that costs nothing, as a false positive does under recall."""
        if not (self.has_threshold and self.on_labels and self.scorer):
            return None
        perfect = self._on_made_up_rows(flagged=_POSITIVES)
        extremes = {"false_positive": _ROWS - 1, "false_negative": 1}
        return next((name for name, flagged in extremes.items() if self._on_made_up_rows(flagged) == perfect), None)

    def _on_made_up_rows(self, flagged: int, threshold: float | None = None) -> float:
        """The score for being sure that so many of the first rows are positive, where `_POSITIVES` of them are."""
        target = _PIXEL if self.target.is_mask else self.target
        if target.positive is None:
            y = np.stack([np.zeros(target.shape, int), np.ones(target.shape, int)])
            outputs = y.astype(float)
        else:
            y = np.array([int(target.positive == 0), target.positive])
            outputs = np.eye(target.n_outputs)[y]
        truth, said = ((np.arange(_ROWS) < count).astype(int) for count in (_POSITIVES, flagged))
        return replace(self, target=target, nested=False).score(y[truth], outputs[said], threshold=threshold)

    @property
    def rules_out_refit(self) -> bool:
        """Whether the threshold must be chosen for the very model that is returned, on rows that it has not seen.

        A refit moves the probabilities a little. That hardly changes accuracy or F1, but it can break a floor.
        """
        if not self.has_threshold or self.required or self.ignored_mistake:
            return self.has_threshold
        # A plain function of (model, x, y) may ask only for probabilities, and then no threshold moves it.
        return not self.is_stock and self._on_made_up_rows(_POSITIVES, 0.0) != self._on_made_up_rows(_POSITIVES)

    @cached_property
    def aim(self) -> "Metric":
        """What the threshold is chosen by: this metric, unless there are costs, or it cannot rank thresholds."""
        if self.required is None or (self.on_labels and not self.required.costs and not self.ignored_mistake):
            return self
        return replace(resolve_metric(self.required.aim, self.target), nested=self.nested)

    def rows_that_count(self, y: np.ndarray) -> float:
        """How many rows a share such as recall rests on: with a rare class, far fewer than there are."""
        if self.target.kind != "classes" or self.scorer is None:
            return len(y)
        counts = np.bincount(y, minlength=self.target.n_outputs)
        if self.target.positive is not None and "auc" not in self.name and self._is_about_one_class():
            return max(1, counts[self.target.positive])
        if self.name == "accuracy" or getattr(self.scorer, "_kwargs", {}).get("average") in ("micro", "weighted"):
            return len(y)
        return np.count_nonzero(counts) ** 2 / (1 / counts[counts > 0]).sum()

    def score(
        self, y: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None = None, threshold: float | None = None
    ) -> float:
        """The score of `outputs` (see `Target`) against encoded targets; NaN where it is undefined."""
        if self.loss:
            return self.loss(y, outputs, weight)
        if self.nested:
            return replace(self, nested=False).score(y, self.target.predictions_in(outputs), weight, threshold)
        if self.target.is_mask:
            return replace(self, target=_PIXEL).score(*self._pixels(y, outputs, weight, threshold))
        if self.target.kind == "tokens":
            counted = y != self.target.ignore_index
            weight = None if weight is None else weight[counted.nonzero()[0]]
            y, outputs = y[counted], outputs[counted]
        if len(y) == 0 or not np.isfinite(outputs).all():
            return math.nan
        if self.scorer is None:
            return float(
                QUICK[self.name](y, self.target.decide(outputs, threshold) if self.on_labels else outputs, weight)
            )
        try:
            return self._call_scorer(y, outputs, weight, threshold)
        except ValueError:  # such as AUC on rows of one class
            return math.nan

    def best_threshold(
        self, y: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None = None, *, tries: int | None = None
    ) -> float | None:
        """The probability from which to predict the positive class, or None if the likeliest class does as well.

        With `tries=1`, which is quick enough for every epoch, it flags as many rows as are positive. So it does for a
        metric that ignores one kind of mistake, since that would be best at flagging nearly all rows or nearly none.
        """
        if not self.has_threshold:
            return None
        chances = self.target.predictions_in(outputs) if self.nested else outputs
        truth, chances = (y == 1, chances) if y.ndim > 1 else self.target.of_positive(y, chances)

        @cache
        def loss(threshold: float | None) -> float:
            return float(np.nan_to_num(self.aim.sign * self.aim.score(y, outputs, weight, threshold), nan=np.inf))

        if self.required is None and (tries == 1 or self.ignored_mistake):
            usual = float(np.quantile(chances, 1 - np.clip(truth.mean(), 1e-3, 1 - 1e-3)))
            if not self.ignored_mistake:
                return usual if loss(usual) < loss(None) else None
            # Rows that tie go against the metric, or a model that says the same for all would do best.
            is_tied = self.ignored_mistake == "false_positive" and (chances == usual).any()
            return float(np.nextafter(chances.dtype.type(usual), np.inf)) if is_tied else usual
        if y.ndim > 1:
            some = np.random.default_rng(0).choice(y.size, min(y.size, _MOST_LABELS), replace=False)
            cuts = Cuts.of(truth.flat[some], chances.flat[some], None)
        else:
            cuts = Cuts.of(truth, chances, weight)
        if not len(cuts.thresholds) or not cuts.positives or not np.isfinite(chances).all():
            return None
        best = cuts.best(cuts.meeting(self.required or Requirements()), loss)
        if self.required:
            return best
        # The likeliest class is the most accurate in theory, so a lead that a few lucky rows could give is not enough.
        moved = np.count_nonzero((chances >= best) != (chances > 0.5)) if self.name == "accuracy" else 0
        return best if loss(best) < loss(None) - 2 * math.sqrt(moved) / y.size else None

    def check_goal(self, goal: float | None) -> None:
        low, high = self.bounds
        if goal is not None and not low <= goal <= high:
            raise InputError(
                f"goal={goal} is outside the range of {self.label}, {low:g} to {high:g}. "
                "Give it in the metric's own units, such as 0.95 for 95%."
            )

    def _pixels(
        self, y: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None, threshold: float | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, float | None]:
        """Masks as rows of two classes."""
        weight = None if weight is None else np.repeat(weight, self.target.n_outputs)
        truth, chances = y.ravel().astype(np.int64), outputs.ravel()
        if self.on_labels and self.scorer and self.is_stock and np.isfinite(chances).all():
            # Four weighted rows, one for each cell of the confusion matrix, stand for millions of pixels.
            cells = np.bincount(2 * truth + self.target.decide(chances, threshold), weight, 4)
            return np.array([0, 0, 1, 1]), np.eye(2)[[0, 1, 0, 1]], cells, None
        return truth, np.column_stack([1 - chances, chances]), weight, threshold

    def _call_scorer(self, y: np.ndarray, outputs: np.ndarray, weight: Any, threshold: float | None) -> float:
        target, said = self.target, self.target.decide(outputs, threshold)
        classes, scorer = target.classes, self.scorer
        if self.on_labels and self.is_stock and y.ndim == 1 and len(y) > 500:
            # One weighted row stands for each cell of the confusion matrix, since the scorer is slow on many.
            _, first, cell = np.unique(y * target.n_outputs + said, return_index=True, return_inverse=True)
            y, said, outputs, weight = y[first], said[first], outputs[first], np.bincount(cell, weight)
        if target.kind == "multilabel":
            classes = np.tile([0, 1], (target.n_outputs, 1))  # two labels would otherwise pass for two classes
        elif target.positive is not None and self._is_about_one_class():
            chance = outputs[:, target.positive]
            y, said = (y == target.positive).astype(int), (said == target.positive).astype(int)
            outputs, classes = np.column_stack([1 - chance, chance]), np.arange(2)
        elif target.kind == "classes" and classes is not None:
            seen, y, said = np.unique(y), classes[y], classes[said]
            # Metrics of probabilities refuse columns for classes that these rows lack, unless told of them.
            if len(seen) < len(classes) and not self.on_labels:
                if "auc" not in self.name and "labels" in inspect.signature(scorer._score_func).parameters:
                    scorer = copy.copy(scorer)
                    scorer._kwargs = {"labels": classes} | scorer._kwargs
                elif len(classes) > 2:
                    kept = outputs[:, seen] + TINY
                    outputs, classes = kept / kept.sum(1, keepdims=True), classes[seen]
        extra = {} if weight is None else {"sample_weight": weight}
        with warnings.catch_warnings(action="ignore"):
            value = scorer(replay_class()(said, outputs, classes), np.arange(len(y))[:, None], y, **extra)
        return -self.sign * float(value)

    def _is_about_one_class(self) -> bool:
        """Whether the scorer takes 1 for the class of interest, where the user has not named one in it."""
        function, given = getattr(self.scorer, "_score_func", None), getattr(self.scorer, "_kwargs", {})
        if function is None or given.get("pos_label") is not None or "labels" in given:
            return False
        if given.get("average", "binary") != "binary" or "multi_class" in given:
            return False
        return "pos_label" in inspect.signature(function).parameters or function.__name__ == "roc_auc_score"


def loss_metric(target: Target, own_loss: Callable[..., float] | None) -> Metric:
    """What training minimises."""
    if not (target.by_loss or own_loss):
        return resolve_metric("log_loss" if target.is_classification else "mse", target)
    name = "loss_per_row" if target.summed else "loss"
    return Metric(name, False, target, loss=_mean_loss if target.by_loss else own_loss)


def _mean_loss(_: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None) -> float:
    shares = outputs[:, SHARE] * (1.0 if weight is None else weight)
    return float(weighted_mean(outputs[:, LOSS].astype(np.float64), shares)) if shares.any() else math.nan


def default_metric(target: Target) -> Metric:
    return resolve_metric("log_loss" if target.is_classification else "rmse", target)


def companion_metric(metric: Metric) -> Metric | None:
    """The more familiar metric shown beside the chosen one."""
    if metric.target.kind == "custom" and not metric.target.measurable:
        return None
    target = metric.target.predicted
    other = resolve_metric("accuracy" if target.is_classification else "r2", target)
    other = default_metric(target) if other.name == metric.name else other
    return replace(other, nested=metric.nested or metric.target.by_loss)


def resolve_metric(metric: Any, target: Target) -> Metric:
    """A `Metric` from a scikit-learn scorer or its name."""
    if target.measurable:
        return replace(resolve_metric(metric, target.predicted), nested=True)
    if target.kind == "custom":
        raise InputError("The model's outputs do not match the target, so only your loss can score them. Drop metric=.")
    if isinstance(metric, str):
        name = metric.strip().lower().removeprefix("neg_")
        name = _ALIASES.get(name, name)
        scorer = None if name in QUICK else _named_scorer(name)
        higher = name in ("accuracy", "r2") if scorer is None else scorer._sign > 0
        if any(word in name for word in _FOR_REGRESSION) == target.is_classification:
            usual = "accuracy or log_loss" if target.is_classification else "rmse or r2"
            raise InputError(f"The metric {metric!r} does not apply to {target}. Choose another, such as {usual}.")
    elif callable(metric):
        scorer, higher = metric, getattr(metric, "_sign", 1) > 0
        function = getattr(metric, "_score_func", metric)
        name = getattr(function, "__name__", "score").removesuffix("_score").replace("<lambda>", "score")
        if function is metric and next(iter(inspect.signature(metric).parameters), "") in ("y_true", "y"):
            raise InputError(f"metric must be a scorer. Wrap the function: sklearn.metrics.make_scorer({name}).")
    else:
        raise InputError(f"metric must be a scikit-learn scorer or its name, got {metric!r}.")
    wants_labels = name == "accuracy" if scorer is None else getattr(scorer, "_response_method", "predict") == "predict"
    return Metric(name, higher, target, scorer, on_labels=wants_labels and target.is_classification)


def with_requirements(metric: Metric, required: Requirements, *, named: bool) -> Metric:
    """Unless the user `named` a metric, the requirements bring their own."""
    if metric.target.positive is None:
        remedy = "Name it with Data(positive=...)." if metric.target.kind == "classes" else "Leave them out."
        raise InputError(
            f"min_precision, min_recall and costs are about one positive class, but the task is {metric.target}. "
            + remedy
        )
    metric = replace(metric, required=required)
    return metric if named else replace(metric.aim, required=required, nested=metric.nested)


def check_metric(metric: Metric, y: np.ndarray, weight: np.ndarray | None) -> None:
    """Try the scorer on a guess, so that one that cannot score this task fails before any training."""
    if metric.scorer is None or metric.target.kind == "tokens":
        return
    guess = metric.target.guess(y)
    outputs = np.broadcast_to(guess, (len(y), *guess.shape)).copy()
    try:
        if metric.target.is_mask:
            replace(metric, target=_PIXEL)._call_scorer(*metric._pixels(y[:8], outputs[:8], None, None))
        else:
            metric._call_scorer(y, outputs, weight, None)
    except Exception as error:
        remedy = "Use an average such as f1_macro." if metric.target.kind == "multilabel" else "Choose another."
        if metric.target.kind == "classes" and metric.target.n_outputs > 2:
            remedy = "Name a class with Data(positive=...), or use an average such as f1_macro or roc_auc_ovr."
        raise InputError(f"The metric {metric.label} cannot score {metric.target}: {error} {remedy}") from error


def _named_scorer(name: str) -> Any:
    from sklearn.metrics import get_scorer, get_scorer_names

    names = {known.removeprefix("neg_"): known for known in get_scorer_names()}
    if name not in names:
        raise InputError(f"There is no metric {name!r}. {did_you_mean(name, [*names, *_ALIASES])}")
    return get_scorer(names[name])
