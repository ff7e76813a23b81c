"""A trained estimator apart from any data, and how its predictions become outputs (see `Target`)."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import Bunch

from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.core.target import Target
from autoreg.data.inputs import as_inputs
from autoreg.learners.sklearn.structure import as_taken


@dataclass(frozen=True)
class FittedEstimator:
    model: Any
    target: Target
    seen: list[int]
    """Which of the target's classes were among its training rows."""
    inverse_temperature: float | None
    """The factor that turns its margins into logits. None if it has probabilities of its own, or is a regressor."""
    smoothing: float = 0.0
    """The share of the probability that is spread evenly over all classes."""
    draws: bool = False
    """Whether predicting draws from the global random generators."""

    def outputs(self, inputs: Any) -> np.ndarray:
        try:
            with private_randomness(0) if self.draws else nullcontext():
                said = respond(self.model, as_taken(self.model, as_inputs(inputs)), self.target)
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The model cannot take these inputs: {str(error).rstrip('.')}. Give them as they were in training."
            ) from error
        return smoothed(as_outputs(said, self.target, self.seen, self.inverse_temperature), self.smoothing)


def gives_margins(model: Any, target: Target) -> bool:
    return target.is_classification and not hasattr(model, "predict_proba")


def respond(model: Any, x: Any, target: Target) -> np.ndarray:
    """Values, probabilities or else margins. A classifier's have a column for each class or label that it knows."""
    if not target.is_classification:
        return np.asarray(model.predict(x), np.float64).reshape(-1, *target.shape)
    if hasattr(model, "predict_proba"):
        said = model.predict_proba(x)
        if isinstance(said, list):  # a table for each label, of one column if the label never varied
            said = np.column_stack([each @ (known == 1) for each, known in zip(said, model.classes_, strict=True)])
        return np.asarray(said, np.float64)
    if not hasattr(model, "decision_function"):
        said = np.asarray(model.predict(x))
        return (said if target.kind == "multilabel" else said[:, None] == model.classes_) - 0.5
    margins = np.asarray(model.decision_function(x), np.float64)
    return np.column_stack([-margins, margins]) / 2 if margins.ndim == 1 else margins


def as_outputs(said: np.ndarray, target: Target, seen: Sequence[int], inverse_temperature: float | None) -> np.ndarray:
    if inverse_temperature is not None:
        logits = inverse_temperature * said
        said = expit(logits) if target.kind == "multilabel" else softmax(logits, axis=1)
    if target.kind != "classes" or len(seen) == target.n_outputs:
        return said
    outputs = np.zeros((len(said), target.n_outputs))
    outputs[:, seen] = said
    return outputs


def smoothed(probabilities: np.ndarray, smoothing: float) -> np.ndarray:
    return probabilities * (1 - smoothing) + smoothing / probabilities.shape[1] if smoothing else probabilities


def fit_smoothing(probabilities: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> float:
    """The smoothing that minimises log loss. It is never 0, since other rows may hold a class that was ruled out."""
    hits, even = probabilities[np.arange(len(y)), y], 1 / probabilities.shape[1]

    def loss(log_share: float) -> float:
        each = -np.log(hits + np.exp(log_share) * (even - hits))
        return float(np.average(each, weights=weight if weight is None or weight.any() else None))

    bounds = np.log([1 / (len(y) + 2), 0.99])
    return float(np.exp(minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.01}).x))


def fit_margin_inverse_temperature(
    margins: np.ndarray, truth: np.ndarray, weight: np.ndarray | None, target: Target
) -> float:
    """The factor that minimises log loss, for `truth` of 0 and 1 in the shape of `margins`.

    The truth is softened by one row's worth (after Platt, 1999), so that rows with no mistake give a finite factor.
    """
    unit, doubt = float(np.abs(margins).mean()) or 1.0, 1 / (len(margins) + 2)
    if target.kind == "multilabel":
        margins, truth = np.stack([0 * margins, margins], -1), np.stack([1 - truth, truth], -1)
    soft = truth * (1 - doubt) + doubt / truth.shape[-1]

    def loss(log_factor: float) -> float:
        each = -(soft * log_softmax(np.exp(log_factor) / unit * margins, axis=-1)).sum(-1)
        return float(np.average(each, axis=0, weights=weight if weight is None or weight.any() else None).mean())

    return float(np.exp(minimize_scalar(loss, bounds=(-6, 6), method="bounded", options={"xatol": 0.01}).x) / unit)


def vote(members: Sequence[Any], classes: np.ndarray | None) -> Any:
    """A stock estimator that averages members which are trained already, and predicts `classes`."""
    estimators = [(f"member_{number}", member) for number, member in enumerate(members)]
    if classes is None:
        blend = VotingRegressor(estimators)
    else:
        blend = VotingClassifier(estimators, voting="soft")
        blend.le_ = LabelEncoder().fit(classes)
        blend.classes_ = blend.le_.classes_
    blend.estimators_, blend.named_estimators_ = list(members), Bunch(**dict(estimators))
    return blend
