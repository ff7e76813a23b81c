"""Faults in the data, from samples of its columns and from a model's predictions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoreg.core.finding import listed
from autoreg.data.inputs import Rows
from autoreg.data.problem import Problem
from autoreg.diagnosis.fit_rules import Fit
from autoreg.diagnosis.hypothesis import SMALL_GAIN, Hypothesis, Remedy

MOST_ROWS_LISTED = 1000
_BALANCED_METRIC = Remedy(
    'Tune with metric="balanced_accuracy" or "f1", which for two classes also sets the threshold.'
)


class Columns(NamedTuple):
    """Some rows of a table, in random order, as numbers. Categories are numbered."""

    values: np.ndarray
    names: Sequence[str]


class Predictions(NamedTuple):
    """Class probabilities for some rows, from models that have not memorised them."""

    rows: Rows
    outputs: np.ndarray
    held_out: int
    """How many of the rows, from the first, are validation rows."""
    has_own_threshold: bool
    """Whether the metric sets a threshold, as F1 does, so that the likeliest class is not the one predicted."""


def as_given(problem: Problem, rows: Rows) -> Rows:
    """Positions in the user's data."""
    if problem.places is None:
        return rows
    return np.where(rows < len(problem.places), problem.places[rows.clip(max=len(problem.places) - 1)], rows)


def unexplained(columns: Columns, y: np.ndarray, *, classes: bool) -> np.ndarray:
    """For each column, how much neighbours in its order differ in the target, as a share of what any two rows do."""
    neighbours = y[np.argsort(np.ascontiguousarray(columns.values.T), axis=1)]
    if not classes:
        return (np.diff(neighbours, axis=1) ** 2).mean(1) / max(2 * y.var(), 1e-300)
    counts = np.bincount(y)
    borders = np.count_nonzero(counts) - 1  # even a perfect order has these
    by_chance = len(y) - (counts**2).sum() / len(y) - borders
    changes = (neighbours[:, 1:] != neighbours[:, :-1]).sum(1) - borders
    return changes / by_chance if by_chance >= 25 else np.ones(len(changes))


def leaking_column(problem: Problem, columns: Columns, y: np.ndarray) -> Hypothesis | None:
    """One or two columns that predict the target almost alone. Where many do, the task is just easy."""
    classes = problem.target.kind == "classes"
    if not (classes or problem.target.kind == "regression") or y.ndim > 1 or len(columns.names) < 4 or len(y) < 50:
        return None
    left = unexplained(columns, y, classes=classes)
    # In a time series, the last value often comes close to the next, and rightly.
    most = (0.12 if classes else 0.03) / (6 if problem.split.in_order else 1)
    leaks = [column for column in np.argsort(left)[:2] if left[column] <= most]
    others = np.sort(left)[len(leaks)]
    if not leaks or others < max(4 * left[leaks].max(), 0.7 if len(leaks) > 1 else 2.5 * most):
        return None
    names, values = [columns.names[column] for column in leaks], columns.values[:, leaks[0]]
    evidence = (
        f"Column {names[0]} gives the target away: alone it explains {1 - max(0, left.min()):.1%} of its variation, "
        + (f"as does {names[1]}, " if len(names) > 1 else "")
        + f"and the best other column {max(0, 1 - others):.0%}."
    )
    remedy = Remedy(f"Drop column {listed(names)}, unless it is really known at the time of a prediction.")
    # A label that cuts a smooth quantity in two, or a target that rises and falls with it, may be just the rule that
    # is to be learned.
    if classes:
        is_rule = (values - (np.bincount(y, values) / np.bincount(y).clip(1))[y]).var() > 0.2 * values.var()
    else:
        is_rule = abs(np.corrcoef(values.argsort().argsort(), y.argsort().argsort())[0, 1]) < 0.8
    is_rule &= len(np.unique(values)) > len(y) / 2
    return Hypothesis(evidence, [remedy], "info" if is_rule else "warning", columns=names)


def shared_rows(problem: Problem) -> Iterator[Hypothesis | None]:
    """autoreg's own split keeps copies together, so only parts that the user gave can share rows."""
    end = size = problem.sizes["train"]
    for part, name in (("val", "validation"), ("test", "test")):
        if count := problem.sizes.get(part, 0):
            held_out, end = problem.keys[end : end + count], end + count
            yield _copies(problem.keys[:size], held_out, as_given(problem, np.arange(size)), name)


def _copies(train: np.ndarray, held_out: np.ndarray, rows: np.ndarray, part: str) -> Hypothesis | None:
    """`train` and `held_out` are hashes of the inputs, and `rows` the positions of the training rows."""
    distinct, counts = np.unique(train, return_counts=True)
    copied = distinct[np.searchsorted(distinct, held_out).clip(max=len(distinct) - 1)] == held_out
    share, natural = float(copied.mean()), float(counts[counts > 1].sum() / len(train))
    if share < 0.01 or len(distinct) < 0.3 * len(train):  # with few possible inputs, repeats are the data's nature
        return None
    evidence = (
        f"{copied.sum():,} of the {len(held_out):,} {part} rows ({share:.0%}) are copies of training rows, so scores "
        f"on them flatter the model. Of the training rows, {natural:.0%} have a copy among themselves."
    )
    remedy = Remedy("Remove duplicates, and oversample or augment only after the split. Or let autoreg split the rows.")
    harmful = share >= 0.25 or share >= 0.03 + 1.5 * natural
    twins = rows[np.isin(train, held_out[copied])][:MOST_ROWS_LISTED]
    return Hypothesis(evidence, [remedy], "warning" if harmful else "info", rows=twins.tolist())


def unscaled_inputs(raw_inputs: Columns) -> Hypothesis | None:
    centre, spread = raw_inputs.values.mean(0), raw_inputs.values.std(0)
    if not (varies := spread > 0).any():
        return None
    size = np.hypot(centre, spread)
    odd = varies & ((size > 10) | (spread[varies].max() < 0.03))
    if not odd.any():
        return None
    order = [column for column in np.argsort(-size) if odd[column]]
    names, worst = [raw_inputs.names[column] for column in order], order[0]
    evidence = (
        f"The inputs are far from unit scale in column{'s' * (len(names) > 1)} {listed(names)}: {names[0]} has mean "
        f"{centre[worst]:.3g} and standard deviation {spread[worst]:.3g}."
    )
    remedy = Remedy("Standardise the inputs by the training rows' mean and spread.", repair="standardise_inputs")
    return Hypothesis(evidence, [remedy], "info" if size[worst] > 100 else None, SMALL_GAIN, columns=names)


def unscaled_target(raw_target: np.ndarray) -> Hypothesis | None:
    mean, spread = raw_target.mean(), raw_target.std()
    if 0.03 < spread < 10 and abs(mean) < 10:
        return None
    evidence = (
        f"The target has mean {mean:.3g} and standard deviation {spread:.3g}, far from what a new network gives. "
        "autoreg standardises it in every run, but your own loop may not."
    )
    remedy = Remedy("Standardise the target, and undo that on the predictions.", repair="raw_target")
    return Hypothesis(evidence, [remedy], "info", SMALL_GAIN, columns=["target"])


def split_shift(problem: Problem, parts: tuple[Columns, Columns], fit: Fit) -> Hypothesis | None:
    """Columns whose mean or spread differs between the parts by far more than sampling would make it."""
    one, other, in_order = parts[0].values, parts[1].values, problem.split.in_order
    if min(len(one), len(other)) < 20:
        return None
    spread = np.sqrt((one.var(0) + other.var(0)) / 2) + 1e-30
    distance = np.abs(one.mean(0) - other.mean(0)) / spread
    moved = distance > max(0.5, 5 * np.sqrt(1 / len(one) + 1 / len(other)))
    ranges = [np.subtract(*np.percentile(part, [80, 20], axis=0)) for part in (one, other)]
    stretched = (np.minimum(*ranges) > 0) & (np.maximum(*ranges) > (2.5 + 50 / len(other)) * np.minimum(*ranges))
    if not (order := [column for column in np.argsort(-distance) if moved[column] or stretched[column]]):
        return None
    names, worst = [parts[0].names[column] for column in order], order[0]
    evidence = (
        f"The validation rows differ from the training rows in {listed(names)}: {names[0]} has mean "
        f"{one[:, worst].mean():.3g} and standard deviation {one[:, worst].std():.3g} in training, against "
        f"{other[:, worst].mean():.3g} and {other[:, worst].std():.3g}."
    )
    remedies = [
        Remedy("Check that both parts are preprocessed alike, and that the rows were shuffled before the split."),
        Remedy("If the change is real, train on rows like those that you will predict."),
    ]
    if in_order:
        remedies[0] = Remedy("Seasons and drift do this, so the score holds for this period only. Supply whole cycles.")
    columns = [name.removeprefix("column ") for name in names if name.startswith("column ")]
    # A shift makes the best epoch an early one, before the gap has opened. Seasons come and go, so rows in time order
    # must do worse before that is called harm.
    harmed = max(fit.gap, fit.last_gap) > (0.3 if in_order else 0.1)
    return Hypothesis(evidence, remedies, "warning" if harmed else "info", columns=columns)


def class_imbalance(problem: Problem, predictions: Predictions) -> Hypothesis | None:
    target, y_train, held_out = problem.target, problem.y[problem.split.train], slice(predictions.held_out)
    if target.classes is None or predictions.has_own_threshold:
        return None
    y, said = problem.y[predictions.rows[held_out]], predictions.outputs[held_out].argmax(1)
    trained, held, found = (np.bincount(labels, minlength=target.n_outputs) for labels in (y_train, y, y[said == y]))
    rare = np.flatnonzero((trained > 0) & (trained < 0.125 * trained.max()))
    missed = [label for label in rare if found[label] < 0.5 * held[label] or not held[label]]
    if not missed:
        return None
    names = [repr(name) for name in target.classes[missed].tolist()]
    hits, total = found[missed].sum(), held[missed].sum()
    evidence = (
        f"Class {listed(names)} has {trained[missed].sum():,} of the {len(y_train):,} training rows "
        f"({trained[missed].sum() / len(y_train):.1%}), and the model finds {hits} of its {total} validation rows."
    )
    remedies = [
        _BALANCED_METRIC,
        Remedy("Give the rare rows more weight, with Data(weight=...)."),
        Remedy("Collect more of them."),
    ]
    return Hypothesis(evidence, remedies, "warning" if total >= 3 and 3 * hits <= total else "info")


def never_predicted(problem: Problem, predictions: Predictions) -> Hypothesis | None:
    target, held_out = problem.target, slice(predictions.held_out)
    if target.classes is None or predictions.has_own_threshold:
        return None
    labels = problem.y[predictions.rows[held_out]], predictions.outputs[held_out].argmax(1)
    held, said = (np.bincount(each, minlength=target.n_outputs) for each in labels)
    # A milder shortfall could be luck, unless the class has many rows.
    is_missed = ((10 * said <= held) & (held >= 3)) | ((5 * said <= held) & (held >= 20))
    if not len(missed := np.flatnonzero(is_missed)):
        return None
    evidence = (
        f"The model {'seldom' if said[missed].any() else 'never'} predicts class "
        f"{listed([repr(name) for name in target.classes[missed].tolist()])}: it does so for {said[missed].sum():,} of "
        f"the {held.sum():,} validation rows, and {held[missed].sum():,} have that label."
    )
    remedies = [_BALANCED_METRIC, Remedy("Add inputs that set it apart, or merge it with the class that it resembles.")]
    return Hypothesis(evidence, remedies, "warning" if held[missed].max() >= 8 else "info")
