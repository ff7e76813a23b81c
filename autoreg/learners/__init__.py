"""Learners train one kind of model. Everything above this package is blind to torch and scikit-learn."""

import sys
from typing import TYPE_CHECKING, Any

from autoreg.errors import InputError
from autoreg.options import Options

if TYPE_CHECKING:
    from autoreg.learners.protocol import Subject


def open_subject(model: Any, options: Options) -> "Subject":
    torch = sys.modules.get("torch")
    is_network = torch is not None and isinstance(model, torch.nn.Module)
    if not is_network and hasattr(model, "fit") and hasattr(model, "get_params"):
        from autoreg.learners.sklearn.subject import SklearnSubject

        return SklearnSubject(model, options)
    if callable(model) or (isinstance(model, str) and model.lower() == "mlp"):
        from autoreg.learners.torch.subject import TorchSubject

        return TorchSubject(model, options)
    raise InputError(
        f"model cannot be {model!r:.60}. Pass an nn.Module, a function or class that builds one, "
        'a scikit-learn estimator, or "mlp".'
    )
