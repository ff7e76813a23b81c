"""Findings for `tune`, from the trials that it has run already."""

from autoreg.diagnosis.finding import Action, Finding
from autoreg.record import Record
from autoreg.scoring import Scores
from autoreg.search.halving import Search
from autoreg.workbench import Workbench


def explain(bench: Workbench, search: Search, scores: Scores, record: Record, *, deadline: float) -> list[Finding]:
    if scores.gain.low <= 0 <= scores.gain.high:
        evidence = f"The gain in {scores.metric} is {scores.gain:.3g}, which is within noise."
        return [Finding("no_gain", "info", evidence, (Action("Keep your settings, or give the search more time."),))]
    return []
