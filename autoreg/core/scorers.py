"""Quick forms of the commonest metrics, and the stand-in model through which a scikit-learn scorer gives the rest."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

TINY = 1e-12


def weighted_mean(values: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    return values.mean(0) if weight is None else np.tensordot(weight, values, 1) / max(weight.sum(), TINY)


def _log_loss(y: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None) -> Any:
    hit = outputs[np.arange(len(y)), y] if y.ndim == 1 else np.where(y == 1, outputs, 1 - outputs)
    return -weighted_mean(np.log(np.maximum(hit, TINY), dtype=np.float64), weight).mean()


def _r2(y: np.ndarray, outputs: np.ndarray, weight: np.ndarray | None) -> Any:
    spread = weighted_mean((y - weighted_mean(y, weight)) ** 2, weight)
    return np.where(
        spread > 0, 1 - weighted_mean((y - outputs) ** 2, weight) / np.where(spread > 0, spread, 1), 0
    ).mean()


# scikit-learn spends about a millisecond checking its arguments, and these are computed after every epoch.
QUICK: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray | None], Any]] = {
    "log_loss": _log_loss,
    "accuracy": lambda y, said, weight: weighted_mean((y == said).reshape(len(y), -1).all(1), weight),
    "mean_squared_error": lambda y, said, weight: weighted_mean((y - said) ** 2, weight).mean(),
    "root_mean_squared_error": lambda y, said, weight: np.sqrt(weighted_mean((y - said) ** 2, weight)).mean(),
    "mean_absolute_error": lambda y, said, weight: weighted_mean(np.abs(y - said), weight).mean(),
    "r2": _r2,
}


@cache
def replay_class() -> type:
    from sklearn.base import BaseEstimator

    class Replay(BaseEstimator):
        """Stands in for the model before a scorer, and gives back outputs that were already computed."""

        def __init__(self, said: np.ndarray, outputs: np.ndarray, classes: np.ndarray | None) -> None:
            self.said, self.outputs, self.classes_ = said, outputs, classes

        def predict(self, _: Any) -> np.ndarray:
            return self.said

        def predict_proba(self, _: Any) -> np.ndarray:
            return self.outputs

        def __sklearn_tags__(self) -> Any:
            tags = super().__sklearn_tags__()
            tags.estimator_type = "regressor" if self.classes_ is None else "classifier"
            return tags

    return Replay
