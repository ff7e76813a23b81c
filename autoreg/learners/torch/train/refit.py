"""How to train the winner once more, on rows that leave none to say when to stop."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.learners.runs import Run, RunSpec, mean_curve

_FLAT = 0.04
"""A validation loss within this share of the best is no sign of overfitting."""
_LONGER = 1.25
_ANNEALED_SHARE = 0.4


def plan_refit(
    runs: Sequence[Run], rows: Rows, *, seconds: float, repeat: int, scheduled: bool
) -> tuple[Run, int] | None:
    """Start afresh if there is time. Carry on from the winner if not, or if it was still improving."""
    run, curve = runs[0], mean_curve(runs)
    per_epoch = run.seconds / run.epochs * len(rows) / (len(run.spec.fold.train) + len(run.spec.fold.val) / 3)
    affordable, best = seconds / max(per_epoch, 1e-9), int(np.nanargmin(curve)) + 1
    fresh = Run(RunSpec(params=run.spec.params, fold=Fold(rows, rows[:0]), repeat=repeat, plain=run.spec.plain))
    fresh.inverse_temperature = [float(np.mean([each.inverse_temperature[:best][-1] for each in runs]))]
    fresh.watched = max(runs, key=lambda each: each.epochs).watched.copy()
    if scheduled or (run.spec.plain and affordable >= best):  # the user's own way of training stays as it is
        return (fresh, best) if affordable >= best else None

    # The lowest point of a flat curve is luck, and a falling rate needs some epochs of its own.
    losses = mean_curve([replace(each, val_objective=each.val_loss) for each in runs])
    flat_until = (
        np.flatnonzero(losses <= losses[best - 1] + max(_FLAT * abs(losses[best - 1]), run.noise) / len(runs))[-1] + 1
    )
    wanted = _LONGER * math.sqrt(best * flat_until)
    improving = run.stop is None and flat_until == len(curve)
    if affordable >= 0.8 * wanted and not (improving and repeat == 0):
        epochs = max(1, round(min(wanted, affordable)))
        fresh.spec = replace(fresh.spec, anneal=(epochs * (1 - _ANNEALED_SHARE), epochs))
        return fresh, epochs
    epochs = max(1, int(min(affordable, (1.5 if improving else 0.6) * wanted)))
    flat_for = max(0, epochs - 0.6 * wanted)
    spec = replace(fresh.spec, anneal=(flat_for, epochs), carries_on=True)
    return replace(fresh, spec=spec, state=run.state.from_best()), epochs
