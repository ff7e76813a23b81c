"""How the untuned and the tuned model trained, and where each patience would have stopped."""

import math
from collections.abc import Sequence

from autoreg.finalize.record import Curves, Record
from autoreg.report.look import BLUE, GREY, INK, ORANGE, Json
from autoreg.report.plot import Plot, line, named_axis, padded, panel, points, whole_ticks, with_unit

_STOPS = {"plateau": "patience ran out", "done": "finished", "diverged": "diverged", "failed": "failed"}
_LOG_FROM_RATIO = 30
_DIVERGED_RATIO = 100
"""To the lowest loss that a run starts at."""


def step_name(record: Record) -> str:
    return "log" if record.score_basis else "epoch" if record.has_epochs else "stage"


def curves(record: Record) -> Plot:
    step, both = step_name(record), (record.untuned, record.tuned)
    title, runs = "Training and validation loss", (("Untuned", record.untuned, ORANGE), ("Tuned", record.tuned, BLUE))
    longest = max(len(each.val_loss) for each in both)
    axes = {"xaxis": {"range": [0.5, 1.03 * longest + 0.5]} | whole_ticks(longest), "yaxis": loss_axis(both)}
    panels, endings = [], ""
    for name, each, color in runs:
        heading = f"{name}: {_ending(each, step)}"
        if any(map(math.isfinite, each.val_loss)):
            panels.append(panel(heading, step, with_unit(record.loss), _traces(each, color, step), **axes))
        else:
            endings += f"{heading}, so there is no curve to draw. "
    if not panels:
        return Plot(title, endings.strip())
    if record.score_basis:
        return Plot("What your code logged", f"{endings}Validation is {record.loss}.", panels)
    note = f"{endings}Lower is better. Validation loss that rises while training loss falls means overfitting. "
    note += (
        "Training loss is measured with dropout and noise switched on, so it can be the higher of the two."
        if record.has_epochs
        else "Each stage fits the model on more of the rows, or for more iterations."
    )
    return Plot(title, note, panels)


def patience(record: Record) -> Plot:
    title = "What each patience would have done"
    if not record.stopping:
        return Plot(title, "Patience does not apply, since this model does not train in epochs.")
    stops, chosen = record.stopping, record.best_params.get("patience")
    names, scores = [str(each.patience) for each in stops], [each.value for each in stops]

    def one(heading: str, label: str, values: Sequence[float], yaxis: Json) -> Json:
        traces = [line("", range(len(stops)), values, GREY, width=1) | {"hoverinfo": "skip"}]
        for name, symbol, reached in (("stops", "circle", True), ("curve ended first", "circle-open", False)):
            if places := [place for place, each in enumerate(stops) if each.reached == reached]:
                traces.append(points(name, places, [values[at] for at in places], GREY, symbol=symbol, size=9))
        if str(chosen) in names:
            at = names.index(str(chosen))
            traces.append(points("chosen", [at], [values[at]], BLUE, symbol="diamond-open", size=17, line={"width": 2}))
        return panel(
            heading, f"patience ({step_name(record)}s)", label, traces, xaxis=named_axis(names), yaxis=yaxis, height=270
        )

    when = one("When it stops", step_name(record), [each.epoch for each in stops], {"rangemode": "tozero"})
    best = one("Best validation score by then", with_unit(record.objective), scores, {"range": padded(scores, 0.12)})
    return Plot(title, "Replayed on the chosen trial's validation curve, as far as it reaches.", [when, best])


def _ending(run: Curves, step: str) -> str:
    if not run.val_loss:
        return "failed" if run.stop else "had no time to train"
    if run.stop in ("diverged", "failed"):
        return f"{run.stop} at {step} {len(run.val_loss)}"
    if len(run.val_loss) == 1:
        return f"one {step}"
    return f"best at {step} {run.best_epoch} of {len(run.val_loss)}"


def _traces(run: Curves, color: str, step: str) -> list[Json]:
    steps = range(1, len(run.val_loss) + 1)
    traces = [line("validation", steps, run.val_loss, color)]
    if any(map(math.isfinite, run.train_loss)):
        traces.insert(0, line("training", steps, run.train_loss, GREY, dash="dot"))
    if len(steps) == 1 and run.best_epoch:
        return traces  # the marks would hide its one point
    if run.best_epoch:
        best = run.val_loss[run.best_epoch - 1]
        traces.append(points(f"best {step}", [run.best_epoch], [best], INK, symbol="circle-open", size=13))
    if finite := [at for at in steps if math.isfinite(run.val_loss[at - 1])]:
        why = _STOPS.get(run.stop or "", f"ran out of {step}s or of time")
        stop = points("stop", finite[-1:], [run.val_loss[finite[-1] - 1]], INK, symbol="square", size=7)
        traces.append(stop | {"hovertext": why})
    return traces


def loss_axis(runs: Sequence[Curves]) -> Json:
    """One scale for several runs, which a diverged one may leave. It is logarithmic where a linear one would flatten
    the end of training."""
    finite = [[loss for loss in run.val_loss if math.isfinite(loss)] for run in runs]
    limit = _DIVERGED_RATIO * min((max(abs(each[0]), abs(min(each))) for each in finite if each), default=0) or math.inf
    validation = [loss for each in finite for loss in each if loss <= limit] or [0.0]
    losses = validation + [loss for run in runs for loss in run.train_loss if math.isfinite(loss) and loss <= limit]
    if min(losses) > 0 and max(losses) > _LOG_FROM_RATIO * min(validation):
        # With no format, plotly labels 0.2 and 0.5 as "2" and "5".
        return {"type": "log", "tickformat": "~g", "range": padded([math.log10(loss) for loss in losses])}
    return {"range": padded(losses)}
