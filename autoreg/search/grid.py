"""A grid search that zooms in on its best point."""

import copy
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from autoreg.core.errors import InputError
from autoreg.search.grid_axes import contains, count_values, first_axis, refined_axis
from autoreg.storage.studies import ORPHANED, ranked

Distributions = Mapping[str, BaseDistribution]
Point = dict[str, float]
Axes = dict[str, list[float]]

_claiming = threading.RLock()


class RefiningGrid(BaseSampler):
    """An Optuna sampler that tries a grid, then finer grids around the best point, and then stops the study.

    The first level spreads `points` values over each range, ends included. Each further level, up to `depth` in
    all, spreads `points` values strictly between the best value's nearest tried neighbours. No point is tried
    twice. Optuna does not tell a sampler its budget: a grid that may need over `max_trials` is refused.

    >>> study = optuna.create_study(sampler=RefiningGrid(points=3, depth=3))
    >>> study.optimize(lambda trial: abs(trial.suggest_float("x", 0, 100) - 21))
    >>> study.best_params
    {'x': 18.75}
    """

    def __init__(self, points: int = 5, depth: int = 3, *, max_trials: int = 10_000) -> None:
        for name, value, least in (("points", points, 2), ("depth", depth, 1), ("max_trials", max_trials, 1)):
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")
        if points > max_trials:
            raise InputError(
                f"{points:,} points are more than max_trials={max_trials:,}. Lower one or raise the other."
            )
        self.points, self.depth, self.max_trials = int(points), int(depth), int(max_trials)
        self._claims: dict[tuple[str, int], tuple[int, Point]] = {}
        """By study and number, the thread and the point of each trial that began in this process."""

    def __repr__(self) -> str:
        return f"RefiningGrid(points={self.points}, depth={self.depth})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_claims": {}}

    def size(self, space: Distributions) -> int:
        """The most trials that the grid can need. Points that two levels share make it fewer."""
        counts = [(len(first_axis(each, self.points)), count_values(each), each) for each in space.values()]
        first = math.prod(tried for tried, _, _ in counts)
        later = math.prod(self.points if tried < possible else 1 for tried, possible, _ in counts)
        return int(min(first + (self.depth - 1) * later, math.prod(possible for _, possible, _ in counts)))

    def check_budget(self, space: Distributions, n_trials: int) -> None:
        """Refuse a grid that may need more than `n_trials`."""
        if (size := self.size(space)) > n_trials:
            names = ", ".join(name for name, each in space.items() if not each.single())
            raise InputError(
                f"{self!r} over {names} needs up to {size:,} trials, but the budget is {n_trials:,}. "
                "Search fewer parameters, lower points or depth, or allow more trials."
            )

    def remaining(self, study: Study, space: Distributions) -> list[dict[str, Any]]:
        """The current level's points that no trial has finished or is running, in the order `ask` gives them."""
        self.check_budget(space, self.max_trials)
        trials = _grid_trials(study)
        axes = self._current_level(study, space, trials)
        if axes is None:
            return []
        return [
            {name: space[name].to_external_repr(value) for name, value in point.items()}
            for point in _uncovered(axes, self._points(study, trials, space))
        ]

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._claims.pop((study.study_name, trial.number), None)  # of another study with this name

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if len(study.directions) > 1:
            raise InputError("RefiningGrid follows one best point, so it needs a study with one objective.")
        point = self._claimed(study, trial)
        while param_name not in point:
            with _claiming:
                point = self._claim(study, trial, param_name, param_distribution)
            if not point:
                time.sleep(0.01)
        if not contains(param_distribution, point[param_name]):
            raise InputError(
                f"The range of {param_name!r} differs between trials. A grid needs one range for each name."
            )
        return param_distribution.to_external_repr(point[param_name])

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        told = copy.copy(trial)  # The storage hears of its end only after this call.
        told.state, told.values = state, None if values is None else list(values)
        with _claiming:
            trials = [told if each.number == told.number else each for each in _grid_trials(study)]
            if self._current_level(study, _space_of(trials), trials) is None:
                _stop(study)

    def _current_level(self, study: Study, space: Distributions, trials: list[FrozenTrial]) -> Axes | None:
        """The first level with an unfinished point, or None. It is replayed from the trials, so resuming is free."""
        finished = [trial for trial in trials if trial.state.is_finished() and (trial.params or not space)]
        points = self._points(study, finished, space)
        axes = {name: first_axis(each, self.points) for name, each in space.items()}
        tried: dict[str, set[float]] = defaultdict(set)
        for _ in range(self.depth):
            if next(_uncovered(axes, points), None) is not None:
                return axes
            for name, values in axes.items():
                tried[name].update(values)
            # Later levels are left out, or their results would move the levels that led to them.
            so_far = {
                trial.number: point
                for trial, point in zip(finished, points, strict=True)
                if all(value in tried[name] for name, value in point.items())
            }
            leaders = ranked([trial for trial in finished if trial.number in so_far], study.direction)
            if not leaders:
                break
            best = so_far[leaders[0].number]
            axes = axes | {name: refined_axis(space[name], self.points, best[name], tried[name]) for name in best}
        return None

    def _claim(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Point:
        """Give the trial a free point. An empty one means that other threads must finish their level first."""
        others = [each for each in _grid_trials(study) if each.number != trial.number]
        space = _space_of([*others, trial])
        space.setdefault(name, distribution)
        self.check_budget(space, self.max_trials)
        axes = self._current_level(study, space, others)
        (chosen,), point, claimed = self._points(study, [trial], space), None, self._claimed(study, trial)
        if axes is not None:
            axes = axes | {each: [value] for each, value in chosen.items() if each in trial.params}
            running = [(study.study_name, each.number) for each in others if each.state == TrialState.RUNNING]
            threads = {self._claims[key][0] for key in running if key in self._claims}
            point = next(_uncovered(axes, self._points(study, others, space)), None)
            if point is None and not claimed and threads - {threading.get_ident()}:
                return {}
            if point is None:  # What other processes have left running is tried again, since they may well be dead.
                alive = [each for each in others if each.state.is_finished() or self._claimed(study, each)]
                point = next(_uncovered(axes, self._points(study, alive, space)), None)
        if point is None and (claimed or "fixed_params" in trial.system_attrs):
            point = {**chosen, name: first_axis(distribution, self.points)[0]}  # Too late to turn this trial away.
        if point is None:
            raise _turn_away(study, trial, done=axes is None)
        self._claims[study.study_name, trial.number] = threading.get_ident(), point
        return point

    def _claimed(self, study: Study, trial: FrozenTrial) -> Point:
        return {} if trial.state.is_finished() else self._claims.get((study.study_name, trial.number), (0, {}))[1]

    def _points(self, study: Study, trials: Iterable[FrozenTrial], space: Distributions) -> list[Point]:
        """Where the trials are. One that is running may have claimed values that it has not asked for yet."""
        known = (
            self._claimed(study, each)
            | {name: each.distributions[name].to_internal_repr(v) for name, v in each.params.items()}
            for each in trials
        )
        return [{name: values[name] for name in space if name in values} for values in known]


def _stop(study: Study) -> bool:
    """Stop `optimize`, and say whether it was running."""
    with suppress(RuntimeError):
        study.stop()
        return True
    return False


def _turn_away(study: Study, trial: FrozenTrial, *, done: bool) -> Exception:
    """End a trial for which there is no point left, before it trains anything."""
    if _stop(study):
        return optuna.TrialPruned("The grid is done.")
    Study.tell(study, trial.number, state=TrialState.FAIL)
    cause = "The grid is done." if done else "The next level of the grid depends on trials not yet told."
    return InputError(f"{cause} Ask for no more trials than RefiningGrid.remaining(study, space) lists.")


def _grid_trials(study: Study) -> list[FrozenTrial]:
    # Hyperband gives a sampler a subclass that shows one bracket only.
    trials = Study.get_trials(study, deepcopy=False)
    return [trial for trial in trials if not trial.user_attrs.get("baseline") and ORPHANED not in trial.system_attrs]


def _space_of(trials: Iterable[FrozenTrial]) -> dict[str, BaseDistribution]:
    return {name: each for trial in trials for name, each in trial.distributions.items()}


def _uncovered(axes: Axes, taken: Iterable[Point]) -> Iterator[Point]:
    """The grid's points that are not taken. A trial that never asked for a parameter stands for all its values."""
    by_names: dict[tuple[str, ...], set[tuple[float, ...]]] = defaultdict(set)
    for point in taken:
        if point or not axes:
            by_names[tuple(point)].add(tuple(point.values()))
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        if not any(tuple(point[name] for name in names) in seen for names, seen in by_names.items()):
            yield point
