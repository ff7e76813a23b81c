"""`"mlp"`: the built-in network for tables, made of stock `torch.nn` layers so that it runs without autoreg.

A plain network blurs sharp changes along one column, such as a rush hour or a clinical cut-off. So each numeric column
is first cut at its quantiles into ramps (the piecewise-linear encoding of Gorishniy, Rubachev and Babenko, 2022), and
each ramp has a learned scale (after the scaling layer of Holzmüller, Grinsztajn and Steinwart, 2024).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

SAMPLE_ROWS = 10_000
"""Enough to place the quantiles."""
_UNITS, _LAYERS, _DROPOUT = 128, 2, 0.1
_MOST_BINS, _BINS_IN_ALL, _ROWS_PER_BIN = 32, 640, 40
_MOST_COLUMNS = 512
"""The encoding is a dense layer, whose cost grows with the square of the columns. Wider tables go without."""
_BIN_HEIGHT = 0.5
_LINEAR_REACH, _GROWING_REACH = 6, 10_000
"""In standard deviations from the median. Further out, a value is taken for an outlier and counts no more."""
_GROWING_SHARE = 0.02


class Ramp(NamedTuple):
    """Zero until `column` passes `start`, then linear until it reaches `height` at `stop`, which may be the lower."""

    column: int
    start: float
    stop: float
    height: float


@dataclass(frozen=True)
class Mlp:
    """A builder. Until it is `fitted`, it builds the layers after the encoding."""

    ramps: tuple[Ramp, ...] = ()

    def fitted(self, sample: np.ndarray) -> "Mlp":
        """A builder whose encoding suits these training rows, of shape (rows, columns) and oldest first."""
        if sample.shape[1] > _MOST_COLUMNS:
            return self
        columns = np.sort(sample.T).astype(np.float64)
        n_numeric = int((np.count_nonzero(np.diff(columns), axis=1) > 1).sum())
        bins = min(_MOST_BINS, _BINS_IN_ALL // max(1, n_numeric), len(sample) // _ROWS_PER_BIN)
        reaches = np.where(_grows(sample), _GROWING_REACH, _LINEAR_REACH)
        return Mlp(
            tuple(Ramp(i, *ramp) for i, values in enumerate(columns) for ramp in _ramps(values, bins, reaches[i]))
        )

    def __call__(
        self, n_features: int, n_outputs: int, width: float = 1.0, depth: int = 0, batch_norm: bool = False
    ) -> nn.Sequential:
        model = self._encoding(n_features) if self.ramps else nn.Sequential()
        size, units = len(self.ramps) or n_features, max(1, round(_UNITS * width))
        for _ in range(_LAYERS + depth):
            norm = [nn.BatchNorm1d(units)] if batch_norm else []
            model.extend([nn.Linear(size, units), *norm, nn.ReLU(), nn.Dropout(_DROPOUT)])
            size = units
        return model.append(nn.Linear(size, n_outputs))

    def _encoding(self, n_features: int) -> nn.Sequential:
        """A frozen layer takes each ramp from 0 to -1. On negative inputs, `PReLU` is a learned scale for each."""
        column, start, stop, height = map(torch.from_numpy, np.array(self.ramps).T.copy())
        place, scale = nn.Linear(n_features, len(column)).requires_grad_(False), nn.PReLU(len(column))
        with torch.no_grad():
            place.weight.copy_(nn.functional.one_hot(column.long(), n_features) / (start - stop)[:, None])
            place.bias.copy_(start / (stop - start))
            scale.weight.copy_(height)
        return nn.Sequential(place, nn.Hardtanh(-1.0, 0.0, inplace=True), scale)


def _grows(sample: np.ndarray) -> np.ndarray:
    """Whether each column leaves in one half of the rows the range that it has in the other, as later rows will."""
    first, second = sample[: (len(sample) + 1) // 2], sample[len(sample) // 2 :]
    n_outside = [
        np.count_nonzero((some < others.min(axis=0)) | (some > others.max(axis=0)), axis=0)
        for some, others in ((first, second), (second, first))
    ]
    return np.maximum(*n_outside) > max(10, _GROWING_SHARE * len(first))


def _ramps(values: np.ndarray, bins: int, least_reach: float) -> Iterator[tuple[float, float, float]]:
    """(start, stop, height) for one sorted column. All lead away from the median, so a usual row is near zero."""
    low, median, high = values[[0, len(values) // 2, -1]]
    if low == high:  # rows outside the sample may differ
        yield from ((median, median + side * max(1, abs(median)), 1) for side in (-1, 1))
    elif not ((values > low) & (values < high)).any():  # one-hot or boolean
        yield median, low if median == high else high, 1
    else:
        # The bins lose straight-line relations between columns, so each side also has one long ramp.
        spread = values.std()
        for end in sorted({low, high} - {median}):
            reach = max(least_reach, abs(end - median) / spread)
            yield median, median + np.sign(end - median) * reach * spread, reach
        places = np.linspace(0.002, 0.998, bins // 2 * 2 + 1) if bins > 1 else np.zeros(0)
        edges = np.unique(np.r_[median, values[(places * len(values)).astype(int)]])
        for lower, upper in pairwise(edges):
            yield (lower, upper, _BIN_HEIGHT) if lower >= median else (upper, lower, _BIN_HEIGHT)


mlp = Mlp()
