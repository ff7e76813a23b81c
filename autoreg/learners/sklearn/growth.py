"""Estimators that can be given more iterations, and how many they get at each rung."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autoreg.learners.sklearn.boosters import aliases_of, patience_of, rounds_kept
from autoreg.learners.sklearn.structure import kind_of

OPEN_RUNGS = 7
_RATIO = 1.6
"""Between rungs. Each call of `fit` bins the rows and replays the trees so far, so rungs are few and far apart."""
_FIRST_DISTANCE = 3.5
"""A booster's iterations times its learning rate, at the first rung: there, any rate has learned about as much."""
_MAX_ITERATIONS = 5000
_FIRST_PASSES = 20


@dataclass(frozen=True)
class Growth:
    """Carries on through `warm_start`."""

    count: str
    """The parameter that counts iterations."""
    overfits: bool = True
    """Whether there is a best count, which the validation rows should choose."""
    seamless: bool = True
    """Whether fitting in pieces gives the model of one fit."""
    threaded: bool = True
    """Whether one fit makes good use of several cores."""
    own_stopping: Mapping[str, Any] = field(default_factory=dict)
    """The settings that turn the estimator's own early stopping off."""

    def own_count(self, estimator: Any) -> int:
        return getattr(estimator, self.count) or 100  # XGBoost writes its default as None

    def likely_count(self, estimator: Any) -> int:
        """Under early stopping, the count is only a limit, and is often set far too high."""
        own, patience = self.own_count(estimator), patience_of(estimator)
        return min(own, self.count_at(estimator, 2) + patience) if patience else own

    def count_at(self, estimator: Any, rung: int) -> int:
        """Where the count is left open."""
        first = _FIRST_DISTANCE / (estimator.learning_rate or 0.3)
        return math.ceil(min(max(first, 5), _MAX_ITERATIONS / _RATIO ** (OPEN_RUNGS - 1)) * _RATIO**rung)

    def fork(self, estimator: Any) -> Any:
        """A copy that can grow while the original stays as it is."""
        return copy.deepcopy(estimator)

    def grow(self, estimator: Any, have: int, total: int, x: Any, y: Any, arguments: dict[str, Any]) -> bool:
        """Train from `have` iterations to `total`. Returns whether the estimator stopped before that by itself."""
        own = estimator.warm_start
        estimator.set_params(warm_start=True, **{self.count: total}).fit(x, y, **arguments).set_params(warm_start=own)
        return getattr(estimator, "n_iter_", getattr(estimator, "n_estimators_", total)) < total


@dataclass(frozen=True)
class _Passes(Growth):
    """A network's `max_iter` counts the passes of one call, and each call starts its optimiser afresh."""

    def count_at(self, estimator: Any, rung: int) -> int:
        return math.ceil(_FIRST_PASSES * _RATIO**rung)

    def grow(self, estimator: Any, have: int, total: int, x: Any, y: Any, arguments: dict[str, Any]) -> bool:
        stopped = super().grow(estimator, 0, total - have, x, y, arguments)
        estimator.set_params(max_iter=total)
        return stopped


@dataclass(frozen=True)
class _Booster(Growth):
    """XGBoost and LightGBM add `n_estimators` trees to the model that `fit` is given."""

    keyword: str = ""

    def grow(self, estimator: Any, have: int, total: int, x: Any, y: Any, arguments: dict[str, Any]) -> bool:
        so_far = {self.keyword: estimator} if have else {}
        estimator.set_params(**{self.count: total - have}).fit(x, y, **arguments, **so_far)
        patience = patience_of(estimator.set_params(**{self.count: total}))
        return patience > 0 and rounds_kept(estimator) + patience <= total


_GROWTHS = {
    "BaseHistGradientBoosting": Growth("max_iter", own_stopping={"early_stopping": False}),
    "BaseGradientBoosting": Growth("n_estimators", threaded=False, own_stopping={"n_iter_no_change": None}),
    "BaseForest": Growth("n_estimators", overfits=False),
    "BaseMultilayerPerceptron": _Passes(
        "max_iter", seamless=False, threaded=False, own_stopping={"early_stopping": False}
    ),
    "XGBModel": _Booster("n_estimators", keyword="xgb_model"),
    "LGBMModel": _Booster("n_estimators", keyword="init_model"),
}
STEPWISE: dict[str, tuple[str | None, ...]] = {"solver": ("adam", "sgd"), "booster": (None, "gbtree")}
STEPWISE |= dict.fromkeys(("boosting_type", "boosting", "boost"), ("gbdt",))
"""Under other values of these parameters, an estimator cannot carry on where it stopped."""


def growth_of(estimator: Any) -> Growth | None:
    stepwise = all(getattr(estimator, name, values[0]) in values for name, values in STEPWISE.items())
    if not stepwise or kind_of(estimator, ("XGBRFClassifier", "XGBRFRegressor")):
        return None
    growth = _GROWTHS.get(kind_of(estimator, _GROWTHS) or "")
    return growth and replace(growth, count=aliases_of(estimator).get(growth.count, growth.count))
