"""When training has stopped gaining."""

import math
from collections.abc import Sequence

import numpy as np

from autoreg.learners.runs import Run


def last_gain(run: Run) -> int:
    return _gains(run.val_cost, run.min_delta)[-1] if run.min_delta else run.best_epoch


def _gains(costs: Sequence[float], min_delta: float) -> list[int]:
    """After each epoch, the last one (from 1) that beat the mark by more than `min_delta`."""
    mark, last, gains = math.inf, 0, []
    for epoch, cost in enumerate(costs, 1):
        if cost < mark - min_delta:
            mark, last = cost, epoch
        gains.append(last)
    return gains


def replay_patience(costs: Sequence[float], patience: int, min_delta: float = 0.0) -> tuple[int, float]:
    """Where training with this patience would have stopped on a curve, and the best cost up to there."""
    waits = enumerate(_gains(costs, min_delta), 1)
    stop = next((epoch for epoch, last in waits if epoch - last >= patience), len(costs))
    return stop, float(np.nanmin(costs[:stop]))
