"""From suspicions and trials to findings: confirm, order the actions, fold symptoms into causes, and rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autoreg.core.estimate import Estimate
from autoreg.core.finding import Action, Finding, Severity, listed
from autoreg.learners.inspector import Repair


class Bar(NamedTuple):
    """The least gain that counts as harm undone."""

    of_loss: float
    of_guess: float
    """A share of the loss of guessing, since a large share of a tiny loss changes nothing."""


LIKELY = Bar(0.06, 0.01)
"""For a setting that looks wrong in itself."""
POSSIBLE = Bar(0.25, 0.1)
"""For an ordinary one. Tuning gains a little on nearly any healthy model, and that is no fault."""

SETTINGS = ("unstable", "conflicting_regularizers", "over_regularized", "undertrained", "underfitting")
_WEAK_FIT = ("overconfident", "label_noise", "class_imbalance")
_POOR_FIT = (*SETTINGS, "dead_units", "no_signal", "class_imbalance", "overconfident", "needs_more_data")
_BROKEN = (*_POOR_FIT, "label_noise", "overfitting", "batchnorm_mismatch")
SYMPTOMS: Mapping[str, Sequence[str]] = {
    "leakage": (),
    "output_loss_mismatch": _BROKEN,
    "batch_dependence": _BROKEN,
    "untrained_parameters": _BROKEN,
    "random_in_eval": _BROKEN[:-1],
    "left_in_train_mode": (),
    "unscaled_data": _BROKEN,
    "batchnorm_mismatch": (*_POOR_FIT, "overfitting"),
    "split_shift": ("overfitting", "overconfident", "no_signal", "needs_more_data", "underfitting"),
    "dead_units": _POOR_FIT,
    "no_signal": (*SETTINGS, "overfitting", "overconfident", "label_noise", "needs_more_data"),
    **dict.fromkeys(SETTINGS, (*(code for code in SETTINGS if code != "conflicting_regularizers"), *_WEAK_FIT)),
    "conflicting_regularizers": ("unstable", "undertrained", "underfitting", *_WEAK_FIT),
    "label_noise": ("overconfident",),
    "overfitting": ("overconfident",),
    **dict.fromkeys(("class_imbalance", "overconfident", "needs_more_data", "search_boundary", "no_gain"), ()),
}
"""Every code, from causes to symptoms, with the codes that it can explain."""


@dataclass(frozen=True)
class Remedy:
    """An action, and how to try it. One with neither `params` nor a `repair` is only advice."""

    text: str
    params: dict[str, Any] = field(default_factory=dict, hash=False)
    repair: Repair | None = None

    @property
    def key(self) -> str:
        return self.repair or repr(sorted(self.params.items()))


@dataclass(frozen=True)
class RemedyEffect:
    """What a remedy did on the validation rows."""

    effect: Estimate
    """In the metric."""
    gain: Estimate
    """In the loss."""
    before: float
    guess: float

    @property
    def is_close(self) -> bool:
        """Whether it may matter, but is not beyond doubt."""
        return self.gain.value > 0.04 * abs(self.before) and self.gain.low < self.gain.value / 2

    def clears(self, bar: Bar) -> bool:
        # Merely reaching the loss of a guess cures nothing.
        start = min(self.before, self.guess)
        useful = self.gain.value - (self.before - start)
        return self.gain.low > 0 and useful >= max(bar.of_loss * abs(start), bar.of_guess * abs(self.guess))


@dataclass(frozen=True)
class Suspicion:
    """What a rule concludes before anything is tried."""

    code: str
    evidence: str
    remedies: Sequence[Remedy] = ()
    severity: Severity | None = None
    """What the evidence supports by itself. With None, it is dropped unless a remedy helps."""
    bar: Bar | None = None
    """A remedy that clears this makes it a warning."""
    layers: Sequence[str] = ()
    columns: Sequence[str] = ()
    rows: Sequence[int] = ()
    outcome: RemedyEffect | None = None
    """Of the first remedy, where a probe has measured it already."""
    symptom_of: str | None = None
    """A code that explains this one where it is found, though as a rule it does not."""


def conclude(
    suspicions: Iterable[Suspicion | None], outcomes: Mapping[str, RemedyEffect] | None = None
) -> list[Finding]:
    """Findings, causes before symptoms. `outcomes` are by `Remedy.key`."""
    judged = [(each, *found) for each in suspicions if each and (found := _evaluator(each, outcomes or {}))]
    faults = {finding.code for _, finding, _ in judged if finding.severity != "info"}
    codes = list(SYMPTOMS)

    def place(entry: tuple[Suspicion, Finding, float]) -> tuple[bool, bool, int, float]:
        suspicion, finding, strength = entry
        # Settings stand in for one another, as a higher rate does for a wider layer: the strongest cure leads.
        rank = codes.index(SETTINGS[0] if finding.code in SETTINGS else finding.code)
        return finding.severity == "info", suspicion.symptom_of in faults, rank, -strength

    ranked: list[Finding] = []
    for suspicion, finding, _ in sorted(judged, key=place):
        cause = next((i for i, earlier in enumerate(ranked) if _explains(earlier, suspicion)), None)
        if cause is None:
            ranked.append(finding)
        elif finding.severity != "info" and finding.code not in (ranked[cause].code, *ranked[cause].explains):
            ranked[cause] = replace(ranked[cause], explains=(*ranked[cause].explains, finding.code))
    return [
        replace(each, evidence=f"{each.evidence} It explains the signs of {listed(each.explains)}.")
        if each.explains
        else each
        for each in ranked
    ]


def _explains(cause: Finding, symptom: Suspicion) -> bool:
    if cause.severity == "info":
        return False
    return symptom.code in SYMPTOMS[cause.code] or symptom.symptom_of == cause.code


def _evaluator(suspicion: Suspicion, outcomes: Mapping[str, RemedyEffect]) -> tuple[Finding, float] | None:
    """The finding, and how strongly the trials point to it."""
    results = [outcomes.get(remedy.key) for remedy in suspicion.remedies]
    if suspicion.outcome:
        results[0] = suspicion.outcome
    tried, severity, bar = [each for each in results if each], suspicion.severity, suspicion.bar
    if bar and severity in (None, "info"):
        if any(each.clears(bar) for each in tried):
            severity = "warning"
        elif any(each.clears(LIKELY) for each in tried):
            severity = "info"
    if severity is None:
        return None
    actions = sorted(map(_action, suspicion.remedies, results), key=_priority)
    strength = max((each.gain.value for each in tried), default=0.0) * (3 if bar == LIKELY else 1)
    where = tuple(suspicion.layers), tuple(suspicion.columns), tuple(map(int, suspicion.rows))
    return Finding(suspicion.code, severity, suspicion.evidence, tuple(actions), *where), strength


def _action(remedy: Remedy, outcome: RemedyEffect | None) -> Action:
    if outcome is None:
        return Action(remedy.text, None, remedy.params)
    effect = outcome.effect
    verdict = "" if effect.low > 0 else " Its gain was within noise." if effect.value > 0 else " It did not help."
    return Action(remedy.text + verdict, effect, remedy.params)


def _priority(action: Action) -> tuple[int, float]:
    """What helped, then what was not tried, in the standard order, then what did not help."""
    return (1, 0.0) if action.effect is None else (0 if action.effect.value > 0 else 2, -action.effect.value)
