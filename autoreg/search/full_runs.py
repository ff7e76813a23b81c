"""Runs that train to their own end, unpruned: what learning curves, sweeps and comparisons are made of."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows, thinned
from autoreg.learners.parameters import Params
from autoreg.learners.runs import Run
from autoreg.search.preparation import parameters_of
from autoreg.search.space import build_space
from autoreg.training.context import Context
from autoreg.training.requests import TrainRequest

_SHARED = ("timeout", "metric", "training", "space", "weights", "n_jobs", "device", "seed", "progress")


def options_without_search(given: Mapping[str, Any], call: str) -> Options:
    options, usual = Options.of(given), Options()
    for name in sorted(given.keys() - _SHARED):
        if getattr(options, name) is not getattr(usual, name):
            raise InputError(f"{name} is an option of tune, and would do nothing in {call}. Leave it out.")
    return options


def fixed_settings(context: Context, space: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The values that `space` (by default the call's own) fixes, checked as `tune` checks them."""
    options = context.options if space is None else replace(context.options, space=space)
    checked = build_space(parameters_of(context), context.learner.tunables.left_out, options.space, only_given=True)
    if checked.axes:
        raise InputError(
            f"{next(iter(checked.axes))} is given a distribution, but only tune searches. Give it one value."
        )
    return checked.fixed


def new_run(context: Context, settings: Params, fold: Fold | None = None, **changes: Any) -> Run:
    """The user's own training with some settings changed, of which `patience` may be one."""
    params = dict(settings)
    if context.learner.traits.has_epochs and "patience" in params:
        changes["patience"] = params.pop("patience")
    return context.baseline(fold, params=params, **changes)


def is_finished(request: TrainRequest) -> bool:
    """Whether it ended by itself, and not for lack of time."""
    return not request.is_open and not request.run.cut


def has_model(run: Run) -> bool:
    return run.best_epoch > 0 and not run.error


def why_no_model(run: Run) -> str:
    return run.error or ("the loss became NaN or infinite" if run.epochs else "there was no time to train it")


def distinct_sample(rows: Rows, most: float) -> Rows:
    """At most so many rows, each once: a small subset repeats its rows within an epoch."""
    return thinned(np.unique(rows), most)


def train_and_collect(
    context: Context, requests: Sequence[TrainRequest], collect: Callable[[TrainRequest], None]
) -> None:
    """Run the requests. Each that ends is collected at once and its weights freed, so that few are in memory."""
    waiting = list(requests)

    def harvest() -> None:
        for request in [request for request in waiting if not request.is_open]:
            waiting.remove(request)
            collect(request)
            request.run.state = None

    context.train(list(waiting), harvest)
    harvest()


def share_of_time(context: Context, share: float) -> float:
    """The deadline that uses this share of the time left."""
    return time.monotonic() + share * context.seconds_left
