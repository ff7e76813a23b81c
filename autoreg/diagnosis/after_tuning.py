"""What tuning could not cure, from the trials that it has run already. It trains nothing, and has milliseconds."""

import math
import time
import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Any

from autoreg.diagnosis.evidence import Evidence
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.fit_rules import GainsOverGuess
from autoreg.diagnosis.registry import Checked, all_rules, apply_rules
from autoreg.diagnosis.search_rules import Edge
from autoreg.finalize.record import Record
from autoreg.finalize.scoring import Scores
from autoreg.search.candidate import Candidate
from autoreg.search.loop import Search
from autoreg.search.space import Axis
from autoreg.training.context import Context

_SAMPLE_ROWS = 400
_DEFAULT_EDGES = ("weight_decay", "width", "lr", "C", "alpha", "dropout_linear")


def explain(context: Context, search: Search, scores: Scores, record: Record, *, deadline: float) -> Findings:
    """`deadline` counts only under a timeout: without one, the same call must give the same findings."""
    evidence = SearchEvidence(context, search, scores, record, deadline if context.options.timeout else math.inf)
    checked: list[Checked] = []
    for rule in all_rules():
        try:
            checked += apply_rules(evidence, [rule])
        except Exception as error:  # the checks run the user's code in new ways, and must not cost them a tuned model
            warnings.warn(f"Some checks of the tuned model failed: {type(error).__name__}: {error}", stacklevel=2)
    return Findings.of(checked)


class SearchEvidence(Evidence):
    """About the winner of a search."""

    def __init__(self, context: Context, search: Search, scores: Scores, record: Record, deadline: float) -> None:
        winner = next(each for each in search.finalists if each.number == record.winner)
        affordable = (deadline - time.monotonic()) / max(3 * context.learner.traits.seconds_per_row, 1e-12)
        runs = [each for each in winner.runs if each.outputs is not None]
        super().__init__(context, runs, context.evaluator.loss, min(_SAMPLE_ROWS, affordable), deadline)
        self.scores, self.edges = scores, list(_edges(context, search, winner, gained=scores.gain.value > 0))
        goal, score = context.options.goal, scores.score
        self.short_of_goal = goal is not None and (score.high < goal if scores.greater_is_better else score.low > goal)

    @property
    def over_guess(self) -> GainsOverGuess | None:
        if not self.runs or self.target.kind == "custom":
            return None
        (rows, outputs), run, evaluator = self.validated, self.runs[0], self.context.evaluator
        guess = evaluator.score(self.loss, rows, self.context.guess(rows))
        # A model that had no time to learn says nothing about the data.
        rushed = run.cut or (self.curves and not run.stop and run.epochs <= run.best_epoch < 10)
        if rushed or not 0 < 0.95 * guess < evaluator.score(self.loss, rows, outputs) or self.beats_chance():
            return None
        if evaluator.objective.scorer and self.gain_over_guess(rows, outputs, evaluator.objective).low > 0:
            return None
        gain = self.gain_over_guess(rows, outputs, self.loss)
        is_conclusive = len(rows) >= 100 and gain.high < 0.04 * guess
        return GainsOverGuess([gain], guess, len(rows), "not even the best trial", is_conclusive)


def _edges(context: Context, search: Search, winner: Candidate, *, gained: bool) -> Iterator[Edge]:
    if winner.is_baseline or search.study.count < 4:
        return
    leaders = [each for each in search.finalists[:3] if not each.is_baseline]
    for name, axis in search.study.space.axes.items():
        if not axis.given and (name.rpartition("__")[2] not in _DEFAULT_EDGES or len(leaders) < 3 or not gained):
            continue
        parameter = context.learner.tunables.parameters.get(name)
        # Of the many default ranges, some would end near the winner by chance, so all the leaders must agree.
        edges = {_edge(axis, each.params.get(name)) for each in ([winner] if axis.given else leaders)}
        if parameter is None or len(edges) > 1 or (edge := edges.pop()) is None:
            continue
        if edge[1] not in (0, *(parameter.bounds or ())) and (axis.given or edge[1] != parameter.own):
            yield Edge(name, winner.params[name], *edge)


def _edge(axis: Axis, value: object) -> tuple[str, float] | None:
    """The end of a range of numbers that a value lies at."""
    values: Any = axis.ladder or (axis.distribution.low, axis.distribution.high)
    if not all(isinstance(one, Real) and not isinstance(one, bool) for one in (*values, value)):
        return None
    low, high, place = min(values), max(values), axis.place(value) or 0.0
    at_low, at_high = (value == low, value == high) if axis.ladder else (place <= 0.15, place >= 0.85)
    if len(set(values)) < (3 if axis.ladder else 2):
        return None
    return ("lower", low) if at_low else ("upper", high) if at_high else None
