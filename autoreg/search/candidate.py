"""A trial in the search, and the runs that carry it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna import Trial

from autoreg.learners.protocol import Run, mean_curve


@dataclass(eq=False)
class Candidate:
    number: int
    params: dict[str, Any]
    runs: list[Run]
    """One for each fold. The first gives the model that is scored."""
    trial: Trial | None
    """None once the study has been told, and for a trial of an earlier call that is trained again for its model."""

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def is_baseline(self) -> bool:
        return self.run.plain

    @property
    def curve(self) -> np.ndarray:
        return mean_curve(self.runs) if all(run.epochs for run in self.runs) else np.zeros(0)

    @property
    def cost(self) -> float:
        """Infinite without a usable model."""
        if self.error or not all(run.best_epoch for run in self.runs):
            return math.inf
        return self.run.cost if len(self.runs) == 1 else float(np.nanmin(self.curve))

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

    def outlook(self) -> float:
        """The cost that it is heading for: a curve that is still falling is credited with part of its recent fall."""
        curve = self.curve
        if len(curve) < 4 or self.stopped or not math.isfinite(self.cost):
            return self.cost
        return self.cost - max(0.0, min(float(curve[: 3 * len(curve) // 4].min()) - self.cost, 0.2 * abs(self.cost)))

    def on_folds(self, folds: int) -> "Candidate":
        return Candidate(self.number, self.params, self.runs[:folds], None)

    def release(self) -> None:
        """Free the weights."""
        for run in self.runs:
            run.state = run.outputs = None
