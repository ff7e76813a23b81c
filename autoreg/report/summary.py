"""A result in words and tables, which the terminal, the report, notebooks and the dashboard all show."""

import math

from autoreg.core.estimate import figure
from autoreg.finalize.scoring import Scores
from autoreg.finalize.tuned import Tuned
from autoreg.report.advice import findings_to_show, goal_verdict, next_step, trade_verdict, verdict
from autoreg.report.document import Block, Document, Section, Table, show

_EXPECTED = ("width", "depth", "weight_decay")
"""Parameters whose absence from a search would surprise."""


def summarize(result: Tuned, *, timed: bool = False) -> Document:
    """With `timed` it gives the seconds taken, which would make a stored summary differ on every call."""
    record = result.record
    left_out = [f"{name} was not searched: {why}." for name, why in record.left_out.items() if name in _EXPECTED]
    notes = [*record.notes, *left_out]
    sections = [
        Section("Scores", _scores(result)),
        Section("The decision", _decision(result.scores, refitted=record.refitted)),
        Section("What changed", _changes(result)),
        Section("What to do next", [next_step(result)]),
        Section("Findings", findings_to_show(result)),
        Section("Notes", [notes] if notes else []),
    ]
    return Document(f"{record.model}: {record.task}", _lead(result, timed), sections)


def _lead(result: Tuned, timed: bool) -> list[str]:
    record, comparison = result.record, result.comparison
    trials = f"{record.n_trials} trial{'s' * (record.n_trials != 1)}" + f" in {result.seconds:.3g} s" * timed
    lines = [verdict(result), f"{record.task.capitalize()}; {trials}; {record.split}."]
    lines += filter(None, [trade_verdict(result), goal_verdict(result)])
    if comparison:
        lines.append(
            f"It is {'' if comparison.improved else 'not '}an improvement on the incumbent: {comparison.reason}."
        )
    return lines


def _scores(result: Tuned) -> list[Block]:
    scores, record = result.scores, result.record
    better = f"{'Higher' if scores.greater_is_better else 'Lower'} {scores.metric} is better"
    if record.score_basis:
        logged = [[name, tuned, untuned] for name, (untuned, tuned) in record.logged.items()]
        table = Table(
            ["", "Tuned", "Baseline (untuned)"], [[scores.metric, scores.score.value, scores.baseline.value], *logged]
        )
        return [table, f"{record.score_basis} {better}."]
    models = [
        ("Tuned", scores.score, scores.companion_score),
        ("Returned (refitted)", scores.returned, None),
        ("Baseline (untuned)", scores.baseline, scores.companion_baseline),
        ("Gain", scores.gain, None),
        ("Naive (the last known value)", scores.naive, None),
        ("The best constant decision" if scores.decision else "A guess that ignores the inputs", scores.guess, None),
    ]
    columns = ["", scores.metric, *([scores.companion] if scores.companion else [])]
    rows = [[name, score, beside or ""][: len(columns)] for name, score, beside in models if score is not None]
    about = (
        f"On {scores.rows:,} test rows that played no part in tuning, with 95% intervals. "
        f"{better}, and a positive gain favours the tuned model."
    )
    return [Table(columns, rows), about, *_gain_sources(scores)]


def _gain_sources(scores: Scores) -> list[Block]:
    if len(scores.gain_sources) < 2:
        return []
    steps = "; ".join(f"{name} {figure(gain.value, 3)}" for name, gain in scores.gain_sources.items())
    is_unmeasured = scores.returned is None and any(math.isnan(gain.value) for gain in scores.gain_sources.values())
    return [f"The gain from each step: {steps}." + " To measure the refit, pass test= rows." * is_unmeasured]


def _decision(scores: Scores, *, refitted: bool) -> list[Block]:
    if (decision := scores.decision) is None:
        return []
    threshold = "likeliest class" if decision.threshold is None else decision.threshold
    rows = [
        [name, threshold, f"{each.precision:.3g}", f"{each.recall:.3g}", f"{each.flagged:.1%}"]
        for name, each in (("Tuned", decision), ("Returned (refitted)", scores.returned_decision))
        if each
    ]
    constant = ["Flag no row", "", "", "0", "0%"]
    if decision.constant_flags_all:
        constant = ["Flag every row", "", figure(decision.positives, 3), "1", "100%"]
    about = f"A row is flagged as {decision.positive!r}. The last line is the best decision that ignores the inputs."
    if refitted and not scores.returned_decision:
        about += " The first is from before the refit, which keeps the threshold."
    return [Table(["", "threshold", "precision", "recall", "share flagged"], [*rows, constant]), about]


def _changes(result: Tuned) -> list[Block]:
    record, threshold = result.record, result.threshold
    rows = [
        [name, f"{show(record.own_params[name])} -> {show(record.best_params[name])}", how]
        for name, how in record.changes.items()
    ]
    blocks: list[Block] = [Table(["Setting", "Change", "In your code"], rows) if rows else "No setting changed."]
    also = list(record.techniques)
    if threshold is not None and not result.scores.decision:
        also.append(f"the positive class is predicted from probability {threshold:.3g}")
    blocks += [f"Also: {'; '.join(also)}."] * bool(also)
    return blocks + ["A script that trains this way without autoreg comes from result.recipe()."] * bool(record.recipe)
