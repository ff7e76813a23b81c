"""A search's dealings with its Optuna study: which trial comes next, and how each one ended.

It knows nothing of models or rows. Settings go out, and curves of objectives come in, where lower is better.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.pruners import NopPruner
from optuna.samplers import BaseSampler, GridSampler, RandomSampler
from optuna.trial import TrialState

from autoreg.core.options import Options
from autoreg.core.randomness import derive
from autoreg.learners.identity import digest_of
from autoreg.learners.parameters import Params
from autoreg.search.failures import Failures
from autoreg.search.first_trials import fitted
from autoreg.search.grid import RefiningGrid
from autoreg.search.model_sampler import ModelSampler
from autoreg.search.priors import Symptoms
from autoreg.search.samplers import GRIDS, values_of
from autoreg.search.schedule import best_of
from autoreg.search.space import Space
from autoreg.search.stopping import Forecast
from autoreg.search.surrogate import Observation
from autoreg.search.winner import FEWEST_TO_SEE_LUCK, contenders
from autoreg.storage.studies import ORPHANED, OpenedStudy, open_study, ranked

_MAX_RETRIES = 3


class Proposal(NamedTuple):
    number: int
    params: dict[str, Any]


@dataclass
class _Running:
    trial: optuna.Trial
    params: Params
    """For the sampler to learn from. The baseline trains in another way than the rest, so it has none."""
    reported: int = 0


@contextmanager
def open_search_study(
    space: Space,
    sampler: BaseSampler | None,
    options: Options,
    *,
    metric: str,
    sign: float,
    identity: Callable[[], dict[str, str]],
    fits: Callable[[Params], bool] = lambda params: True,
) -> Iterator["SearchStudy"]:
    """`sign` turns an objective into the metric. `identity` digests all that a score depends on, but the space."""
    exact = space.fixed | {name: space.axes[name].ladder for name in space.labels}
    limits = options.max_parameters, options.weights
    with open_study(
        options.storage,
        options.study_name,
        identity=lambda: identity() | {"space": digest_of([repr(space.distributions), exact, *limits])},
        direction="maximize" if sign < 0 else "minimize",
        sampler=sampler or RandomSampler(options.seed),
        pruner=options.pruner or NopPruner(),
    ) as opened:
        opened.name_metric(metric)
        yield SearchStudy(space, opened, sampler, sign=sign, seed=options.seed, fits=fits)


class SearchStudy:
    """Trials go by their numbers. One that is not running, such as an earlier call's, may be told to no effect."""

    def __init__(
        self,
        space: Space,
        opened: OpenedStudy,
        sampler: BaseSampler | None,
        *,
        sign: float,
        seed: int,
        fits: Callable[[Params], bool],
    ) -> None:
        self.space, self.opened, self.sampler, self.sign, self._fits = space, opened, sampler, sign, fits
        self.optuna_study, self.changed, self.waited = opened.study, opened.changed, opened.waited
        self.inherited = [space.from_study(params) for params in opened.inherited]
        trials = self.optuna_study.get_trials(deepcopy=False)
        self.earlier = [trial for trial in trials if ORPHANED not in trial.system_attrs]
        self.orphans = [t for t in opened.orphans if t.user_attrs.get("retries", 0) < _MAX_RETRIES or _is_baseline(t)]
        self.count = self.told = len(self.earlier)
        self.curves = {t.number: [sign * v for _, v in sorted(t.intermediate_values.items())] for t in self.earlier}
        """Of the trials that have ended, in earlier calls too."""
        self.failures = Failures()
        self.admits_baseline = space.admits_own() and self.fits({})
        self.has_time_for: Callable[[Params], bool] = lambda params: True
        """autoreg's own sampler proposes only settings of which this holds."""
        self.sampler_ends = isinstance(sampler, GRIDS)
        self._running: dict[int, _Running] = {}
        self._distributions, self._exhausted = space.distributions, False
        self._points = math.inf if space.axes else 1
        if isinstance(sampler, GridSampler):
            self._points = math.prod(map(len, values_of(sampler).values()))
        self._seed = derive(seed, len(trials))
        self._waiting: deque[dict[str, Any]] = deque()
        """For autoreg's own sampler to try next."""
        self._model = ModelSampler(space, None, seed=self._seed, fits=self._may_propose)
        self._ended: dict[int, Observation] = {}
        self._baseline = -1
        """Its number, once it has ended."""
        for trial in sorted(self.earlier, key=lambda trial: trial.datetime_complete or datetime.min):  # as they ended
            self._observe(trial, trial.state, trial.value)
        if sampler and trials:
            sampler.reseed_rng()  # a seeded sampler would repeat its first trials

    def fits(self, params: Params) -> bool:
        try:
            return self._fits({**params, **self.space.fixed})
        except Exception:
            return True  # its trial will fail, and say why

    def baseline(self) -> Proposal:
        """Trial 0, with the user's own settings. If an earlier call ran it, no new trial begins."""
        space = self.space
        if done := next(filter(_is_baseline, self.earlier), None):
            return Proposal(done.number, space.own_params)
        # A value outside the user's own range cannot be recorded under that range's name.
        own = {name: v for name, v in space.own_params.items() if name in self._distributions and space.holds(name, v)}
        attributes: dict[str, Any] = {"baseline": True}
        if orphan := next(filter(_is_baseline, self.orphans), None):
            self.orphans.remove(orphan)
            attributes["retry_of"] = orphan.number
        trial = self._ask(own, attributes, {name: self._distributions[name] for name in own})
        self._running[trial.number] = _Running(trial, {})
        return Proposal(trial.number, space.own_params)

    def queue(self, guesses: Iterable[Params]) -> None:
        """Have autoreg's own sampler try the inherited settings first, and then these."""
        rng = np.random.default_rng(self._seed)
        self._waiting += fitted(self.space, self.inherited, rng, guesses=False)
        self._waiting += fitted(self.space, guesses, rng, guesses=True)

    def revive(self, most: int) -> list[Proposal]:
        """The best trials of earlier calls. A study keeps no weights, so they must be trained again."""
        sound = [trial for trial in self.earlier if not _is_baseline(trial) and "error" not in trial.user_attrs]
        best = ranked(sound, self.optuna_study.direction)
        chosen = self.optuna_study.user_attrs.get("winners", [])
        best.sort(key=lambda trial: chosen.index(trial.number) if trial.number in chosen else len(chosen))
        return list(islice((each for each in map(self._proposal, best) if self.fits(each.params)), most))

    def ask(self, most: int, *, hurried: bool = False) -> list[Proposal]:
        """Up to `most` new trials: first any that a killed process left unfinished. `hurried` fits no model."""
        asked: list[Proposal] = []
        only_retries = bool(self.orphans and self.sampler)
        if isinstance(self.sampler, RefiningGrid) and not self.orphans:
            most = min(most, len(self.sampler.remaining(self.optuna_study, self._distributions)))
        while len(asked) < most and not self._exhausted and (self.orphans or not only_retries):
            if (trial := self._next_trial(most - len(asked), hurried)) is None:
                self._exhausted = True
            elif self.fits((proposal := self._proposal(trial)).params):
                self._running[trial.number] = _Running(trial, proposal.params)
                asked.append(proposal)
            else:
                self.opened.steer_away(trial.number, "too_large")
                self._end(trial, None, TrialState.PRUNED)
                most -= 1
        return asked

    def ask_for(self, params: Params) -> Proposal:
        """A trial of just these settings, whatever the sampler."""
        proposal = self._proposal(trial := self._ask(params, {}))
        self._running[trial.number] = _Running(trial, proposal.params)
        return proposal

    def carry_on(self, number: int, *, has_advanced: bool) -> Proposal | None:
        """A trial of a killed call, or its retry if it was running. Retries are limited because a trial may be what
        kills the process, so a call that `has_advanced` the training uses none of them up."""
        if orphan := next(
            (t for t in (self.opened.orphans if has_advanced else self.orphans) if t.number == number), None
        ):
            proposal = self._proposal(trial := self._retry(orphan, counts=not has_advanced))
            self._running[trial.number] = _Running(trial, proposal.params)
            return proposal
        return next((self._proposal(trial) for trial in self.earlier if trial.number == number), None)

    def memory(self) -> dict[str, Any]:
        """What the choice of the next trials depends on, beyond the trials so far, as JSON values."""
        waiting = [self.space.to_study(params) for params in self._waiting]
        return {"seed": self._seed, "waiting": waiting, "model": self._model.memory()}

    def recall(self, memory: Mapping[str, Any]) -> None:
        self._seed, self._waiting = memory["seed"], deque(map(self.space.from_study, memory["waiting"]))
        self._model.recall(memory["model"])

    def start_model(self, symptoms: Symptoms, *, timed: bool) -> None:
        """Once the baseline has been told, have `ask_within` choose by a model of all trials, earlier calls' too."""
        self._model = ModelSampler(self.space, symptoms, seed=self._seed, timed=timed, fits=self.fits)
        for number in sorted(self._ended, key=lambda number: number != self._baseline):
            self._model.learn(self._ended[number], in_space=number != self._baseline or self.admits_baseline)

    def ask_within(self, left: float) -> tuple[Proposal, Forecast | None] | None:
        """One trial that can finish in so many seconds or points, and what `stopping.should_stop` needs to judge it.

        There is no forecast for a retry, inherited settings or a user's sampler, nor until some run has a score.
        """
        if self.sampler or self.orphans or self._has_waiting() or not self._model.can_forecast:
            return next(((proposal, None) for proposal in self.ask(self._model.full_cost() <= left)), None)
        if (plan := self._model.propose(left, self._running_params())) is None:
            return None
        proposal = self.ask_for(plan.params)
        # Until there is a model to return, no trial is stopped for being behind.
        return proposal, replace(plan.forecast, reserve=math.inf) if self.winner() is None else plan.forecast

    def winner(self) -> int | None:
        """The best complete trial. That is the baseline, if the space admits it, unless one beats it beyond noise."""
        rivals = self._contenders()
        return min(rivals, key=lambda number: rivals[number].best, default=None)

    def promises_more(self, number: int, than: int) -> bool | None:
        """Whether a trial's settings would do better than another's in a fresh training, by the model of all trials.

        None unless both have beaten the baseline, and the model has seen enough.
        """
        rivals, finished = self._contenders(), sum(each.finished for each in self._ended.values())
        if finished < FEWEST_TO_SEE_LUCK or not {number, than} <= rivals.keys() - {self._baseline}:
            return None
        one, other = self._model.expected_ends([rivals[number].params, rivals[than].params])
        return bool(one < other)

    def report(self, number: int, curve: Sequence[float]) -> None:
        """Record the points of a trial's curve that are new."""
        if (running := self._running.get(number)) and len(curve) > running.reported:
            new = enumerate(curve[running.reported :], running.reported + 1)
            self.opened.add_curve(number, {step: self.sign * float(objective) for step, objective in new})
            running.reported = len(curve)

    def should_prune(self, number: int, curve: Sequence[float]) -> bool:
        """Record the new points, in place of `report`, and ask the user's pruner after each."""
        running = self._running.get(number)
        while running and running.reported < len(curve):
            running.trial.report(self.sign * curve[running.reported], running.reported + 1)
            running.reported += 1
            if running.trial.should_prune():
                return True
        return False

    def tell(
        self,
        number: int,
        curve: Sequence[float],
        *,
        cut_short: bool = False,
        error: str | None = None,
        traceback: str | None = None,
        diverged: bool = False,
        value: float | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """End a trial. Its objective is the best point of its curve, or else `value`. Under a timeout, the model reads
        what it cost from the attribute `seconds`."""
        self.report(number, curve)
        if (running := self._running.pop(number, None)) is None:
            return
        trial, objective, self.curves[number] = running.trial, math.inf if error else best_of(curve), list(curve)
        trial.set_user_attr("best_epoch", self.curves[number].index(objective) + 1 if math.isfinite(objective) else 0)
        objective = objective if value is None or error else value
        for name, each in (attributes or {}).items():
            trial.set_user_attr(name, each)
        if cause := error or (diverged and "The loss became NaN or infinite."):
            self.failures.add(cause, traceback)
            trial.set_user_attr("error", cause[:2000])
        if traceback:
            trial.set_user_attr("traceback", traceback[-10_000:])
        if error:
            self._end(trial, None, TrialState.FAIL)
        elif cut_short or diverged or not math.isfinite(objective):
            if diverged:
                self.opened.steer_away(number, "diverged")
            self._end(trial, None, TrialState.PRUNED)
        else:
            self._end(trial, self.sign * objective, TrialState.COMPLETE)

    def _observe(self, trial: optuna.trial.BaseTrial, state: TrialState, value: float | None) -> None:
        """Note a trial that has ended, in this call or an earlier one."""
        attributes, complete = trial.user_attrs, state == TrialState.COMPLETE
        is_baseline, objective = attributes.get("baseline"), None if value is None else self.sign * value
        self._ended[trial.number] = observed = Observation(
            params=self.space.own_params if is_baseline else self._proposal(trial).params,
            curve=self.curves.get(trial.number, ()),
            finished=complete,
            seconds=attributes.get("seconds", 0.0),
            value=math.inf if "error" in attributes else objective if complete else None,
        )
        self._baseline = trial.number if is_baseline else self._baseline
        if not is_baseline:  # in autoreg's loop it trains in another way than the rest
            self._model.learn(observed)

    def _contenders(self) -> dict[int, Observation]:
        overfit = (self._model.prior.symptoms or Symptoms()).overfit or 0.0
        return contenders(self._ended, self._baseline, admits_baseline=self.admits_baseline, overfit=overfit)

    def _may_propose(self, params: Params) -> bool:
        try:
            return self.fits(params) and self.has_time_for(self.space.complete(params))
        except Exception:
            return True  # its model cannot be built, so its trial will fail, and say why

    def _running_params(self) -> list[Params]:
        return [each.params for each in self._running.values() if each.params]

    def _has_waiting(self) -> bool:
        waiting, running = self._waiting, self._running_params()
        while waiting and not (self._model.is_new(waiting[0], running) and self._may_propose(waiting[0])):
            waiting.popleft()
        return bool(waiting)

    def _next_trial(self, wanted: int, hurried: bool) -> optuna.Trial | None:
        space = self.space
        if self.orphans:
            return self._retry(self.orphans[0])
        if self.sampler is None:
            if not self._has_waiting():
                self._waiting += self._model.propose_many(wanted, self._running_params(), hurried=hurried)
            return self._ask(self._waiting.popleft(), {}) if self._waiting else None
        if self.inherited and not self.earlier and not isinstance(self.sampler, RefiningGrid):
            given = self.inherited.pop(0).items()
            return self._ask({name: v for name, v in given if name in space.axes and space.holds(name, v)}, {})
        return self._ask(None, {}) if self.count <= self._points else None

    def _retry(self, orphan: optuna.trial.FrozenTrial, *, counts: bool = True) -> optuna.Trial:
        self.orphans = [each for each in self.orphans if each is not orphan]
        attributes = {"retry_of": orphan.number, "retries": orphan.user_attrs.get("retries", 0) + counts}
        return self._ask(self.space.from_study(orphan.params), attributes)

    def _ask(self, params: Params | None, attributes: Mapping[str, Any], distributions: Any = None) -> optuna.Trial:
        if params is not None:
            self.optuna_study.enqueue_trial(self.space.to_study(params), dict(attributes))
        self.count += 1
        return self.optuna_study.ask(self._distributions if distributions is None else distributions)

    def _end(self, trial: optuna.Trial, value: float | None, state: TrialState) -> None:
        self.told += 1
        self._observe(trial, state, value)
        if not self.admits_baseline:
            self.opened.set_feasible(trial.number, trial.number != self._baseline)
        try:
            self.optuna_study.tell(trial, value, state)
        except RuntimeError as error:
            # A sampler that has run out calls Study.stop, which works only within optimize. The trial is recorded.
            if "Study.stop" not in str(error):
                raise
            self._exhausted = True

    def _proposal(self, trial: optuna.trial.BaseTrial) -> Proposal:
        return Proposal(trial.number, self.space.complete(self.space.from_study(trial.params)))


def _is_baseline(trial: optuna.trial.FrozenTrial) -> bool:
    return bool(trial.user_attrs.get("baseline"))
