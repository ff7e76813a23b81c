"""The course of a search: every trial's curve, and the scores in the order that they came."""

import math
from collections.abc import Sequence

import numpy as np

from autoreg.finalize.record import Record
from autoreg.report.look import INK
from autoreg.report.plot import Plot, line, panel, points, whole_ticks, with_unit
from autoreg.report.plots.outcomes import KIND_COLORS, MARKERS, TrialOutcome, TrialOutcomes, numbered
from autoreg.report.plots.training import step_name

_Point = tuple[float, float]
_MOST_POINTS = 60_000
"""Over all curves. Beyond it each curve is thinned, so that the page stays small and quick."""


def trials(record: Record, outcomes: TrialOutcomes) -> Plot:
    title, step, sign = "Every trial's curve", step_name(record), outcomes.sign
    drawn = [each for each in outcomes.scored if any(map(math.isfinite, each.curve))]
    if not drawn:
        return Plot(title, "No trial has a curve.")
    traces, shown = [], []
    for name, group in by_kind(drawn, record.winner).items():
        joined, ends = joined_curves(group, most=max(2, _MOST_POINTS // len(drawn)))
        many = name in ("pruned", "completed")
        curves = line(
            "", [at for at, _ in joined], [value for _, value in joined], KIND_COLORS[name], width=1 if many else 2.5
        )
        opacity = max(0.12, min(0.6, 3 / math.sqrt(len(group)))) if many else 1
        last = points(name, [at for at, _ in ends], [value for _, value in ends], KIND_COLORS[name], **MARKERS[name])
        traces += [curves | {"opacity": opacity, "legendgroup": name}, numbered(last, group) | {"legendgroup": name}]
        # Where most curves end, and are after a few epochs, so that the descent shows and does not fill the plot.
        early = [each.curve[len(each.curve) // 5] for each in group]
        shown += [_typical(values, sign) for values in ([value for _, value in ends], early)]
    window = outcomes.window([value for value in shown if math.isfinite(value)])
    axes = {"xaxis": whole_ticks(max(len(each.curve) for each in drawn)), "yaxis": {"range": window}}
    note = f"Validation score. {outcomes.direction}"
    note += " A cross marks where a trial was pruned: stopped as unpromising." * any(each.pruned for each in drawn)
    return Plot(title, note + outcomes.left_out(window), [panel("", step, with_unit(record.objective), traces, **axes)])


def history(record: Record, outcomes: TrialOutcomes) -> Plot:
    title, scored, sign = "The search, trial by trial", outcomes.scored, outcomes.sign
    if not scored:
        return Plot(title, "No trial has a score.")
    best = sign * np.minimum.accumulate([sign * each.score for each in scored])
    traces = [line("best so far", [each.trial.number for each in scored], best, INK, width=1.5, shape="hv")]
    for name, group in by_kind(scored, record.winner).items():
        numbers, scores = [each.trial.number for each in group], [each.score for each in group]
        traces.append(numbered(points(name, numbers, scores, KIND_COLORS[name], **MARKERS[name]), group))
    chosen = [each.score for each in scored if each.trial.number == record.winner]
    window = outcomes.window(chosen)
    note = f"Each trial's best validation score. {outcomes.direction}"
    if record.trade:
        note += f" The {record.trade.prefer} of those near the best was chosen."
    elif chosen and chosen[0] != best[-1]:
        evidence = "how noisy the scores are" if record.score_basis else "training the finalists again"
        note += f" The lead on these rows can be luck, so the choice also rests on {evidence}."
    axes = {"xaxis": whole_ticks(len(outcomes.every)), "yaxis": {"range": window}}
    panels = [panel("", "trial", with_unit(record.objective), traces, **axes)]
    return Plot(title, note + outcomes.left_out(window), panels)


def by_kind(outcomes: Sequence[TrialOutcome], winner: int) -> dict[str, list[TrialOutcome]]:
    """In the order of drawing, so that the chosen trial lies on top."""
    kinds: dict[str, list[TrialOutcome]] = {name: [] for name in KIND_COLORS}
    for each in outcomes:
        kind = "chosen" if each.trial.number == winner else "pruned" if each.pruned else "completed"
        kinds["untuned" if each.is_baseline else kind].append(each)
    return {name: group for name, group in kinds.items() if group}


def joined_curves(outcomes: Sequence[TrialOutcome], *, most: int) -> tuple[list[_Point], list[_Point]]:
    """Many curves as one line with gaps, which draws far faster than a line each; and where each one ends."""
    joined: list[_Point] = []
    ends: list[_Point] = []
    for each in outcomes:
        finite = [(step, value) for step, value in enumerate(each.curve, 1) if math.isfinite(value)]
        joined += [*finite[: -1 : math.ceil(len(finite) / most)], finite[-1], (math.nan, math.nan)]
        ends.append(finite[-1])
    return joined, ends


def _typical(scores: Sequence[float], sign: int) -> float:
    """The score that three quarters of these are at least as good as."""
    return sign * float(np.sort(sign * np.array(scores))[3 * (len(scores) - 1) // 4])
