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
    adapter: str = ""
    """The column or class concerned."""
    fatal: bool = False
    """It is a fault however long it lasts. Any other cause may be a real change."""
    outdates: bool = False
    """If it is a real change, a model from before it is unfit for the rows to come, whatever that model scores."""

    @property
    def key(self) -> str:
        """The same on each night that has this cause."""
        return f"{self.kind}: {self.adapter}" if self.adapter else self.kind


@dataclass(frozen=True)
class Outline:
    """What is known of an export even where only a saved result remains of it."""

    rows: int
    distinct_rows: int
    columns: tuple[str, ...]
    task: str
    classes: dict[str, int]
    """How many rows each has."""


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
        yield Cause("lost class", f"the class {name!r} has no rows{_and_more(len(lost))}", name, outdates=True)
    unseen = {name: count for name, count in new.classes.items() if name not in old.classes}
    # Where some classes had a single row, more such classes are to be expected (Good, 1953).
    if sum(unseen.values()) > 2 * sum(count == 1 for count in old.classes.values()):
        name = max(unseen, key=unseen.__getitem__)
        yield Cause("new class", f"the class {name!r} is new{_and_more(len(unseen))}", name, outdates=True)


def _and_more(count: int) -> str:
    return f", like {count - 1} more" if count > 1 else ""


@dataclass(frozen=True)
class Shift:
    """How far some rows of one column lie from the last accepted export, by one measure."""

    column: str
    is_target: bool
    measure: str
    """A key of `_SHIFTS`."""
    value: float
    usual: float
    """The most that a stretch of the accepted export differed from the rows before it. Seasons and trends raise it."""
    rows: int
    """How many the value rests on."""
    most_rows: bool
    """Whether they are most of the export."""
    drifts: bool
    """Whether the column moved with time in the accepted export, as a month or a temperature does."""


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


def shifted(shift: Shift) -> Cause | None:
    limits = _SHIFTS[shift.measure]
    is_ratio = shift.measure in ("larger", "smaller")  # measured as a logarithm
    # A share cannot always double. Where most values are always unseen, as in free text, none should count.
    is_open = is_ratio or shift.measure == "unseen"
    beyond_usual = 2 * shift.usual if is_open else min(2 * shift.usual, (2 + shift.usual) / 3)
    least = limits.drifting if shift.drifts else limits.target if shift.is_target else limits.input
    least += limits.chance / math.sqrt(max(shift.rows, 1))
    if shift.rows < MIN_ROWS or not shift.value > max(least, beyond_usual) + 1e-9:
        return None
    what = f"the {'target' if shift.is_target else 'column'} {shift.column!r} has changed"
    how = limits.words.format(math.exp(shift.value) if is_ratio else shift.value)
    text = f"{what}{'' if shift.most_rows else ' in the new rows'}: {how}"
    return Cause(shift.measure, text, shift.column, outdates=shift.most_rows and not shift.is_target)


def rewritten(column: str, *, share: float, agreement: float, ratio: float) -> Cause | None:
    """For a column that changed in this `share` of the known rows, whose other cells did not.

    `agreement` is the rank correlation of its old and new values, and `ratio` the median of new over old. A column
    that only counts up, such as an age, keeps both near 1.
    """
    if share < 0.2 or (agreement > 0.7 and 0.8 < ratio < 1.25):
        return None
    how = f"{ratio:.3g} times what they were" if agreement > 0.7 else "unlike what they were"
    text = f"in {share:.0%} of the known rows, the values of {column!r} are {how}"
    return Cause("rewritten", text, column, outdates=True)


def filtered(*, share: float, signal: float) -> Cause | None:
    """For the `share` of known rows gone from between others. `signal` is how clearly the label tells which."""
    if not 0.05 < share < 0.9 or signal < 2 * CLEAR_SIGNAL:
        return None
    return Cause("filtered", f"{share:.0%} of the known rows are gone, and their labels are unlike the others'")


@dataclass(frozen=True)
class Relabelling:
    """Of rows that the accepted export had too."""

    share: float
    loss_ratio: float = math.inf
    """The loss of a model of the accepted export on their labels of today, over that on their earlier ones."""
    is_noise: bool = False
    """Whether today's labels are harder to learn, and even a model of them prefers the earlier ones."""


def relabelled(found: Relabelling) -> Cause | None:
    """Labels that were corrected, or only rounded otherwise, suit a model of the old ones no worse."""
    if found.share <= 0.02 or found.loss_ratio <= 1.01:
        return None
    text = f"{found.share:.0%} of the known rows have other labels now"
    if found.is_noise:
        return Cause("noisy relabelling", f"{text}, which the inputs do not explain", fatal=True)
    return Cause("relabelled", text)


@dataclass(frozen=True)
class NewRows:
    """How a model of the accepted export does on the rows that are new."""

    rows: int
    excess: float
    """Their loss over that of accepted rows with such labels, less 1."""
    error: float
    """The standard error of `excess`."""
    usual: float
    """The largest excess of a stretch of the accepted export."""
    expected_signal: float
    """How many standard errors the labels would lie from noise, if these rows were like the accepted ones."""
    signal: float
    """How many they do, by that model or by one of these rows alone."""
    drifts: bool
    """Whether the target moved with time in the accepted export, so that later rows are expected to be harder."""


def mislabelled(found: NewRows) -> Cause | None:
    least = 0.1 + 4 * found.error
    if found.rows < MIN_ROWS or found.excess <= max(least, 2 * found.usual):
        return None
    if found.signal < CLEAR_SIGNAL < found.expected_signal / 2:
        return Cause("noisy new rows", f"the labels of its {found.rows:,} new rows are noise", fatal=True)
    if found.drifts and found.excess <= 1 + least:
        return None
    text = f"its {found.rows:,} new rows do not follow the accepted ones: the loss on them is {found.excess:.0%} higher"
    return Cause("new rows", text)


def noise(signal: float) -> Cause | None:
    """`signal` is by how many standard errors the best model at hand does better than chance."""
    if signal >= CLEAR_SIGNAL:
        return None
    return Cause("noise", "its labels look like noise, since no model predicts them better than chance", fatal=True)


@dataclass(frozen=True)
class Run:
    """Equal labels in a row, at the end or the start of an export."""

    label: str
    length: int
    longest_elsewhere: int
    chance: float
    """That elsewhere a row with this label is followed by another."""


def unfinished(run: Run) -> Cause | None:
    """Labels that are not known yet often hold a default. With a time order they are the test rows, and so they
    would spoil both the comparison and the refit."""
    if run.length < max(8, 1.5 * run.longest_elsewhere) or run.chance ** (run.length - 1) > 1e-5:
        return None
    text = f"{run.length:,} rows in a row at one end all have the label {run.label}, as if not yet filled in"
    return Cause("unfinished labels", text, fatal=True)


@dataclass(frozen=True)
class Giveaway:
    """The share of the target's variation that is left unexplained, by one column alone and by all of the others."""

    column: str
    alone: float
    others: float
    repeats: bool
    """Whether it repeats what the others know, as a column made from the target does and an input of its own not."""
    is_news: bool
    """Whether the accepted export is known to have had no such column. Otherwise the task may be just easy."""
    in_order: bool


def leak(found: Giveaway) -> Cause | None:
    text = f"the column {found.column!r} gives the target away: alone it explains {1 - found.alone:.0%} of it"
    text += f", and all the others {max(0, 1 - found.others):.0%}"
    # In a time series, the last value often comes close to the next, and rightly.
    most = (0.25 if found.is_news else 0.05) / (4 if found.in_order else 1)
    is_copy = found.is_news and found.alone <= 0.02
    if is_copy or (found.repeats and found.alone <= min(most, found.others / 2)):
        return Cause("leak", text, found.column, fatal=True)
    if found.is_news and found.repeats and found.alone <= min(2 * most, 0.8 * found.others):
        return Cause("possible leak", text, found.column)
    return None
