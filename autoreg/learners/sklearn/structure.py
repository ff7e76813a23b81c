"""Find one's way around an estimator: its pipeline, the model within its wrappers, its seeds and its threads."""

from collections.abc import Collection
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from autoreg.data.inputs import is_frame

_WRAPPED = {
    "CalibratedClassifierCV": "estimator",
    "ClassifierChain": "estimator",
    "MultiOutputClassifier": "estimator",
    "MultiOutputRegressor": "estimator",
    "OneVsOneClassifier": "estimator",
    "OneVsRestClassifier": "estimator",
    "RegressorChain": "estimator",
    "TransformedTargetRegressor": "regressor",
}
"""Wrappers that leave the learning to one estimator, and the parameter that holds it."""
THREADS = ("n_jobs", "num_threads", "nthread", "thread_count")
"""The names under which estimators take a number of threads."""


def kind_of(estimator: Any, names: Collection[str]) -> str | None:
    """The nearest of the estimator's classes that is among `names`. Going by name imports no optional library."""
    return next((each.__name__ for each in type(estimator).__mro__ if each.__name__ in names), None)


def innermost(estimator: Any) -> tuple[str, Any]:
    """The estimator that does the learning, and the prefix of its parameters, such as "model__"."""
    if isinstance(estimator, Pipeline):
        name, inner = estimator.steps[-1]
    elif (kind := kind_of(estimator, _WRAPPED)) and getattr(estimator, _WRAPPED[kind]) is not None:
        name, inner = _WRAPPED[kind], getattr(estimator, _WRAPPED[kind])
    else:
        return "", estimator
    prefix, core = innermost(inner)
    return f"{name}__{prefix}", core


def take_apart(estimator: Any) -> tuple[Pipeline | None, Any]:
    """A pipeline's transformers, if any, and its last step. A subclass may resample its rows, so it stays whole."""
    if type(estimator) is not Pipeline:
        return None, estimator
    return (estimator[:-1] if len(estimator) > 1 else None), estimator[-1]


def put_together(estimator: Any, head: Pipeline | None, last: Any) -> Any:
    """`estimator` with other parts in place of those that `take_apart` gave."""
    if type(estimator) is not Pipeline:
        return last
    steps = [*(head.steps if head else ()), (estimator.steps[-1][0], last)]
    return Pipeline(**estimator.get_params(deep=False) | {"steps": steps})


def named(estimator: Any, *names: str) -> dict[str, Any]:
    """Every parameter with one of these names, however deeply it is nested."""
    return {key: value for key, value in estimator.get_params().items() if key.rpartition("__")[2] in names}


def weight_argument(estimator: Any, weight: Any) -> dict[str, Any]:
    """How `fit` takes sample weights. In a pipeline they go to the last step."""
    if weight is None or not isinstance(estimator, Pipeline):
        return {} if weight is None else {"sample_weight": weight}
    name, last = estimator.steps[-1]
    return {f"{name}__{key}": value for key, value in weight_argument(last, weight).items()}


def needs_codes(estimator: Any) -> bool:
    """XGBoost takes only the labels 0, 1, 2 and so on."""
    return kind_of(innermost(estimator)[1], ("XGBModel",)) is not None


def reads_text(estimator: Any) -> bool:
    """Whether its first step takes one string for each row, as a vectoriser does."""
    if isinstance(estimator, Pipeline):
        return reads_text(estimator[0])
    if not hasattr(estimator, "__sklearn_tags__"):
        return False
    tags = get_tags(estimator).input_tags
    return tags.string and not tags.two_d_array


def as_taken(estimator: Any, inputs: Any) -> Any:
    """A vectoriser would read a table's header, so it gets the table's only column."""
    if is_frame(inputs) and inputs.shape[1] == 1 and reads_text(estimator):
        return inputs.iloc[:, 0].fillna("").to_numpy(object)
    return inputs
