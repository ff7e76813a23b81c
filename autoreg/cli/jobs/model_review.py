"""Measure a night's model against the current one."""

import math

import numpy as np

from autoreg.cli.jobs.promotion import Night
from autoreg.cli.jobs.review import Conclusion, Review
from autoreg.core.estimate import Estimate
from autoreg.core.intervals import Scored, blocks_of
from autoreg.data.vetting import checks, rules
from autoreg.data.vetting.rules import MIN_ROWS, Cause
from autoreg.data.vetting.snapshot import class_names
from autoreg.finalize.incumbent import Comparison, Contest, Incumbent, outputs_for
from autoreg.result import Result

_MOST_GOOD_ROWS = 3000


class ModelReview:
    def __init__(self, review: Review, result: Result, current: Result | None) -> None:
        assert result.context is not None and review.export is not None
        self.review, self.export = review, review.export
        self.result, self.context, self.current = result, result.context, current
        self.contest = Contest(self.context, Incumbent.of(current), result.tested, result.scores) if current else None

    def conclude(self) -> Conclusion:
        review, causes = self.review, self.review.causes(_signal(self.result))
        if self.contest and not review.accepted and not review.has_new_roles:
            more = self.contest.causes(tolerance=0.8)  # stricter than `tune`, since a real change only has to wait
            causes = list({cause.key: cause for cause in (*causes, *more)}.values())
        comparison = self.contest.comparison() if self.contest else Comparison(False, "")
        loss = self._loss_on_good_rows() if comparison.improved and not review.unusual(causes) else None
        if loss and loss.low > 0 and loss.value > 0.05:
            text = f"the model that it makes is {loss.value:.0%} worse on rows of the last accepted export"
            causes.append(Cause("worse on good rows", text))
        night = Night(
            has_incumbent=self.current is not None,
            unfit=self._unfit(),
            wins=comparison.improved,
            leads=comparison.gain is not None and comparison.gain.value > 0,
            comparison=comparison.reason,
            loss_on_good_rows=loss.value if loss else 0.0,
        )
        return review.conclude(causes, night, self._flaws())

    def _flaws(self) -> list[str]:
        """Of the export that made the incumbent. Where the history has no word on it, the result's findings do."""
        if self.review.accepted_note or self.current is None:
            return list(self.review.accepted_note.get("flaws", ()))
        leaks = [each for each in self.current.findings if each.code == "leakage" and each.severity != "info"]
        gone = {name for each in leaks for name in each.columns} - checks.strong_columns(self.export.sample()).keys()
        return [f"leak: {name}" for name in gone] + ["noise"] * (_signal(self.current) < 2 < _signal(self.result) / 2)

    def _unfit(self) -> str | None:
        if self.contest is None or self.current is None:
            return None
        if self.contest.failure:
            return self.contest.failure
        if (
            self.review.has_new_roles
            and self.current.provenance.names.get("target") != self.result.provenance.names["target"]
        ):
            return "the job has another target now"
        known = class_names(self.current.predictor.target).tolist()
        unknown = [name for name, rows in self.export.outline.classes.items() if name not in known and rows >= MIN_ROWS]
        return f"the incumbent does not know the class {unknown[0]!r}" if unknown else None

    def _loss_on_good_rows(self) -> Estimate | None:
        """By what share the new model is worse on rows of the accepted export that neither model learned from.

        Where there are too few, as in time order, the new model's own rows count too. That can only flatter it.
        """
        good, context, export = self.review.accepted, self.context, self.export
        if good is None or self.contest is None or good.outline.columns != export.outline.columns:
            return None
        incumbent, target, classes = self.contest.incumbent, context.problem.target, class_names(context.problem.target)

        def is_new_to(learned: np.ndarray, keys: np.ndarray) -> np.ndarray:
            return np.isin(np.column_stack([keys, good.identities]), learned).sum(1) == 0

        usable = is_new_to(incumbent.provenance.learned, incumbent.keys_of(good.table, good.keys))
        usable &= np.isin(good.labelled, export.labelled) | ~np.isin(good.keys, export.keys)  # not corrected since
        usable &= np.isin(good.labels[:, 0], classes) if len(classes) else True
        fair = usable & is_new_to(self.result.provenance.learned, good.keys)
        rows = np.flatnonzero(fair if fair.sum() >= MIN_ROWS else usable)[-_MOST_GOOD_ROWS:]
        if len(rows) < MIN_ROWS:
            return None
        y = (good.labels[rows] == classes).argmax(1) if len(classes) else good.labels[rows].reshape(-1, *target.shape)
        x = good.table.iloc[rows]
        blocks = blocks_of(rows if good.in_order else good.keys[rows], in_order=good.in_order, most=12)
        theirs, ours = (
            Scored.of(context.metric, y, outputs_for(target, model, x), blocks, None, model.threshold)
            for model in (incumbent.predictor, self.result.before_refit)
        )
        # For a score such as accuracy, what counts is the distance from perfect.
        best = context.metric.bounds[context.metric.greater_is_better]
        size, loss = max(abs(theirs.value - (best if math.isfinite(best) else 0)), 1e-12), theirs.gain_over(ours)
        return Estimate(loss.value / size, loss.low / size, loss.high / size)


def _signal(result: Result) -> float:
    """The model's lead over a guess, in standard errors. Under the user's own loss there is no guess to doubt it by."""
    lead = result.scores.gain_over_guess
    if lead is None:
        return rules.CLEAR_SIGNAL
    return 4 * lead.value / max(lead.high - lead.low, 1e-300) if math.isfinite(lead.value) else 0.0
