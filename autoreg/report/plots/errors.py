"""Where the model goes wrong on the test rows: confusion, precision and recall, and calibration; or residuals."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoreg.core.target import Target
from autoreg.finalize.scoring import Tested
from autoreg.finalize.tuned import Tuned
from autoreg.report.look import BLUE, GREY, VERMILION, Json, as_text
from autoreg.report.plot import Plot, compact, line, named_axis, panel, points

_TITLE = "Errors on the test rows"
_MOST_CLASSES = 12
_MOST_OUTPUTS = 6
_MOST_POINTS = 600
_LONGEST_LABEL = 15
_READING = (
    "Precision is the share of a class's predictions that are right, and recall the share of its members found. "
    "Probabilities can be taken at face value where calibration follows the diagonal."
)
_SHARE_AXIS = {"range": [-0.04, 1.04], "tickformat": ".0%"}


@dataclass(frozen=True)
class Counts:
    """For each class or label, how often it was predicted rightly, was predicted, and was true."""

    right: np.ndarray
    said: np.ndarray
    true: np.ndarray

    def worst(self) -> np.ndarray:
        """The few with the most errors, in their own order."""
        errors = self.said + self.true - 2 * self.right
        return np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])


def of_result(result: Tuned) -> Plot:
    if result.record.score_basis:
        return Plot(_TITLE, "Your own training code keeps its data to itself, so there are no test rows.")
    plot = errors(result.predictor.target, result.tested, result.provenance.names.get("target", ()))
    return replace(plot, title=f"{plot.title}, before the refit") if result.record.refitted else plot


def errors(target: Target, tested: Tested, columns: Sequence[object] = ()) -> Plot:
    """`columns` name the outputs or the labels, where the target came from a table."""
    if target.measurable:  # scored by its own loss, with the predictions beside it
        predictions = target.predicted.predictions_in(tested.outputs)
        target, tested = target.predicted, Tested(tested.y, predictions, tested.threshold)
    if target.kind == "custom":
        return Plot(_TITLE, "Only your own loss can compare this model's outputs with the target.")
    if not np.isfinite(tested.outputs).all():
        return Plot(_TITLE, "Some of the model's outputs on the test rows are NaN or infinite.")
    if target.kind in ("classes", "tokens"):
        return _classes(target, tested)
    word = "Output" if target.kind == "regression" else "label"
    numbered = len(columns) != target.n_outputs
    names = [f"{word} {number}" for number in range(target.n_outputs)] if numbered else [*map(str, columns)]
    return _residuals(tested, names) if target.kind == "regression" else _labels(target, tested, names)


def confusion(true: np.ndarray, said: np.ndarray, shown: np.ndarray, n_classes: int) -> np.ndarray:
    """Counts by true (row) and predicted (column) class. Classes not `shown` share a last row and column."""
    size = min(len(shown) + 1, n_classes)
    place = np.full(n_classes, size - 1)
    place[shown] = np.arange(len(shown))
    return np.bincount(place[true] * size + place[said], minlength=size * size).reshape(size, size)


def reliability(chances: np.ndarray, happened: np.ndarray) -> tuple[list[float], list[float]]:
    """The mean probability given and the share that came true, in up to ten bins of equally many predictions."""
    bins = np.array_split(np.argsort(chances, kind="stable"), int(np.clip(len(chances) // 25, 1, 10)))
    return [float(chances[each].mean()) for each in bins], [float(happened[each].mean()) for each in bins]


def _classes(target: Target, tested: Tested) -> Plot:
    assert target.classes is not None
    true, outputs, n_classes = tested.y.ravel(), tested.outputs.reshape(-1, target.n_outputs), target.n_outputs
    if target.kind == "tokens":
        true, outputs = true[true != target.ignore_index], outputs[true != target.ignore_index]
    said = target.decide(outputs, tested.threshold)
    counts = Counts(*(np.bincount(each, minlength=n_classes) for each in (true[true == said], said, true)))
    shown = counts.worst()
    names = [str(name) for name in target.classes[shown].tolist()]
    if n_classes == 2 and target.positive is not None:
        chances, happened = outputs[:, target.positive], true == target.positive
        about = f"class {short_names(names)[target.positive]}"
    else:
        chances, happened, about = outputs.max(1), outputs.argmax(1) == true, "the likeliest class"
    some = len(shown) < n_classes
    panels = [
        _confusion(confusion(true, said, shown, n_classes), names + ["(others)"] * some),
        _precision_and_recall(counts, shown, names),
        _calibration(chances, happened, f"probability of {about}"),
    ]
    note = f"{len(true):,} {'tokens' if target.kind == 'tokens' else 'rows'}. {_READING}"
    note += f" Of {n_classes:,} classes, all but the {len(shown)} with most errors are pooled." * some
    return Plot(_TITLE, note, panels)


def _labels(target: Target, tested: Tested, names: list[str]) -> Plot:
    true, outputs = (each.reshape(len(each), -1) for each in (tested.y.astype(int), tested.outputs))
    said = target.decide(outputs, tested.threshold)
    counts = Counts((true * said).sum(0), said.sum(0), true.sum(0))
    shown = counts.worst()
    panels = [
        _confusion(confusion(true.ravel(), said.ravel(), np.arange(2), 2), ["absent", "present"]),
        _precision_and_recall(counts, shown, [names[label] for label in shown]),
        _calibration(outputs.ravel(), true.ravel(), "probability of a label"),
    ]
    note = f"{len(true):,} rows. Confusion and calibration pool all labels. {_READING}"
    some = f" Of {target.n_outputs:,} labels, the {len(shown)} with most errors are named."
    return Plot(_TITLE, note + some * (len(shown) < target.n_outputs), panels)


def _confusion(matrix: np.ndarray, names: list[str]) -> Json:
    cells = {
        "type": "heatmap",
        "z": (matrix / np.maximum(1, matrix.sum(1, keepdims=True))).round(3).tolist(),
        "text": [[str(count or "") for count in row] for row in matrix.tolist()],
        "texttemplate": "%{text}",
        "hovertext": [[f"{as_text(true)}, predicted as {as_text(said)}" for said in names] for true in names],
        "hovertemplate": "%{z:.0%} of %{hovertext}<extra></extra>",
    }
    cells |= {"colorscale": [[0, "#f4f7fa"], [1, BLUE]], "zmin": 0, "zmax": 1, "showscale": False, "xgap": 1, "ygap": 1}
    axis = named_axis(short_names(names)) | {"showgrid": False, "ticks": ""}
    more = {
        "xaxis": axis | {"tickangle": -90 * (len(names) > 2 and max(map(len, names)) > 2)},
        "yaxis": axis | {"autorange": "reversed"},
        "height": _height(names),
    }
    return panel("Confusion (counts)", "predicted", "true", [cells], **more)


def _precision_and_recall(counts: Counts, shown: np.ndarray, names: list[str]) -> Json:
    places = range(len(shown))
    with np.errstate(invalid="ignore"):
        precision, recall = (counts.right / counts.said)[shown], (counts.right / counts.true)[shown]
    traces = [
        points("precision", precision, places, BLUE, size=8),
        points("recall", recall, places, VERMILION, symbol="square-open", size=12, line={"width": 2}),
    ]
    axis = named_axis(short_names(names)) | {"range": [len(names) - 0.5, -0.5]}
    return panel("Precision and recall", "share", "", traces, xaxis=_SHARE_AXIS, yaxis=axis, height=_height(names))


def _calibration(chances: np.ndarray, happened: np.ndarray, label: str) -> Json:
    curve = line("", *reliability(chances, happened), BLUE) | {"mode": "lines+markers"}
    traces = [line("", [0, 1], [0, 1], GREY, dash="dot", width=1), curve]
    return panel("Calibration", label, "share that came true", traces, xaxis=_SHARE_AXIS, yaxis=_SHARE_AXIS, height=280)


def _residuals(tested: Tested, names: list[str]) -> Plot:
    true, said = (each.reshape(len(each), -1) for each in (tested.y, tested.outputs))
    residuals, (n_rows, n_outputs) = true - said, true.shape
    rows = np.linspace(0, n_rows - 1, min(n_rows, _MOST_POINTS), dtype=int)
    label = "residual (target's units)"

    def scatter(title: str, output: int) -> Json:
        x = said[rows, output]
        marks = points("", x, residuals[rows, output], BLUE, size=5, opacity=0.55)
        zero = line("", [x.min(), x.max()], [0, 0], GREY, dash="dot", width=1)
        return panel(title, "predicted (target's units)", label, [zero, marks], height=280)

    note = f"{n_rows:,} rows. A residual is the true value minus the prediction: a trend or a funnel "
    note += "among them is something that the model has missed."
    note += f" An even sample of {len(rows)} rows is drawn as points." * (len(rows) < n_rows)
    if n_outputs > 1:
        worst = np.sort(np.argsort(-(residuals**2).mean(0), kind="stable")[:_MOST_OUTPUTS])
        note += f" Of {n_outputs:,} outputs, the {len(worst)} with most error are shown." * (len(worst) < n_outputs)
        return Plot(_TITLE, note, [scatter(names[output], output) for output in worst])
    counts, edges = np.histogram(residuals, int(np.clip(np.sqrt(n_rows), 5, 40)))
    bars = {"type": "bar", "x": compact((edges[1:] + edges[:-1]) / 2), "y": counts.tolist()}
    bars |= {"marker": {"color": BLUE}, "name": "", "showlegend": False}
    return Plot(_TITLE, note, [scatter("Residuals", 0), panel("Their spread", label, "rows", [bars], height=280)])


def short_names(names: list[str]) -> list[str]:
    """Long names are cut in the middle. Those that would then look alike show the place where they differ."""
    half = _LONGEST_LABEL // 2
    ends = [name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[-half:]}" for name in names]
    short = []
    for name, label in zip(names, ends, strict=True):
        alike = [other for other, its in zip(names, ends, strict=True) if its == label and other != name]
        same = max((len(os.path.commonprefix([name, other])) for other in alike), default=0)  # noqa: RUF071
        start = len(re.sub(r"[^\W_]{0,6}$", "", name[:same]))  # back to where that word begins
        short.append(f"{name[:3]}…{name[start : start + 10]}…" if alike else label)
    return [f"{label} ({place + 1})" if short.count(label) > 1 else label for place, label in enumerate(short)]


def _height(names: list[str]) -> int:
    return 280 if len(names) <= 6 else 420
