"""Forecast a learning curve's level beyond its largest size, with small networks fitted on real curves.

`studies/forecaster/fit_extrapolator.py` makes `forecaster.npz`; run it again after any change here or in `trend.py`.
The curves are LCDB's: see `forecaster.LICENSE.txt`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from autoreg.needs.trend import Array, Trend

WEIGHTS_FILE = Path(__file__).with_name("forecaster.npz")
QUANTILES = (0.9, 0.5, 0.1)
AHEAD = np.array([0.0, 1, 2, 3, 4, 5, 7, 10])
"""Doublings beyond the largest size at which the forecast may bend."""
LENGTHS = np.r_[1, np.diff(AHEAD)]
N_OUTPUTS = len(QUANTILES) * len(AHEAD) + 1

_BACK = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FLOORS, _RATES = (
    grid.reshape(-1, 1) for grid in np.meshgrid(1 - np.geomspace(0.005, 1, 24) ** 0.7, np.geomspace(0.1, 1.2, 12))
)


def describe(trend: Trend, train_errors: Array | None) -> Array:
    """What the networks see. Errors enter only as ratios, so their unit cannot matter."""
    span = trend.back[-1]
    smooth, doubt = trend.at(_BACK.clip(max=span))
    changes = np.r_[
        smooth[1:] - smooth[0],
        np.interp(_BACK, trend.back, trend.levels) - smooth[0],
        _power_law(trend, memory=1.0) - smooth[0],
        _power_law(trend, memory=3.0) - smooth[0],
        [trend.spread(0.5 ** (trend.back / memory)) for memory in (0.5, 1.5, 6)],
    ]
    design = [
        np.log(doubt[0] + 1e-3) + 3,
        min(span, 10) / 3,
        np.log(min(len(trend.back), 24)),
        1 / trend.runs[:3].mean(),
        np.clip(np.log2(trend.largest), 4, 17) / 3 - 3,
    ]
    training = np.zeros(2 * len(_BACK))
    if train_errors is not None:
        train = np.interp(_BACK, trend.back, trend.mean_by_point(train_errors)) + trend.offset
        share = (train / np.exp(smooth)).clip(0, 2)
        rise = np.log((train[1:] / np.exp(smooth[0]) + 0.02) / (share[0] + 0.02))
        training = np.r_[1, _squash(np.log(share[:3] + 0.02)), 2 * share[3:], _squash(rise)]
    extremes = (
        np.r_[np.interp(_BACK[:5], trend.back, trend.best_levels), trend.levels.max(), trend.levels.min()] - smooth[0]
    )
    return np.r_[_squash(changes), design, training, _squash(extremes)]


def _squash(changes: Array) -> Array:
    """Keep a change of 1% visible beside one of 300%: RMSE moves far less than classification error."""
    return np.arcsinh(changes.clip(-5, 5) / 0.04) / 2


def _power_law(trend: Trend, *, memory: float) -> Array:
    """Levels 0, 2 and 5 doublings ahead on a power law with a floor. A point's say halves every `memory` halvings."""

    def shapes(back: Array) -> Array:
        return np.log(_FLOORS + (1 - _FLOORS) * 2 ** (_RATES * back))

    weights = trend.runs * 0.5 ** (trend.back / memory)
    weights /= weights.sum()
    gaps = trend.levels - shapes(trend.back)
    heights = gaps @ weights
    misfit = (gaps - heights[:, None]) ** 2 @ weights + 1e-6
    belief = (misfit.min() / misfit) ** (min(len(weights) - 1, 6) / 2)
    return belief @ (heights[:, None] + shapes(np.array([0.0, -2, -5]))) / belief.sum()


def decode(outputs: Any, lengths: Any, exp: Callable[[Any], Any]) -> Any:
    """Turn outputs (..., N_OUTPUTS) into falls in level (..., QUANTILES, AHEAD), as arrays or tensors.

    Falls are from the smoothed level at the largest size. Each step ahead adds a positive amount, and more to a lower
    quantile, so the quantiles never rise or cross.
    """
    raw = outputs[..., :-1].reshape(*outputs.shape[:-1], len(QUANTILES), len(AHEAD))
    falls = exp(raw - 4).cumsum(-2) * lengths
    # The first step is signed: it corrects the smoothed level, and the other quantiles lie on either side of it.
    falls[..., 0] = falls[..., 0] - falls[..., 1:2, 0] + 0.03 * raw[..., :1, 0]
    return falls.cumsum(-1)


@dataclass(frozen=True)
class Forecaster:
    """An ensemble of perceptrons. Each weight is (member, inputs, outputs) and each bias (member, 1, outputs)."""

    layers: tuple[tuple[Array, Array], ...]

    def __call__(self, features: Array) -> tuple[Array, float]:
        """Falls in level (quantile, AHEAD), and the band's half-width at measured sizes in standard deviations."""
        values = features[None, None]
        for weight, bias in self.layers[:-1]:
            values = np.maximum(values @ weight + bias, 0)
        weight, bias = self.layers[-1]
        outputs = (values @ weight + bias)[:, 0]
        return decode(outputs, LENGTHS, np.exp).mean(axis=0), float(np.exp(outputs[:, -1].mean()))


@cache
def load(path: Path = WEIGHTS_FILE) -> Forecaster:
    with np.load(path) as file:
        arrays = [file[name].astype(float) for name in file.files]
    return Forecaster(tuple(zip(arrays[::2], arrays[1::2], strict=True)))
