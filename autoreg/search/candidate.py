"""A trial in the search, and the runs that carry it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoreg.learners.runs import Run, mean_curve
from autoreg.search.schedule import Standing


@dataclass(eq=False)
class Candidate:
    number: int
    params: dict[str, Any]
    runs: list[Run]
    """One for each fold. The first gives the model that is scored."""

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def is_baseline(self) -> bool:
        return self.run.spec.plain

    @property
    def curve(self) -> np.ndarray:
        return mean_curve(self.runs) if all(run.epochs for run in self.runs) else np.zeros(0)

    @property
    def objective(self) -> float:
        """Infinite without a usable model."""
        if self.error or not all(run.best_epoch for run in self.runs):
            return math.inf
        return self.run.objective if len(self.runs) == 1 else float(np.nanmin(self.curve))

    @property
    def error(self) -> str | None:
        return next((run.error for run in self.runs if run.error), None)

    @property
    def diverged(self) -> bool:
        return any(run.stop == "diverged" for run in self.runs)

    @property
    def stopped(self) -> bool:
        return all(run.stop for run in self.runs) or bool(self.error) or self.diverged

    @property
    def epochs(self) -> int:
        return max(run.epochs for run in self.runs)

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    def standing(self, *, protected: bool) -> Standing:
        curve = self.curve.tolist()
        return Standing(
            number=self.number, curve=curve, objective=self.objective, stopped=self.stopped, protected=protected
        )

    def on_folds(self, folds: int) -> "Candidate":
        return Candidate(self.number, self.params, self.runs[:folds])

    def release(self) -> None:
        """Free the weights."""
        for run in self.runs:
            run.state = run.outputs = None
