"""Is the new model better than an earlier one? Asked on rows that neither has learned from, so before their refits."""

import os
from dataclasses import dataclass, field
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
    """Hashes of a result's rows. They tell a later run which rows are fair to compare on, and hold no content."""

    learned: np.ndarray
    """Of the rows that trained the model or chose its settings, by content and by id."""
    rows: np.ndarray
    labelled: np.ndarray
    """Of every row, without and with its label."""
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The table's columns that held the target, the id, the groups and the time."""

    @classmethod
    def of(cls, problem: Problem) -> "Provenance":
        learned = np.ones(len(problem.y), bool)
        learned[problem.split.test] = False
        target = problem.target
        labels = target.classes[problem.y] if target.kind == "classes" and target.classes is not None else problem.y
        return cls(
            np.sort(np.concatenate([each[learned] for each in _identities(problem)])),
            problem.keys,
            mix(problem.keys) ^ row_keys(labels),
            problem.names,
        )


def _identities(problem: Problem) -> list[np.ndarray]:
    """The hashes by which a row is known again. In time order, a group's later rows are new."""
    roles = () if problem.split.in_order else (problem.ids, problem.groups)
    # Salted by role, or the id 7 would pass for the group 7.
    return [problem.keys, *(mix(each + np.uint64(salt)) for salt, each in enumerate(roles) if each is not None)]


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


def open_incumbent(bench: Workbench, model: Any = None) -> Incumbent | None:
    """Today's `model` lends its code to a saved incumbent whose classes cannot be imported."""
    earlier = bench.options.incumbent
    if earlier is None:
        return None
    if isinstance(earlier, str | os.PathLike):
        from autoreg.saving import load

        folder, step = earlier, bench.options.training.step
        try:
            earlier = load(folder, step=step)
        except InputError:
            if model is None:
                raise
            earlier = load(folder, model, step=step)
    if not hasattr(earlier, "before_refit"):
        raise InputError(f"incumbent must be a result of tune or its folder, got {type(earlier).__name__}.")
    return Incumbent(earlier.before_refit, earlier.scores, earlier.provenance, earlier.best_params)


def compare(bench: Workbench, incumbent: Incumbent, tested: Tested, scores: Scores, own: Provenance) -> Comparison:
    """Improved means that the paired gain's 95% interval lies above zero, and that the data gives no cause for alarm:
    a model that learned bad labels also looks better on them."""
    problem, old = bench.problem, incumbent.provenance
    fair = ~np.any([np.isin(each[problem.split.test], old.learned) for each in _identities(problem)], axis=0)
    rows = problem.split.test[fair]
    if len(rows) < MIN_ROWS:
        return Comparison(False, f"only {len(rows)} rows are new to both models, and {MIN_ROWS} are needed")
    added = np.flatnonzero(~np.isin(own.labelled, old.labelled))
    added = added[:: 1 + len(added) // len(problem.split.test)]
    try:
        outputs = _outputs(problem, incumbent.predictor, np.r_[rows, added])
    except Exception as error:  # it runs the user's code, which may have changed, and the new model must not be lost
        return Comparison(False, f"the incumbent cannot predict these rows: {error}")
    outputs, on_added = outputs[: len(rows)], outputs[len(rows) :]

    def gain_on(chosen: np.ndarray) -> Estimate:
        ours = bench.scored(rows[chosen], tested.outputs[fair][chosen], threshold=tested.threshold)
        return ours.gain_over(bench.scored(rows[chosen], outputs[chosen], threshold=incumbent.predictor.threshold))

    gain, known = gain_on(np.ones(len(rows), bool)), np.isin(own.labelled[rows], old.labelled)
    shared = np.isin(own.rows, old.rows)
    relabelled = float(np.mean(~np.isin(own.labelled[shared], old.labelled))) if shared.any() else 0.0
    then, now = incumbent.scores.score, scores.score
    fell = now.high < then.low if scores.greater_is_better else now.low > then.high
    objections = {
        f"{relabelled:.0%} of the rows that the incumbent knew have other labels now": relabelled > MAX_RELABELLED,
        f"its gain in {scores.metric} is {gain:.3g}, which is not clearly above zero": not gain.low > 0,
        "it does no better than a guess": scores.gain_over_guess is not None and not scores.gain_over_guess.low > 0,
        f"its {scores.metric} of {now.value:.4g} is clearly worse than the {then.value:.4g} that the incumbent had on "
        "its own data, so the new data may be faulty": fell and incumbent.scores.metric == scores.metric,
        "on the new rows the incumbent does no better than a guess, so their labels may be faulty": (
            _has_lost_its_lead(bench, incumbent, added, on_added)
        ),
        "it is clearly worse on the rows that scored the incumbent, so the new rows may be faulty": (
            known.sum() >= MIN_ROWS and gain_on(known).high < 0
        ),
    }
    objection = next((text for text, holds in objections.items() if holds), None)
    return Comparison(objection is None, objection or f"its gain in {scores.metric} is {gain:.3g}", gain, len(rows))


def _has_lost_its_lead(bench: Workbench, incumbent: Incumbent, rows: Rows, outputs: np.ndarray) -> bool:
    """Whether the incumbent, which clearly beat a guess on its own data, no longer beats one on these rows."""
    lead = incumbent.scores.gain_over_guess
    if lead is None or not lead.low > 0 or incumbent.scores.metric != bench.metric.label or len(rows) < MIN_ROWS:
        return False
    theirs = bench.scored(rows, outputs, threshold=incumbent.predictor.threshold)
    left = theirs.gain_over(bench.scored(rows, bench.guess(rows)))
    return left.value <= 0 and left.high < lead.value


def _outputs(problem: Problem, predictor: Predictor, rows: Rows) -> np.ndarray:
    """The incumbent's outputs for those rows, with a column for each of today's classes."""
    ours, theirs = problem.target, predictor.target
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
