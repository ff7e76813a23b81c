"""The settings worth searching for each family of estimators, and the ones to try first."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from autoreg.learners.parameters import Parameter
from autoreg.learners.sklearn.boosters import aliases_of
from autoreg.learners.sklearn.catboost import settings_of
from autoreg.learners.sklearn.structure import kind_of

Ladders = dict[str, tuple[Any, ...]]
_TREES = ("BaseDecisionTree", "BaseEnsemble", "BaseHistGradientBoosting", "XGBModel", "LGBMModel", "CatBoost")
_COUNT_OR_SHARE = ("max_features", "min_samples_leaf")
_SPREAD_GUESSES = 12


@dataclass(frozen=True)
class Facts:
    """What the ranges depend on."""

    rows: int
    n_features: int
    variance: float
    """Of the features."""
    spread: float
    """The standard deviation of the target."""


@dataclass(frozen=True)
class Family:
    ladders: Ladders = field(default_factory=dict)
    """For each parameter, the values worth trying, in order."""
    firsts: list[tuple[Any, ...]] = field(default_factory=list)
    """Good configurations, best first, with a value for each ladder. Without any, the ranges are covered evenly."""
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BuiltInSpace:
    parameters: dict[str, Parameter]
    firsts: list[dict[str, Any]]
    left_out: dict[str, str]

    def guesses(self, trials: float) -> list[dict[str, Any]]:
        """A booster's smaller steps cost more of them, which pays only if there is time for many `trials`."""
        if "learning_rate" not in self.parameters:
            return self.firsts
        rate = 0.05 if trials >= 60 else 0.1 if trials >= 4 else 0.2
        return [guess | {"learning_rate": rate} for guess in self.firsts]


def is_known(estimator: Any) -> bool:
    return kind_of(estimator, _FAMILIES) is not None


def is_made_of_trees(estimator: Any) -> bool:
    """Whether the scale of a feature makes no difference to it."""
    inner = getattr(estimator, "estimator", None)
    return kind_of(estimator, _TREES) is not None and (inner is None or is_made_of_trees(inner))


def built_in_space(estimator: Any, facts: Facts, fixed: Mapping[str, Any]) -> BuiltInSpace:
    """Empty for an estimator that is not known. Values that `space` has `fixed` decide which others can act."""
    kind, own = kind_of(estimator, _FAMILIES), settings_of(estimator)
    family = _FAMILIES[kind]({**own, **fixed}, facts) if kind else Family()
    aliases = {name: alias for name, alias in aliases_of(estimator).items() if name in family.ladders}
    parameters, left_out = {}, {name: f"your {alias} overrides it" for name, alias in aliases.items()} | family.left_out
    for name, ladder in family.ladders.items():
        if name not in own or name in left_out:
            continue
        value = int(np.ravel(own[name])[0]) if name == "hidden_layer_sizes" else own[name]
        if _can_join(name, value, ladder):
            numbers = [float(each) for each in ladder if isinstance(each, int | float) and each > 0]
            parameters[name] = Parameter(value, ladder, log=bool(numbers) and max(numbers) >= 8 * min(numbers))
        else:
            left_out[name] = f"the built-in range cannot hold your {value!r:.30}, so give one in space"
    firsts = [dict(zip(family.ladders, values, strict=True)) for values in family.firsts or _spread(family.ladders)]
    guesses = [{name: guess[name] for name in parameters} for guess in firsts if parameters]
    return BuiltInSpace(parameters, guesses, left_out)


def layer_sizes(own: Any, first: int) -> Any:
    """The user's layers, scaled so that the first has this width."""
    sizes = np.ravel(own).tolist()
    return own if first == sizes[0] else tuple(max(1, round(size * first / sizes[0])) for size in sizes)


def _can_join(name: str, own: Any, ladder: tuple[Any, ...]) -> bool:
    """Whether one Optuna distribution can hold the ladder and the user's value without changing their meaning."""
    if not isinstance(own, Real):
        return own is None or isinstance(own, str)
    same_kind = isinstance(own, Integral) == isinstance(ladder[-1], Integral)
    return math.isfinite(own) and (same_kind or name not in _COUNT_OR_SHARE)


def _spread(ladders: Ladders) -> list[tuple[Any, ...]]:
    """From the middle of each range outwards, so that any first few lie far apart."""
    strides = [math.sqrt(prime) % 1 for prime in (2, 3, 7, 11)]
    return [
        tuple(
            ladder[int((0.5 + number * stride) % 1 * len(ladder))]
            for ladder, stride in zip(ladders.values(), strides, strict=False)
        )
        for number in range(_SPREAD_GUESSES)
    ]


def _decades(low: float, high: float, unit: float = 1.0) -> tuple[float, ...]:
    """1, 3, 10, 30 and so on, from about `low` to `high` units."""
    first, last = (round(2 * math.log10(each * unit)) for each in (low, high))
    return tuple(float(f"{3 if half % 2 else 1}e{half // 2}") for half in range(first, last + 1))


def _upto(ladder: tuple[int, ...], most: float) -> tuple[int, ...]:
    return tuple(value for value in ladder if value <= most) or ladder[:1]


_MIXES = (0.05, 0.2, 0.5, 0.8, 1.0)


def _logistic(own: dict[str, Any], facts: Facts) -> Family:
    if own.get("penalty", "l2") is None:
        return Family()
    mixes = own.get("penalty") == "elasticnet" or 0 < (own.get("l1_ratio") or 0) < 1
    return Family({"C": _decades(1e-3, 1e3)} | ({"l1_ratio": _MIXES} if mixes else {}))


def _ridge(own: dict[str, Any], facts: Facts) -> Family:
    return Family({"alpha": _decades(1e-2, 1e4)})


def _lasso(own: dict[str, Any], facts: Facts) -> Family:
    """The penalty that zeroes every weight grows with the scale of the target."""
    return Family({"alpha": _decades(1e-5, 1, facts.spread), "l1_ratio": _MIXES})


def _penalised_loss(own: dict[str, Any], facts: Facts) -> Family:
    if own.get("penalty", "l2") is None:
        return Family()
    return Family({"alpha": _decades(1e-6, 1)} | ({"l1_ratio": _MIXES} if own.get("penalty") == "elasticnet" else {}))


def _naive_bayes(own: dict[str, Any], facts: Facts) -> Family:
    return Family({"alpha": _decades(1e-3, 10)} if "alpha" in own else {"var_smoothing": _decades(1e-11, 1)})


def _linear_svm(own: dict[str, Any], facts: Facts) -> Family:
    return Family({"C": _decades(1e-3, 1e2, facts.spread if "epsilon" in own else 1)})


def _gamma(own: dict[str, Any], facts: Facts) -> Ladders:
    """Around what scikit-learn calls "scale"."""
    if own["kernel"] not in ("rbf", "poly", "sigmoid", "laplacian"):
        return {}
    return {"gamma": _decades(0.01, 30 if own["kernel"] == "rbf" else 3, 1 / (facts.n_features * facts.variance))}


def _svm(own: dict[str, Any], facts: Facts) -> Family:
    unit = 1 if "class_weight" in own else facts.spread
    if "C" not in own:
        return Family({"nu": (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)} | _gamma(own, facts))
    if own["kernel"] == "linear":  # with a large C, its solver takes very long
        return Family({"C": _decades(1e-3, 10, unit)})
    ladders = {"C": _decades(0.1, 300, unit)} | _gamma(own, facts)
    return Family(ladders | ({"epsilon": _decades(0.01, 0.5, unit)} if "epsilon" in own else {}))


def _kernel_ridge(own: dict[str, Any], facts: Facts) -> Family:
    return Family({"alpha": _decades(1e-4, 1e2)} | _gamma(own, facts))


def _network(own: dict[str, Any], facts: Facts) -> Family:
    sizes = np.ravel(own["hidden_layer_sizes"])
    if not sizes.size:
        return _penalised_loss(own, facts)
    half, same, double, _ = widths = tuple(max(1, int(sizes[0] * times)) for times in (0.5, 1, 2, 4))
    ladders: Ladders = {"alpha": _decades(1e-5, 10), "hidden_layer_sizes": widths}
    firsts: list[tuple[Any, ...]] = [
        (0.1, same, 1e-2),
        (0.01, double, 3e-3),
        (1.0, same, 3e-3),
        (1e-3, same, 1e-2),
        (0.3, double, 3e-3),
        (0.03, half, 1e-2),
        (3.0, same, 1e-2),
        (1e-4, double, 3e-2),
    ]
    if own["solver"] == "lbfgs":
        return Family(ladders, [each[:2] for each in firsts])
    return Family(ladders | {"learning_rate_init": _decades(3e-4, 0.1)}, firsts)


def _neighbours(own: dict[str, Any], facts: Facts) -> Family:
    counts = _upto((1, 2, 3, 5, 8, 12, 20, 30, 50, 80, 120), facts.rows / 2)
    return Family({"n_neighbors": counts, "weights": ("uniform", "distance")})


def _tree(own: dict[str, Any], facts: Facts) -> Family:
    leaves = _upto((1, 2, 3, 5, 10, 20, 40, 80, 160, 320), facts.rows / 5)
    return Family({"min_samples_leaf": leaves, "max_depth": (2, 3, 4, 6, 8, 12, 16, None)})


def _forest(own: dict[str, Any], facts: Facts) -> Family:
    ladders: Ladders = {
        "min_samples_leaf": (1, 2, 3, 5, 10, 20, 40),
        "max_features": (0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0),
        "max_depth": (4, 8, 12, 16, 24, None),
    }
    firsts = [
        (2, 0.35, None),
        (1, 0.5, None),
        (5, 0.5, None),
        (1, 0.2, None),
        (10, 0.7, 12),
        (3, 0.1, 16),
        (20, 0.35, 8),
    ]
    if facts.n_features > 400:  # a large share of so many would make every split slow
        unit = 1 / math.sqrt(facts.n_features)
        ladders["max_features"] = tuple(float(f"{times * unit:.1g}") for times in (0.3, 1, 3))
    return Family(ladders, firsts)


_RATES = (0.03, 0.05, 0.1, 0.2)
_SHARES = (0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
_ROW_SHARES = (0.5, 0.7, 0.85, 1.0)
_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10)
_LEAVES = (3, 4, 6, 10, 16, 24, 40, 64, 128, 256)
_LEAF_ROWS = (2, 5, 10, 20, 40, 80)
_L2 = (0.01, 0.1, 1.0, 3.0, 10.0, 30.0, 100.0)
"""Never 0: with many classes, a leaf can hold so little curvature that its step blows up."""
_BOOSTED = [
    (16, 10, 1.0, 0.35),
    (6, 10, 1.0, 0.35),
    (24, 5, 3.0, 0.2),
    (16, 10, 3.0, 0.7),
    (4, 20, 10.0, 0.2),
    (10, 20, 0.01, 0.2),
    (40, 5, 10.0, 0.5),
    (6, 2, 1.0, 1.0),
    (10, 40, 10.0, 0.5),
]
"""Leaves, rows in a leaf, L2 penalty and share of the features."""


def _boosted(facts: Facts) -> list[tuple[int, int, float, float]]:
    """More rows bear larger trees."""
    times = min(6.0, max(1.0, math.sqrt(facts.rows / 5000)))
    return [(round(leaves * times), rows, l2, share) for leaves, rows, l2, share in _BOOSTED]


def _depth(leaves: int) -> int:
    return round(1.25 * math.log2(leaves))


def _histogram_boosting(own: dict[str, Any], facts: Facts) -> Family:
    names = ("max_leaf_nodes", "min_samples_leaf", "l2_regularization", "max_features", "learning_rate")
    ladders = dict(zip(names, (_LEAVES, _LEAF_ROWS, _L2, _SHARES, _RATES), strict=True))
    return Family(ladders, [(*each, 0.1) for each in _boosted(facts)])


def _gradient_boosting(own: dict[str, Any], facts: Facts) -> Family:
    ladders: Ladders = {"max_depth": _DEPTHS, "min_samples_leaf": _LEAF_ROWS, "max_features": _SHARES}
    firsts = [(_depth(leaves), rows, share, 0.85, 0.1) for leaves, rows, _, share in _boosted(facts)]
    return Family(ladders | {"subsample": _ROW_SHARES, "learning_rate": _RATES}, firsts)


def _xgboost(own: dict[str, Any], facts: Facts) -> Family:
    if own["booster"] == "gblinear":
        return Family({"reg_lambda": _decades(1e-5, 10)})
    ladders: Ladders = {
        "max_depth": _DEPTHS,
        "min_child_weight": (0.1, 0.3, 1.0, 3.0, 10.0, 30.0),
        "reg_lambda": _L2,
        "colsample_bynode": _SHARES,
        "subsample": _ROW_SHARES,
        "learning_rate": _RATES,
    }
    firsts = [(_depth(leaves), rows / 10, l2, share, 0.85, 0.1) for leaves, rows, l2, share in _boosted(facts)]
    return Family(ladders, firsts)


def _xgboost_forest(own: dict[str, Any], facts: Facts) -> Family:
    return Family({"max_depth": (4, 6, 8, 12, 16), "colsample_bynode": _SHARES, "reg_lambda": _L2})


def _lightgbm(own: dict[str, Any], facts: Facts) -> Family:
    ladders: Ladders = {
        "num_leaves": _LEAVES,
        "min_child_samples": _LEAF_ROWS,
        "reg_lambda": _L2,
        "colsample_bytree": _SHARES[1:],
        "subsample": _ROW_SHARES,
        "learning_rate": _RATES,
    }
    bags = own.get("bagging_freq", own["subsample_freq"])
    left_out = {} if bags else {"subsample": "LightGBM ignores it while subsample_freq is 0"}
    # Its share of the features is drawn for a whole tree and not for each split, so it must be larger.
    firsts = [(leaves, rows, l2, share**0.5, 0.85, 0.1) for leaves, rows, l2, share in _boosted(facts)]
    return Family(ladders, firsts, left_out)


def _catboost(own: dict[str, Any], facts: Facts) -> Family:
    ladders: Ladders = {"depth": _DEPTHS, "l2_leaf_reg": _L2, "rsm": _SHARES[1:], "learning_rate": _RATES}
    firsts = [(_depth(leaves), 3 * l2, share**0.5, 0.1) for leaves, _, l2, share in _boosted(facts)]
    if own["iterations"]:  # a number that the user chose sets what a trial may cost
        return Family(ladders, firsts)
    counts = (50, 100, 200, 400, 700, 1000)
    return Family(
        ladders | {"iterations": counts}, [(*each, counts[2 + number % 2]) for number, each in enumerate(firsts)]
    )


def _tunes_itself(own: dict[str, Any], facts: Facts) -> Family:
    return Family()


_FAMILIES: dict[str, Callable[[dict[str, Any], Facts], Family]] = {
    "LogisticRegression": _logistic,
    "LogisticRegressionCV": _tunes_itself,
    "_BaseRidge": _ridge,
    "ElasticNet": _lasso,
    "BaseSGD": _penalised_loss,
    "_GeneralizedLinearRegressor": _penalised_loss,
    "QuantileRegressor": _penalised_loss,
    "HuberRegressor": _ridge,
    "_BaseNB": _naive_bayes,
    "LinearSVC": _linear_svm,
    "LinearSVR": _linear_svm,
    "BaseLibSVM": _svm,
    "KernelRidge": _kernel_ridge,
    "BaseMultilayerPerceptron": _network,
    "KNeighborsMixin": _neighbours,
    "BaseDecisionTree": _tree,
    "BaseForest": _forest,
    "BaseGradientBoosting": _gradient_boosting,
    "BaseHistGradientBoosting": _histogram_boosting,
    "XGBModel": _xgboost,
    "XGBRFClassifier": _xgboost_forest,
    "XGBRFRegressor": _xgboost_forest,
    "LGBMModel": _lightgbm,
    "CatBoost": _catboost,
}
