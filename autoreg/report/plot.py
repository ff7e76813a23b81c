"""A plot is one or more panels, as plain dicts in plotly's form. The page lays them out to suit the screen."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autoreg.report.look import BLUE, Json, as_text, layout

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

PANEL_HEIGHT = 320
_UNITS = {"log loss": "nats", "RMSE": "target's units", "MAE": "target's units", "MSE": "target's units²"}
_UNITS |= {"accuracy": "share right"}


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    """How to read it; or, with no panels, why there is nothing to draw."""
    panels: Sequence[Json] = ()

    @property
    def columns(self) -> int:
        return 3 if len(self.panels) > 4 else min(2, len(self.panels))

    @classmethod
    def single(cls, title: str, x: str, y: str, traces: Iterable[Json], **more: Any) -> "Plot":
        """With one `panel`."""
        return cls(title, "", [panel("", x, y, traces, **more)])

    def figure(self) -> "Figure":
        from plotly.graph_objects import Figure

        return Figure(self.as_one())

    def as_one(self) -> Json:
        """The panels as the subplots of one figure, with one legend."""
        whole = layout(self.title, "", "")
        if not self.panels:
            why = "<br>".join(map(as_text, textwrap.wrap(self.note, 60)))
            hidden = {"xaxis": {"visible": False}, "yaxis": {"visible": False}}
            return {"data": [], "layout": whole | hidden | {"annotations": [_label(why, 0.5, 0.5)]}}
        if len(self.panels) == 1:
            return {"data": self.panels[0]["data"], "layout": self.panels[0]["layout"] | {"title": whole["title"]}}
        rows = math.ceil(len(self.panels) / self.columns)
        tallest = max(each["layout"].get("height", PANEL_HEIGHT) for each in self.panels)
        whole |= {"annotations": [], "height": 130 + rows * (tallest + 30), "margin": {"t": 76}}
        data, in_legend = [], set()
        for number, each in enumerate(self.panels):
            suffix, own = str(number + 1) * (number > 0), each["layout"]
            across = _slot(number % self.columns, self.columns, gap=0.32)
            up = _slot(rows - 1 - number // self.columns, rows, gap=0.4)
            whole[f"xaxis{suffix}"] = own["xaxis"] | {"domain": across, "anchor": f"y{suffix}"}
            whole[f"yaxis{suffix}"] = own["yaxis"] | {"domain": up, "anchor": f"x{suffix}"}
            whole["annotations"].append(_label(own["title"]["text"], sum(across) / 2, up[1]))
            for trace in each["data"]:
                placed = trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
                if trace.get("showlegend"):
                    placed |= {"legendgroup": trace["name"], "showlegend": trace["name"] not in in_legend}
                    in_legend.add(trace["name"])
                data.append(placed)
        return {"data": data, "layout": whole}


def panel(title: str, x: str, y: str, traces: Iterable[Json], **more: Any) -> Json:
    """`more` adds to the layout, and its `xaxis` and `yaxis` to the axes."""
    base = layout(title, x, y)
    axes = {name: base[name] | more.get(name, {}) for name in ("xaxis", "yaxis")}
    return {"data": list(traces), "layout": base | more | axes}


def line(name: str, x: Iterable[float], y: Iterable[float], color: str, **style: Any) -> Json:
    """A line, broken wherever a value is NaN. One with no name stays out of the legend."""
    trace = _scatter(name, x, y)
    mode = "lines" if len(trace["x"]) > 1 else "markers"
    return trace | {"mode": mode, "line": {"color": color, **style}, "marker": {"color": color, "size": 9}}


def points(name: str, x: Iterable[float], y: Iterable[float], color: str, **style: Any) -> Json:
    return _scatter(name, x, y) | {"mode": "markers", "marker": {"color": color, **style}}


def band(name: str, x: Sequence[float], low: Iterable[float], high: Iterable[float]) -> Json:
    """A shaded interval."""
    outline = line(name, [*x, *x[::-1]], [*high, *list(low)[::-1]], BLUE, width=0)
    return outline | {"mode": "lines", "fill": "toself", "fillcolor": BLUE, "opacity": 0.18, "hoverinfo": "skip"}


def named_axis(names: Sequence[str]) -> Json:
    """An axis on which the values 0, 1, 2, ... stand for these names."""
    return {"tickvals": list(range(len(names))), "ticktext": [as_text(name) for name in names]}


def upright(x: float, color: str, **style: Any) -> Json:
    """A vertical line, for a layout's `shapes`."""
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "y domain", "line": {"color": color, **style}}


def compact(values: Iterable[float]) -> list[float | None]:
    """Short in JSON, which has no NaN or infinity."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]


def padded(values: Sequence[float], share: float = 0.07) -> list[float]:
    """An axis's range for these values. If they are all the same, plotly's own would reach a whole unit each way."""
    low, high = min(values), max(values)
    margin = share * (high - low) or 0.1 * abs(high) or 1
    return [low - margin, high + margin]


def with_unit(metric: str) -> str:
    return f"{metric} ({_UNITS[metric]})" if metric in _UNITS else metric


def whole_ticks(most: int) -> Json:
    """For an axis of counts, which plotly would mark at fractions if they are few."""
    return {"dtick": 1} if most <= 6 else {}


def _scatter(name: str, x: Iterable[float], y: Iterable[float]) -> Json:
    return {"type": "scatter", "name": as_text(name), "showlegend": bool(name), "x": compact(x), "y": compact(y)}


def _slot(place: int, count: int, *, gap: float) -> list[float]:
    """The share of the figure that one of `count` panels spans, with gaps of `gap` panels between them."""
    size = 1 / (count + gap * (count - 1))
    start = place * size * (1 + gap)
    return [round(start, 4), round(start + size, 4)]


def _label(text: str, x: float, y: float) -> Json:
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "xanchor": "center", "yanchor": "bottom"}
    return place | {"text": text, "showarrow": False}
