"""`prefer` for the user's own training code: the best model with half the budget, and then smaller ones."""

import math
import time
from dataclasses import dataclass, field, replace

from optuna.samplers import BaseSampler

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.learners.own.runner import Outcome
from autoreg.learners.own.settings import Discovery
from autoreg.search.own_loop import OwnSearch
from autoreg.search.own_trial import OwnTrial, Stopper
from autoreg.search.preference import HELD_BACK, Preference, SizedTrial, Trade, check_size_can_change, size_ladders
from autoreg.search.space import Space
from autoreg.search.stopping import Forecast
from autoreg.search.study import Proposal


def check_preference(options: Options) -> None:
    if options.prefer == "fastest":
        raise InputError(
            'prefer="fastest" must time predictions, and only your own training code has the rows and knows how to '
            'feed them. Pass prefer="smallest", or let autoreg do the training with tune(model, data).'
        )


def own_preference(discovery: Discovery, space: Space, options: Options, sign: int) -> Preference:
    if not discovery.layouts:
        raise InputError(
            'prefer="smallest" counts the parameters of the model that autoreg.prepare is given, and your code gave '
            "it none. Call autoreg.prepare(model) on a PyTorch model, or leave prefer out."
        )
    check_size_can_change(space, ladders := size_ladders(space, discovery.n_parameters), options)
    return Preference(options, space, ladders, unit="parameters", sign=sign)


@dataclass
class PreferringOwnSearch(OwnSearch):
    preference: Preference | None = None
    """None if the time ran out in the user's own run."""
    trade: Trade | None = None
    """Set once the search has run."""
    _finishers: dict[int, OwnTrial] = field(default_factory=dict)
    """Only those that may yet be chosen keep their models."""
    _smaller: set[int] = field(default_factory=set)

    @property
    def winner(self) -> OwnTrial:
        trade = self.trade or self._present_trade()
        return self._finishers[trade.chosen.number] if trade else super().winner

    def run(self) -> None:
        check_preference(self.options)
        super().run()
        self.trade = self.trade or self._present_trade()
        if self.trade:
            self.study.optuna_study.set_user_attr("winners", [self.trade.chosen.number])

    def _begin(self, baseline: Outcome, space: Space, sampler: BaseSampler | None) -> None:
        if not baseline.stopped:
            self.preference = own_preference(baseline.discovery, space, self.options, self.metric.sign)
        super()._begin(baseline, space, sampler)
        if self.preference:
            self.preference.baseline = self.baseline.number
        for earlier in self.study.earlier:
            if trial := OwnTrial.stored(self.opened, f"finisher {earlier.number}"):
                self._add(trial)

    def _ask_one(self, left: float) -> tuple[Proposal, Forecast | None] | None:
        if self.preference is None or not self._proposes:
            return super()._ask_one(left)
        seeks_best = self.study.count < (1 - HELD_BACK) * (self.options.n_trials or math.inf)
        seeks_best &= time.monotonic() < self.started + (1 - HELD_BACK) * (self.options.timeout or math.inf)
        whole = self.deadline - self.started if self._is_timed else self._in_points(self._trainings * self.length)
        for_best = left - HELD_BACK * whole if math.isfinite(whole) else left
        if seeks_best and for_best > 0 and (found := super()._ask_one(for_best)):
            return found
        for params in self.preference.propose(1):
            self._smaller.add((proposal := self.study.ask_for(params)).number)
            return proposal, None
        return super()._ask_one(left)

    def _stopper(self, number: int, forecast: Forecast | None, most_logs: int | None) -> Stopper:
        """A smaller model trails the best by design, so it runs to its end. Where they cannot be told, all do."""
        stopper = super()._stopper(number, forecast, most_logs)
        if number not in self._smaller and (self._proposes or self.options.pruner is not None):
            return stopper

        def reporting(curve: list[float]) -> bool:
            self._show(running=len(curve) / self._in_points(self.length))
            self.study.report(number, curve)
            return False

        return replace(stopper, has_fallen_behind=reporting if self.runs_here else _never, best_objective=math.inf)

    def _consider(self, trial: OwnTrial) -> None:
        may_win = math.isfinite(trial.objective) and (self.study.admits_baseline or trial is not self.baseline)
        if may_win and trial.number not in self._finishers:
            self._add(replace(trial, outcome=replace(trial.outcome)))  # a copy, which keeps its model if it loses
            if self.options.storage is not None:
                trial.store(self.opened, f"finisher {trial.number}")
        super()._consider(trial)
        wanted = {*(self.preference.contenders() if self.preference else ()), self.best and self.best.number}
        for number in self._finishers.keys() - wanted:
            self._finishers[number].outcome.model = None

    def _train_stored_winner(self) -> None:
        if self.preference is None or (trade := self._present_trade()) is None:
            return super()._train_stored_winner()
        self.best = self.winner
        super()._train_stored_winner()
        self._add(self.best)  # unless the code is seeded, it now has another score
        now = self.preference.trade(self._finishers)
        self.trade = replace(now, chosen=self.preference.trials[trade.chosen.number])

    def _add(self, trial: OwnTrial) -> None:
        size = trial.outcome.n_parameters or self.discovery.n_parameters(trial.params)
        if self.preference and size and size <= (self.options.max_parameters or math.inf):
            self._finishers[trial.number] = trial
            self.preference.add(SizedTrial(trial.number, trial.params, trial.objective, size))

    def _present_trade(self) -> Trade | None:
        if self.preference is None or not self._finishers:
            return None
        return self.preference.trade(self._finishers, self.best.number if self.best else None)

    @property
    def _proposes(self) -> bool:
        return bool(self.preference and self.preference.ladders) and not self.study.sampler_ends


def _never(curve: list[float]) -> bool:
    return False
