"""`diagnose_history`: findings from two curves of losses, given as numbers or in a log."""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.data.inputs import as_array
from autoreg.diagnosis.curve_rules import is_too_short
from autoreg.diagnosis.curves import curves_of
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.registry import apply_rules


def diagnose_history(train_loss: Any, val_loss: Any = None, *, names: Sequence[str] | None = None) -> Findings:
    """Say what two curves of losses show, and what to try first.

    Args:
        train_loss: A loss for each epoch, or for each step. Lower is better. Or the path of a log with both curves:
            a CSV file, such as Lightning's or Keras's, or TensorBoard's folder or event file.
        val_loss: The same on the validation rows. NaN or None marks an epoch that was not measured.
        names: What the log calls the training and the validation loss, if the names are unusual.

    >>> epochs = np.arange(40)
    >>> diagnose_history(np.exp(-epochs / 5), np.exp(-epochs / 5) + epochs / 40)[0].code
    'overfitting'
    """
    if isinstance(train_loss, str | os.PathLike) and val_loss is None:
        from autoreg.diagnosis.logs import read_losses

        train_loss, val_loss = read_losses(train_loss, names)
    elif val_loss is None or names is not None:
        raise InputError("Pass train_loss and val_loss as two lists, or else only the path of a log, with any names=.")
    history = curves_of(_losses(train_loss, "train_loss"), _losses(val_loss, "val_loss"))
    doubt = "the curves are too short to judge" if is_too_short(history) else None
    return Findings.of(apply_rules(SimpleNamespace(history=history, curves=history)), curves=history, doubt=doubt)


def _losses(values: Any, name: str) -> np.ndarray:
    try:
        if isinstance(values, list | tuple):
            values = [value.item() if hasattr(value, "item") else value for value in values]
        losses = as_array(values, name).astype(float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a list or array with one number for each epoch ({error})") from error
    if losses.size != len(losses):
        raise InputError(f"{name} has shape {losses.shape}. Pass one run's losses, with one number for each epoch.")
    return losses.ravel()
