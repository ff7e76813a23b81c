"""Find out whether rows were made from one another: by sliding a window, by interpolating or by adding noise.

A split would part such rows, and the score would reward remembering them. A few rows are probed against all the rest
for a likeness that independent rows do not have, so the cost is linear. Nothing here moves a row, since a row's side
would then depend on the other rows. The caller stops, and asks which rows belong together.
"""

from typing import Any

import numpy as np

from autoreg.core.randomness import mix
from autoreg.data.inputs import is_frame, leaves

_FEWEST_ROWS, _PROBES, _NEIGHBOURS = 60, 64, 128
_MOST_COLUMNS, _MOST_TARGETS, _MOST_CELLS = 512, 32, 1 << 24
_COMMON = 0.25
"""Of the probes. Real data has some near-copies too, as new rows will."""


def excerpt(inputs: Any) -> np.ndarray | None:
    """At most 512 adjacent numbers of each row, with a sequence's steps side by side. None if there are no numbers."""
    if is_frame(inputs):
        inputs = inputs.select_dtypes("number", exclude="timedelta").to_numpy(np.float32, na_value=0)
    arrays = [each for each in leaves(inputs) if isinstance(each, np.ndarray) and each.dtype.kind in "iuf"]
    if not arrays or (values := max(arrays, key=np.size)).ndim < 2:
        return None
    if values.ndim > 2:
        values = np.moveaxis(values, -1 - int(np.argmax(values.shape[:0:-1])), -1)
    while values.ndim > 2:  # cut before flattening, which copies
        wanted = -(-_MOST_COLUMNS // values.shape[-1])
        values = values[..., _middle(values.shape[-2], wanted), _middle(values.shape[-1], _MOST_COLUMNS)]
        values = values.reshape(*values.shape[:-2], -1)
    return values[:, _middle(values.shape[1], _MOST_COLUMNS)]


def _middle(size: int, most: int) -> slice:
    start = max(0, size - most) // 2
    return slice(start, start + most)


def describe_near_copies(values: np.ndarray, rows: np.ndarray, y: np.ndarray, *, classes: bool) -> str | None:
    """How `rows` of the `excerpt` were made from one another, or None. Give one row of each set that stays together."""
    if len(rows) < _FEWEST_ROWS or values.shape[1] < 3:
        return None
    y = y[rows] if classes else y.reshape(len(y), -1)[:, :_MOST_TARGETS][rows].astype(float)
    probes = _probes(y if classes else np.zeros(len(rows), int))
    with np.errstate(all="ignore"):
        if _share_overlapping(values, rows, probes) > _COMMON:
            return "are overlapping windows of a longer sequence"
        if (points := _measurements(values, rows)) is None:
            return None
        offsets, neighbours = _nearest(points, probes)
        if _is_interpolated(offsets).mean() > _COMMON / 2:
            return "lie on straight lines between other rows, as after SMOTE"
        if _share_jittered(offsets, y, probes, neighbours, classes=classes) > _COMMON:
            return "are slightly changed copies of other rows, with the same target"
    return None


def _probes(labels: np.ndarray) -> np.ndarray:
    """Classes take turns, since it is the rare ones that people oversample."""
    order = np.random.default_rng(0).choice(len(labels), min(len(labels), 20_000), replace=False)
    order = order[np.argsort(labels[order], kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(turn, kind="stable")[:_PROBES]]


def _share_overlapping(values: np.ndarray, rows: np.ndarray, probes: np.ndarray) -> float:
    """The share of probes that hold a run of another row's values at another place, beyond what chance gives."""
    width = values.shape[1]
    length = int(np.clip(width // 3, 5, 12))
    if width <= length:
        return 0.0
    probed = values[rows[probes]]
    runs = _run_keys(np.lib.stride_tricks.sliding_window_view(probed, length, axis=1))
    best = 0.0
    # Other columns may stand before the window, after it, or both.
    for start in {0, 2 * (width - length) // 5, width - length}:
        known = np.sort(_run_keys(values[:, start : start + length][rows]))
        known = known[known > 0]
        if len(known) < _FEWEST_ROWS / 2:
            continue
        found = known[np.searchsorted(known, runs).clip(max=len(known) - 1)] == runs
        found[:, start] = False
        # A run that is common by chance also turns up twice in the same place.
        chance = 4 * (1 + np.count_nonzero(known[1:] == known[:-1])) / len(known)
        at_one_stride, anywhere = found.mean(0).max() - chance, found.any(1).mean() - chance * found.shape[1]
        best = max(best, at_one_stride, anywhere)
    return best


def _run_keys(runs: np.ndarray) -> np.ndarray:
    """A hash of the last axis that ignores level and scale, as windows are often normalised. 0 for a flat run."""
    steps = np.diff(runs.astype(np.float32), axis=-1)
    shape = steps / np.abs(steps).max(-1, keepdims=True)
    keys = np.floor(shape * 997 + 0.37).astype(np.int64).view(np.uint64) @ mix(np.arange(steps.shape[-1]))
    return np.where(np.count_nonzero(steps, axis=-1) > 0.7 * steps.shape[-1], keys, 0)


def _measurements(values: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """The standardised columns that take many values. In flags, codes and counts, rows are close by nature."""
    sample = np.sort(values[rows[:: len(rows) // 1000 + 1]].astype(np.float32), axis=0)
    distinct = 1 + np.count_nonzero(np.diff(sample, axis=0), axis=0)
    is_counter = (distinct == len(sample)) & (sample % 1 == 0).all(0)
    columns = np.flatnonzero((distinct > min(40, len(sample) / 4)) & ~is_counter & np.isfinite(sample).all(0))
    if len(columns) < 3:
        return None
    columns = columns[:: 1 + len(columns) // max(16, min(128, _MOST_CELLS // len(rows)))]
    points = values[:, columns][rows].astype(np.float32, copy=False)
    points -= sample[:, columns].mean(0)
    spread = sample[:, columns].std(0)
    points /= np.maximum(spread, np.median(spread))  # a column that holds only the added noise must not count in full
    return np.nan_to_num(points, copy=False, posinf=0, neginf=0)


def _nearest(points: np.ndarray, probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each probe, the offsets to its neighbours (probes, neighbours, columns) and their rows, nearest first."""
    count, half_norms = min(_NEIGHBOURS, len(points) // 2), np.einsum("ij,ij->i", points, points) / 2
    found = []
    for some in np.array_split(probes, min(len(probes), 1 + len(probes) * len(points) // _MOST_CELLS)):
        found += [np.argpartition(half_norms - row, count)[: count + 1].copy() for row in points[some] @ points.T]
    neighbours = np.array(found)
    offsets = points[neighbours].astype(np.float64) - points[probes, None]
    order = np.argsort(np.einsum("pnc,pnc->pn", offsets, offsets), axis=1)[:, 1:]
    return offsets[np.arange(len(probes))[:, None], order], np.take_along_axis(neighbours, order, 1)


def _is_interpolated(offsets: np.ndarray) -> np.ndarray:
    """Whether each probe is on a straight line with two of its neighbours."""
    offsets = offsets[:, :48]
    distance = np.linalg.norm(offsets, axis=2, keepdims=True)
    directions = np.nan_to_num(offsets / distance)
    cosine = np.triu(directions @ directions.transpose(0, 2, 1), 1)
    # Two neighbours in nearly one place make no line.
    bend = np.where((cosine < 0) | (distance < 0.9 * distance.transpose(0, 2, 1)), 1 - np.abs(cosine), 1)
    # Rows line up by chance too: on a grid, where they share values, and on a curve or a surface, where many nearly do.
    off_grid = ((offsets == 0).mean(1) < 0.05).sum(1) >= 3
    exact, rounded, nearly, roughly = ((bend < most).sum((1, 2)) for most in (1e-6, 5e-4, 1e-3, 3e-2))
    on_line = (nearly < 4 * exact) | (roughly < 4 * rounded)
    return off_grid & on_line & (nearly < bend[0].size / 16)


def _share_jittered(
    offsets: np.ndarray, y: np.ndarray, probes: np.ndarray, neighbours: np.ndarray, *, classes: bool
) -> float:
    """The share of probes in a small, tight cluster, if such clusters share a target that the rows nearby lack."""
    distance, each = np.linalg.norm(offsets, axis=2), np.arange(len(probes))
    count = distance.shape[1]
    sizes = np.arange(1, 3 * count // 4)
    ratio = distance[:, sizes - 1] / distance[:, sizes]
    # Independent rows in d dimensions leave such a gap after k neighbours with probability ratio ** (k * d).
    growth = np.log(count / (sizes + 1)) / np.log(distance[:, -1:] / distance[:, sizes])
    dimensions = np.minimum(growth, offsets.shape[2])
    is_gap = (ratio < 0.7) & (ratio ** (sizes * dimensions) < 1e-3)
    size = sizes[np.where(is_gap, ratio, 1).argmin(1)]
    # Noise changes most values. Rows that only repeat a shop's or a product's attributes are no copies.
    clustered = is_gap.any(1) & ((offsets[each, size - 1] != 0).mean(1) > 0.5)
    if classes:  # a cluster that is much of its class is that class
        clustered &= 4 * size < np.bincount(y)[y[probes]]
    if not clustered.any():
        return 0.0

    def disagreement(ranks: np.ndarray) -> float:
        own, other = y[probes[clustered], None], y[np.take_along_axis(neighbours, ranks, 1)[clustered]]
        return float(np.mean(own != other if classes else np.abs(own - other)))

    inside, beyond = size[:, None] - 1, np.linspace(size, count - 1, 8, axis=1, dtype=int)
    return float(clustered.mean()) if disagreement(inside) < disagreement(beyond) / 4 else 0.0
