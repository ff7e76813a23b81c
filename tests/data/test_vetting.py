"""The checks on an export and the promotion rule, with no model and no files."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from autoreg.cli.jobs.promotion import Night, count_sightings, decide, is_repair
from autoreg.data.hashing import row_keys
from autoreg.data.vetting import checks
from autoreg.data.vetting.rules import Cause, Outline
from autoreg.data.vetting.snapshot import Snapshot

OLD, NEW = 800, 1100


def table(task, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(5, 1, size=(2 * NEW, 4)), columns=list("abcd"))
    rows["shop"] = rng.choice(["north", "south", "east"], len(rows))
    y = rows.a + 0.8 * rows.b + 0.6 * rows.c + (rows.shop == "east") + rng.normal(0, 0.5, len(rows))
    return rows.assign(y=y if task == "quantity" else pd.qcut(y, 3, ["low", "middle", "high"]).astype(str))


def snapshot(rows, in_order=False):
    x, is_quantity = rows.drop(columns="y"), rows.y.dtype.kind == "f"
    keys, labels = row_keys(x), rows.y.to_numpy(float if is_quantity else str)
    classes = {} if is_quantity else dict(Counter(labels.tolist()))
    outline = Outline(len(x), len(set(keys)), tuple(x), "regression" if is_quantity else "classification", classes)
    return Snapshot(outline, x, labels[:, None], keys, np.zeros((len(x), 0), np.uint64), keys, ["y"], [], in_order)


def causes(old, new, in_order=False):
    """Whether each cause is fatal, by its key."""
    old, new = None if old is None else snapshot(old, in_order), snapshot(new, in_order)
    found = checks.faults(new, old, model_signal=0, cleared=True) + (checks.changes(old, new) if old else [])
    return {cause.key: cause.fatal for cause in found}


def shuffled(values):
    return np.random.default_rng(1).permutation(np.array(values))


def coded(rows):
    return rows.y if rows.y.dtype.kind == "f" else rows.y.map({"low": 0, "middle": 1, "high": 2})


def default(rows):
    return 0.0 if rows.y.dtype.kind == "f" else "low"


FAULTS = {
    "shuffled labels": (lambda t: t.assign(y=shuffled(t.y)), "noise", True),
    "a third shuffled": (lambda t: t.assign(y=t.y.mask(t.index % 3 == 0, shuffled(t.y))), "noisy relabelling", True),
    "new labels shuffled": (lambda t: t.assign(y=t.y.mask(t.index >= OLD, shuffled(t.y))), "noisy new rows", True),
    "last labels a default": (
        lambda t: t.assign(y=t.y.mask(t.index >= NEW - 30, default(t))),
        "unfinished labels",
        True,
    ),
    "leak": (lambda t: t.assign(paid=3 * coded(t) + 0.2 * t.d), "leak: paid", True),
    "leak into an old column": (lambda t: t.assign(d=coded(t)), "leak: d", True),
    "cut short": (lambda t: t[:300], "fewer rows", False),
    "each row twice": (lambda t: pd.concat([t[:OLD], t[:OLD]]), "copies", False),
    "other units": (lambda t: t.assign(d=t.d * 1.6), "rewritten: d", False),
    "other units in new rows": (lambda t: t.assign(a=t.a.mask(t.index >= OLD, t.a / 100)), "unseen: a", False),
    "column shuffled": (lambda t: t.assign(a=shuffled(t.a)), "rewritten: a", False),
    "new cells empty": (lambda t: t.assign(b=t.b.mask(t.index >= OLD)), "empty: b", False),
    "levels respelt": (lambda t: t.assign(shop=t.shop.str[0]), "unseen: shop", False),
    "renamed": (lambda t: t.rename(columns={"a": "z"}), "lost column: a", False),
}


@pytest.mark.parametrize("task", ["quantity", "classes"])
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_and_only_some_can_be_a_real_change(task, name):
    rows, (spoil, key, fatal) = table(task), FAULTS[name]
    found = causes(rows[:OLD], spoil(rows[:NEW]))
    assert key in found and any(found.values()) == fatal


@pytest.mark.parametrize("task", ["quantity", "classes"])
def test_sound_exports_give_no_cause(task):
    rows = table(task)
    old = rows[:OLD]
    assert not causes(None, old)
    assert not causes(old, rows[:NEW]) and not causes(old, rows[300:NEW]) and not causes(old, rows[NEW:])
    assert not causes(old.sort_values("y"), rows[:NEW].sort_values("y"))
    assert not causes(old.drop(columns="a"), rows[:NEW])  # a useful column is gained
    assert not causes(old, rows[:NEW].assign(d=rows.d + 0.01))  # an age counts up
    assert not causes(old.assign(y=old.y.mask(old.index % 5 == 0, shuffled(old.y))), rows[:NEW])  # labels are mended


def test_other_units_show_in_a_column_that_is_mostly_zero():
    rows = table("quantity")
    rows = rows.assign(d=rows.d.where(rows.index % 8 == 0, 0))
    assert "rewritten: d" in causes(rows[:OLD], rows[:NEW].assign(d=100 * rows.d))


def test_seasons_and_a_trend_are_no_cause():
    rows, day = table("quantity"), np.arange(2 * NEW)
    rows = rows.assign(month=day // 100 % 12 + 1, year=day // OLD, heat=10 + 8 * np.sin(day / 200) + rows.d, day=day)
    assert not causes(rows[:OLD], rows[: OLD + 50], in_order=True)


def test_rows_picked_by_label_show_even_under_a_trend():
    rows = table("quantity")[:NEW]
    rows = rows.assign(y=rows.y + rows.index / 300, age=rows.index // 100)
    assert "filtered" in causes(rows[:OLD], rows[rows.y < rows.y[:OLD].quantile(0.8)], in_order=True)
    assert not causes(rows[:OLD], rows[100 : OLD + 100], in_order=True)


def test_a_first_export_can_have_a_leak_but_one_strong_input_is_none():
    rows = table("quantity")[:OLD]
    assert causes(None, rows.assign(paid=2 * rows.y)) == {"leak: paid": True}
    assert not causes(None, rows.assign(y=rows.y + 20 * rows.d))


def test_classes_that_come_go_or_are_redefined_may_be_a_real_change():
    rows = table("classes")[:NEW]
    old, swapped = rows[:OLD], rows.y.replace({"low": "high", "high": "low"})
    assert causes(old, rows[rows.y != "low"]) == {"lost class: low": False, "shares: y": False}
    assert causes(old, rows.assign(y=swapped)) == {"relabelled": False, "new rows": False}
    found = causes(old, rows.assign(y=rows.y.mask(rows.index >= NEW - 50, "other")))
    assert "new class: other" in found and not any(found.values())


def test_classes_redefined_by_an_unchanged_column_are_no_leak():
    rows = table("classes")
    rows = rows.assign(a=rows.a + rows.b)
    new = rows.assign(y=np.where(rows.a > 10, "large", "small"))
    found = causes(rows[:OLD], new[:NEW])
    assert found and not any(found.values())
    assert not causes(new[:OLD], new[:NEW])


@pytest.mark.parametrize("task", ["quantity", "classes"])
def test_a_whole_export_completes_one_that_was_sorted_and_cut(task):
    rows = table(task)
    ordered = rows[:2000].sort_values("y")
    assert checks.completes(snapshot(ordered[:900]), snapshot(ordered))
    assert checks.completes(snapshot(ordered[:900]), snapshot(rows[200:]))  # unsorted, and a night later
    assert not checks.completes(snapshot(ordered[::3]), snapshot(ordered))
    assert not checks.completes(snapshot(ordered[:900]), snapshot(ordered.assign(a=rows.a * 100)))


def test_rows_that_match_by_chance_in_a_rolling_window_were_not_rewritten():
    rows = table("quantity")[["a", "shop", "y"]]
    rows = rows.assign(age=np.random.default_rng(1).integers(0, 800, len(rows)))
    assert not causes(rows[:OLD], rows[OLD : 2 * OLD])
    assert "rewritten: a" in causes(rows[:OLD], rows[:NEW].assign(a=shuffled(rows.a[:NEW])))


UNITS = Cause("larger", "a is larger", "a", outdates=True, may_recur=True)
CUT = Cause("fewer rows", "it has fewer rows")
LABELS = Cause("relabelled", "labels differ")
LEAK = Cause("leak", "paid gives it away", "paid", fatal=True)


def counts(*nights):
    """Each night is its causes, its export's digest, and the causes that show against the night before."""
    sightings, found = {}, []
    for night, digest, since in nights:
        sightings = count_sightings(night, digest, sightings, [cause.key for cause in since])
        found.append(min(map(len, sightings.values()), default=0))
    return found


def test_only_other_exports_with_the_same_change_count():
    assert counts(*[([UNITS], digest, []) for digest in "aabab"], ([UNITS], "c", [])) == [1, 1, 2, 2, 2, 3]
    assert counts(([UNITS], "a", []), ([CUT], "b", [CUT]), ([LABELS], "c", [LABELS])) == [1, 1, 1]
    assert counts(([UNITS], "a", []), ([UNITS], "b", []), ([UNITS, CUT], "c", [CUT])) == [1, 2, 1]
    assert counts(([UNITS], "a", []), ([UNITS], "b", []), ([UNITS, CUT], "c", [])) == [1, 2, 3]
    assert counts(*[([LABELS], digest, [LABELS]) for digest in "abc"]) == [1, 1, 1]
    assert counts(([LABELS, LEAK], "a", []), ([LABELS, LEAK], "b", []), ([LABELS], "c", [])) == [0, 0, 1]
    assert counts(*[([UNITS], digest, [UNITS]) for digest in "abc"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("night", "promote", "suspect"),
    [
        (Night(wins=True), True, False),
        (Night(), False, False),
        (Night(wins=True, loss_on_good_rows=0.04), False, False),
        (Night(has_incumbent=False), True, False),
        (Night(has_incumbent=False, causes=[LEAK]), False, True),
        (Night(wins=True, causes=[UNITS], exports=2), False, True),
        (Night(causes=[UNITS], exports=3), True, False),
        (Night(causes=[CUT], exports=3), False, False),
        (Night(leads=True, causes=[CUT], exports=3), True, False),
        (Night(leads=True), False, False),
        (Night(wins=True, causes=[LEAK], exports=9), False, True),
        (Night(unfit="it cannot predict"), True, False),
        (Night(unfit="it cannot predict", causes=[UNITS]), False, True),
        (Night(repairs=True, causes=[LABELS]), True, False),
    ],
)
def test_the_verdict(night, promote, suspect):
    verdict = decide(night)
    assert (verdict.promote, verdict.suspect) == (promote, suspect)


def test_a_repair_loses_the_flaw_and_nothing_else():
    gone, other = (Cause("lost column", "gone", name, outdates=True) for name in ("paid", "a"))
    assert is_repair([LEAK.key], [gone]) and is_repair(["noise"], [LABELS])
    assert not is_repair([LEAK.key], [gone, other]) and not is_repair([LEAK.key], [gone, LABELS])
    assert not is_repair(["noise"], [LABELS, LEAK]) and not is_repair([], [])
