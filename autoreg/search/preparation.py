"""From a prepared model and its data to the plain values that the space, the study and the schedule take."""

import hashlib
import math
from contextlib import AbstractContextManager

import numpy as np
from optuna.samplers import BaseSampler

from autoreg.core.errors import InputError
from autoreg.data.folds import Fold
from autoreg.learners.identity import digest_of
from autoreg.learners.parameters import Parameter, Params
from autoreg.search.budget import Budget
from autoreg.search.samplers import plan_space
from autoreg.search.space import PATIENCES, Space
from autoreg.search.study import SearchStudy, open_search_study
from autoreg.training.context import Context

MIN_VALIDATION_ROWS = 75
"""With fewer, every trial is cross-validated."""
_MAX_CROSS_VALIDATED_BYTES = 100 << 20
"""Of one run's state: each fold holds its own."""


def search_folds(context: Context) -> tuple[Fold, ...]:
    split, affordable = context.problem.split, context.learner.traits.state_bytes <= _MAX_CROSS_VALIDATED_BYTES
    return split.folds if len(split.val) < MIN_VALIDATION_ROWS and affordable else split.folds[:1]


def budget_of(context: Context) -> Budget:
    options, learner = context.options, context.learner
    n_trials = options.n_trials
    if options.trainings and not learner.traits.has_epochs:  # a training is one fit
        n_trials = int(min(options.trainings, n_trials or math.inf))
    return Budget(
        seconds=options.timeout or math.inf,
        n_trials=n_trials,
        frugal=options.trainings is not None and options.timeout is None,
        cores=context.cores,
        rows=len(context.problem.split.train),
        folds=len(search_folds(context)),
        state_bytes=learner.traits.state_bytes,
        max_epochs=learner.traits.max_epochs,
        has_epochs=learner.traits.has_epochs,
        may_train_on=learner.traits.may_train_on,
        guessed_epoch_seconds=learner.traits.seconds_per_epoch,
        ensemble=options.ensemble,
        refit=options.refit,
        can_distil=learner.extensions.distiller is not None,
        is_table=context.problem.is_matrix,
    )


def parameters_of(context: Context) -> dict[str, Parameter]:
    """The learner's, and the patience where autoreg's loop does the stopping."""
    patience = Parameter(context.options.training.patience, PATIENCES, searched=False, bounds=(1, math.inf))
    return {**context.learner.tunables.parameters} | (
        {"patience": patience} if context.learner.traits.has_epochs else {}
    )


def plan_search(context: Context) -> tuple[Space, BaseSampler | None]:
    """The space and the user's sampler, with every mistake in either reported."""
    options = context.options
    space, sampler = plan_space(parameters_of(context), context.learner.tunables.left_out, options)
    if options.max_parameters and (size := _size(context, space.fixed)):
        smallest = {name: a.value(0) for name, a in space.axes.items() if name in ("width", "depth") or a.given}
        if min(size, _size(context, space.fixed | smallest)) > options.max_parameters:
            whole = "the model" if options.ensemble == 1 else f"an ensemble of {options.ensemble} such models"
            raise InputError(
                f"max_parameters is {options.max_parameters:,}, but {whole} has {size:,} parameters and the space "
                "holds none that small. Raise it, or pass a smaller model."
            )
    return space, sampler


def study_of(context: Context) -> AbstractContextManager[SearchStudy]:
    objective, most = context.evaluator.objective, context.options.max_parameters
    return open_search_study(
        *plan_search(context),
        context.options,
        metric=objective.label,
        sign=objective.sign,
        identity=lambda: _identity(context),
        fits=lambda params: most is None or _size(context, params) <= most,
    )


def _size(context: Context, params: Params) -> int:
    """The parameters of the returned model, were all its members like this."""
    return context.options.ensemble * (context.learner.tunables.n_parameters(params) or 0)


def _identity(context: Context) -> dict[str, str]:
    problem, objective, data = context.problem, context.evaluator.objective, hashlib.sha256()
    for array in (problem.keys, problem.y, problem.weight, problem.split.train, problem.split.val):
        data.update(b"" if array is None else np.ascontiguousarray(array).data)
    metric = digest_of([objective.name, objective.scorer, problem.target.positive])
    preference = {"preference": context.options.prefer} if context.options.prefer else {}  # its trials have sizes
    return {"data": data.hexdigest(), "metric": metric, **context.learner.identity(), **preference}
