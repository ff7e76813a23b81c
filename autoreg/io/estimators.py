"""Estimators and transformers in skops' format, which loads only the types that it is told to trust."""

import io
import json
import sys
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from types import ModuleType
from typing import Any

from sklearn.base import BaseEstimator

from autoreg.data.tables.branches import TRUSTED_TYPES
from autoreg.io.code import KeptCode, Sources
from autoreg.io.folder import Writer

# skops lists scikit-learn's estimators by importing all of its packages, and this one imports torch.
_IMPORTS_TORCH = "sklearn.externals.array_api_compat.torch"
if _is_blocked := _IMPORTS_TORCH not in sys.modules:
    sys.modules[_IMPORTS_TORCH] = None  # type: ignore[assignment]
try:
    import skops.io
    from skops.io.exceptions import UntrustedTypesFoundException
finally:
    if _is_blocked:
        del sys.modules[_IMPORTS_TORCH]

_TRUSTED = {
    "builtins": "bytearray bytes frozenset object range",
    "catboost.core": "CatBoostClassifier CatBoostRegressor",
    "collections": "Counter OrderedDict defaultdict",
    "functools": "partial",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier LGBMRegressor",
    "numpy": "floating integer mean median number",
    "scipy._lib.array_api_compat.numpy._aliases": "asarray",
    "scipy.interpolate._bsplines": "BSpline",
    "sklearn._loss.loss": "HalfTweedieLoss HalfTweedieLossIdentity",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    "sklearn.gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "sklearn.gaussian_process.kernels": "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel",
    "sklearn.metrics._dist_metrics": "ChebyshevDistance64 EuclideanDistance64 ManhattanDistance64 MinkowskiDistance64",
    "sklearn.model_selection._split": "KFold StratifiedKFold",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils.validation": "check_array",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRegressor XGBRFClassifier XGBRFRegressor",
}
TRUSTED = {*TRUSTED_TYPES, *(f"{module}.{name}" for module, names in _TRUSTED.items() for name in names.split())}
"""Beyond skops' own list. None of these runs other code."""
_LENT = "autoreg_lent"
_lending = threading.Lock()


class EstimatorPacker:
    def __init__(self, code: KeptCode) -> None:
        self.code = code
        self.objects: list[Any] = []

    def add(self, estimator: Any) -> int:
        self.objects.append(estimator)
        return len(self.objects) - 1

    def writer(self) -> Writer:
        """The file holds the objects if skops can write them, and the number of their pickle if it may be needed."""
        try:
            archive = io.BytesIO(skops.io.dumps(self.objects))
            is_plain = set(skops.io.get_untrusted_types(data=archive.getvalue())) <= TRUSTED
        except Exception:
            archive, is_plain = io.BytesIO(), False
        with zipfile.ZipFile(archive, "a") as file:
            file.writestr("autoreg.json", json.dumps({"code": None if is_plain else self.code.keep(self.objects)}))
        return lambda file: file.write(archive.getbuffer())


class EstimatorUnpacker:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    @cached_property
    def objects(self) -> list[Any]:
        data = self.sources.saved.files["skops"].read()
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            about, is_written = json.loads(archive.read("autoreg.json")), "schema.json" in archive.namelist()
        if not is_written:
            return list(self.sources.kept(about["code"], "an object that skops cannot hold", lendable=False))
        with suppress(UntrustedTypesFoundException):
            return list(skops.io.loads(data, trusted=sorted(TRUSTED)))
        found = {name: self._find(name) for name in set(skops.io.get_untrusted_types(data=data)) - TRUSTED}
        if missing := sorted(name for name, code in found.items() if code is None):
            return list(self.sources.kept(about["code"], " and ".join(missing)))
        with _lent(found) as aliases:
            trusted = [*TRUSTED, *(f"{_LENT}.{alias}" for alias in aliases.values())]
            return list(skops.io.loads(_renamed(data, aliases), trusted=trusted))

    def _find(self, name: str) -> Any:
        """The one class or function of this name in the user's model, or else an installed estimator class."""
        module, _, short = name.rpartition(".")
        lent = {code for code in _code_in(self.sources.model) if getattr(code, "__name__", None) == short}
        if lent:
            return lent.pop() if len(lent) == 1 else None  # two lambdas cannot be told apart
        kind = self.sources.installed(f"{module}:{short}")
        return kind if isinstance(kind, type) and issubclass(kind, BaseEstimator) else None


def _code_in(value: Any) -> Iterator[Any]:
    """The classes and functions among an estimator's settings."""
    yield value if callable(value) and hasattr(value, "__name__") else type(value)
    if hasattr(value, "get_params") and not isinstance(value, type):
        value = value.get_params(deep=False)
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _code_in(each)


@contextmanager
def _lent(found: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """skops finds code only by importing it, so the user's lives in a module for as long as the load takes."""
    module, aliases = ModuleType(_LENT), {name: f"code_{number}" for number, name in enumerate(found)}
    vars(module).update({alias: found[name] for name, alias in aliases.items()})
    with _lending:
        sys.modules[_LENT] = module
        try:
            yield aliases
        finally:
            del sys.modules[_LENT]


def _renamed(data: bytes, aliases: Mapping[str, str]) -> bytes:
    def rename(node: dict[str, Any]) -> dict[str, Any]:
        alias = aliases.get(f"{node.get('__module__')}.{node.get('__class__')}")
        return node | {"__module__": _LENT, "__class__": alias} if alias else node

    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(renamed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(
                name, json.dumps(json.loads(content, object_hook=rename)) if name == "schema.json" else content
            )
    return renamed.getvalue()
