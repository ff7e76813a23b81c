"""A `Document` as HTML: a whole page, or a fragment for a notebook."""

import html
import os
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from autoreg.diagnosis.finding import Finding
from autoreg.errors import InputError
from autoreg.report.document import Block, Document, Table
from autoreg.report.look import Json
from autoreg.report.terminal import show

_FIGURE_HEIGHT = 340


def write_page(document: Document, path: str | os.PathLike[str]) -> Path:
    path, page = Path(path).expanduser(), _render("page.html", document)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(
            f"The report cannot be written to {path}: {error.strerror}. Name a file that you may write, "
            "such as report.html."
        ) from error
    return path


def notebook_fragment(document: Document) -> str:
    """Without the figures, whose library would add megabytes to the notebook with every display."""
    return _render("notebook.html", document)


def _render(template: str, document: Document) -> str:
    from plotly.offline import get_plotlyjs

    has_figures = any(_kind(block) == "figure" for section in document.sections for block in section.blocks)
    return (
        _environment().get_template(template).render(document=document, has_figures=has_figures, plotly_js=get_plotlyjs)
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("autoreg.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"kind": _kind, "show": show, "for_page": _for_page}
    return environment


def _kind(block: Block) -> str:
    kinds = {str: "text", list: "list", Table: "table", Finding: "finding"}
    return next((name for kind, name in kinds.items() if isinstance(block, kind)), "figure")


def _for_page(figure: Any) -> Json:
    """The title moves out into a caption, which wraps on a narrow screen as plotly's titles do not."""
    from plotly.io.json import to_json_plotly

    spec = figure if isinstance(figure, dict) else figure.to_plotly_json()
    layout = dict(spec["layout"])
    title = layout.pop("title", {})
    height = layout.pop("height", _FIGURE_HEIGHT)
    layout["margin"] = layout.get("margin", {}) | {"t": 24}
    return {
        "title": html.unescape(title.get("text", "")),
        "height": height,
        "json": to_json_plotly({"data": spec["data"], "layout": layout}),
    }
