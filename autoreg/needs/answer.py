"""`DataNeeds`: a measured learning curve, and what it says about gathering more rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.core.options import check_number
from autoreg.needs.extrapolation import LEVEL, LearningCurve, RowsNeeded, Verdict, extrapolate
from autoreg.report.display import Displayable
from autoreg.report.document import Document, Section, Table
from autoreg.report.look import BLUE, GREEN, GREY, ORANGE
from autoreg.report.plot import Plot, band, line, padded, points, upright
from autoreg.report.terminal import wrapped

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Advice = Literal["done", "fit_first", "gather", "regularize", "unknown"]
MULTIPLES = (2, 4, 10)
_NEARLY_ALL = 0.75
_LEVELLED = 0.9
"""The training error is level if the larger subsets keep this share of that of the subsets below them."""
_NEXT_STEPS = {
    "done": "Use the rows that you have.",
    "fit_first": "Try another learning-rate schedule or optimiser first, then a larger model, and then suspect noisy "
    "labels or unrepresentative data.",
    "regularize": "Regularise or shrink the model, or give it better inputs, before you gather rows.",
    "unknown": "Do not budget for rows on this curve: add some, or improve the model, and measure it again.",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class DataNeeds(Displayable):
    """How the score depends on the rows. Print it for the answer.

    The fields are plain JSON values, and all else follows from them. Except in `sizes` and `trained`, a number of
    rows is what you would supply in all, of which a share is held out.
    """

    metric: str
    greater_is_better: bool
    lowest: float | None
    highest: float | None
    """The metric's range, where it has one."""
    goal: float | None
    supplied: int
    """Today's rows, without any given as `val=` or `test=`."""
    trained: int
    """How many of those train."""
    most_held_out: int
    """However many rows are supplied."""
    sizes: list[int]
    """The rows that each run trained on."""
    scores: list[float]
    """Each run's score on rows that it did not train on."""
    scores_at_max_epochs: list[float] | None = None
    """For a network, whose small subsets may train for longer than `max_epochs` passes: the scores had they not. The
    forecast follows these, since at a fixed number of epochs more rows also bring more steps."""
    train_scores: list[float]
    could_fit_more: bool
    """Whether early stopping broke off a training loss that was still falling, so that `train_scores` understate."""
    chance: float | None
    """The score of predicting the class shares, or the mean."""
    standard_error: float
    """The sampling error of the scored rows, which the runs share."""
    notes: list[str]
    seconds: float

    def for_goal(self, goal: float | None) -> "DataNeeds":
        """The answer for another goal, from the same curve."""
        check_number("goal", goal, least=-math.inf)
        low, high = self._range
        if goal is not None and not low <= goal <= high:
            raise InputError(
                f"goal={goal} is outside the range of {self.metric}, {low:g} to {high:g}. "
                "Give it in the metric's own units, such as 0.95 for 95%."
            )
        return replace(self, goal=None if goal is None else float(goal))

    def score_at(self, n: float) -> Estimate:
        """The score, with an 80% interval, were `n` rows supplied in all."""
        check_number("n", n, least=1)
        if self._curve is None:
            raise InputError(f"No run gave a score, so there is no curve to read. {' '.join(self.notes)}")
        error = self._curve.predict(max(1, n * self.trained / self.supplied, n - self.most_held_out))
        scores = self._perfect + self._sign * np.array([error.value, error.low, error.high])
        value, *ends = scores.clip(*self._range).tolist()
        return Estimate(value, min(ends), max(ends), LEVEL)

    @property
    def verdict(self) -> Verdict | None:
        """Whether the goal is "reachable" (the forecast gets there), "unlikely" or "unknown". None without a goal."""
        return self._needed.verdict if self._needed else None

    @property
    def probability(self) -> float | None:
        """The chance of meeting the goal with a hundred times the rows. Read `rows` together with it."""
        return self._needed.probability if self._needed else None

    @property
    def rows(self) -> Estimate | None:
        """For a reachable goal, the rows in all at which the forecast crosses it."""
        sizes = self._needed.rows if self._needed else None
        return sizes and _mapped(sizes, lambda size: round(self._supplied_for(size)))

    @property
    def additional(self) -> Estimate | None:
        """`rows` less today's, and at least 0."""
        return self.rows and _mapped(self.rows, lambda n: max(0, n - self.supplied))

    @property
    def multiple(self) -> Estimate | None:
        """`rows` over today's."""
        return self.rows and _mapped(self.rows, lambda n: n / self.supplied)

    @property
    def advice(self) -> Advice | None:
        """`next_step` in one word. None without a goal."""
        if self.goal is None or self._curve is None:
            return None if self.goal is None else "unknown"
        if self._is_met:
            return "done"
        earlier, latest = self._training_errors
        levelled = earlier is not None and latest >= _LEVELLED * earlier
        if not self._can_fit and levelled and (self.probability or 0) < 0.5:
            return "fit_first"
        if self.verdict == "unlikely":
            return "regularize" if self._can_fit else "fit_first"
        return "gather" if self.verdict == "reachable" else "unknown"

    @property
    def next_step(self) -> str | None:
        """What to do about the goal, in a sentence. None without a goal."""
        if self.advice == "gather" and self.additional:
            return f"Gather about {_rounded(self.additional.value):,.0f} more rows to reach {self._goal_in_words}."
        return self.advice and _NEXT_STEPS[self.advice]

    def sentences(self) -> list[str]:
        """The answer, most important first."""
        if self._curve is None:
            return ["The data needed is unknown: no run gave a score.", *self.notes]
        today = f"With today's {self.supplied:,} rows, {self.metric} is {self.score_at(self.supplied):.3g}."
        if (largest := max(self.sizes)) < _NEARLY_ALL * self.trained:
            score = self.score_at(supplied := self._supplied_for(largest))
            today = f"With {supplied:,.0f} rows, the most measured, {self.metric} is {score:.3g}."
        ahead = [f"{self.score_at(k * self.supplied):.3g} with {k} times today's rows" for k in MULTIPLES]
        outlook = self._curve.reason or f"Expect {ahead[0]}, {ahead[1]}, and {ahead[2]}."
        said = [today, outlook] if self.goal is None else self._advise(today, outlook)
        if self.metric == "log loss" and self.goal is not None and 0.5 <= self.goal <= 1:  # it reads like an accuracy
            said.insert(1, 'The goal is taken as a log loss. For a goal in accuracy, pass metric="accuracy".')
        return [*said, f"Ranges are {LEVEL:.0%} intervals.", *self.notes]

    def plot(self) -> "Figure":
        """The runs, the forecast with its band, and the goal, on a log axis of rows."""
        return self.learning_curve().figure()

    def learning_curve(self) -> Plot:
        if self._curve is None:
            return Plot("Learning curve", "No learning curve was measured.")
        measured = [self._supplied_for(size) for size in self.sizes]
        reach = float(np.clip(self.multiple.high if self.multiple else 0, MULTIPLES[-1], 100))
        x = np.geomspace(min(measured), reach * self.supplied, 60).tolist()
        forecast = [self.score_at(n) for n in x]
        traces = [
            band(f"{LEVEL:.0%} interval", x, [e.low for e in forecast], [e.high for e in forecast]),
            line("forecast", x, [e.value for e in forecast], BLUE),
            points("unseen rows", measured, self.scores, BLUE),
            points("training rows", measured, self.train_scores, ORANGE),
        ]
        if self.goal is not None:
            traces.append(line("goal", [x[0], x[-1]], [self.goal] * 2, GREEN, dash="dash"))
        if self.scores_at_max_epochs not in (None, self.scores):
            traces.append(
                points("at max_epochs", measured, self.scores_at_max_epochs or [], BLUE, symbol="circle-open")
            )
        if self.advice == "gather" and self.rows and self.goal is not None:
            label = f"about {_rounded(self.rows.value):,.0f} rows"
            mark = points("goal reached", [self.rows.value], [self.goal], GREEN, symbol="diamond", size=13)
            traces.append(mark | {"mode": "markers+text", "text": [label], "textposition": "top left"})
        today = upright(self.supplied, GREY, dash="dot") | {"name": "today", "showlegend": True}
        # At the smallest sizes the interval is wide enough to flatten the part that matters.
        ahead = [
            end for n, each in zip(x, forecast, strict=True) if n >= max(measured) for end in (each.low, each.high)
        ]
        shown = padded([*ahead, *(y for trace in traces[1:] for y in trace["y"] if y is not None)], 0.1)
        log_axis = {"type": "log", "dtick": "D2", "tickformat": ",d"}
        more = {"xaxis": log_axis, "yaxis": {"range": shown}, "shapes": [today], "height": 400}
        return Plot.single("Learning curve", "rows supplied in all", self.metric, traces, **more)

    def document(self) -> Document:
        counts = [k * self.supplied for k in (1, *MULTIPLES)] if self._curve else []
        forecast = Table(["rows in all", self.metric], [(f"{n:,}", self.score_at(n)) for n in counts])
        runs = Table(
            ["rows trained on", f"{self.metric}, unseen rows", f"{self.metric}, training rows"],
            list(zip(self.sizes, self.scores, self.train_scores, strict=True)),
        )
        sections = [Section("Forecast", [self.learning_curve(), forecast]), Section("Runs", [runs])] if counts else []
        return Document("How much data is needed", self.sentences(), sections)

    def __repr__(self) -> str:
        return "\n".join(wrapped(" ".join(self.sentences()), indent=0, hanging=0))

    def _advise(self, today: str, outlook: str) -> list[str]:
        assert self._needed is not None and self.goal is not None and self.next_step is not None
        goal, advice, reason, step = self._goal_in_words, self.advice, self._needed.reason, self.next_step
        if advice == "done":
            now = self.score_at(self.supplied)
            narrow = ["The goal lies within that interval, so the margin is thin."] * (now.low < self.goal < now.high)
            return [f"The goal, {goal}, is already met: no more rows are needed.", today, *narrow]
        on_training = f"{self._perfect + self._sign * self._training_errors[1]:.3g}"
        if advice == "fit_first":
            why = f"even on its training rows the model gets only {on_training}, and the goal is {goal}"
            return [f"More rows will not help yet: {why}.", today, step]
        if advice == "unknown":
            return [f"The rows needed for {goal} are unknown.", reason, today, *[outlook] * (outlook != reason), step]
        if self.could_fit_more and self._training_errors[1] > 0:
            on_training += ", and was still improving there when it stopped improving on unseen rows"
        fit = f"On its training rows the model scores {on_training}."
        if advice == "regularize":
            return [f"More rows alone are unlikely to reach {goal}.", reason, today, outlook, fit, step]
        assert self.rows and self.multiple and self.probability
        return [
            step,
            f"The forecast gets there at {_mapped(self.rows, _rounded):,.0f} rows in all, "
            f"or {self.multiple.value:,.1f} times today's.",
            f"That range supposes that it is reached at all. With a hundred times the rows, the chance of that is "
            f"{min(self.probability, 0.99):.0%}.",
            today,
            fit,
            *["If so many rows are not feasible, regularise or shrink the model."] * self._can_fit,
        ]

    @property
    def _goal_in_words(self) -> str:
        return f"{self.metric} {self.goal:g}"

    @property
    def _sign(self) -> int:
        return -1 if self.greater_is_better else 1

    @property
    def _range(self) -> tuple[float, float]:
        return -math.inf if self.lowest is None else self.lowest, math.inf if self.highest is None else self.highest

    @cached_property
    def _perfect(self) -> float:
        """The score from which errors are measured. A metric that states none gets the first that no run beats."""
        if (bound := self.highest if self.greater_is_better else self.lowest) is not None:
            return bound
        costs = self._sign * np.array(self.scores + self.train_scores)
        usual = (0.0, -1.0) if self.greater_is_better else (0.0,)
        return self._sign * next((cost for cost in usual if cost <= costs.min()), float(costs.min() - np.ptp(costs)))

    def _error(self, score: float) -> float:
        return max(0.0, self._sign * (score - self._perfect))

    def _supplied_for(self, size: float) -> float:
        return min(size * self.supplied / self.trained, size + self.most_held_out)

    @cached_property
    def _curve(self) -> LearningCurve | None:
        if not self.sizes:
            return None
        return extrapolate(
            self.sizes,
            [self._error(score) for score in self.scores_at_max_epochs or self.scores],
            [self._error(score) for score in self.train_scores],
            chance=None if self.chance is None else self._error(self.chance),
            standard_error=self.standard_error,
            network=self.scores_at_max_epochs is not None,
        )

    @property
    def _is_met(self) -> bool:
        assert self.goal is not None
        # A run must show it: a forecast from subsets that a timeout left does not.
        shown = any(self._sign * (score - self.goal) <= 0 for score in self.scores)
        return shown and self._sign * (self.score_at(self.supplied).value - self.goal) <= 1e-9

    @property
    def _can_fit(self) -> bool:
        assert self.goal is not None
        return self.could_fit_more or self._training_errors[1] <= self._error(self.goal)

    @cached_property
    def _needed(self) -> RowsNeeded | None:
        if self.goal is None or self._curve is None:
            return None if self.goal is None else RowsNeeded("unknown")
        needed = self._curve.rows_for(self._error(self.goal))
        if not self._is_met:
            if needed.rows and (needed.probability or 0) < 0.5:  # no size to name: the forecast stays short of the goal
                return replace(needed, verdict="unknown", rows=None)
            # The smooth curve may cross a little early, but today's rows are known to fall short.
            if needed.rows and max(self.sizes) > _NEARLY_ALL * self.trained:
                value, high = (max(n, self.trained + 1) for n in (needed.rows.value, needed.rows.high))
                return replace(needed, rows=replace(needed.rows, value=value, high=high))
            return needed
        rows = needed.rows or Estimate(self.trained, min(self.sizes), self.trained, LEVEL)
        rows = replace(rows, value=min(rows.value, self.trained), low=min(rows.low, self.trained))
        return RowsNeeded("reachable", rows, needed.probability if needed.rows else None)

    @cached_property
    def _training_errors(self) -> tuple[float | None, float]:
        """The mean training error on the subsets below the largest (None if there are none), and on the largest."""
        errors, shares = np.array([*map(self._error, self.train_scores)]), np.array(self.sizes) / max(self.sizes)
        below = errors[(shares > 0.2) & (shares <= _NEARLY_ALL)]
        return float(below.mean()) if below.size else None, float(errors[shares > _NEARLY_ALL].mean())


def _rounded(rows: float) -> float:
    return float(f"{rows:.2g}")


def _mapped(estimate: Estimate, rising: Callable[[float], float]) -> Estimate:
    return Estimate(rising(estimate.value), rising(estimate.low), rising(estimate.high), estimate.level)
