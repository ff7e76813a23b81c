"""A setting that acts on a model, and the values worth trying for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Params = Mapping[str, Any]
Objection = tuple[bool, str]
"""Whether a parameter cannot act, and why not."""
_ROUND = tuple(float(f"{digit}e{power}") for power in range(-9, 3) for digit in (1, 1.5, 2, 3, 5, 7))


@dataclass(frozen=True)
class Parameter:
    """One setting that acts on this model."""

    own: Any
    """The value that leaves the model as the user has it."""
    values: tuple[Any, ...]
    """Worth trying, in order of strength."""
    log: bool = False
    """Whether the values are spread by ratio."""
    searched: bool = True
    """False for one that is tuned only when `space` names it."""
    bounds: tuple[float, float] | None = None
    """The numbers that it can take at all."""
    closed: bool = False
    """Whether `values` are the only ones."""


@dataclass
class Catalogue:
    parameters: dict[str, Parameter] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def offer(self, name: str, parameter: Parameter, *objections: Objection) -> None:
        """Add the parameter, unless one of the objections holds."""
        if name not in self.parameters:
            if reason := next((reason for holds, reason in objections if holds), None):
                self.left_out[name] = reason
            else:
                self.parameters[name] = parameter


def round_values(low: float, high: float, every: int = 1) -> tuple[float, ...]:
    return tuple(value for value in _ROUND[::every] if low * 0.999 <= value <= high * 1.001)
