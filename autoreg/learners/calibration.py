"""Temperature scaling (Guo et al., 2017): one factor on the logits, so that confidence matches accuracy."""

import numpy as np

_PRIOR_PRECISION = 16.0
"""The log of the factor is expected within about 0.25 of zero, which keeps a few rows from setting it."""


def with_temperature(probabilities: np.ndarray, factor: float) -> np.ndarray:
    if factor == 1:
        return probabilities
    powers = probabilities**factor
    return powers / powers.sum(-1, keepdims=True)


def fit_inverse_temperature(probabilities: np.ndarray, y: np.ndarray, weight: np.ndarray | None, start: float) -> float:
    """The factor that minimises log loss, by a Newton step from `start`: last epoch's factor is close already."""
    logits = np.log(np.maximum(probabilities.T, 1e-30), order="C")
    logits -= logits.max(0)
    chances = np.exp(start * logits)
    chances /= chances.sum(0)
    mean = (chances * logits).sum(0)
    # Capping each row's pull keeps one confident mistake from flattening every prediction.
    slopes, curvatures = np.minimum(mean - logits[y, np.arange(len(y))], 12), (chances * logits**2).sum(0) - mean**2
    slope, curvature = (values.sum() if weight is None else values @ weight for values in (slopes, curvatures))
    step = (start * slope + _PRIOR_PRECISION * np.log(start)) / (start**2 * curvature + _PRIOR_PRECISION)
    return float(start * np.exp(-np.clip(np.nan_to_num(step), -0.3, 0.3)))
