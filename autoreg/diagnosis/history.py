"""`diagnose_history`: findings from two curves of losses, logged by any framework."""

from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.data.inputs import as_array
from autoreg.diagnosis import curves, remedies
from autoreg.diagnosis.curves import MIN_EPOCHS, Curve
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.verdicts import Remedy, Suspicion, conclude


def diagnose_history(train_loss: Any, val_loss: Any) -> Findings:
    """Say what two curves of losses show, and what to try first.

    Args:
        train_loss: A loss for each epoch, or for each step. Lower is better.
        val_loss: The same on the validation rows. NaN or None marks an epoch that was not measured.

    >>> epochs = np.arange(40)
    >>> diagnose_history(np.exp(-epochs / 5), np.exp(-epochs / 5) + epochs / 40)[0].code
    'overfitting'
    """
    train, val = curves.curves_of(_losses(train_loss, "train_loss"), _losses(val_loss, "val_loss"))
    shown = {f"{curve.name.lower()} loss": curve.raw.tolist() for curve in (train, val) if len(curve.raw)}
    if evidence := curves.divergence(train) or curves.divergence(val):
        return Findings(conclude([Suspicion("unstable", evidence, remedies.FOR_UNSTABLE, "error")]), curves=shown)
    if (count := min(len(train.values), len(val.values))) < MIN_EPOCHS:
        doubt = "the curves are too short to judge"
        evidence = f"With {count} measured epoch{'s' * (count != 1)}, {doubt}."
        short = Suspicion(
            "undertrained", evidence, [Remedy(f"Log both losses for {MIN_EPOCHS} epochs or more.")], "info"
        )
        return Findings(conclude([short]), curves=shown, doubt=doubt)
    return Findings(conclude(rule(train, val) for rule in _RULES), curves=shown)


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


def _unstable(train: Curve, val: Curve) -> Suspicion | None:
    evidence = curves.instability(train, val)
    return Suspicion("unstable", evidence, remedies.FOR_UNSTABLE, "warning") if evidence else None


def _overfitting(train: Curve, val: Curve) -> Suspicion | None:
    rebound = curves.rebound(train, val)
    return Suspicion("overfitting", rebound.evidence, remedies.FOR_OVERFITTING, "warning") if rebound else None


def _undertrained(train: Curve, val: Curve) -> Suspicion | None:
    fall, end = curves.late_fall(val), val.smooth[-1]
    if fall < max(0.03 * abs(end), 0.03 * val.scale) or not curves.late_fall(train):
        return None
    evidence = f"Validation loss was still falling at the end: by {fall:.3g} over the last quarter, to {end:.3g}."
    steep = fall > 0.15 * (val.values[0] - end)  # a straight line gives a quarter
    return Suspicion("undertrained", evidence, remedies.FOR_UNDERTRAINED, "warning" if steep else "info")


def _underfitting(train: Curve, val: Curve) -> Suspicion | None:
    start, end = train.values[0], train.smooth[-1]
    if start - end > 0.2 * abs(start) or _undertrained(train, val) or val.smooth[-1] - end > 0.25 * abs(end):
        return None
    evidence = (
        f"Both losses level off high: training loss went only from {start:.3g} to {end:.3g}, and validation loss ends "
        f"at {val.smooth[-1]:.3g}. Curves cannot say why; autoreg.diagnose(model, data) can."
    )
    return Suspicion("underfitting", evidence, remedies.FOR_UNDERFITTING, "warning")


_RULES = (_unstable, _overfitting, _undertrained, _underfitting)
