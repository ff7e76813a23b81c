"""A result in words and tables, which the terminal, the report, notebooks and the dashboard all show."""

from autoreg.core.estimate import figure
from autoreg.finalize.scoring import Scores
from autoreg.finalize.tuned import Tuned
from autoreg.report.document import Block, Document, Section, Table, show

_EXPECTED = ("width", "depth", "weight_decay")
"""Parameters whose absence from a search would surprise."""


def summarize(result: Tuned, *, timed: bool = False) -> Document:
    """With `timed` it gives the seconds taken, which would make a stored summary differ on every call."""
    record = result.record
    left_out = [f"{name} was not searched: {why}." for name, why in record.left_out.items() if name in _EXPECTED]
    notes = [*record.notes, *left_out]
    sections = [
        Section("Scores", _scores(result.scores)),
        Section("What changed", _changes(result)),
        Section("What to do next", result.findings),
        Section("Notes", [notes] if notes else []),
    ]
    return Document(f"{record.model}: {record.task}", _lead(result, timed), sections)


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


def _lead(result: Tuned, timed: bool) -> list[str]:
    record, scores, comparison = result.record, result.scores, result.comparison
    trials = f"{record.n_trials} trial{'s' * (record.n_trials != 1)}" + f" in {result.seconds:.3g} s" * timed
    lines = [verdict(scores), f"{record.task.capitalize()}; {trials}; {record.split}."]
    if record.tuned == record.untuned:
        why = "No other settings were tried" if record.n_trials == 1 else "No trial beat your own settings"
        lines.append(f"{why}, so the tuned model is the baseline.")
    if record.goal is not None:
        met = (scores.score.value - record.goal) * (1 if scores.greater_is_better else -1) >= 0
        lines.append(f"The goal of {record.goal:g} is {'met' if met else 'not met: see result.data_needs()'}.")
    if comparison:
        lines.append(
            f"It is {'' if comparison.improved else 'not '}an improvement on the incumbent: {comparison.reason}."
        )
    return lines


def _scores(scores: Scores) -> list[Block]:
    models = [
        ("Tuned", scores.score, scores.companion_score),
        ("Baseline (your settings)", scores.baseline, scores.companion_baseline),
        ("Gain", scores.gain, None),
        ("Naive (the last known value)", scores.naive, None),
        ("A guess that ignores the inputs", scores.guess, None),
    ]
    columns = ["", scores.metric, *([scores.companion] if scores.companion else [])]
    rows = [[name, score, beside or ""][: len(columns)] for name, score, beside in models if score is not None]
    about = (
        f"On {scores.rows:,} test rows that played no part in tuning, with 95% intervals. "
        f"{'Higher' if scores.greater_is_better else 'Lower'} {scores.metric} is better, and a positive gain favours "
        "the tuned model."
    )
    return [Table(columns, rows), about]


def _changes(result: Tuned) -> list[Block]:
    record, threshold = result.record, result.threshold
    rows = [
        [name, f"{show(record.own_params[name])} -> {show(record.best_params[name])}", how]
        for name, how in record.changes.items()
    ]
    blocks: list[Block] = [Table(["Setting", "Change", "In your code"], rows) if rows else "Your own settings won."]
    cut = [] if threshold is None else [f"the positive class is predicted from probability {threshold:.3g}"]
    also = [*record.techniques, *cut]
    return blocks + [f"Also: {'; '.join(also)}."] * bool(also)
