"""Score a model's outputs against the targets."""

import math
from dataclasses import dataclass

import numpy as np

from autoreg.core.metrics import Metric
from autoreg.data.inputs import Rows


@dataclass(frozen=True)
class Evaluator:
    y: np.ndarray
    weight: np.ndarray | None
    objective: Metric
    """What the search optimises."""
    loss: Metric
    """What training minimises."""

    def score(self, metric: Metric, rows: Rows, outputs: np.ndarray, threshold: float | None = None) -> float:
        return metric.score(self.y[rows], outputs, None if self.weight is None else self.weight[rows], threshold)

    def loss_and_objective(self, rows: Rows, outputs: np.ndarray) -> tuple[float, float]:
        loss, objective = self.score(self.loss, rows, outputs), self.objective
        if objective is self.loss or objective.name == self.loss.name or not math.isfinite(loss):
            return loss, loss
        threshold = objective.best_threshold(self.y[rows], outputs, tries=1)
        value = objective.sign * self.score(objective, rows, outputs, threshold)
        return loss, value if math.isfinite(value) else loss
