"""Choose the learner for a model. Each is imported on use, so that a call needs only its own library."""

import sys
from collections.abc import Iterator
from typing import Any

from autoreg.core.errors import InputError
from autoreg.core.options import Options, Training
from autoreg.learners.inspector import ModelInfo, Variant
from autoreg.learners.protocol import Adapter


def repairs_to_run(model: Any, training: Training) -> Iterator[tuple[ModelInfo, Variant]]:
    """For a model that cannot be trained as it stands: each flaw that could be why, with a copy that lacks it."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from autoreg.learners.torch.repairs import blind_repairs

        yield from blind_repairs(model, training)


def open_adapter(model: Any, options: Options) -> Adapter:
    torch = sys.modules.get("torch")
    is_network = torch is not None and isinstance(model, torch.nn.Module)
    if not is_network and hasattr(model, "fit") and hasattr(model, "get_params"):
        from autoreg.learners.sklearn.adapter import SklearnAdapter

        return SklearnAdapter(model, options)
    if callable(model) or (isinstance(model, str) and model.lower() == "mlp"):
        from autoreg.learners.torch.adapter import TorchAdapter

        return TorchAdapter(model, options)
    raise InputError(
        f"model cannot be {model!r:.60}. Pass an nn.Module, a function or class that builds one, "
        'a scikit-learn estimator, or "mlp".'
    )
