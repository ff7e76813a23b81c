"""Faults that the curves show by themselves, where the model cannot be examined or trained again."""

from autoreg.diagnosis import curves, hypothesis
from autoreg.diagnosis.curves import MIN_EPOCHS, Curves
from autoreg.diagnosis.hypothesis import Hypothesis, Remedy


def is_too_short(history: Curves) -> bool:
    return history.measured < MIN_EPOCHS and not curves.divergence(history)


def unstable(history: Curves) -> Hypothesis | None:
    diverged = curves.divergence(history)
    if not (evidence := diverged or curves.instability(history)):
        return None
    larger_batches = Remedy("Under BatchNorm, use batches of at least 16 to 32 rows.")
    remedies = [hypothesis.CHECK_MODES, hypothesis.LOWER_RATE, Remedy("Clip the gradients."), larger_batches]
    if not diverged and not curves.spikes(history.val):  # only an erratic validation loss points to the modes
        remedies.append(remedies.pop(0))
    return Hypothesis(evidence, remedies, "error" if diverged else "warning")


def overfitting(history: Curves) -> Hypothesis | None:
    if history.measured < MIN_EPOCHS or curves.divergence(history):
        return None
    (train, val), rebound = history, curves.rebound(history)
    memorises = train.smooth[-1] < 0.7 * train.values[1] and val.smooth.min() > 0.98 * val.values[0] > 0
    if not (rebound or memorises):
        return None
    never_fell = (
        f"Validation loss never fell from {val.values[0]:.3g}, while training loss fell to {train.smooth[-1]:.3g}."
    )
    stronger = Remedy("Raise the weight decay tenfold."), Remedy("Add more dropout.")
    remedies = [*stronger, hypothesis.AUGMENT, Remedy("Use a smaller model."), hypothesis.LESS_PATIENCE]
    return Hypothesis(rebound.evidence if rebound else never_fell, remedies, "warning")


def undertrained(history: Curves) -> Hypothesis | None:
    (train, val), count = history, history.measured
    if count < MIN_EPOCHS:
        evidence = f"With {count} measured epoch{'s' * (count != 1)}, the curves are too short to judge."
        return Hypothesis(evidence, [Remedy(f"Log both losses for {MIN_EPOCHS} epochs or more.")], "info")
    fall, end = curves.late_fall(val), val.smooth[-1]
    if fall < max(0.03 * abs(end), 0.03 * val.scale) or not curves.late_fall(train):
        return None
    evidence = f"Validation loss was still falling at the end: by {fall:.3g} over the last quarter, to {end:.3g}."
    steep = fall > 0.15 * (val.values[0] - end)  # a straight line gives a quarter
    return Hypothesis(evidence, [hypothesis.LONGER, hypothesis.HIGHER_RATE], "warning" if steep else "info")


def underfitting(history: Curves) -> Hypothesis | None:
    if undertrained(history):
        return None
    train, val = history
    start, end = train.values[0], train.smooth[-1]
    barely_fell = start - end <= 0.2 * abs(start) and val.smooth[-1] - end <= 0.25 * abs(end)
    if not (barely_fell or curves.no_progress(history)):
        return None
    evidence = (
        f"Both losses level off high: training loss went from {start:.3g} to {end:.3g}, and validation loss ends at "
        f"{val.smooth[-1]:.3g}. Compare that with a guess. Curves cannot say why; autoreg.diagnose(model, data) can."
    )
    rises = end - train.smooth.min() > max(2 * train.noise, 1e-3 * abs(end))
    remedies = [hypothesis.LOWER_RATE, *hypothesis.FOR_UNDERFITTING[:3]] if rises else hypothesis.FOR_UNDERFITTING
    return Hypothesis(evidence, remedies, "warning")
