"""What a page says, apart from how it looks. Every result that can be shown describes itself as a `Document`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from autoreg.core.estimate import figure
from autoreg.core.finding import Action, Finding
from autoreg.report.plot import Plot


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """Floats and `Estimate`s are shown to four digits, and anything else by `str`."""


@dataclass(frozen=True)
class Code:
    text: str


Block: TypeAlias = "str | list[str] | Table | Code | Finding | Plot"
"""A `str` is a paragraph, and a list is one of points."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    """A section with none is left out."""


@dataclass(frozen=True)
class Document:
    """All of its text is plain: the page escapes it."""

    title: str
    lead: Sequence[str]
    """The answer. Its first sentence is the headline."""
    sections: Sequence[Section]


def show(value: Any) -> str:
    return figure(value) if isinstance(value, float) else str(value)


def describe_action(action: Action) -> str:
    return action.text + (f" Measured gain: {action.effect:.3g}." if action.effect else "")
