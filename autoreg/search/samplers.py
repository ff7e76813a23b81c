"""The space and the sampler that a call's options mean."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler, RandomSampler

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.options import Options
from autoreg.learners.parameters import Parameter
from autoreg.search.grid import RefiningGrid
from autoreg.search.grid_axes import count_values
from autoreg.search.preference import with_smaller_sizes
from autoreg.search.space import Axis, Space, build_space
from autoreg.storage.studies import open_study

GRIDS = (RefiningGrid, GridSampler, BruteForceSampler)
_GRID_DEFAULT = ("weight_decay", "dropout_linear")
_MAX_GRID = 100_000
_GRID_POINTS = 5


def plan_space(
    parameters: Mapping[str, Parameter], left_out: Mapping[str, str], options: Options
) -> tuple[Space, BaseSampler | None]:
    """The space and the user's sampler, with every mistake in either reported. None means autoreg's own sampler."""
    sampler, parameters = options.sampler, with_smaller_sizes(parameters) if options.prefer else parameters
    if isinstance(sampler, str):
        if sampler not in (names := ("random", "grid")):
            remedy = f"{did_you_mean(sampler, names)} Or pass one of Optuna's."
            raise InputError(f"There is no sampler {sampler!r}. {remedy}")
        sampler = RandomSampler(options.seed) if sampler == "random" else RefiningGrid(_GRID_POINTS, 1)
    for name, value, kind in (("sampler", sampler, BaseSampler), ("pruner", options.pruner, BasePruner)):
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{name} must be an instance of one of Optuna's {name}s, got {value!r}.")
    space = build_space(parameters, left_out, options.space, only_given=isinstance(sampler, GRIDS))
    if isinstance(sampler, GRIDS) and not space.axes:
        space = replace(space, axes=_usual_grid(build_space(parameters, left_out, options.space), options.n_trials))
    if not space.axes and not space.fixed and not options.space:
        raise InputError("autoreg knows no settings to tune for this estimator. Name some with space={...}.")
    space = space if options.storage is None else space.for_storage()
    return space, _fitted_grid(sampler, space, options) if isinstance(sampler, GRIDS) else sampler


def learns_from_results(sampler: BaseSampler | None) -> bool:
    """Whether a user's sampler must be told how trials ended before it is asked for more."""
    return sampler is not None and type(sampler) not in (RandomSampler, QMCSampler) and not isinstance(sampler, GRIDS)


def values_of(sampler: GridSampler) -> dict[str, list[Any]]:
    """A GridSampler shows its grid only by recording it on a trial."""
    with open_study(None, None, identity=dict, direction="minimize", sampler=copy.copy(sampler), pruner=None) as opened:
        opened.study.ask()
        return opened.study.get_trials(deepcopy=False)[0].system_attrs["search_space"]


def _fitted_grid(sampler: BaseSampler, space: Space, options: Options) -> BaseSampler:
    if options.sampler == "grid":  # the user chose no number of points, so take the most that fit
        grids = [RefiningGrid(points, 1) for points in range(_GRID_POINTS, 1, -1)]
        room = (options.n_trials or math.inf) - 1
        sampler = next((grid for grid in grids if grid.size(space.distributions) <= room), grids[-1])
    if isinstance(sampler, RefiningGrid):
        sampler.check_budget(space.distributions, options.n_trials or sampler.max_trials)
        return sampler
    # BruteForceSampler is replaced, since its tree of trials has no place for a baseline outside the space.
    grid = values_of(sampler) if isinstance(sampler, GridSampler) else _every_value(space)
    if grid.keys() - space.fixed.keys() != space.axes.keys():
        raise InputError(
            f"The GridSampler covers {', '.join(grid)}, and space must search just those. Give each a "
            'CategoricalDistribution in space; sampler="grid" then needs no second list.'
        )
    if isinstance(sampler, GridSampler) and not space.labels:
        return sampler
    return GridSampler({name: [space.to_study({name: v})[name] for v in grid[name]] for name in grid}, options.seed)


def _usual_grid(space: Space, n_trials: int | None) -> dict[str, Axis]:
    """A few values of weight decay and dropout, or of an estimator's first two parameters, within the budget."""
    room = max(2, (n_trials or _GRID_POINTS**2 + 1) - 1)
    names = ([name for name in _GRID_DEFAULT if name in space.axes] or list(space.axes))[: 1 if room < 4 else 2]
    places = np.linspace(0, 1, min(_GRID_POINTS, int(room ** (1 / max(1, len(names))))))
    ladders = {name: tuple(dict.fromkeys(space.axes[name].value(place) for place in places)) for name in names}
    return {name: Axis(CategoricalDistribution(ladder), ladder, given=False) for name, ladder in ladders.items()}


def _every_value(space: Space) -> dict[str, Any]:
    counts = {name: len(axis.ladder or ()) or count_values(axis.distribution) for name, axis in space.axes.items()}
    if math.prod(counts.values()) > _MAX_GRID:
        raise InputError(
            f'BruteForceSampler needs a space of at most {_MAX_GRID:,} points. Give each range a step, or pass "grid".'
        )
    return {
        name: axis.ladder or [min(each.high, each.low + n * (each.step or 0)) for n in range(int(counts[name]))]
        for name, axis in space.axes.items()
        for each in [axis.distribution]
    }
