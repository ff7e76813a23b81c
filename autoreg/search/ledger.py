"""The search's dealings with its Optuna study: which trial comes next, and how each one ended."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution
from optuna.pruners import BasePruner, NopPruner
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from autoreg.data.splits import Fold
from autoreg.errors import InputError, did_you_mean
from autoreg.learners.identity import describe_code
from autoreg.learners.protocol import Params
from autoreg.randomness import derive
from autoreg.search.candidate import Candidate
from autoreg.search.grid import RefiningGrid
from autoreg.search.proposals import Proposer
from autoreg.search.space import Axis, Space, build_space
from autoreg.search.studies import ORPHANED, OpenedStudy, add_curve, batched, open_study, ranked
from autoreg.workbench import Workbench

MIN_VALIDATION_ROWS = 75
"""With fewer, every trial is cross-validated."""
_MAX_CROSS_VALIDATED_BYTES = 100 << 20
"""Of one run's state: each fold holds its own."""
_GRID_DEFAULT = ("weight_decay", "dropout_linear")
_GRIDS = (RefiningGrid, GridSampler, BruteForceSampler)
_MAX_GRID = 100_000
_GRID_POINTS = 5
_MAX_RETRIES = 3


def search_folds(bench: Workbench) -> tuple[Fold, ...]:
    split, affordable = bench.problem.split, bench.learner.state_bytes <= _MAX_CROSS_VALIDATED_BYTES
    return split.folds if len(split.val) < MIN_VALIDATION_ROWS and affordable else split.folds[:1]


def plan_search(bench: Workbench) -> tuple[Space, BaseSampler | None]:
    """The space and the user's sampler, with every mistake in either reported."""
    options, learner, sampler = bench.options, bench.learner, bench.options.sampler
    if isinstance(sampler, str):
        if sampler not in (names := ("random", "grid")):
            raise InputError(
                f"There is no sampler {sampler!r}. {did_you_mean(sampler, names)} Or pass one of Optuna's."
            )
        sampler = RandomSampler(options.seed) if sampler == "random" else RefiningGrid(_GRID_POINTS, 1)
    for name, value, kind in (("sampler", sampler, BaseSampler), ("pruner", options.pruner, BasePruner)):
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{name} must be an instance of one of Optuna's {name}s, got {value!r}.")
    is_grid = isinstance(sampler, _GRIDS)
    space = build_space(learner, options, only_given=is_grid)
    if is_grid and not space.axes:
        space = replace(space, axes=_usual_grid(build_space(learner, options), options.n_trials))
    if options.sampler == "grid":  # the user chose no number of points, so take the most that fit
        grids = [RefiningGrid(points, 1) for points in range(_GRID_POINTS, 1, -1)]
        room = (options.n_trials or math.inf) - 1
        sampler = next((grid for grid in grids if grid.size(space.distributions) <= room), grids[-1])
    if not space.axes and not space.fixed and not options.space:
        raise InputError("autoreg knows no settings to tune for this estimator. Name some with space={...}.")
    space = space if options.storage is None else space.for_storage()
    if isinstance(sampler, BruteForceSampler):  # its tree of trials has no place for a baseline outside the space
        sampler = GridSampler(_every_value(space), options.seed)
    if isinstance(sampler, GridSampler) and sampler._search_space.keys() - space.fixed.keys() != space.axes.keys():
        raise InputError(
            f"The GridSampler covers {', '.join(sampler._search_space)}, and space must search just those. Give each a "
            'CategoricalDistribution in space; sampler="grid" then needs no second list.'
        )
    if isinstance(sampler, GridSampler) and space.labels:
        grid = sampler._search_space
        sampler = GridSampler(
            {name: [space.to_study({name: v})[name] for v in grid[name]] for name in grid}, options.seed
        )
    if isinstance(sampler, RefiningGrid):
        sampler.check_budget(space.distributions, options.n_trials or sampler.max_trials)
    if options.max_parameters and (size := learner.n_parameters(space.fixed)):
        smallest = {
            name: axis.value(0) for name, axis in space.axes.items() if name in ("width", "depth") or axis.given
        }
        if options.ensemble * min(size, learner.n_parameters(space.fixed | smallest) or 0) > options.max_parameters:
            whole = "the model" if options.ensemble == 1 else f"an ensemble of {options.ensemble} such models"
            raise InputError(
                f"max_parameters is {options.max_parameters:,}, but {whole} has {options.ensemble * size:,} parameters "
                "and the space holds none that small. Raise it, or pass a smaller model."
            )
    return space, sampler


def _usual_grid(space: Space, n_trials: int | None) -> dict[str, Axis]:
    """A few values of weight decay and dropout, or of an estimator's first two parameters, within the budget."""
    room = max(2, (n_trials or _GRID_POINTS**2 + 1) - 1)
    names = ([name for name in _GRID_DEFAULT if name in space.axes] or list(space.axes))[: 1 if room < 4 else 2]
    places = np.linspace(0, 1, min(_GRID_POINTS, int(room ** (1 / max(1, len(names))))))
    ladders = {name: tuple(dict.fromkeys(space.axes[name].value(place) for place in places)) for name in names}
    return {name: Axis(CategoricalDistribution(ladder), ladder, given=False) for name, ladder in ladders.items()}


def _every_value(space: Space) -> dict[str, Any]:
    counts = {
        name: len(axis.ladder) if axis.ladder else round((each.high - each.low) / each.step) + 1 if each.step else 0
        for name, axis in space.axes.items()
        for each in [axis.distribution]
    }
    if not 0 < math.prod(counts.values()) <= _MAX_GRID:
        raise InputError(
            f'BruteForceSampler needs a space of at most {_MAX_GRID:,} points. Give each range a step, or pass "grid".'
        )
    return {
        name: space.axes[name].ladder or _steps(space.axes[name].distribution, count) for name, count in counts.items()
    }


def _steps(each: Any, count: int) -> list[float]:
    return [min(each.high, each.low + number * each.step) for number in range(count)]


@contextmanager
def open_ledger(bench: Workbench, space: Space, sampler: BaseSampler | None) -> Iterator["Ledger"]:
    options = bench.options
    with open_study(
        options.storage,
        options.study_name,
        identity=lambda: _identity(bench, space),
        direction="maximize" if bench.judge.objective.greater_is_better else "minimize",
        sampler=sampler or RandomSampler(options.seed),
        pruner=options.pruner or NopPruner(),
    ) as opened:
        bench.started += opened.waited  # or a job that waited would have no time left to train
        yield Ledger(bench, space, opened, own_sampler=sampler is not None)


def _identity(bench: Workbench, space: Space) -> dict[str, str]:
    problem, objective = bench.problem, bench.judge.objective
    data = hashlib.sha256()
    for array in (problem.keys, problem.y, problem.weight, problem.split.train, problem.split.val):
        data.update(b"" if array is None else np.ascontiguousarray(array).data)
    exact = space.fixed | {name: space.axes[name].ladder for name in space.labels}
    aspects = {
        "metric": [objective.name, objective.scorer, problem.target.positive],
        "space": [repr(space.distributions), exact, bench.options.max_parameters, bench.options.weights],
    }
    digests = {name: hashlib.sha256(describe_code(value).encode()).hexdigest() for name, value in aspects.items()}
    return {"data": data.hexdigest(), **digests, **bench.learner.identity()}


class Ledger:
    def __init__(self, bench: Workbench, space: Space, opened: OpenedStudy, *, own_sampler: bool) -> None:
        self.bench, self.space, self.study, self.changed = bench, space, opened.study, opened.changed
        self.distributions, self.sign = space.distributions, bench.judge.objective.sign
        self.folds = search_folds(bench)
        self.earlier = [t for t in self.study.get_trials(deepcopy=False) if ORPHANED not in t.system_attrs]
        self.count = self.told = len(self.earlier)
        self.failures: Counter[str] = Counter()
        self.orphans = [
            t for t in opened.orphans if t.user_attrs.get("retries", 0) < _MAX_RETRIES or t.user_attrs.get("baseline")
        ]
        self.inherited = [space.from_study(params) for params in opened.inherited]
        self.own_sampler, self.exhausted = own_sampler, False
        self.proposer = Proposer(
            space, derive(bench.options.seed, len(self.study.get_trials(deepcopy=False))), self.fits
        )
        for trial in self.earlier:
            if not trial.user_attrs.get("baseline"):
                self.proposer.learn(
                    space.from_study(trial.params), math.inf if trial.value is None else self.sign * trial.value
                )
        for trial in self.orphans:
            self.proposer.learn({} if trial.user_attrs.get("baseline") else space.from_study(trial.params), math.inf)
        if own_sampler and (self.earlier or self.orphans):
            self.study.sampler.reseed_rng()  # a seeded sampler would repeat its first trials
        # What Study.set_metric_names stores, without its warning that the feature is experimental.
        self.study._storage.set_study_system_attr(
            self.study._study_id, "study:metric_names", [bench.judge.objective.label]
        )

    @property
    def own_sampler_ends(self) -> bool:
        """Whether the sampler has a last trial, so that the search need not judge when to stop."""
        return isinstance(self.study.sampler, _GRIDS)

    def fits(self, params: Params) -> bool:
        most = self.bench.options.max_parameters
        try:
            size = most and self.bench.learner.n_parameters({**params, **self.space.fixed})
            return most is None or self.bench.options.ensemble * (size or 0) <= most
        except Exception:
            return True  # its trial will fail, and say why

    def baseline(self) -> Candidate:
        """Trial 0. If an earlier call ran it, it is trained again outside the study, for its predictions."""
        runs = [self.bench.baseline(fold) for fold in self.folds]
        if done := next((trial for trial in self.earlier if trial.user_attrs.get("baseline")), None):
            return Candidate(done.number, self.space.own_params, runs, None)
        # A value outside the user's own range cannot be recorded under that range's name.
        own = {
            name: value
            for name, value in self.space.own_params.items()
            if name in self.distributions and self.space.holds(name, value)
        }
        attributes: dict[str, Any] = {"baseline": True}
        if orphan := next((trial for trial in self.orphans if trial.user_attrs.get("baseline")), None):
            self.orphans.remove(orphan)
            attributes["retry_of"] = orphan.number
        trial = self._ask(own, attributes, {name: self.distributions[name] for name in own})
        if not self.space.admits_own() or not self.fits({}):
            trial.set_constraint("outside_space", 1.0)
        return Candidate(trial.number, self.space.own_params, runs, trial)

    def revive(self, most: int) -> list[Candidate]:
        """The best trials of earlier calls. A study keeps no weights, so they are trained again."""
        best = ranked(
            [t for t in self.earlier if not t.user_attrs.get("baseline") and not t.constraints], self.study.direction
        )
        best = [trial for trial in best if self.fits(self.space.from_study(trial.params))]
        chosen = self.study.user_attrs.get("winners", [])
        best.sort(key=lambda trial: chosen.index(trial.number) if trial.number in chosen else len(chosen))
        return [self._candidate(trial, None) for trial in best[:most]]

    def ask(self, most: int) -> list[Candidate]:
        """Up to `most` new trials: first any that a killed process left unfinished."""
        asked: list[Candidate] = []
        sampler, retrying = self.study.sampler, bool(self.orphans)
        if isinstance(sampler, RefiningGrid) and not retrying:
            most = min(most, len(sampler.remaining(self.study, self.distributions)))
            self.exhausted = most == 0
        while len(asked) < most and not self.exhausted and (self.orphans or not (retrying and self.own_sampler)):
            if (trial := self._next_trial()) is None:
                self.exhausted = True
            elif self.fits(self.space.from_study(trial.params)):
                asked.append(self._candidate(trial, trial))
            else:
                trial.set_constraint("too_large", 1.0)
                self._tell(trial, None, TrialState.PRUNED)
                most -= 1
        return asked

    def report(self, candidate: Candidate, upto: int | None = None) -> None:
        if candidate.trial is not None:
            add_curve(candidate.trial, dict(enumerate((self.sign * candidate.curve[:upto]).tolist(), 1)))

    def tell(self, candidates: list[Candidate], *, cut_short: bool) -> None:
        with batched(self.study):
            for candidate in candidates:
                if (trial := candidate.trial) is None:
                    continue
                self.report(candidate)
                candidate.trial, cost = None, candidate.cost
                trial.set_user_attr("best_epoch", int(np.nanargmin(candidate.curve)) + 1 if math.isfinite(cost) else 0)
                if cause := candidate.error or (candidate.diverged and "The loss became NaN or infinite."):
                    self.failures[cause.splitlines()[0][:300]] += 1
                    trial.set_user_attr("error", cause[:2000])
                if candidate.error:
                    self._tell(trial, None, TrialState.FAIL)
                elif cut_short or candidate.diverged or not math.isfinite(cost):
                    if candidate.diverged:
                        trial.set_constraint("diverged", 1.0)  # so that samplers steer away from it
                    self._tell(trial, None, TrialState.PRUNED)
                else:
                    self._tell(trial, self.sign * cost, TrialState.COMPLETE)
                if not candidate.is_baseline:
                    self.proposer.learn(candidate.params, math.inf if candidate.diverged else cost)

    def _next_trial(self) -> optuna.Trial | None:
        if self.orphans:
            orphan = self.orphans.pop(0)
            return self._ask(
                self.space.from_study(orphan.params),
                {"retry_of": orphan.number, "retries": orphan.user_attrs.get("retries", 0) + 1},
            )
        if not self.own_sampler:
            params = self.proposer.propose()
            return None if params is None else self._ask(params, {})
        if self.inherited and not self.earlier and not isinstance(self.study.sampler, RefiningGrid):
            params = self.inherited.pop(0)
            return self._ask(
                {name: v for name, v in params.items() if name in self.space.axes and self.space.holds(name, v)}, {}
            )
        if not self.space.axes and self.count > 1:
            return None
        sampler = self.study.sampler
        if isinstance(sampler, GridSampler) and len(sampler._all_grids) < self.count:
            return None
        return self._ask(None, {})

    def _ask(self, params: Params | None, attributes: dict[str, Any], distributions: Any = None) -> optuna.Trial:
        if params is not None:
            self.study.enqueue_trial(self.space.to_study(params), attributes)
        self.count += 1
        return self.study.ask(self.distributions if distributions is None else distributions)

    def _tell(self, trial: optuna.Trial, value: float | None, state: TrialState) -> None:
        self.told += 1
        try:
            self.study.tell(trial, value, state)
        except RuntimeError as error:
            # A sampler that has run out calls Study.stop, which works only within optimize. The trial is recorded.
            if "Study.stop" not in str(error):
                raise
            self.exhausted = True

    def _candidate(self, trial: FrozenTrial | optuna.Trial, open_trial: optuna.Trial | None) -> Candidate:
        params = self.space.complete(self.space.from_study(trial.params))
        patience = params.get("patience", self.space.own.get("patience"))
        request = {"params": {k: v for k, v in params.items() if k != "patience"}, "plain": False, "calibrate": True}
        request["lenient"] = "patience" not in self.bench.options.space
        request["patience"] = patience if self.bench.learner.has_epochs else None
        return Candidate(
            trial.number, params, [self.bench.baseline(fold, **request) for fold in self.folds], open_trial
        )
