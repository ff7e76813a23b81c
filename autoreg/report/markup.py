"""A `Document` as HTML: a whole page, or a fragment for a notebook."""

import html
import os
from pathlib import Path

from autoreg.core.errors import InputError
from autoreg.core.finding import Finding
from autoreg.report.commands import for_reader
from autoreg.report.document import Block, Code, Document, Table, describe_action, show
from autoreg.report.look import Json
from autoreg.report.plot import PANEL_HEIGHT

_PHONE_CHARACTERS = 44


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
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    loader = PackageLoader("autoreg.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "kind": _kind,
        "show": show,
        "for_page": _for_page,
        "describe_action": describe_action,
        "for_reader": for_reader,
    }
    environment.tests["wide"] = _is_wide
    has_figures = any(_kind(block) == "figure" for section in document.sections for block in section.blocks)
    return environment.get_template(template).render(document=document, has_figures=has_figures, plotly_js=get_plotlyjs)


def _kind(block: Block) -> str:
    kinds = {str: "text", list: "list", Table: "table", Code: "code", Finding: "finding"}
    return next((name for kind, name in kinds.items() if isinstance(block, kind)), "figure")


def _is_wide(table: Table) -> bool:
    """Whether its columns would not fit side by side on a phone."""
    widths = [max(len(show(cell)) for cell in column) for column in zip(table.columns, *table.rows, strict=False)]
    return len(widths) > 2 and sum(widths) > _PHONE_CHARACTERS


def _for_page(panel: Json) -> Json:
    """The title moves out into a caption, which wraps on a narrow screen as plotly's titles do not."""
    from plotly.io.json import to_json_plotly

    layout = dict(panel["layout"])
    title, height = layout.pop("title"), layout.pop("height", PANEL_HEIGHT)
    layout["margin"] = {"t": 10}
    figure = to_json_plotly({"data": panel["data"], "layout": layout})
    return {"title": html.unescape(title["text"]), "height": height, "json": figure}
