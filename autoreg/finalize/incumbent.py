"""Is the new model better than an earlier one? Asked on rows that neither has learned from, so before their refits."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.core.randomness import mix
from autoreg.core.target import Target
from autoreg.data.hashing import row_keys
from autoreg.data.inputs import Rows, Selection, take, thinned
from autoreg.data.problem import Problem
from autoreg.data.tables.ranges import unfamiliar
from autoreg.data.vetting import checks, measures, rules
from autoreg.data.vetting.rules import MIN_ROWS, Cause
from autoreg.data.vetting.snapshot import Snapshot, class_names, outline_of, roles_of
from autoreg.finalize.predictor import Predictor
from autoreg.finalize.scoring import Scores, Tested
from autoreg.training.context import Context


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
        return cls(
            np.sort(np.concatenate([each[learned] for each in (problem.keys, *roles_of(problem))])),
            problem.keys,
            labelled_keys(problem, problem.keys),
            problem.names,
        )


def labelled_keys(problem: Problem, keys: np.ndarray) -> np.ndarray:
    target = problem.target
    labels = target.classes[problem.y] if target.kind == "classes" and target.classes is not None else problem.y
    return mix(keys) ^ row_keys(labels)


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
    tested: Tested

    @classmethod
    def of(cls, result: Any) -> "Incumbent":
        if not hasattr(result, "before_refit"):
            raise InputError(f"incumbent must be a result of tune or its folder, got {type(result).__name__}.")
        if result.before_refit is None:
            raise InputError("The incumbent holds settings for your own code, and no model. Leave it out or move it.")
        return cls(result.before_refit, result.scores, result.provenance, result.best_params, result.tested)

    def keys_of(self, table: Any, keys: np.ndarray) -> np.ndarray:
        """The hashes that it would have had for these rows: a column that the table has gained is left out."""
        columns = list(self.predictor.columns or ())
        has_gained = table is not None and columns and set(columns) < set(table.columns)
        return row_keys(table[columns]) if has_gained else keys

    def outline(self) -> rules.Outline:
        """Of its data. The sizes of the classes are estimated from its test rows."""
        target, keys, y = self.predictor.target, self.provenance.rows, self.tested.y
        n_classes = len(class_names(target))
        counts = np.bincount(y, minlength=n_classes) * len(keys) // len(y) if n_classes else np.zeros(0, int)
        return outline_of(keys, tuple(map(str, self.predictor.columns or ())), target, counts.clip(1))


def compare(context: Context, incumbent: Incumbent, tested: Tested, scores: Scores) -> Comparison:
    """Improved means clearly better, on data that gives no cause for alarm: a model that learned bad labels also looks
    better on them."""
    contest = Contest(context, incumbent, tested, scores)
    comparison = contest.comparison()
    if comparison.improved and (cause := next(contest.causes(), None)):
        return replace(comparison, improved=False, reason=f"the new data may be faulty: {cause.text}")
    return comparison


class Contest:
    """Both models' outputs on today's test rows, less those that the incumbent learned from."""

    def __init__(self, context: Context, incumbent: Incumbent, tested: Tested, scores: Scores) -> None:
        self.context, self.incumbent, self.scores, self.threshold = context, incumbent, scores, tested.threshold
        problem, old = context.problem, incumbent.provenance
        self.keys = incumbent.keys_of(problem.table, problem.keys)
        self.labelled = labelled_keys(problem, self.keys)
        self.is_known = np.isin(self.labelled, old.labelled)
        """For each of today's rows, whether the incumbent's data had it, with this label."""
        identities = (each[problem.split.test] for each in (self.keys, *roles_of(problem)))
        fair = ~np.any([np.isin(each, old.learned) for each in identities], axis=0)
        self.rows, self.ours = problem.split.test[fair], tested.outputs[fair]
        self.added = thinned(np.flatnonzero(~self.is_known), len(problem.split.test))
        self.failure: str | None = None
        """Why the incumbent cannot predict today's rows."""
        try:
            # One more row, so that there is always one to try it on.
            outputs = outputs_for(problem.target, incumbent.predictor, _raw(problem, np.r_[self.rows, self.added, 0]))
            self.theirs, self.on_added = outputs[: len(self.rows)], outputs[len(self.rows) : -1]
        except Exception as error:  # it runs the user's code, which may have changed, and the new model must be kept
            self.failure = f"the incumbent cannot predict these rows: {error}"

    def comparison(self) -> Comparison:
        """By the scores alone, as if today's data were sound."""
        scores, count = self.scores, len(self.rows)
        if self.failure:
            return Comparison(False, self.failure)
        gain = self._gain_on(np.ones(count, bool)) if count >= MIN_ROWS else None
        if scores.gain_over_guess is not None and not scores.gain_over_guess.low > 0:
            return Comparison(False, "it does no better than a guess", gain, count)
        if gain and gain.low > 0:
            return Comparison(True, f"its gain in {scores.metric} is {gain:.3g}", gain, count)
        # A gained column moves rows across the split, which leaves few that are new to both. The rows are the same,
        # though, so each model's score on its own test rows measures the same thing.
        has_gained = self.keys is not self.context.problem.keys and not self.context.problem.split.in_order
        if has_gained and self.is_known.mean() > 0.5 and self._lead_over_record(scores.score) > 1:
            then = self.incumbent.scores.score
            text = f"its {scores.metric} is {scores.score:.3g}, against the incumbent's {then:.3g} on the same data"
            return Comparison(True, text, gain, count)
        if gain is None:
            return Comparison(False, f"only {count} rows are new to both models, and {MIN_ROWS} are needed")
        text = f"its gain in {scores.metric} is {gain:.3g}, which is not clearly above zero"
        return Comparison(False, text, gain, count)

    def causes(self, *, tolerance: float = 0.0) -> Iterator[Cause]:
        """Reasons to distrust today's data, as far as a result can tell them, which holds none of its rows.

        On the new rows, the incumbent must keep more than the share `tolerance` of its lead over a guess.
        """
        export, incumbent, old = Snapshot.of(self.context.problem), self.incumbent, self.incumbent.provenance
        yield from rules.outline_changes(incumbent.outline(), export.outline)
        yield from filter(None, [checks.unfinished_labels(export)])
        lead = incumbent.scores.gain_over_guess
        if lead is None or lead.low > 0:  # labels that taught it nothing are no standard for today's
            share = measures.relabelled_share(old.rows, old.labelled, self.keys, self.labelled)
            yield from filter(None, [rules.relabelled(share)])
        if self.failure is None:
            yield from self._leaks(export)
            yield from self._unfamiliar()
            yield from self._falls(tolerance)

    def _unfamiliar(self) -> Iterator[Cause]:
        problem, predictor = self.context.problem, self.incumbent.predictor
        has_columns = set(predictor.columns or ()) <= set(problem.columns or ())
        if predictor.ranges and has_columns and len(self.added) >= MIN_ROWS:
            # One row far out is a long tail, so both halves must be.
            halves = [_raw(problem, self.added[start::2]) for start in (0, 1)]
            doubts = [unfamiliar(predictor.ranges, half, any_spelling=predictor.encodes) for half in halves]
            if all(doubts):
                yield Cause("unfamiliar", doubts[0][0].removesuffix("."), outdates=self.is_known.mean() < 0.5)

    def _leaks(self, export: Snapshot) -> Iterator[Cause]:
        target, tested = self.incumbent.predictor.target, self.incumbent.tested
        if export.table is None or target.kind not in ("classes", "regression"):
            return
        truth = np.eye(target.n_outputs)[tested.y] if target.kind == "classes" else tested.y.reshape(len(tested.y), -1)
        left = measures.left_by(truth, tested.outputs.reshape(truth.shape))
        for name, alone in checks.strong_columns(export.sample(2000)).items():
            is_new = name not in map(str, self.incumbent.predictor.columns or ())
            repeats = 1 - left > 1.5 * alone + 0.02  # together they explain more than there is
            cause = rules.leak(
                name, alone=alone, others=left, repeats=repeats, is_news=is_new, in_order=export.in_order
            )
            if cause and cause.fatal and (is_new or alone < left / 3):
                yield cause

    def _falls(self, tolerance: float) -> Iterator[Cause]:
        context, then, now = self.context, self.incumbent.scores, self.scores
        # In time order, scores come and go with the seasons.
        if not context.problem.split.in_order and self._lead_over_record(now.score) < -1.4:
            text = f"the {now.metric} is {now.score.value:.4g}, where the incumbent had {then.score.value:.4g}"
            yield Cause("worse score", text)
        lead = then.gain_over_guess
        if lead and lead.low > 0 and then.metric == now.metric and len(self.added) >= MIN_ROWS:
            theirs = context.scored(self.added, self.on_added, threshold=self.incumbent.predictor.threshold)
            left = theirs.gain_over(context.scored(self.added, context.guess(self.added)))
            if left.value <= tolerance * lead.value and left.high < (lead.low if tolerance else lead.value):
                text = "on the new or changed rows, the incumbent has lost its lead over a guess"
                yield Cause("lost lead", text)
        if (known := self.is_known[self.rows]).sum() >= MIN_ROWS and self._gain_on(known).high < 0:
            yield Cause("worse on good rows", "the new model is clearly worse on the rows that scored the incumbent")

    def _gain_on(self, chosen: np.ndarray) -> Estimate:
        ours = self.context.scored(self.rows[chosen], self.ours[chosen], threshold=self.threshold)
        threshold = self.incumbent.predictor.threshold
        return ours.gain_over(self.context.scored(self.rows[chosen], self.theirs[chosen], threshold=threshold))

    def _lead_over_record(self, score: Estimate) -> float:
        """Over the incumbent's score on its own data, in margins of error."""
        then = self.incumbent.scores
        margin = math.hypot(score.high - score.low, then.score.high - then.score.low) / 2
        if then.metric != self.scores.metric or not margin > 0:
            return 0.0
        return self.context.metric.sign * (then.score.value - score.value) / margin


def outputs_for(target: Target, predictor: Predictor, x: Any) -> np.ndarray:
    """A model's outputs, with a column for each class of `target`."""
    theirs = predictor.target
    if (target.kind, target.shape) != (theirs.kind, theirs.shape) and {target.kind, theirs.kind} != {"tokens"}:
        raise InputError(f"it was made for {theirs}, not {target}")
    with warnings.catch_warnings(action="ignore"):  # what is odd about the rows is the comparison's to say
        outputs = predictor.outputs(x)
    return outputs @ (class_names(theirs)[:, None] == class_names(target)) if target.kind == "classes" else outputs


def _raw(problem: Problem, rows: Rows) -> Any:
    if problem.table is not None:
        return problem.table.iloc[rows]
    return Selection(problem.inputs, rows) if hasattr(problem.inputs, "read") else take(problem.inputs, rows)
