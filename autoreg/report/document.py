"""What a page says, apart from how it looks. Every result that can be shown describes itself as a `Document`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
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


class Displayable:
    """Gives whatever implements `document` a report, and a display in notebooks."""

    def document(self) -> Document:
        raise NotImplementedError

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML page that works offline."""
        from autoreg.report.markup import write_page

        return write_page(self.document(), path)

    def _repr_html_(self) -> str:
        from autoreg.report.markup import notebook_fragment

        return notebook_fragment(self.document())
