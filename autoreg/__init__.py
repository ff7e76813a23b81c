"""Tune the regularisation of your own PyTorch or scikit-learn model, with a score you can trust."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `import autoreg` and `autoreg --help` do not wait for torch.
_HOMES = {
    "tune": "tuning",
    "plan": "planning",
    "prepare": "learners.own.calls",
    "log": "learners.own.calls",
    "suggest": "learners.own.calls",
    "using": "learners.own.calls",
    "Data": "core.data_spec",
    "Training": "core.options",
    "OFF": "core.options",
    "Result": "result",
    "load": "result",
    "Estimate": "core.estimate",
    "InputError": "core.errors",
    "SearchError": "search.failures",
    "StorageError": "storage.durable",
    "RefiningGrid": "search.grid",
    "extrapolate": "needs.extrapolation",
    "data_needs": "needs.measure",
    "diagnose": "diagnosis.diagnose",
    "diagnose_history": "diagnosis.history",
    "Finding": "core.finding",
    "Action": "core.finding",
    "sweep": "experiments.sweep",
    "compare_regularizers": "experiments.regularizers",
    "TunedClassifier": "estimators",
    "TunedRegressor": "estimators",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoreg' has no attribute {name!r}")
    return getattr(import_module(f"autoreg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
