"""Is the new model better than an earlier one? Asked on rows that neither has learned from, so before their refits."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoreg.data.hashing import mix, row_keys
from autoreg.data.inputs import Rows, Selection, take
from autoreg.data.problem import Problem
from autoreg.errors import InputError
from autoreg.estimate import Estimate
from autoreg.predictor import Predictor
from autoreg.scoring import Scores, Tested
from autoreg.workbench import Workbench

MIN_ROWS = 20
MAX_RELABELLED = 0.05


@dataclass(frozen=True)
class Provenance:
    """Hashes of a result's rows. They tell a later run which rows are fair to compare on, and reveal no content."""

    learned: np.ndarray
    """Of the rows that trained the model or chose its settings, by content and by id."""
    rows: np.ndarray
    labelled: np.ndarray
    """Of every row, without and with its label."""

    @classmethod
    def of(cls, problem: Problem) -> "Provenance":
        learned = np.ones(len(problem.y), bool)
        learned[problem.split.test] = False
        names = [problem.keys, *(each for each in (problem.ids, problem.groups) if each is not None)]
        names = names[:1] if problem.split.in_order else names  # in time, a group's later rows are new
        target = problem.target
        labels = target.classes[problem.y] if target.kind == "classes" and target.classes is not None else problem.y
        return cls(
            np.concatenate([each[learned] for each in names]), problem.keys, mix(problem.keys) ^ row_keys(labels)
        )


@dataclass(frozen=True)
class Comparison:
    improved: bool
    reason: str
    gain: Estimate | None = None
    """Over the incumbent, paired by row."""
    rows: int = 0


@dataclass(frozen=True)
class Incumbent:
    predictor: Predictor
    scores: Scores
    provenance: Provenance
    params: dict[str, Any]


def open_incumbent(bench: Workbench) -> Incumbent | None:
    earlier = bench.options.incumbent
    if earlier is None:
        return None
    if isinstance(earlier, str | os.PathLike):
        from autoreg.saving import load

        earlier = load(earlier)
    if not hasattr(earlier, "before_refit"):
        raise InputError(f"incumbent must be a result of tune or its folder, got {type(earlier).__name__}.")
    return Incumbent(earlier.before_refit, earlier.scores, earlier.provenance, earlier.best_params)


def compare(bench: Workbench, incumbent: Incumbent, tested: Tested, scores: Scores, own: Provenance) -> Comparison:
    """Improved means that the paired gain's 95% interval lies above zero, and that the data gives no cause for alarm:
    a model that learned bad labels also looks better on them."""
    problem, test, old = bench.problem, bench.problem.split.test, incumbent.provenance
    names = [problem.keys, *(each for each in (problem.ids, problem.groups) if each is not None)]
    fair = ~np.any([np.isin(each[test], old.learned) for each in names], axis=0)
    if fair.sum() < MIN_ROWS:
        return Comparison(False, f"only {fair.sum()} rows are new to both models, and {MIN_ROWS} are needed")
    try:
        outputs = _outputs(problem, incumbent.predictor, fair)
    except InputError as error:
        return Comparison(False, f"the incumbent cannot predict these rows: {error}")
    ours = bench.scored(test[fair], tested.outputs[fair], threshold=tested.threshold)
    gain = ours.gain_over(bench.scored(test[fair], outputs, threshold=incumbent.predictor.threshold))

    shared = np.isin(own.rows, old.rows)
    relabelled = float(np.mean(~np.isin(own.labelled[shared], old.labelled))) if shared.any() else 0.0
    then, now = incumbent.scores.score, scores.score
    fell = now.high < then.low if scores.greater_is_better else now.low > then.high
    objections = {
        f"its gain in {scores.metric} is {gain:.3g}, which is not clearly above zero": not gain.low > 0,
        "it does no better than a guess": scores.gain_over_guess is not None and not scores.gain_over_guess.low > 0,
        f"{relabelled:.0%} of the rows that the incumbent knew have other labels now": relabelled > MAX_RELABELLED,
        f"its {scores.metric} of {now.value:.4g} is clearly worse than the {then.value:.4g} that the incumbent had on "
        "its own data, so the new data may be faulty": fell and incumbent.scores.metric == scores.metric,
    }
    objection = next((text for text, holds in objections.items() if holds), None)
    return Comparison(
        objection is None, objection or f"its gain in {scores.metric} is {gain:.3g}", gain, int(fair.sum())
    )


def _outputs(problem: Problem, predictor: Predictor, fair: np.ndarray) -> np.ndarray:
    """The incumbent's outputs for those test rows, with a column for each of today's classes."""
    ours, theirs, rows = problem.target, predictor.target, problem.split.test[fair]
    if (ours.kind, ours.shape) != (theirs.kind, theirs.shape) and {ours.kind, theirs.kind} != {"tokens"}:
        raise InputError(f"it was made for {theirs}, not {ours}")
    outputs = predictor.outputs(_raw(problem, rows))
    if ours.kind != "classes" or ours.classes is None or theirs.classes is None:
        return outputs
    same = np.array([[old == new for new in ours.classes.tolist()] for old in theirs.classes.tolist()])
    return outputs @ same


def _raw(problem: Problem, rows: Rows) -> Any:
    if problem.table is not None:
        return problem.table.iloc[rows]
    return Selection(problem.inputs, rows) if hasattr(problem.inputs, "read") else take(problem.inputs, rows)
