"""Train finalists once more, on every row that may be learned from."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.search.loop import Search
from autoreg.training.requests import Order


def refit(
    search: Search,
    members: list[Candidate],
    deadline: float,
    *,
    meanwhile: Callable[[], object] = lambda: None,
    taking: float = 0.0,
) -> list[Run | None]:
    """None where it was not possible. `meanwhile` is called in this process after each refit, `taking` some seconds."""
    bench = search.bench
    hands = bench.crew.hands
    seconds = max(0.0, deadline - time.monotonic() - taking / hands)
    # Time left over goes to the baseline, if that can still finish. If not, a lone refit takes its core.
    spare = search.last_baseline_orders() if deadline == search.deadline else []
    threads = hands if not spare and len(members) == 1 and deadline < math.inf and bench.gains_from_threads else 1
    costs = [search.refit_seconds(member) for member in members]
    orders = []
    for number, (member, cost) in enumerate(zip(members, costs, strict=True)):
        share = seconds * min(threads**0.7, hands * cost / sum(costs) if len(members) > hands else math.inf)
        planned = bench.learner.refit(member.runs, bench.problem.split.refit, seconds=share, repeat=number)
        orders.append(Order(*planned, deadline=deadline) if planned else None)
    # Those that are returned come first, so that the time never cuts them off; then the longest.
    ranks = [math.inf if number < bench.options.ensemble else cost for number, cost in enumerate(costs)]
    queue = sorted(zip(ranks, orders, strict=True), key=lambda pair: -pair[0])
    with bench.learner.scope(threads) if threads > 1 else nullcontext():
        bench.train([*(order for _, order in queue if order), *spare], meanwhile)
    note_failures(search, "A refit", [order.run.error for order in orders if order])
    return [order.run if order and is_sound(order) else None for order in orders]


def note_failures(search: Search, what: str, errors: Iterable[str | Exception | None]) -> None:
    """Have the result say what failed. The tuned model is returned all the same."""
    causes = (each if isinstance(each, str) else f"{type(each).__name__}: {each}" for each in errors if each)
    search.notes += [f"{what} failed, so the model was made without it: {cause}" for cause in dict.fromkeys(causes)]


def is_sound(order: Order) -> bool:
    """A run that carried on from another is good at any point. A fresh one must have come most of the way."""
    run = order.run
    far_enough = run.carries_on or run.epochs >= 0.6 * order.epochs
    return run.best_epoch > 0 and run.stop not in ("failed", "diverged") and far_enough
