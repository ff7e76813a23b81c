"""Measure an export, alone and against an earlier one, and apply the rules."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from autoreg.data.hashing import row_keys
from autoreg.data.inputs import Rows, thinned
from autoreg.data.vetting import measures, rules
from autoreg.data.vetting.forest import Forest
from autoreg.data.vetting.rules import MIN_ROWS, Cause
from autoreg.data.vetting.snapshot import Snapshot

_MOST_ROWS, _MOST_CLASSES = 20_000, 30
_STRONG_COLUMN = 0.4
"""A column that leaves more than this of the target is no leak by any rule."""


def faults(export: Snapshot, accepted: Snapshot | None, *, model_signal: float, cleared: bool = False) -> list[Cause]:
    """What is wrong with an export in itself. `model_signal` is the tuned model's lead over a guess, in standard
    errors: it can read text and the forest cannot, but it may have had no time to learn. `cleared` says that
    `accepted` was checked and had no leak."""
    sample = export.sample()
    found = [unfinished_labels(export), _leak(sample, accepted, cleared)]
    if model_signal < rules.CLEAR_SIGNAL and sample.inputs and len(sample.keys) >= 5 * MIN_ROWS:
        is_noise = measures.signal(*_held_out(sample, list(sample.inputs))) < rules.CLEAR_SIGNAL
        found.append(rules.NOISE if is_noise else None)
    return [cause for cause in found if cause]


def changes(old: Snapshot, new: Snapshot) -> list[Cause]:
    """How `new` differs from `old` by more than data does from one night to the next."""
    found: list[Cause | None] = list(rules.outline_changes(old.outline, new.outline))
    shared = [name for name in old.outline.columns if name in new.outline.columns]
    if shared and old.outline.task == new.outline.task:
        pair = _Pair(old, new, shared)
        found += [*pair.shifts(), *pair.rewritten_columns(), *pair.labels(), pair.missing_rows()]
    return list({cause.key: cause for cause in found if cause}.values())


def completes(old: Snapshot, new: Snapshot) -> bool:
    """Whether `old` looks like `new`, sorted by label and cut short: the rows that were added lie beyond the cut."""
    if not old.is_sorted or old.in_order or np.isin(old.labelled, new.labelled).mean() < 0.5:
        return False
    before, added = old.y[:, 0], new.y[~np.isin(new.keys, old.all_keys), 0]
    # One night's quantities in wrong units lie beyond the old ones too, but they hardly double the export.
    if len(added) < (1 if old.is_quantity else 0.3) * old.outline.rows:
        return False
    is_among = (before.min() <= added) & (added <= before.max()) if old.is_quantity else np.isin(added, before)
    return bool((is_among & (added != before[-1])).mean() < 0.3 * (before != before[-1]).mean())


def unfinished_labels(export: Snapshot) -> Cause | None:
    """Without a time order, the newest rows may be at either end of the file."""
    for step in (1,) if export.in_order else (1, -1):
        labels, last = export.y[::step, 0], export.labels[::step, 0][-1]
        others = np.flatnonzero(labels != labels[-1])
        # Equal labels in a row are no surprise in a sorted file, nor are all the rows of a new class.
        if len(others) < MIN_ROWS or measures.is_sorted(rest := labels[: others[-1] + 1]):
            continue
        if (length := len(labels) - len(rest)) == export.outline.classes.get(last):
            continue
        edges = np.flatnonzero(np.diff(np.r_[False, rest == labels[-1], False]))
        runs = edges[1::2] - edges[::2]
        chance = (runs.sum() - len(runs) + 1) / (runs.sum() + 2) if len(runs) else (np.diff(rest) == 0).mean()
        name = f"{last:g}" if export.is_quantity else repr(str(last))
        if cause := rules.unfinished(name, length, longest_elsewhere=runs.max(initial=0), chance=max(chance, 0.01)):
            return cause
    return None


def strong_columns(export: Snapshot) -> dict[str, float]:
    """What each column leaves of the target, for the columns that might be leaks, strongest first."""
    if len(export.keys) < 5 * MIN_ROWS:
        return {}
    rows = np.unique(export.keys, return_index=True)[1]  # a row's copy would be its nearest neighbour
    rows = rows if 2 * len(rows) > len(export.keys) else np.arange(len(export.keys))
    targets = _targets(export, export)[rows]
    # Halved, because a neighbour's target has the noise once more.
    left = [
        (measures.left_by(targets, measures.said_by_column(column[rows], targets)) / 2, name)
        for name, column in export.inputs.items()
    ]
    return {name: share for share, name in sorted(left) if share <= _STRONG_COLUMN}


def _leak(export: Snapshot, accepted: Snapshot | None, cleared: bool) -> Cause | None:
    if not (strong := strong_columns(export)):
        return None
    before = {} if accepted is None else strong_columns(accepted)
    # A column that was renamed is as strong as it was under its old name.
    gone = [left for name, left in before.items() if name not in export.inputs]
    was = {name: before.get(name, min(gone, default=1.0)) for name in strong}
    news = [name for name in strong if accepted is not None and strong[name] < was[name] / 2]
    if accepted is not None and cleared:
        # Where the known rows' cells are as they were, it is the labels that have come to follow a column.
        has_columns = export.outline.columns == accepted.outline.columns
        if not news or (has_columns and np.isin(accepted.keys, export.all_keys).mean() > 0.9):
            return None
    name = (news or list(strong))[0]
    # A leak may come with a twin, such as a status and its code.
    leaks = news or [each for each in strong if strong[each] <= 2 * strong[name] + 0.01][:2]
    if not (others := [each for each in export.inputs if each not in leaks]):
        return None
    targets, said = _held_out(export, others)
    echo = measures.signal(measures.said_by_column(export.inputs[name], targets), said)
    repeats = echo > max(rules.CLEAR_SIGNAL, 0.6 * measures.signal(targets, said))
    left, in_order = measures.left_by(targets, said), export.in_order
    return rules.leak(name, alone=strong[name], others=left, repeats=repeats, is_news=bool(news), in_order=in_order)


def _targets(export: Snapshot, like: Snapshot) -> np.ndarray:
    """Labels as columns whose squared error is a fair loss: standardised, or one for each common class of `like`."""
    if like.is_quantity:
        return (export.y - like.y.mean(0)) / np.maximum(like.y.std(0), 1e-300)
    classes, counts = np.unique(like.y, return_counts=True)
    return (export.y == classes[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]).astype(float)


def _held_out(export: Snapshot, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The targets, and a forest's predictions of them from these columns."""
    targets = _targets(export, export)
    return targets, Forest(export.matrix(names), targets, shuffle=export.is_sorted).held_out


class _Pair:
    """Two exports, whose rows are matched by the columns that both have."""

    def __init__(self, old: Snapshot, new: Snapshot, shared: list[str]) -> None:
        self.old, self.new = old, new
        self.old_keys, self.new_keys = row_keys(old.table[shared]), row_keys(new.table[shared])
        all_old_keys = old.all_keys if len(shared) == len(old.outline.columns) else self.old_keys
        added = np.flatnonzero(~np.isin(self.new_keys, all_old_keys))
        self.added, self.most_rows = thinned(added, _MOST_ROWS), 2 * len(added) > len(new.keys)
        self.names = [name for name in old.inputs if name in new.inputs]
        # The stretches of a file that is sorted by label say nothing of how rows change over time.
        count = len(old.keys)
        self.order = np.random.default_rng(0).permutation(count) if old.is_sorted else np.arange(count)
        self.target_drifts = measures.drifts(old.y[self.order, 0])

    def shifts(self) -> Iterator[Cause | None]:
        old, new = self.old, self.new
        for number, name in enumerate(new.target_names):
            before, now = old.y[:, number], new.y[:, number]
            yield self._shift(name, before, now[self.added], old.is_quantity, self.most_rows, is_target=True)
            if len(old.keys) == old.outline.rows:  # a filter changes the labels' shares without adding a row
                yield self._shift(name, before, now, old.is_quantity, most_rows=True, is_target=True)
        for name in self.names:
            before, now = old.inputs[name], new.inputs[name][self.added]
            yield self._shift(name, before, now, old.holds_numbers(name) and new.holds_numbers(name), self.most_rows)

    def _shift(
        self, name: str, old: np.ndarray, new: np.ndarray, is_quantity: bool, most_rows: bool, is_target: bool = False
    ) -> Cause | None:
        if len(new) < MIN_ROWS:
            return None
        old, differences = old[self.order], partial(measures.differences, is_quantity=is_quantity, is_target=is_target)
        rule = partial(rules.shifted, name, is_target=is_target, drifts=measures.drifts(old), most_rows=most_rows)
        # What is usual can only excuse a shift, so most columns need not have it measured.
        found = {measure: size for measure, size in differences(old, new).items() if rule(measure, *size, usual=0.0)}
        past = [differences(old[: part.start], old[part]) for part in measures.stretches(len(old), len(new)) if found]
        for measure, size in found.items():
            usual = max((each[measure][0] for each in past if measure in each), default=0.0)
            if cause := rule(measure, *size, usual=usual):
                return cause
        return None

    def rewritten_columns(self) -> Iterator[Cause | None]:
        """A row's key is a sum over its columns, so taking one out finds the rows that differ in that one alone."""
        old, new = self.old, self.new
        gone = ~np.isin(self.old_keys, self.new_keys)
        if gone.sum() < MIN_ROWS:
            return
        for name in self.names:
            without = self.old_keys - row_keys(old.table[[name]]), self.new_keys - row_keys(new.table[[name]])
            here, there = _matches(*without)
            before, now = old.inputs[name][here[gone[here]]], new.inputs[name][there[gone[here]]]
            if len(before) >= MIN_ROWS:
                agreement = measures.signal(before[:, None], now[:, None]) / np.sqrt(len(before))
                both = (np.abs(before) > 0) & ~np.isnan(now) & old.holds_numbers(name)
                ratio = float(np.median(now[both] / before[both])) if both.any() else 1.0
                # Where the other columns have few values, a row that left matches a new one by chance.
                twins = 1 - len(_matches(without[0], without[0])[0]) / len(np.unique(self.old_keys))
                by_chance = twins * gone.mean() * (~np.isin(self.new_keys, self.old_keys)).sum()
                could_change = gone | (np.abs(old.inputs[name]) > 0)  # a zero or an empty cell has no units
                share = (len(before) - by_chance) / max(could_change[here].sum(), could_change.sum() / 2)
                yield rules.rewritten(name, share=share, agreement=agreement, ratio=ratio)

    def missing_rows(self) -> Cause | None:
        """Where the target drifts, its distribution cannot show that rows were picked by label, but the rows can."""
        old, new = self.old, self.new
        kept = np.isin(self.old_keys, self.new_keys) | np.isin(old.identities, new.identities).any(1)
        # A window that slides drops the oldest rows, at one end of the file.
        between = np.maximum.accumulate(kept) & np.maximum.accumulate(kept[::-1])[::-1]
        if not self.target_drifts or between.sum() < MIN_ROWS:
            return None
        targets, gone = _targets(old, old)[between], (~kept[between]).astype(float)
        signal = max(abs(measures.signal(target[:, None], gone[:, None])) for target in targets.T)
        return rules.filtered(share=gone.mean(), signal=signal)

    def labels(self) -> Iterator[Cause | None]:
        """Whether labels still follow the inputs as they did, in the known rows and in the new ones."""
        old, new = self.old, self.new
        here, there = _matches(self.old_keys, self.new_keys)
        moved = (old.y[here] != new.y[there]).any(1)
        share = measures.relabelled_share(
            self.old_keys, old.with_labels(self.old_keys), self.new_keys, new.with_labels(self.new_keys)
        )
        if not self.names or len(old.keys) < 5 * MIN_ROWS or (share and (moved.sum() < 5 or len(here) < 5 * MIN_ROWS)):
            yield rules.relabelled(share)
        elif share or len(self.added) >= MIN_ROWS:
            before, now = _targets(old, old), _targets(new, old)
            forest = Forest(old.matrix(self.names), before, shuffle=old.is_sorted)
            if share:
                yield self._relabelled(forest.held_out[here], before[here], now[there], there, moved)
            # A class that is new has a cause of its own, and the forest cannot know it.
            added = self.added if old.is_quantity else self.added[np.isin(new.y[self.added, 0], old.y)]
            if len(added) >= MIN_ROWS:
                yield self._mislabelled(forest, before, now[added], added)

    def _relabelled(
        self, said: np.ndarray, before: np.ndarray, now: np.ndarray, there: Rows, moved: np.ndarray
    ) -> Cause | None:
        if (left := measures.left_by(before, said)) > 0.95:  # the forest knows too little to tell which are right
            return rules.relabelled(moved.mean())
        ratio = measures.losses(now, said).mean() / max(measures.losses(before, said).mean(), 1e-12)
        learned = Forest(self.new.matrix(self.names)[there], now, shuffle=True).held_out
        prefers_old = measures.losses(before, learned)[moved].mean() < measures.losses(now, learned)[moved].mean()
        is_harder = measures.left_by(now, learned) > left + 0.05 * min(1, 2 * (1 - left))
        return rules.relabelled(moved.mean(), loss_ratio=ratio, is_noise=bool(prefers_old and is_harder))

    def _mislabelled(self, forest: Forest, before: np.ndarray, now: np.ndarray, added: Rows) -> Cause | None:
        old, x = self.old, self.new.matrix(self.names)[added]
        said, losses = forest.predict(x), measures.losses(before, forest.held_out)
        # Some classes are harder than others, and more of those is no sign of wrong labels.
        labels, new_labels = (
            (np.zeros(len(before)), np.zeros(len(added))) if old.is_quantity else (old.y[:, 0], self.new.y[added, 0])
        )
        classes, codes = np.unique(labels, return_inverse=True)
        means = np.bincount(codes, losses) / np.bincount(codes)
        expected = means[np.searchsorted(classes, new_labels)].mean()
        # The floor keeps a model that is nearly perfect from making much of a single row.
        scale, spare = expected + 0.02 * before.var(0).sum(), (losses - means[codes])[self.order]
        excess = (measures.losses(now, said).mean() - expected) / scale
        error = spare.std() * np.sqrt(1 / len(added) + 1 / len(spare)) / scale
        usual = max((spare[part].mean() for part in measures.stretches(len(spare), len(added))), default=0.0) / scale
        signal = abs(measures.signal(now, said))
        if signal < rules.CLEAR_SIGNAL:  # they may follow their inputs in another way
            signal = measures.signal(now, Forest(x, now, shuffle=True).held_out)
        expected_signal = measures.signal(before, forest.held_out) * np.sqrt(len(added) / len(before))
        is_noise, drifts = signal < rules.CLEAR_SIGNAL < expected_signal / 2, self.target_drifts
        return rules.mislabelled(len(added), excess=excess, error=error, usual=usual, is_noise=is_noise, drifts=drifts)


def _matches(old: np.ndarray, new: np.ndarray) -> tuple[Rows, Rows]:
    """The positions in each of the keys that both have exactly once."""
    (old_keys, here, old_counts), (new_keys, there, new_counts) = (
        np.unique(keys, return_index=True, return_counts=True) for keys in (old, new)
    )
    _, one, other = np.intersect1d(old_keys, new_keys, assume_unique=True, return_indices=True)
    once = (old_counts[one] == 1) & (new_counts[other] == 1)
    return here[one[once]], there[other[once]]
