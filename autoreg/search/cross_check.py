"""Train the finalists on further folds, so that the best wins and not the luckiest."""

from collections.abc import Callable

from autoreg.data.folds import Fold
from autoreg.search.candidate import Candidate
from autoreg.training.context import Context
from autoreg.training.requests import TrainRequest


def add_fold(
    context: Context, rivals: list[Candidate], fold: Fold, deadline: float, on_done: Callable[[], object]
) -> bool:
    """Returns whether all came as far as on their first fold. If not, none is changed, so they stay comparable."""
    runs = {each: each.run.afresh(fold=fold) for each in sorted(rivals, key=lambda each: -each.run.seconds)}
    requests = [TrainRequest(run, each.run.epochs, deadline=deadline) for each, run in runs.items()]
    context.train(requests, on_done)
    if any(request.is_open or not request.run.best_epoch or request.run.error for request in requests):
        return False
    for each, run in runs.items():
        run.state = None
        each.runs.append(run)
    return True
