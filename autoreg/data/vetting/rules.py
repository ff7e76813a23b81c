"""What makes an export suspect. Each rule is a pure function of a few numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MIN_ROWS = 20
"""Fewer rows than this are evidence of nothing."""
CLEAR_SIGNAL = 3.3
"""In standard errors. Labels that are noise reach it about once in 2,000 exports."""


@dataclass(frozen=True)
class Cause:
    """One reason to distrust an export."""

    kind: str
    text: str
    about: str = ""
    """The column or class concerned."""
    fatal: bool = False
    """It is a fault however long it lasts. Any other cause may be a real change."""
    outdates: bool = False
    """If it is a real change, a model from before it is unfit for the rows to come, whatever that model scores."""
    may_recur: bool = False
    """It can be the way of some data every night. Labels that change again are another fault, not the same."""

    @property
    def key(self) -> str:
        """The same on each night that has this cause."""
        return f"{self.kind}: {self.about}" if self.about else self.kind


@dataclass(frozen=True)
class Outline:
    """What is known of an export even where only a saved result remains of it."""

    rows: int
    distinct_rows: int
    columns: tuple[str, ...]
    task: str
    classes: dict[str, int]
    """How many rows each has."""


NOISE = Cause("noise", "its labels look like noise, since no model predicts them better than chance", fatal=True)


def outline_changes(old: Outline, new: Outline) -> Iterator[Cause]:
    if new.distinct_rows < 0.7 * old.distinct_rows:
        text = f"it has {new.distinct_rows:,} distinct rows, where the last accepted data had {old.distinct_rows:,}"
        yield Cause("fewer rows", text)
    copies, copies_before = 1 - new.distinct_rows / new.rows, 1 - old.distinct_rows / old.rows
    if copies > copies_before + 0.2 and new.distinct_rows < 1.2 * old.distinct_rows and copies_before < 0.3:
        yield Cause("copies", f"{copies:.0%} of its rows are copies of others, up from {copies_before:.0%}")
    gained = [name for name in new.columns if name not in old.columns]
    for name in old.columns:
        if name not in new.columns:
            hint = f", and {gained[0]!r} is new" if gained else ""
            yield Cause("lost column", f"the column {name!r} is gone{hint}", name, outdates=True)
    if old.task != new.task:
        yield Cause("task", f"the task is now {new.task}, where it was {old.task}", outdates=True)
        return
    if lost := {name: count for name, count in old.classes.items() if name not in new.classes and count >= 5}:
        name = max(lost, key=lost.__getitem__)
        yield Cause("lost class", f"the class {name!r} has no rows{_and_more(lost)}", name, outdates=True)
    unseen = {name: count for name, count in new.classes.items() if name not in old.classes}
    # Where some classes had a single row, more such classes are to be expected (Good, 1953).
    if sum(unseen.values()) > 2 * sum(count == 1 for count in old.classes.values()):
        name = max(unseen, key=unseen.__getitem__)
        yield Cause("new class", f"the class {name!r} is new{_and_more(unseen)}", name, outdates=True, may_recur=True)


def _and_more(classes: dict[str, int]) -> str:
    return f", like {len(classes) - 1} more" if len(classes) > 1 else ""


class _Limits(NamedTuple):
    """The least shift that matters in each kind of column."""

    input: float
    target: float
    drifting: float
    chance: float
    """How far chance may take the measure on one row. On n rows it is this over the root of n."""
    words: str


_SHIFTS = {
    "empty": _Limits(0.15, 0.15, 0.15, 2.0, "{:.0%} more of its cells are empty"),
    "far": _Limits(0.02, 0.005, 0.05, 0.5, "{:.0%} of its values lie far outside all that it held"),
    "unseen": _Limits(0.25, 0.02, math.inf, 0.8, "{:.0%} of its values lie outside all that it held"),
    "repeated": _Limits(0.25, 0.02, 0.25, 1.2, "one value fills {:.0%} more of its cells"),
    "larger": _Limits(0.4, 0.15, 2.0, 5.0, "its values are {:.3g} times as large"),
    "smaller": _Limits(0.4, 0.15, 2.0, 5.0, "its values are {:.3g} times smaller"),
    "distribution": _Limits(math.inf, 0.05, math.inf, 2.0, "its distribution has moved by {:.0%} of the rows"),
    "shares": _Limits(math.inf, 0.06, 0.6, 3.8, "the shares of its classes have changed"),
}


def shifted(
    column: str, measure: str, value: float, rows: int, *, usual: float, is_target: bool, drifts: bool, most_rows: bool
) -> Cause | None:
    """For `rows` cells of a column that lie `value` from the accepted export's, by one measure of `_SHIFTS`.

    `usual` is the most that a stretch of that export differed from the rows before it, and `drifts` says that the
    column moved with time there, as a month or a temperature does. `most_rows` says that they are most of the export.
    """
    limits = _SHIFTS[measure]
    is_ratio = measure in ("larger", "smaller")  # measured as a logarithm
    # A share cannot always double. Where most values are always unseen, as in free text, none should count.
    beyond_usual = 2 * usual if is_ratio or measure == "unseen" else min(2 * usual, (2 + usual) / 3)
    least = limits.drifting if drifts else limits.target if is_target else limits.input
    if rows < MIN_ROWS or not value > max(least + limits.chance / math.sqrt(rows), beyond_usual) + 1e-9:
        return None
    text = f"the {'target' if is_target else 'column'} {column!r} has changed{'' if most_rows else ' in the new rows'}"
    text += f": {limits.words.format(math.exp(value) if is_ratio else value)}"
    may_recur = measure not in ("empty", "repeated")
    return Cause(measure, text, column, outdates=most_rows and not is_target, may_recur=may_recur)


def rewritten(column: str, *, share: float, agreement: float, ratio: float) -> Cause | None:
    """For a column that changed in this `share` of the known rows, whose other cells did not.

    `agreement` is the rank correlation of its old and new values, and `ratio` the median of new over old. A column
    that only counts up, such as an age, keeps both near 1.
    """
    if share < 0.2 or (agreement > 0.7 and 0.8 < ratio < 1.25):
        return None
    how = f"{ratio:.3g} times what they were" if agreement > 0.7 else "unlike what they were"
    text = f"in {share:.0%} of the known rows, the values of {column!r} are {how}"
    return Cause("rewritten", text, column, outdates=True, may_recur=True)


def filtered(*, share: float, signal: float) -> Cause | None:
    """For the `share` of known rows gone from between others. `signal` is how clearly the label tells which."""
    if not 0.05 < share < 0.9 or signal < 2 * CLEAR_SIGNAL:
        return None
    text = f"{share:.0%} of the known rows are gone, and their labels are unlike the others'"
    return Cause("filtered", text, may_recur=True)


def relabelled(share: float, *, loss_ratio: float = math.inf, is_noise: bool = False) -> Cause | None:
    """For the `share` of known rows whose labels changed.

    `loss_ratio` is the loss of a model of the accepted export on their new labels over that on the old. Labels that
    were corrected suit it no worse. `is_noise` says that even a model of the new labels prefers the old ones.
    """
    if share <= 0.02 or loss_ratio <= 1.01:
        return None
    text = f"{share:.0%} of the known rows have other labels now"
    if is_noise:
        return Cause("noisy relabelling", f"{text}, which the inputs do not explain", fatal=True)
    return Cause("relabelled", text)


def mislabelled(rows: int, *, excess: float, error: float, usual: float, is_noise: bool, drifts: bool) -> Cause | None:
    """For new `rows` on which a model of the accepted export has a loss that is higher by the share `excess`.

    `error` is its standard error, and `usual` the largest excess of a stretch of the accepted export. Where the target
    `drifts`, later rows are expected to be harder.
    """
    least = 0.1 + 4 * error
    if excess <= max(least, 2 * usual):
        return None
    if is_noise:
        return Cause("noisy new rows", f"the labels of its {rows:,} new rows are noise", fatal=True)
    if drifts and excess <= 1 + least:
        return None
    text = f"its {rows:,} new rows do not follow the accepted ones: the loss on them is {excess:.0%} higher"
    return Cause("new rows", text, may_recur=True)


def unfinished(label: str, length: int, *, longest_elsewhere: int, chance: float) -> Cause | None:
    """For `length` rows in a row with one label, where elsewhere such a row is followed by another with this `chance`.

    Labels that are not known yet often hold a default. With a time order they are the test rows, and so they would
    spoil both the comparison and the refit.
    """
    if length < max(8, 1.5 * longest_elsewhere) or chance ** (length - 1) > 1e-5:
        return None
    text = f"{length:,} rows in a row at one end all have the label {label}, as if not yet filled in"
    return Cause("unfinished labels", text, fatal=True)


def leak(column: str, *, alone: float, others: float, repeats: bool, is_news: bool, in_order: bool) -> Cause | None:
    """`alone` and `others` are the shares of the target's variation that this column, and all the others, leave.

    A column made from the target `repeats` what the others know, and an input of its own does not. `is_news` says
    that the accepted export had no such column; otherwise the task may be just easy.
    """
    text = f"the column {column!r} gives the target away: alone it explains {1 - alone:.0%} of it"
    text += f", and all the others {max(0, 1 - others):.0%}"
    # In a time series, the last value often comes close to the next, and rightly.
    most = (0.25 if is_news else 0.05) / (4 if in_order else 1)
    if (is_news and alone <= 0.02) or (repeats and alone <= min(most, others / 2)):
        return Cause("leak", text, column, fatal=True)
    if is_news and repeats and alone <= min(2 * most, 0.8 * others):
        return Cause("possible leak", text, column)
    return None
