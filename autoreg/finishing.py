"""From the finalists to the returned model: refit them on all rows, then blend them or distil their blend."""

import math
import time
from contextlib import nullcontext

import numpy as np

from autoreg.cohort import Order
from autoreg.learners.protocol import Run
from autoreg.search.budget import DISTILLING, HURRIED, refit_seconds
from autoreg.search.candidate import Candidate
from autoreg.search.halving import Search
from autoreg.workbench import Workbench

_NEARLY_AS_GOOD = 0.01


def choose_members(bench: Workbench, finalists: list[Candidate], count: int) -> list[Candidate]:
    """The winner, then greedily whoever helps the blend most (Caruana et al., 2004). One may be taken twice: its
    refits start from different weights."""
    members = finalists[:1]
    if count == 1:
        return members
    # Only those that met the winner on most of its folds compete, and on all of those folds.
    rivals = [each for each in finalists if 2 * len(each.runs) >= len(members[0].runs)]
    folds = min(len(each.runs) for each in rivals)
    rows = np.concatenate([run.fold.val for run in members[0].runs[:folds]])
    outputs = {each: np.concatenate([np.asarray(run.outputs) for run in each.runs[:folds]]) for each in rivals}
    while len(members) < count:
        total = sum(outputs[each] for each in members)
        losses = {
            each: bench.judge.score(bench.judge.loss, rows, (total + outputs[each]) / (len(members) + 1))
            for each in rivals
        }
        # Another's mistakes differ more than a twin's, so a newcomer is preferred where these few rows cannot tell.
        members.append(
            min(losses, key=lambda each: losses[each] + _NEARLY_AS_GOOD * abs(losses[each]) * members.count(each))
        )
    return members


def finish(bench: Workbench, search: Search, members: list[Candidate]) -> list[Run] | None:
    """The runs that make the returned model, or None if it is the members as they stand."""
    if search.interrupted:
        return None
    try:
        if len(members) == 1 and len(teachers := _teachers(bench, search)) > 1:
            return _distilled(bench, search, teachers)
        runs = _refit(bench, search, members if bench.options.refit else [], search.deadline)
    except KeyboardInterrupt:
        search.interrupted = True
        return None
    return [run for run in runs if run] if runs and all(runs) else None


def _teachers(bench: Workbench, search: Search) -> list[Candidate]:
    """As many as there is time to refit, with enough left for the lesson."""
    hands, seconds = bench.crew.hands, search.deadline - time.monotonic()
    teachers = choose_members(bench, search.finalists, search.budget.teachers if search.finalists[1:] else 1)
    while len(teachers) > 1:
        each = [refit_seconds(bench, teacher) for teacher in teachers]
        if HURRIED * (max(sum(each) / hands, *each) + DISTILLING * each[0]) < seconds:
            break
        teachers.pop()
    return teachers


def _distilled(bench: Workbench, search: Search, teachers: list[Candidate]) -> list[Run] | None:
    now, deadline = time.monotonic(), search.deadline
    lesson = min(DISTILLING * refit_seconds(bench, teachers[0]), 0.4 * (deadline - now))
    student, *others = _refit(bench, search, teachers, deadline - lesson)
    if student is None:
        return None
    runs = [student, *(run for run in others if run)]
    try:
        seconds = deadline - time.monotonic()
        planned = bench.learner.distil(runs, bench.problem.split.refit, seconds=seconds) if runs[1:] else None
    except (RuntimeError, ValueError, IndexError, AssertionError):  # the model rejects rows that are not real ones
        planned = None
    if planned is None:
        return [student]
    bench.train([order := Order(*planned, deadline=deadline), *search.last_baseline_orders()])
    order.run.lesson = None
    return [order.run if _is_sound(order) else student]


def _refit(bench: Workbench, search: Search, members: list[Candidate], deadline: float) -> list[Run | None]:
    """Each member trained on every row that may be learned from, or None where that was not possible."""
    hands, seconds = bench.crew.hands, max(0.0, deadline - time.monotonic())
    # Time left over goes to the baseline, if that can still finish. If not, a lone refit takes its core.
    spare = search.last_baseline_orders() if deadline == search.deadline else []
    threads = hands if not spare and len(members) == 1 and deadline < math.inf and bench.gains_from_threads else 1
    costs = [refit_seconds(bench, member) for member in members]
    orders = []
    for number, (member, cost) in enumerate(zip(members, costs, strict=True)):
        share = seconds * min(threads**0.7, hands * cost / sum(costs) if len(members) > hands else math.inf)
        planned = bench.learner.refit(member.runs, bench.problem.split.refit, seconds=share, repeat=number)
        orders.append(Order(*planned, deadline=deadline) if planned else None)
    # The winner first, so that its refit is never the one that the time cuts off; then the longest.
    queue = sorted(zip([math.inf, *costs[1:]], orders, strict=False), key=lambda pair: -pair[0])
    with bench.learner.scope(threads) if threads > 1 else nullcontext():
        bench.train([*(order for _, order in queue if order), *spare])
    return [order.run if order and _is_sound(order) else None for order in orders]


def _is_sound(order: Order) -> bool:
    """A run that carried on from another is good at any point. A fresh one must have come most of the way."""
    run = order.run
    far_enough = run.carries_on or run.epochs >= 0.6 * order.epochs
    return run.best_epoch > 0 and run.stop not in ("failed", "diverged") and far_enough
