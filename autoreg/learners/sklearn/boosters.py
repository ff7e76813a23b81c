"""What XGBoost and LightGBM add to scikit-learn's conventions: other names for settings, and early stopping."""

from typing import Any

from autoreg.learners.sklearn.structure import kind_of

_LIGHTGBM_ALIASES = {
    "n_estimators": "num_iterations n_iter nrounds max_iter num_tree num_round num_trees num_rounds num_iteration "
    "num_boost_round",
    "boosting_type": "boosting boost",
    "min_child_samples": "min_data_in_leaf min_data min_samples_leaf",
    "reg_lambda": "lambda_l2 lambda",
    "colsample_bytree": "feature_fraction sub_feature",
    "subsample": "bagging_fraction bagging sub_row",
    "subsample_freq": "bagging_freq",
    "n_jobs": "num_threads",
}
"""The names that prevail over a constructor's argument, strongest first."""
_CATBOOST_ALIASES = {
    "iterations": "n_estimators num_boost_round num_trees",
    "depth": "max_depth",
    "l2_leaf_reg": "reg_lambda",
    "rsm": "colsample_bylevel",
    "learning_rate": "eta",
}
_ALIASES = {"LGBMModel": _LIGHTGBM_ALIASES, "CatBoost": _CATBOOST_ALIASES}
_PATIENCE_NAMES = ("early_stopping_round", "early_stopping", "n_iter_no_change", "early_stopping_rounds")


def aliases_of(estimator: Any) -> dict[str, str]:
    """For each parameter that the user has overridden under another name, that name."""
    aliases = _ALIASES.get(kind_of(estimator, _ALIASES) or "", {})
    own = estimator.get_params(deep=False) if aliases else {}
    given = {name: [each for each in names.split() if each in own] for name, names in aliases.items()}
    return {name: found[0] for name, found in given.items() if found}


def count_name(estimator: Any) -> str:
    return aliases_of(estimator).get("n_estimators", "n_estimators")


def patience_of(estimator: Any) -> int:
    """The rounds without gain after which a booster stops. Unless it is 0, `fit` needs validation rows."""
    own = _booster_params(estimator)
    rounds = [own.get(name) for name in _PATIENCE_NAMES]
    rounds += [each.rounds for each in own.get("callbacks") or () if _stops(each)]
    return max(0, *(int(each or 0) for each in rounds))


def without_stopping(estimator: Any) -> dict[str, Any]:
    """The settings that turn a booster's early stopping off. Empty where there is none."""
    own = _booster_params(estimator)
    settings: dict[str, Any] = {name: None for name in _PATIENCE_NAMES if own.get(name)}
    if any(map(_stops, callbacks := own.get("callbacks") or ())):
        settings["callbacks"] = [each for each in callbacks if not _stops(each)] or None
    return settings


def validation_arguments(estimator: Any, x: Any, y: Any, weight: Any) -> dict[str, Any]:
    """How a booster's `fit` takes the rows that it stops by."""
    weights = None if weight is None else [weight]
    if kind_of(estimator, ("LGBMModel",)):
        return {"eval_set": [(x, y)], "eval_sample_weight": weights}
    return {"eval_set": [(x, y)], "sample_weight_eval_set": weights, "verbose": False}


def rounds_kept(estimator: Any) -> int:
    """How many rounds a booster predicts with, after a fit with early stopping."""
    return int(estimator.n_estimators_ if kind_of(estimator, ("LGBMModel",)) else estimator.best_iteration + 1)


def as_stopped(estimator: Any) -> dict[str, Any]:
    """The settings that train the same booster without validation rows. Empty unless it stopped by them."""
    if not patience_of(estimator):
        return {}
    return without_stopping(estimator) | {count_name(estimator): rounds_kept(estimator)}


def _booster_params(estimator: Any) -> dict[str, Any]:
    return estimator.get_params(deep=False) if kind_of(estimator, ("XGBModel", "LGBMModel")) else {}


def _stops(callback: Any) -> bool:
    return kind_of(callback, ("EarlyStopping",)) is not None
