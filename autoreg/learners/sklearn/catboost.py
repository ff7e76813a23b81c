"""CatBoost lists only the settings that it was given, cannot always be cloned, and takes no settings once fitted."""

import copy
import inspect
from typing import Any

from joblib import cpu_count

from autoreg.learners.sklearn.boosters import aliases_of
from autoreg.learners.sklearn.structure import innermost, kind_of

_VERBOSITY = {"verbose", "silent", "logging_level"}
_PROBE_TREES = 10


def is_catboost(estimator: Any) -> bool:
    return kind_of(estimator, ("CatBoost",)) is not None


def clonable(model: Any) -> Any:
    """`model`, or a copy whose CatBoost can be cloned, writes no files and prints no line for each tree."""
    if not is_catboost(innermost(model)[1]):
        return model
    model = copy.deepcopy(model)
    core = innermost(model)[1]
    # It copies its lists, which `clone` takes for a change.
    own = {name: tuple(value) if isinstance(value, list) else value for name, value in core.get_params().items()}
    quiet = {} if _VERBOSITY & own.keys() else {"silent": True}
    type(core).__init__(core, **{"allow_writing_files": False, "thread_count": cpu_count()} | quiet | own)
    return model


def settings_of(estimator: Any) -> dict[str, Any]:
    """`get_params`, with None for each setting that CatBoost would choose itself."""
    prefix, core = innermost(estimator)
    names = inspect.signature(type(core)).parameters if is_catboost(core) else ()
    return dict.fromkeys(prefix + name for name in names) | estimator.get_params()


def shorten(estimator: Any) -> int:
    """Give an unfitted CatBoost a few trees. Returns about how many times as many it had."""
    own = estimator.get_params()
    name = aliases_of(estimator).get("iterations", "iterations")
    estimator.set_params(**{name: _PROBE_TREES})
    return max(1, own.get(name, 1000) // _PROBE_TREES)
