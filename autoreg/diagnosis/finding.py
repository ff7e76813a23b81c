"""What a diagnosis is made of."""

from dataclasses import dataclass
from typing import Literal

from autoreg.estimate import Estimate


@dataclass(frozen=True)
class Action:
    text: str
    effect: Estimate | None = None
    """The measured gain, positive if it helped. None if it was not tried."""


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning", "info"]
    """A warning or an error means measurable harm."""
    evidence: str
    actions: tuple[Action, ...] = ()
    """In order of priority."""
