"""A result in words and tables: the part of the report that notebooks and the dashboard's note share."""

from typing import TYPE_CHECKING

from autoreg.report.document import Block, Document, Section, Table
from autoreg.report.terminal import goal_is_met, recipe, show, verdict
from autoreg.scoring import Scores

if TYPE_CHECKING:
    from autoreg.result import Result


def summarize(result: "Result") -> Document:
    sections = [
        Section("Scores", _scores(result.scores)),
        Section("What changed", _changes(result)),
        Section("Findings, and what to do", result.findings),
        Section("Notes", [list(result.record.notes)] if result.record.notes else []),
    ]
    return Document(f"{result.record.model}: {result.record.task}", _lead(result), sections)


def _lead(result: "Result") -> list[str]:
    record, scores, comparison = result.record, result.scores, result.comparison
    lines = [verdict(scores)]
    if record.tuned == record.untuned:
        why = "No other settings were tried" if record.n_trials == 1 else "No trial beat your own settings"
        lines.append(f"{why}, so the tuned and the untuned model are the same.")
    if record.goal is not None:
        met = goal_is_met(record, scores)
        lines.append(
            f"The goal of {record.goal:g} is {'met' if met else 'not met'}: it scores {show(scores.score.value)}."
        )
    if comparison:
        lines.append(
            f"It is {'' if comparison.improved else 'not '}an improvement on the incumbent: {comparison.reason}."
        )
    if urgent := next((finding for finding in result.findings if finding.actions), None):
        lines.append(f"What to do next: {urgent.actions[0].text}")
    elif not result.findings:
        lines.append("There are no findings to act on.")
    return lines


def _scores(scores: Scores) -> list[Block]:
    models = [
        ("Tuned", scores.score, scores.companion_score),
        ("Untuned (your settings)", scores.baseline, scores.companion_baseline),
        ("Gain", scores.gain, None),
        ("Repeating the last known value", scores.naive, None),
        ("A guess that ignores the inputs", scores.guess, None),
    ]
    columns = ["", scores.metric, *([scores.companion] if scores.companion else [])]
    rows = [[name, score, beside or ""][: len(columns)] for name, score, beside in models if score is not None]
    about = (
        f"On {scores.rows:,} test rows that chose nothing, with 95% intervals. "
        f"{'Higher' if scores.greater_is_better else 'Lower'} {scores.metric} is better, and a positive gain favours "
        "the tuned model."
    )
    return [Table(columns, rows), about]


def _changes(result: "Result") -> list[Block]:
    record = result.record
    rows = [
        [name, f"{show(record.own_params[name])} → {show(record.best_params[name])}", how]
        for name, how in record.changes.items()
    ]
    blocks: list[Block] = [Table(["Setting", "Change", "In your code"], rows) if rows else "Your own settings won."]
    also = recipe(record, result.threshold)
    return blocks + [f"Also: {'; '.join(also)}."] * bool(also)
