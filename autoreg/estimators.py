"""`tune` as scikit-learn estimators, for pipelines, cross-validation and anything else that calls `fit`."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.options import list_options, option_defaults
from autoreg.data.inputs import is_frame, is_sparse
from autoreg.tuning import tune


class _Tuned(BaseEstimator):
    timeout: float | None
    _task: ClassVar[Literal["classification", "regression"]]

    def __init__(self, model: Any = "mlp", **options: Any) -> None:
        defaults = option_defaults() | {"progress": False}
        for name in options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} has no option {name!r}. {did_you_mean(name, defaults)}")
        self.model = model
        for name, value in (defaults | options).items():
            setattr(self, name, value)

    list_options(__init__, progress=False)  # scikit-learn reads an estimator's parameters from this signature

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None) -> Self:
        """Tune the model. The last three arguments are the `weight`, `groups` and `time` of `autoreg.Data`."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        X, y = self._checked(X, reset=True), y if is_frame(y) or is_sparse(y) else np.asarray(y)
        if y.ndim == 2 and y.shape[1] == 1 and not get_tags(self).target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        if self._task == "classification":
            check_classification_targets(y)
        data = Data((X, y), task=self._task, weight=sample_weight, groups=groups, time=time)
        options = self.get_params(deep=False)
        try:
            self.result_ = tune(options.pop("model"), data, **options)
        except InputError as error:
            if sample_weight is not None and "weight" in str(error):
                raise InputError(f"{error} Here, weight is fit's sample_weight.") from error
            raise
        self.best_params_, self._predictor = self.result_.best_params, self.result_.predictor
        if isinstance(self.model, str):  # scikit-learn expects a row's prediction to be the same in any batch
            from autoreg.learners.torch.models.doubled import in_double_precision

            self._predictor = replace(self._predictor, fitted=in_double_precision(self._predictor.fitted))
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._predictor.predict(self._checked(X, reset=False))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        if hasattr(self.model, "__sklearn_tags__"):
            own = get_tags(self.model)
            tags.input_tags, tags.target_tags.multi_output = own.input_tags, own.target_tags.multi_output
        tags.non_deterministic = self.timeout is not None
        return tags

    def _checked(self, X: Any, *, reset: bool) -> Any:
        """Tables, and whatever a pipeline's own steps must read, are left for `tune` to check."""
        as_given = _is_table(X) or (isinstance(self.model, Pipeline) and _holds_text(X))
        is_estimator = hasattr(self.model, "__sklearn_tags__")
        return validate_data(
            self,
            X,
            reset=reset,
            skip_check_array=as_given,
            accept_sparse="csr",
            allow_nd=not isinstance(self.model, str),
            ensure_all_finite="allow-nan" if is_estimator else True,
        )


class TunedClassifier(ClassifierMixin, _Tuned):
    """A classifier whose `fit` calls `autoreg.tune`, which documents `model` and the options.

    Attributes:
        result_: All that `tune` returns, such as `result_.score` and `result_.model`.
        best_params_: The settings that won.
        classes_: The labels, in the order of `predict_proba`'s columns.
    """

    _task = "classification"

    @property
    def classes_(self) -> np.ndarray | None:
        return self.result_.classes

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._predictor.predict_proba(self._checked(X, reset=False))


class TunedRegressor(RegressorMixin, _Tuned):
    """A regressor whose `fit` calls `autoreg.tune`, which documents `model` and the options.

    Attributes:
        result_: All that `tune` returns, such as `result_.score` and `result_.model`.
        best_params_: The settings that won.
    """

    _task = "regression"


def _is_table(X: Any) -> bool:
    """A DataFrame of numbers in unnamed columns is an array to scikit-learn, and must give the same model."""
    if not is_frame(X):
        return False
    is_numbered = list(X.columns) == list(range(X.shape[1]))
    return not (is_numbered and all(dtype.kind in "biuf" for dtype in X.dtypes) and X.notna().all(axis=None))


def _holds_text(X: Any) -> bool:
    cells = np.zeros(0) if is_sparse(X) else np.asarray(X)
    return cells.dtype.kind == "U" or (cells.dtype.kind == "O" and any(isinstance(cell, str) for cell in cells.flat))
