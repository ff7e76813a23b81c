"""The ways to show anything that can describe itself as a `Document`."""

import os
from pathlib import Path

from autoreg.report.document import Document
from autoreg.report.markup import notebook_fragment, write_page
from autoreg.report.terminal import to_text


class Displayable:
    """Gives whatever implements `document` a report, a display in notebooks and a printed form."""

    def document(self) -> Document:
        raise NotImplementedError

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML page that works offline."""
        return write_page(self.document(), path)

    def _repr_html_(self) -> str:
        return notebook_fragment(self.document())

    def __repr__(self) -> str:
        return to_text(self.document())
