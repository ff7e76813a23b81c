"""Choose the learner for a model. Each is imported on use, so that a call needs only its own library."""

import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from autoreg.core.errors import InputError
from autoreg.core.options import Options, Training
from autoreg.learners.inspector import ModelInfo, Variant
from autoreg.learners.own.runner import FunctionRunner, Runner
from autoreg.learners.protocol import Adapter


def repairs_to_run(model: Any, training: Training) -> Iterator[tuple[ModelInfo, Variant]]:
    """For a model that cannot be trained as it stands: each flaw that could be why, with a copy that lacks it."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from autoreg.learners.torch.repairs import blind_repairs

        yield from blind_repairs(model, training)


def open_runner(model: Any, data: Any, options: Options) -> Runner | None:
    """What runs the user's own training code. None for a model and data that autoreg trains."""
    if _has_training_step(model) and options.training == Training():
        from autoreg.learners.own.lightning import LightningRunner

        return LightningRunner(model, data, options.trainer)
    if options.trainer is not None:
        raise InputError("trainer= is for a LightningModule with its own training_step, and without training=.")
    is_trainer = any(kind.__module__ == "transformers.trainer" for kind in type(model).__mro__)
    is_command = isinstance(model, list | tuple) and all(isinstance(word, str | os.PathLike) for word in model)
    if data is not None:
        if is_trainer or is_command:
            raise InputError(f"A {'Trainer' if is_trainer else 'command'} has its own data, so leave data out.")
        return None
    if is_trainer:
        from autoreg.learners.own.huggingface import HuggingFaceRunner

        return HuggingFaceRunner(model)
    if is_command:
        from autoreg.learners.own.command import CommandRunner

        return CommandRunner(model)
    if not callable(model) or isinstance(model, type) or hasattr(model, "named_modules"):
        raise InputError(
            f"There is no data for this {type(model).__name__}. Pass a model and its data, or else your training "
            'function, a Hugging Face Trainer, or a command as a list such as ["python", "train.py"].'
        )
    try:
        inspect.signature(model).bind()
    except TypeError as error:
        raise InputError(
            f"Your training function is called with no arguments ({error}). Pass functools.partial(train, ...), or "
            "pass data too if it only builds a model."
        ) from None
    return FunctionRunner(model)


def _has_training_step(model: Any) -> bool:
    is_lightning = any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)
    return is_lightning and not type(model).training_step.__qualname__.startswith("LightningModule.")


def open_adapter(model: Any, options: Options) -> Adapter:
    if options.direction is not None:
        raise InputError("direction= is for a metric that your own training code logs. A scorer knows its direction.")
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
