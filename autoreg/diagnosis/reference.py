"""A model with no settings to get wrong, to show whether the inputs hold anything to learn."""

import numpy as np

from autoreg.data.targets import Target

NAME = "a linear model"
_MOST_COLUMNS = 400


def linear_outputs(target: Target, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Ridge regression's outputs (see `Target`) for `new` rows. Leaving out one row at a time sets its penalty."""
    x, new = (np.nan_to_num(part.reshape(len(part), -1).astype(float)) for part in (x, new))
    every = slice(None, None, 1 + 2 * (x.shape[1] // (2 * _MOST_COLUMNS)))
    centre, spread = x[:, every].mean(0), x[:, every].std(0) + 1e-12
    x, new = (((part[:, every] - centre) / spread).clip(-5, 5) for part in (x, new))
    wanted = np.eye(target.n_outputs)[y] if target.kind == "classes" else y.reshape(len(y), -1)
    mean = wanted.mean(0)
    variances, axes = np.linalg.eigh(x.T @ x)
    turned = x @ axes
    moments = turned.T @ (wanted - mean)

    def left_out(penalty: float) -> np.ndarray:
        leverage = (turned**2 / (variances + penalty)).sum(1, keepdims=True) + 1 / len(x)
        fitted = mean + turned @ (moments / (variances + penalty)[:, None])
        return wanted - (wanted - fitted) / np.maximum(1 - leverage, 1e-6)

    penalty = min(len(x) * 10.0 ** np.arange(-3, 4), key=lambda each: ((left_out(each) - wanted) ** 2).mean())
    said = mean + new @ axes @ (moments / (variances + penalty)[:, None])
    if target.kind != "classes":
        said = said.reshape(-1, *target.shape)
        return said.clip(0.01, 0.99) if target.is_classification else said

    def chances(scores: np.ndarray, factor: float) -> np.ndarray:
        odds = (mean + 1e-3) * np.exp((factor * (scores - mean)).clip(-30, 30))
        return odds / odds.sum(1, keepdims=True)

    scores = left_out(penalty)
    factor = max((0, 1, 2, 3, 4, 6, 8, 12), key=lambda each: np.log(chances(scores, each)[np.arange(len(y)), y]).sum())
    return chances(said, factor)
