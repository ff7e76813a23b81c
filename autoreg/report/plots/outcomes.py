"""What became of each trial, as the plots of a search need it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from optuna import Study
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autoreg.report.look import BLUE, GREEN, GREY, ORANGE, Json
from autoreg.report.plot import padded

KIND_COLORS = {"pruned": GREY, "completed": GREEN, "untuned": ORANGE, "chosen": BLUE}
MARKERS: dict[str, Json] = {
    "pruned": {"symbol": "x-thin-open", "size": 6, "line": {"width": 1.5}},
    "completed": {"size": 7},
    "untuned": {"symbol": "square", "size": 10},
    "chosen": {"symbol": "diamond", "size": 12},
}


@dataclass(frozen=True)
class TrialOutcome:
    trial: FrozenTrial
    curve: list[float]
    """The validation score after each epoch."""
    score: float
    """The best that it reached, so that pruned trials count too. NaN if it failed or never trained."""
    pruned: bool
    is_baseline: bool


@dataclass(frozen=True)
class TrialOutcomes:
    every: list[TrialOutcome]
    sign: int
    """Multiplies a score into something to minimise."""

    @classmethod
    def of(cls, study: Study) -> "TrialOutcomes":
        sign, every = -1 if study.direction == StudyDirection.MAXIMIZE else 1, []
        for trial in study.get_trials(deepcopy=False):
            curve = [value for _, value in sorted(trial.intermediate_values.items())]
            reached = (sign * value for value in (*curve, trial.value) if value is not None and math.isfinite(value))
            score = math.nan if trial.state == TrialState.FAIL else sign * min(reached, default=math.nan)
            is_baseline = bool(trial.user_attrs.get("baseline"))
            every.append(TrialOutcome(trial, curve, score, trial.state == TrialState.PRUNED, is_baseline))
        return cls(every, sign)

    @cached_property
    def scored(self) -> list[TrialOutcome]:
        return [each for each in self.every if math.isfinite(each.score)]

    @property
    def direction(self) -> str:
        return "Lower is better." if self.sign > 0 else "Higher is better."

    def window(self, also: Sequence[float] = ()) -> list[float]:
        """A range for an axis of scores that holds the baseline and `also`, but not a few wild trials, which would
        flatten the rest. The fence is Tukey's, for far outliers."""
        costs = self.sign * np.array([each.score for each in self.scored] or [0.0])
        lower, upper = np.quantile(costs, [0.25, 0.75], method="lower")
        kept = costs[costs <= upper + max(3 * (upper - lower), 0.25 * abs(upper))] * self.sign
        return padded([*kept.tolist(), *also, *(each.score for each in self.scored if each.is_baseline)])

    def left_out(self, window: Sequence[float]) -> str:
        """A sentence on the trials that a plot with this range does not show, if there are any."""
        unscored = len(self.every) - len(self.scored)
        beyond = sum(not window[0] <= each.score <= window[1] for each in self.scored)
        counts = {"with no score": unscored, "far worse than the rest": beyond}
        parts = [f"{count:,} trial{'s' * (count != 1)} {why}" for why, count in counts.items() if count]
        return f" Not shown: {' and '.join(parts)}." if parts else ""


def numbered(trace: Json, outcomes: Sequence[TrialOutcome]) -> Json:
    """A trace with one point for each trial, which names its trial on hover."""
    numbers = [each.trial.number for each in outcomes]
    return trace | {"customdata": numbers, "hovertemplate": "trial %{customdata}: %{y:.4g}<extra></extra>"}
