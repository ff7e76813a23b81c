"""Measure a night's export and model against the job's evidence, and reach the verdict."""

import hashlib
import math
from typing import Any
from zipfile import BadZipFile

import numpy as np

from autoreg.cli.jobs import promotion
from autoreg.cli.jobs.history import Entry, History
from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.core.intervals import Scored, blocks_of
from autoreg.data.vetting import checks, rules
from autoreg.data.vetting.rules import MIN_ROWS, Cause
from autoreg.data.vetting.snapshot import Snapshot, class_names
from autoreg.finalize.incumbent import Comparison, Contest, Incumbent, outputs_for
from autoreg.result import Result

_MOST_GOOD_ROWS = 3000


class Review:
    """`roles` are the job's settings that say what the columns mean. Evidence from under other ones does not count."""

    def __init__(self, result: Result, current: Result | None, history: History, roles: dict[str, Any]) -> None:
        assert result.context is not None
        self.result, self.context, self.current = result, result.context, current
        self.history, self.roles, self.export = history, roles, Snapshot.of(self.context.problem)
        self.contest = Contest(self.context, Incumbent.of(current), result.tested, result.scores) if current else None
        entry = history.last_accepted()
        self.has_new_roles = entry is not None and entry["export"]["roles"] != roles
        self.accepted_note = entry["export"] if entry and not self.has_new_roles else {}
        self.accepted = self._evidence(entry)

    def conclude(self) -> tuple[promotion.Verdict, dict[str, Any]]:
        """The verdict, and what later nights need to know of this one: the "export" of its entry in the history."""
        comparison = self.contest.comparison() if self.contest else Comparison(False, "")
        found = self._causes()
        usual = [cause.key for cause in found if cause.key in self.accepted_note.get("usual", ())]
        causes = [cause for cause in found if cause.key not in usual]
        repairs = promotion.is_repair(set(self._flaws()) - {cause.key for cause in found}, causes)
        if self.accepted and causes and not any(cause.fatal for cause in causes):
            repairs = repairs or checks.completes(self.accepted, self.export)

        loss = self._loss_on_good_rows() if comparison.improved and not causes else None
        if loss and loss.low > 0 and loss.value > 0.05:
            text = f"the model that it makes is {loss.value:.0%} worse on rows of the last accepted export"
            causes.append(Cause("worse on good rows", text))
        last = self.history.last_reviewed()
        before = last["export"]["sightings"] if last else {}
        previous = self._evidence(last) if before and causes else None
        since = [cause.key for cause in checks.changes(previous, self.export)] if previous else []
        digest = hashlib.sha256(np.sort(self.export.labelled).tobytes()).hexdigest()[:16]
        sightings = promotion.count_sightings(causes, digest, before, since)
        night = promotion.Night(
            causes=causes,
            exports=min(map(len, sightings.values()), default=1),
            repairs=repairs,
            has_incumbent=self.current is not None,
            unfit=self._unfit(),
            wins=comparison.improved,
            leads=comparison.gain is not None and comparison.gain.value > 0,
            comparison=comparison.reason,
            loss_on_good_rows=loss.value if loss else 0.0,
        )
        verdict = promotion.decide(night)
        # These count only once the export is accepted, which with a fatal cause takes --promote. A cause that each
        # export shows anew is then usual, and no longer suspect.
        flaws = [cause.key for cause in found if cause.fatal and not repairs]
        usual += [*flaws, *(cause.key for cause in causes if cause.may_recur and cause.key in since)]
        note = {"suspect": verdict.suspect, "roles": self.roles, "flaws": flaws, "usual": sorted(set(usual))}
        return verdict, note | {"sightings": sightings if verdict.suspect else {}}

    def _evidence(self, entry: Entry | None) -> Snapshot | None:
        if entry is None or entry["export"]["roles"] != self.roles:
            return None
        path = self.history.evidence_of(entry["run"])
        try:
            return Snapshot.read(path) if path.exists() else None
        except (BadZipFile, EOFError, ValueError) as error:
            raise InputError(f"{path} is damaged. Delete it, and the job will go by the current model.") from error

    def _causes(self) -> list[Cause]:
        cleared = self.accepted is not None and not self.accepted_note["flaws"]
        causes = checks.faults(self.export, self.accepted, model_signal=_signal(self.result), cleared=cleared)
        if self.accepted:
            return causes + checks.changes(self.accepted, self.export)
        if self.contest and not self.has_new_roles:
            causes += self.contest.causes(tolerance=0.8)  # stricter than `tune`, since a real change only has to wait
        return list({cause.key: cause for cause in causes}.values())

    def _flaws(self) -> list[str]:
        """Of the export that made the incumbent. Where the history has no word on it, the result's findings do."""
        if self.accepted_note or self.current is None:
            return list(self.accepted_note.get("flaws", ()))
        leaks = [each for each in self.current.findings if each.code == "leakage" and each.severity != "info"]
        gone = {name for each in leaks for name in each.columns} - checks.strong_columns(self.export.sample()).keys()
        return [f"leak: {name}" for name in gone] + ["noise"] * (_signal(self.current) < 2 < _signal(self.result) / 2)

    def _unfit(self) -> str | None:
        if self.contest is None or self.current is None:
            return None
        if self.contest.failure:
            return self.contest.failure
        if self.has_new_roles and self.current.provenance.names.get("target") != self.result.provenance.names["target"]:
            return "the job has another target now"
        known = class_names(self.current.predictor.target).tolist()
        unknown = [name for name, rows in self.export.outline.classes.items() if name not in known and rows >= MIN_ROWS]
        return f"the incumbent does not know the class {unknown[0]!r}" if unknown else None

    def _loss_on_good_rows(self) -> Estimate | None:
        """By what share the new model is worse on rows of the accepted export that neither model learned from.

        Where there are too few, as in time order, the new model's own rows count too. That can only flatter it.
        """
        good, context, export = self.accepted, self.context, self.export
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
