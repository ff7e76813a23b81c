"""The look that all figures share. They are plain dicts, which need neither plotly's import nor its validation."""

import html
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
GREY, INK = "#8a929b", "#1f2933"
COLORS = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, INK, GREY)
"""For series, in order. Blue is the tuned or chosen model, and orange the user's own."""

_AXIS = {
    "gridcolor": "#e8ebee",
    "zeroline": False,
    "automargin": True,
    "ticklabelstandoff": 4,
    "title": {"standoff": 8, "font": {"size": 12}},
}
_TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": INK},
        "colorway": list(COLORS),
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "title": {"x": 0.01, "y": 0.98, "yanchor": "top", "font": {"size": 16}},
        "margin": {"l": 10, "r": 16, "t": 48, "b": 10},
        # Below the axis, where a legend that wraps on a narrow screen covers nothing.
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        "hovermode": "closest",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def distinct_colors(count: int) -> list[str]:
    """Past the palette's end, hues are spread round the wheel, dark and light in turn."""
    if count <= len(COLORS):
        return list(COLORS[:count])
    return [f"hsl({360 * number / count:.0f},75%,{(32, 56)[number % 2]}%)" for number in range(count)]


def as_text(text: object) -> str:
    """Users' text for a figure, where plotly would otherwise obey its tags, its $LaTeX$ and its %{templates}."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def layout(title: str, x: str, y: str) -> Json:
    """The title and the axes' labels are plain text: they are escaped here."""
    return {
        "template": _TEMPLATE,
        "title": {"text": as_text(title)},
        "xaxis": {"title": {"text": as_text(x)}},
        "yaxis": {"title": {"text": as_text(y)}},
    }
