"""Hold a night's export against the job's evidence, and reach the verdict."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from zipfile import BadZipFile

import numpy as np

from autoreg.cli.jobs import promotion
from autoreg.cli.jobs.history import Entry, History
from autoreg.core.errors import InputError
from autoreg.data.vetting import checks
from autoreg.data.vetting.rules import Cause
from autoreg.data.vetting.snapshot import Snapshot

_ROLES = ("target", "task", "id", "groups", "time", "weight")
"""The settings that say what the columns mean. Evidence from under other ones does not count."""

Conclusion = tuple[promotion.Verdict, dict[str, Any]]
"""The second part is what later nights need to know of this one: the "export" of its entry in the history."""


class Review:
    """`export` is None where a command reads data that is no table."""

    def __init__(self, export: Snapshot | None, history: History, settings: dict[str, Any]) -> None:
        self.export, self.history = export, history
        self.roles = {name: settings[name] for name in _ROLES if name in settings}
        entry = history.last_accepted()
        self.has_new_roles = entry is not None and entry["export"]["roles"] != self.roles
        self.accepted_note = entry["export"] if entry and not self.has_new_roles else {}
        self.accepted = self._evidence(entry)

    def causes(self, model_signal: float) -> list[Cause]:
        if self.export is None:
            return []
        cleared = self.accepted is not None and not self.accepted_note["flaws"]
        faults = checks.faults(self.export, self.accepted, model_signal=model_signal, cleared=cleared)
        return faults + (checks.changes(self.accepted, self.export) if self.accepted else [])

    def unusual(self, causes: list[Cause]) -> list[Cause]:
        return [cause for cause in causes if cause.key not in self.accepted_note.get("usual", ())]

    def conclude(
        self, found: list[Cause], night: promotion.Night, flaws: Collection[str], digest: str = ""
    ) -> Conclusion:
        """`flaws` are those of the export that made the incumbent. Without rows, `digest` tells exports apart."""
        export, causes = self.export, self.unusual(found)
        repairs = promotion.is_repair(set(flaws) - {cause.key for cause in found}, causes)
        if export and self.accepted and causes and not any(cause.fatal for cause in causes):
            repairs = repairs or checks.completes(self.accepted, export)
        last = self.history.last_reviewed()
        before = last["export"]["sightings"] if last else {}
        previous = self._evidence(last) if before and causes else None
        since = [cause.key for cause in checks.changes(previous, export)] if previous and export else []
        digest = hashlib.sha256(np.sort(export.labelled).tobytes()).hexdigest() if export else digest
        sightings = promotion.count_sightings(causes, digest[:16], before, since)
        exports = min(map(len, sightings.values()), default=1)
        verdict = promotion.decide(replace(night, causes=causes, exports=exports, repairs=repairs))
        # These count only once the export is accepted, which with a fatal cause takes --promote. A cause that each
        # export shows anew is then usual, and no longer suspect.
        fatal = [cause.key for cause in found if cause.fatal and not repairs]
        usual = {cause.key for cause in found if cause not in causes or (cause.may_recur and cause.key in since)}
        note = {"suspect": verdict.suspect, "roles": self.roles, "flaws": fatal, "usual": sorted({*usual, *fatal})}
        return verdict, note | {"sightings": sightings if verdict.suspect else {}}

    def _evidence(self, entry: Entry | None) -> Snapshot | None:
        if entry is None or entry["export"]["roles"] != self.roles:
            return None
        path = self.history.evidence_of(entry["run"])
        try:
            return Snapshot.read(path) if path.exists() else None
        except (BadZipFile, EOFError, ValueError) as error:
            raise InputError(f"{path} is damaged. Delete it, and the job will go by the current model.") from error
