"""What a diagnosis is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from autoreg.core.estimate import Estimate

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Action:
    text: str
    effect: Estimate | None = None
    """The measured gain, positive if it helped. None if it was not tried."""
    params: dict[str, Any] = field(default_factory=dict, hash=False)
    """The settings that it changes, by their names in `space` or `Training`."""


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    """A warning or an error means measurable harm."""
    evidence: str
    actions: tuple[Action, ...] = ()
    """In order of priority."""
    layers: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    rows: tuple[int, ...] = ()
    """Positions in your data, likeliest first. Those of `val` are numbered on from the end of `train`."""
    explains: tuple[str, ...] = ()
    """The codes of the symptoms that were folded into this finding."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How IPython and notebooks show one, alone or in a list."""
        printer.text(f"{self.severity}: {self.code}. {self.evidence}")
        for action in self.actions:
            printer.break_()
            printer.text(f"  -> {action.text}")


def listed(names: Sequence[object], most: int = 4) -> str:
    shown = [str(name) for name in names[:most]] + [f"{len(names) - most:,} more"] * (len(names) > most)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def layers_named(paths: Sequence[str]) -> str:
    return f"layer{'s' * (len(paths) > 1)} {listed(paths)}"
