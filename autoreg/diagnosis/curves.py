"""Shapes in a training and a validation curve. Each function gives its evidence in a sentence, or None."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MIN_EPOCHS = 8


class Curve:
    """Losses by epoch. NaN between numbers is an epoch that was not measured."""

    def __init__(self, name: str, losses: np.ndarray, epochs: int) -> None:
        """More `losses` than `epochs` are averaged, as when they were logged at each step."""
        if len(losses) >= 2 * epochs > 0 and np.isfinite(losses).all():
            losses = np.array([part.mean() for part in np.array_split(losses, epochs)])
        self.name, self.raw, self.epochs = name, losses, np.arange(1, len(losses) + 1) * epochs / max(len(losses), 1)
        self.values, self.times = losses[np.isfinite(losses)], self.epochs[np.isfinite(losses)]

    @cached_property
    def smooth(self) -> np.ndarray:
        """A rolling median, so that one noisy epoch can pass for neither a minimum nor a rise."""
        values = self.values
        half = max(1 if len(values) < 20 else 2, min(len(values) // 40, 25))
        medians = np.median(sliding_window_view(values, 2 * half + 1), axis=1)
        return np.r_[np.maximum(values[:half], medians[0]), medians, np.full(half, medians[-1])]

    @property
    def scale(self) -> float:
        """The size of the loss early on, against which a change is large or small."""
        return max(abs(float(np.median(self.values[:3]))), float(np.ptp(self.smooth)), 1e-30)

    @property
    def noise(self) -> float:
        """The standard deviation of one entry around the trend."""
        return float(np.median(np.abs(np.diff(self.values, 2)))) / 1.65

    def at(self, epoch: float) -> float:
        return float(np.interp(epoch, self.times, self.smooth))


class Curves(NamedTuple):
    train: Curve
    val: Curve

    @property
    def measured(self) -> int:
        return min(len(curve.values) for curve in self)


def curves_of(train: np.ndarray, val: np.ndarray) -> Curves:
    """Curves of unequal length span the same training, as when one is logged each step and the other each epoch."""
    epochs = min(len(train), len(val)) or max(len(train), len(val))
    return Curves(Curve("Training", train, epochs), Curve("Validation", val, epochs))


def divergence(curves: Curves) -> str | None:
    return _not_finite(curves.train) or _not_finite(curves.val)


def _not_finite(curve: Curve) -> str | None:
    """Infinity, or NaN that does not keep the rhythm of a loss measured every few epochs."""
    measured = np.flatnonzero(np.isfinite(curve.raw))
    if len(infinite := np.flatnonzero(np.isinf(curve.raw))):
        first = infinite[0]
    elif len(measured) == 0:
        if curve.name != "Training" or len(curve.raw) == 0:
            return None
        first = 0
    elif len(curve.raw) - 1 - measured[-1] >= np.diff(measured, prepend=-1).max():
        first = measured[-1] + 1
    else:
        return None
    return f"{curve.name} loss became {curve.raw[first]} at epoch {curve.epochs[first]:.0f}."


def spikes(curve: Curve) -> str | None:
    values, scale = curve.values, curve.scale
    # Against the epochs just before, so that neither a steady rise nor the first steep fall counts.
    before = np.median(sliding_window_view(np.r_[values[0], values[0], values[:-1]], 3), axis=1)
    jumps = np.minimum(values[1:] - before, 3 * np.diff(values))
    high = (jumps > 0.4 * np.abs(before)) & (jumps > 0.2 * scale)
    if high.sum() < max(2, len(values) // 30) and not (high & (jumps > scale)).any():
        return None
    worst = int(np.where(high, jumps, 0).argmax())
    return (
        f"{curve.name} loss jumped {high.sum()} time{'s' * int(high.sum() > 1)}, most at epoch "
        f"{curve.times[worst + 1]:.0f}: from {before[worst]:.3g} to {values[worst + 1]:.3g}."
    )


def climb(train: Curve) -> str | None:
    low, end = train.smooth.min(), train.smooth[-1]
    undone = max(0.02 * abs(low), 0.5 * np.ptp(train.smooth))  # a small rise counts if it undoes half of the progress
    is_large = end - low > max(min(max(0.3 * abs(low), 0.15 * train.scale), undone), 3 * train.noise)
    began_early = train.smooth.argmin() < len(train.smooth) / 2
    is_lasting = began_early and end - low > max(0.1 * abs(low), 0.05 * train.scale, 4 * train.noise)
    return f"Training loss climbed from {low:.3g} to {end:.3g}." if is_large or is_lasting else None


def no_progress(curves: Curves) -> bool:
    """Whether nothing was learned after the first epochs, which may only have undone a bad start."""
    train, val = curves
    level, settled = abs(val.smooth[-1]), max(2, len(val.values) // 5)

    def is_flat(curve: Curve, since: int) -> bool:
        return bool(abs(np.median(curve.values[since : since + 2]) - curve.smooth[-1]) <= 0.02 * level + curve.noise)

    # Guessing among k classes has a cross-entropy of log(k), on any rows.
    chance = np.log(max(2, round(np.exp(min(level, 7)))))
    if level < 7 and abs(level / chance - 1) < 0.02 and abs(train.smooth[-1] - level) < 0.03 * level:
        # Among few classes, both losses seldom end on just that value by luck, so a slower descent to it counts too.
        if level < 3 and all(abs(curve.values[-settled:].mean() - chance) < 0.015 for curve in curves):
            settled = len(val.values) // 2
        return is_flat(train, settled) and is_flat(val, settled)
    return is_flat(train, 1) and is_flat(val, 0)


def blow_up(curves: Curves) -> str | None:
    """A first loss far above where training then sticks was made by the steps: a new network starts near chance."""
    first, end = curves.train.values[0], curves.train.smooth[-1]
    if end <= 0 or first < 2 * end or not no_progress(curves):
        return None
    return (
        f"Training loss began at {first:.3g}, and both losses then stood still near {end:.3g}. If a guess scores that, "
        "the first steps were too large and the model has learned nothing."
    )


def overshoot(train: Curve, guess_loss: float) -> str | None:
    """A new network starts near a guess, so a loss far above that was made by the steps, even if it recovers."""
    if not len(train.values) or not train.values.max() > 3 * guess_loss > 0:
        return None
    return f"Training loss reached {train.values.max():.3g} at epoch {train.times[train.values.argmax()]:.0f}."


def instability(curves: Curves) -> str | None:
    if curves.measured < MIN_EPOCHS:
        return None
    return spikes(curves.train) or spikes(curves.val) or climb(curves.train) or blow_up(curves)


class Rebound(NamedTuple):
    rise: float
    low: float
    wasted: float
    """The share of the epochs that came after the minimum."""
    evidence: str


def rebound(curves: Curves) -> Rebound | None:
    """Validation loss ends over 5% above its minimum, while training loss went on falling."""
    train, val = curves
    if curves.measured < MIN_EPOCHS:
        return None
    best = int(val.smooth.argmin())
    low, end, epoch = float(val.smooth[best]), float(val.smooth[-1]), float(val.times[best])
    if end - low < max(0.05 * abs(low), 0.01 * val.scale, 2.5 * val.noise) or train.smooth[-1] >= train.at(epoch):
        return None
    near = slice(max(0, best - 2), best + 3)
    return Rebound(
        end - low,
        low,
        1 - epoch / val.times[-1],
        f"Validation loss rose from {low:.3g} to {end:.3g} after epoch {val.times[near][val.values[near].argmin()]:.0f}"
        f", while training loss fell from {train.at(epoch):.3g} to {train.smooth[-1]:.3g}.",
    )


def late_fall(curve: Curve) -> float:
    """How far the loss fell over the last quarter of training, or 0 if that is within its noise."""
    if len(curve.values) < 3:
        return float(max(0, curve.values[0] - curve.values[-1])) if len(curve.values) else 0.0
    late = slice(-max(3, len(curve.values) // 4), None)
    times, values = curve.times[late], curve.values[late]
    fall = -float(np.cov(times, values)[0, 1] / times.var(ddof=1) * np.ptp(times))
    return fall if fall > 3 * curve.noise * np.sqrt(12 / len(values)) else 0.0
