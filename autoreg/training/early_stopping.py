"""When training has stopped gaining."""

import math
from collections.abc import Sequence

import numpy as np

from autoreg.learners.runs import Run


def last_gain(run: Run) -> int:
    return _gains(run.val_objective, run.spec.min_delta)[-1] if run.spec.min_delta else run.best_epoch


def _gains(objectives: Sequence[float], min_delta: float) -> list[int]:
    """After each epoch, the last one (from 1) that beat the mark by more than `min_delta`."""
    mark, last, gains = math.inf, 0, []
    for epoch, objective in enumerate(objectives, 1):
        if objective < mark - min_delta:
            mark, last = objective, epoch
        gains.append(last)
    return gains


def replay_patience(objectives: Sequence[float], patience: int, min_delta: float = 0.0) -> tuple[int, float]:
    """Where training with this patience would have stopped on a curve, and the best objective up to there."""
    waits = enumerate(_gains(objectives, min_delta), 1)
    stop = next((epoch for epoch, last in waits if epoch - last >= patience), len(objectives))
    return stop, float(np.nanmin(objectives[:stop]))
