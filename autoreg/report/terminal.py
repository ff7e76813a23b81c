"""A result in one screen of text."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autoreg.diagnosis.finding import Finding
from autoreg.estimate import figure
from autoreg.report.document import describe_action

if TYPE_CHECKING:  # findings print through here too, and need no Optuna
    from autoreg.incumbent import Comparison
    from autoreg.record import Record
    from autoreg.scoring import Scores

_NARROWEST, _WIDEST = 60, 110
_FINDINGS_SHOWN = 3


def width() -> int:
    return min(_WIDEST, max(_NARROWEST, shutil.get_terminal_size((_WIDEST, 0)).columns))


def show(value: Any) -> str:
    return figure(value) if isinstance(value, float) else str(value)


def verdict(scores: Scores) -> str:
    """Whether the gain is real, in one sentence."""
    gain, baseline = scores.gain, scores.baseline.value
    if scores.doubt:
        return f"No gain is claimed: {scores.doubt}."
    if gain.low > 0:
        share = "" if scores.greater_is_better or baseline <= 0 else f" ({gain.value / baseline:.0%})"
        return f"The gain is real: {scores.metric} is better by {figure(gain.value, 3)}{share} than with your settings."
    if gain.low == gain.high == 0:
        return "No gain: your own settings did as well as any that were tried."
    if gain.high < 0:
        loss = figure(-gain.value, 3)
        return f"The tuned model scored worse than your settings, by {loss}: keep yours, or search longer."
    return "The gain is within noise: the tuned model is not clearly better than your settings."


def goal_is_met(record: Record, scores: Scores) -> bool:
    return record.goal is not None and (scores.score.value - record.goal) * (1 if scores.greater_is_better else -1) >= 0


def recipe(record: Record, threshold: float | None) -> list[str]:
    """What the returned model owes to autoreg besides its settings."""
    cut = [] if threshold is None else [f"the positive class is predicted from probability {threshold:.3g}"]
    return [*record.recipe, *cut]


def describe_result(
    record: Record,
    scores: Scores,
    findings: Sequence[Finding],
    *,
    seconds: float,
    threshold: float | None,
    comparison: Comparison | None,
) -> str:
    trials = f"{record.n_trials} trial{'s' * (record.n_trials != 1)}"
    done = f"{record.task.capitalize()}; {trials} in {seconds:.3g} s; {record.split}."
    lines = [*_wrapped(verdict(scores), 0), *_wrapped(done, 0), ""]
    better = "higher" if scores.greater_is_better else "lower"
    lines.append(f"{scores.metric} on the test rows, with 95% intervals ({better} is better)")
    for name, estimate, beside in (
        ("tuned", scores.score, scores.companion_score),
        ("baseline", scores.baseline, scores.companion_baseline),
        ("naive", scores.naive, None),
        ("gain", scores.gain, None),
    ):
        if estimate is not None:
            extra = (
                f"{scores.companion} {figure(beside.value, 3)}"
                if beside
                else "repeating the last known value" * (name == "naive")
            )
            lines += _wrapped(f"{name:9}{estimate!s:36}{extra}")
    if record.goal is not None:
        met = goal_is_met(record, scores)
        lines.append(f"  goal     {record.goal:g} is {'met' if met else 'not met: see result.data_needs()'}")
    if comparison:
        lines += _wrapped(
            f"It is {'' if comparison.improved else 'not '}an improvement on the incumbent: {comparison.reason}."
        )
    lines += ["", "What changed" if record.changes else "Your own settings won."]
    for name, how in record.changes.items():
        change = f"{show(record.own_params[name])} -> {show(record.best_params[name])}"
        lines += _wrapped(f"{name:18} {change:17} {how}")
    lines += _wrapped(f"Also: {'; '.join(also)}.") if (also := recipe(record, threshold)) else []
    if findings:
        lines += ["", "What to do next", *describe_findings(findings[:_FINDINGS_SHOWN], actions=1)]
        lines += [f"  ...and {len(findings) - _FINDINGS_SHOWN} more in result.findings"] * (
            len(findings) > _FINDINGS_SHOWN
        )
    surprising = {name: why for name, why in record.left_out.items() if name in ("width", "depth", "weight_decay")}
    notes = [*record.notes, *(f"{name} was not searched: {why}." for name, why in surprising.items())]
    lines += ["", "Notes", *(line for note in notes for line in _wrapped(note))] if notes else []
    return "\n".join(lines)


def describe_findings(findings: Sequence[Finding], *, actions: int | None = None) -> list[str]:
    lines = []
    for finding in findings:
        lines += _wrapped(f"{finding.severity}: {finding.code}. {finding.evidence}")
        for action in finding.actions[:actions]:
            lines += _wrapped(f"-> {describe_action(action)}", indent=4)
    return lines


def _wrapped(text: str, indent: int = 2) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(printable, width(), initial_indent=" " * indent, subsequent_indent=" " * (indent + 2))
