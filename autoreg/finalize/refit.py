"""Train finalists once more, on every row that may be learned from."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.search.loop import Search
from autoreg.training.requests import TrainRequest


def refit(
    search: Search,
    members: list[Candidate],
    deadline: float,
    *,
    meanwhile: Callable[[], object] = lambda: None,
    taking: float = 0.0,
) -> list[Run | None]:
    """None where it was not possible. `meanwhile` is called in this process after each refit, `taking` some seconds."""
    context = search.context
    n_workers = context.executor.n_workers
    seconds = max(0.0, deadline - time.monotonic() - taking / n_workers)
    # Time left over goes to the baseline, if that can still finish. If not, a lone refit takes its core.
    spare = search.last_baseline_requests() if deadline == search.deadline else []
    threads = n_workers if not spare and len(members) == 1 and deadline < math.inf and context.gains_from_threads else 1
    costs = [search.refit_seconds(member) for member in members]
    requests = []
    for number, (member, cost) in enumerate(zip(members, costs, strict=True)):
        share = seconds * min(threads**0.7, n_workers * cost / sum(costs) if len(members) > n_workers else math.inf)
        share = search.resumption.settle(f"seconds of refit {number}", share)
        planned = context.learner.refit(member.runs, context.problem.split.refit, seconds=share, repeat=number)
        requests.append(TrainRequest(*planned, deadline=deadline) if planned else None)
    # Those that are returned come first, so that the time never cuts them off; then the longest.
    ranks = [math.inf if number < context.options.ensemble else cost for number, cost in enumerate(costs)]
    queue = sorted(zip(ranks, requests, strict=True), key=lambda pair: -pair[0])
    with context.learner.scope(threads) if threads > 1 else nullcontext():
        context.train([*(request for _, request in queue if request), *spare], meanwhile)
    note_failures(search, "A refit", [request.run.error for request in requests if request])
    return [request.run if request and is_sound(request) else None for request in requests]


def note_failures(search: Search, what: str, errors: Iterable[str | Exception | None]) -> None:
    """Have the result say what failed. The tuned model is returned all the same."""
    causes = (each if isinstance(each, str) else f"{type(each).__name__}: {each}" for each in errors if each)
    search.notes += [f"{what} failed, so the model was made without it: {cause}" for cause in dict.fromkeys(causes)]


def is_sound(request: TrainRequest) -> bool:
    """A run that carried on from another is good at any point. A fresh one must have come most of the way."""
    run = request.run
    far_enough = run.spec.carries_on or run.epochs >= 0.6 * request.epochs
    return run.best_epoch > 0 and run.stop not in ("failed", "diverged") and far_enough
