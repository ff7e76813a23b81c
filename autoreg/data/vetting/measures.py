"""The figures that the rules read, from plain arrays. A column is floats, with NaN for an empty cell."""

import math
from collections.abc import Iterator

import numpy as np

from autoreg.data.vetting.rules import MIN_ROWS

_MOST_STRETCHES = 16
_FEW_VALUES = 12


def stretches(total: int, size: int) -> Iterator[slice]:
    """Blocks of about `size` among `total` rows, spread from the last rows back over three quarters of them."""
    size = min(max(size, MIN_ROWS), total // 4)
    if size >= MIN_ROWS:
        for start in np.linspace(total - size, total // 4, min(_MOST_STRETCHES, 3 * total // (2 * size)), dtype=int):
            yield slice(start, start + size)


def differences(
    old: np.ndarray, new: np.ndarray, *, is_quantity: bool, is_target: bool
) -> dict[str, tuple[float, int]]:
    """How far `new` lies from `old` by each measure, and how many cells that rests on."""
    found = {"empty": (np.isnan(new).mean() - np.isnan(old).mean(), len(new))}
    old, new = np.sort(old[~np.isnan(old)]), np.sort(new[~np.isnan(new)])
    if not len(old) or not len(new):
        return found
    values, counts = np.unique(new, return_counts=True)
    below, up_to = np.searchsorted(old, values), np.searchsorted(old, values, "right")
    share, share_before = counts / len(new), (up_to - below) / len(old)
    both = len(old) * len(new) // (len(old) + len(new))
    # A flag or a month is often the same in all of one night's rows.
    if (is_target and is_quantity) or (not is_target and np.count_nonzero(np.diff(old)) >= _FEW_VALUES):
        found["repeated"] = (((share - share_before) * (counts > 1) * (share > 2 * share_before)).max(), both)
    if is_quantity:
        found["unseen"] = (share[(values < old[0]) | (values > old[-1])].sum(), both)
        reach = max(old[-1] - old[0], 0 if np.count_nonzero(np.diff(old)) >= _FEW_VALUES else _FEW_VALUES)
        found["far"] = (share[(values < old[0] - reach) | (values > old[-1] + reach)].sum(), both)
        found["distribution"] = (np.abs(np.cumsum(share) - up_to / len(old)).max(), both)
        sizes, sizes_before = np.log(np.abs(new[new != 0])), np.log(np.abs(old[old != 0]))
        if len(sizes) and len(sizes_before):
            step, spread = np.median(sizes) - np.median(sizes_before), max(sizes_before.std(), 0.3)
            steady = int(min(len(sizes), len(sizes_before)) / max(spread, 1) ** 2)
            found["larger"], found["smaller"] = (step, steady), (-step, steady)
    elif is_target:
        # After the arcsine, chance moves a rare class's share as far as a common one's.
        classes = np.unique(old)
        shares = [(each.searchsorted(classes, "right") - each.searchsorted(classes)) / len(each) for each in (old, new)]
        angles, common = np.arcsin(np.sqrt(shares)), np.maximum(*shares) * len(new) >= 10
        found["shares"] = (min(1.0, 2 * np.abs(angles[0] - angles[1])[common].max(initial=0)), both)
    else:
        found["unseen"] = (share[below == up_to].sum(), both)
    return found


def drifts(values: np.ndarray) -> bool:
    """Whether blocks of neighbouring rows differ by more than chance, or the column has yet to vary at all."""
    order, blocks = ranks(values), np.arange(len(values)) * _MOST_STRETCHES // len(values)
    means = np.bincount(blocks, order) / np.bincount(blocks).clip(1)
    return bool(means.var() * len(values) / _MOST_STRETCHES >= 2.5 * order.var())


def is_sorted(values: np.ndarray) -> bool:
    """Whether equal values all stand together, as in a file sorted by them. Quantities must also be in order."""
    steps, distinct = np.diff(values), len(np.unique(values))
    is_grouped = np.count_nonzero(steps) < distinct < len(values) / 5
    return bool(is_grouped or (steps >= 0).all() or (steps <= 0).all())


def said_by_column(column: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each row, the target of its neighbour in the order of one column."""
    shuffled = np.random.default_rng(0).permutation(len(column))  # or ties would keep a sorted file's order
    order, said = shuffled[np.argsort(column[shuffled], kind="stable")], np.empty_like(targets)
    said[order] = targets[np.r_[order[1], order[:-1]]]
    return said


def relabelled_share(old_keys: np.ndarray, old_labelled: np.ndarray, keys: np.ndarray, labelled: np.ndarray) -> float:
    """Of the old rows that are still there, from the hashes of rows without and with their labels."""
    kept = np.isin(old_keys, keys)
    # Where rows with equal inputs differ in label, a row that left may be mistaken for a new one like it.
    conflicts = len(np.unique(old_labelled)) - len(np.unique(old_keys))
    moved = (~np.isin(old_labelled[kept], labelled)).sum()
    return float(moved / kept.sum()) if moved >= 5 + 4 * conflicts * (1 - kept.mean()) else 0.0


def losses(targets: np.ndarray, said: np.ndarray) -> np.ndarray:
    return ((targets - said) ** 2).sum(1)


def left_by(targets: np.ndarray, said: np.ndarray) -> float:
    """The share of the targets' variation that these predictions leave."""
    return float(losses(targets, said).mean() / max(targets.var(0).sum(), 1e-300))


def signal(targets: np.ndarray, said: np.ndarray) -> float:
    """By how many standard errors the predictions go with the targets."""
    if targets.shape[1] == 1:  # by rank, so that a heavy tail neither hides a signal nor makes one
        targets, said = ranks(targets[:, 0])[:, None], ranks(said[:, 0])[:, None]
    targets, said = targets - targets.mean(0), said - said.mean(0)
    by_chance = math.sqrt(((targets.T @ targets) * (said.T @ said)).sum() / len(targets))
    return float((targets * said).sum() / max(by_chance, 1e-12))


def ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share a rank, and empty cells come last."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
