"""What a rule returns: a hypothesis, with the remedies that could confirm it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autoreg.core.estimate import Estimate
from autoreg.core.finding import Severity
from autoreg.learners.inspector import Repair


class MinGain(NamedTuple):
    """The least gain that counts as harm undone."""

    of_loss: float
    of_guess: float
    """A share of the loss of guessing, since a large share of a tiny loss changes nothing."""


SMALL_GAIN = MinGain(0.06, 0.01)
"""For a setting that looks wrong in itself."""
LARGE_GAIN = MinGain(0.25, 0.1)
"""For an ordinary one. Tuning gains a little on nearly any healthy model, and that is no fault."""


@dataclass(frozen=True)
class Remedy:
    """An action, and how to try it. One with neither `params` nor a `repair` is only advice."""

    text: str
    params: dict[str, Any] = field(default_factory=dict, hash=False)
    repair: Repair | None = None

    @property
    def key(self) -> str:
        return self.repair or repr(sorted(self.params.items()))


def setting(text: str, own: Mapping[str, Any], **values: Any) -> list[Remedy]:
    """A remedy that sets these values, or none if the model lacks them or has them already."""
    rounded = {name: float(f"{value:.2g}") if isinstance(value, float) else value for name, value in values.items()}
    changed = {name: value for name, value in rounded.items() if name in own and value != own[name]}
    changes = ", ".join(f"{name} from {own[name]} to {value}" for name, value in changed.items())
    return [Remedy(f"{text}: {changes}.", changed)] if changed else []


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
    def after(self) -> float:
        return self.before - self.gain.value

    def clears(self, min_gain: MinGain) -> bool:
        # Merely reaching the loss of a guess cures nothing.
        start = min(self.before, self.guess)
        useful = self.gain.value - (self.before - start)
        return self.gain.low > 0 and useful >= max(min_gain.of_loss * abs(start), min_gain.of_guess * abs(self.guess))


@dataclass(frozen=True)
class Hypothesis:
    """What a rule concludes before anything is tried."""

    evidence: str
    remedies: Sequence[Remedy] = ()
    severity: Severity | None = None
    """What the evidence supports by itself. With None, it is dropped unless a remedy helps."""
    min_gain: MinGain | None = None
    """A remedy that clears this makes it a warning."""
    layers: Sequence[str] = ()
    columns: Sequence[str] = ()
    rows: Sequence[int] = ()
    outcome: RemedyEffect | None = None
    """Of the first remedy, where a probe has measured it already."""
    symptom_of: str | None = None
    """A code that explains this one where it is found, though as a rule it does not."""
    never_symptom_of: Sequence[str] = ()
    """Codes that do not explain this one, though as a rule they do."""


AUGMENT = Remedy("Augment the data, or collect more.")
LESS_PATIENCE = Remedy("Stop sooner, with less patience, and restore the best weights.")
LONGER, HIGHER_RATE = Remedy("Train for longer."), Remedy("Raise the learning rate.")
CHECK_MODES = Remedy("Check that train() is called before training and eval() before validation, for BatchNorm.")
LOWER_RATE = Remedy("Lower the learning rate.")
LESS_REGULARISED = Remedy("Cut the weight decay to a tenth."), Remedy("Use less dropout.")
FOR_UNDERFITTING = (*LESS_REGULARISED, Remedy("Use a larger model."), LONGER, HIGHER_RATE)
