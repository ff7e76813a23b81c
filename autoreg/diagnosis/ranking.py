"""From hypotheses and what their remedies gained to findings: confirm each, fold symptoms into causes, and rank."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from autoreg.core.finding import Action, Finding, listed
from autoreg.diagnosis.hypothesis import SMALL_GAIN, Hypothesis, Remedy, RemedyEffect
from autoreg.diagnosis.registry import DIAGNOSES, OPPOSITES, SETTINGS, Checked


def rank(checked: Iterable[Checked], outcomes: Mapping[str, RemedyEffect] = {}) -> list[Finding]:
    """Findings, causes before symptoms. `outcomes` are by `Remedy.key`."""
    confirmed = [(each, *found) for code, each in checked if each and (found := _confirm(code, each, outcomes))]
    faults = {finding.code for _, finding, _ in confirmed if finding.severity != "info"}
    codes = list(DIAGNOSES)

    def place(entry: tuple[Hypothesis, Finding, float]) -> tuple[bool, bool, int, float]:
        hypothesis, finding, strength = entry
        # Settings stand in for one another, as a higher rate does for a wider layer: the strongest cure leads.
        position = codes.index(SETTINGS[0] if finding.code in SETTINGS else finding.code)
        return finding.severity == "info", hypothesis.symptom_of in faults, position, -strength

    explained: dict[Finding, list[str]] = {}
    for hypothesis, finding, _ in sorted(confirmed, key=place):
        causes = [
            each
            for each in explained
            if finding.code in DIAGNOSES[each.code].explains or hypothesis.symptom_of == each.code
        ]
        causes = [each for each in causes if each.code not in hypothesis.never_symptom_of]
        if not causes or causes[0].severity == "info":
            if not any({finding.code, each.code} in OPPOSITES for each in explained):
                explained[finding] = []
        elif finding.severity != "info" and finding.code not in (causes[0].code, *explained[causes[0]]):
            explained[causes[0]].append(finding.code)
    return [
        replace(each, evidence=f"{each.evidence} It explains the signs of {listed(symptoms)}.", explains=(*symptoms,))
        if symptoms
        else each
        for each, symptoms in explained.items()
    ]


def _confirm(code: str, hypothesis: Hypothesis, outcomes: Mapping[str, RemedyEffect]) -> tuple[Finding, float] | None:
    """The finding, and how strongly the trials point to it."""
    results = [outcomes.get(remedy.key) for remedy in hypothesis.remedies]
    if hypothesis.outcome:
        results[0] = hypothesis.outcome
    tried, severity, min_gain = [each for each in results if each], hypothesis.severity, hypothesis.min_gain
    if min_gain and severity in (None, "info"):
        if any(each.clears(min_gain) for each in tried):
            severity = "warning"
        elif any(each.clears(SMALL_GAIN) for each in tried):
            severity = "info"
    if severity is None:
        return None
    actions = sorted(map(_action, hypothesis.remedies, results), key=_priority)
    strength = max((each.gain.value for each in tried), default=0.0) * (3 if min_gain == SMALL_GAIN else 1)
    where = tuple(hypothesis.layers), tuple(hypothesis.columns), tuple(map(int, hypothesis.rows))
    return Finding(code, severity, hypothesis.evidence, tuple(actions), *where), strength


def _action(remedy: Remedy, outcome: RemedyEffect | None) -> Action:
    if outcome is None:
        return Action(remedy.text, None, remedy.params)
    effect = outcome.effect
    verdict = "" if effect.low > 0 else " Its gain was within noise." if effect.value > 0 else " It did not help."
    return Action(remedy.text + verdict, effect, remedy.params)


def _priority(action: Action) -> tuple[int, float]:
    """What helped, then what was not tried, in the standard order, then what did not help."""
    return (1, 0.0) if action.effect is None else (0 if action.effect.value > 0 else 2, -action.effect.value)
