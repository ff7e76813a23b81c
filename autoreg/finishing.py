"""From the finalists to the returned model: choose the members of the blend, and refit them on all rows."""

import math
import time
from contextlib import nullcontext

import numpy as np

from autoreg.cohort import Order
from autoreg.learners.protocol import Run
from autoreg.search.candidate import Candidate
from autoreg.search.halving import Search
from autoreg.workbench import Workbench

_NEARLY_AS_GOOD = 0.01


def choose_members(bench: Workbench, finalists: list[Candidate]) -> list[Candidate]:
    """The winner, then greedily whoever helps the blend most (Caruana et al., 2004). One may be taken twice: its
    refits start from different weights."""
    members, rows = finalists[:1], finalists[0].run.fold.val
    total = np.array(members[0].run.outputs)
    while len(members) < bench.options.ensemble:
        costs = {
            each: bench.judge.loss_and_cost(rows, (total + each.run.outputs) / (len(members) + 1))[0]
            for each in finalists
        }
        # Another's mistakes differ more than a twin's, so a newcomer is preferred where these few rows cannot tell.
        chosen = min(costs, key=lambda each: costs[each] * (1 + _NEARLY_AS_GOOD * members.count(each)))
        members.append(chosen)
        total += chosen.run.outputs
    return members


def refit(bench: Workbench, search: Search, members: list[Candidate]) -> list[Run] | None:
    """The members trained on every row that may be learned from, or None if that was not possible."""
    if search.interrupted:
        return None
    hands, deadline, orders = bench.crew.hands, search.deadline, []
    seconds = max(0.0, deadline - time.monotonic())
    # Time that the refit leaves over goes to the baseline, if that can still finish. If not, the refit takes its core.
    spare = (
        []
        if search.baseline in members or search.baseline_is_hopeless(seconds)
        else search.baseline_orders(seconds, deadline)
    )
    threads = hands if not spare and len(members) == 1 and deadline < math.inf and bench.gains_from_threads else 1
    for number, member in enumerate(members if bench.options.refit else ()):
        share = seconds * threads**0.7 / math.ceil(len(members) / hands)
        planned = bench.learner.refit(member.runs, bench.problem.split.refit, seconds=share, repeat=number)
        orders += [Order(*planned, deadline=deadline)] if planned else []
    try:
        with bench.learner.scope(threads) if threads > 1 else nullcontext():
            bench.train([*orders, *spare])
    except KeyboardInterrupt:
        search.interrupted = True
        return None
    return [order.run for order in orders] if len(orders) == len(members) and all(map(_is_sound, orders)) else None


def _is_sound(order: Order) -> bool:
    """A run that carried on from the winner is good at any point. A fresh one must have come most of the way."""
    run = order.run
    return (
        run.best_epoch > 0
        and run.stop not in ("failed", "diverged")
        and (run.carries_on or run.epochs >= 0.6 * order.epochs)
    )
