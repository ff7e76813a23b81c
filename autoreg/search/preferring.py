"""The search under `prefer`: find the best model with half the budget, and then smaller ones that come near it."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from autoreg.data.inputs import thinned
from autoreg.search import schedule
from autoreg.search.budget import Budget
from autoreg.search.candidate import Candidate
from autoreg.search.loop import Search
from autoreg.search.preference import HELD_BACK, Preference, SizedTrial, Trade, check_size_can_change, size_ladders
from autoreg.search.schedule import Rung
from autoreg.search.space import Space
from autoreg.search.study import Proposal, SearchStudy
from autoreg.training.context import Context
from autoreg.training.requests import TrainRequest

_ROUND, _MOST_ROUNDS = 3, 4
"""How many smaller models train at once, unless there are more cores, and how often in a call with no budget."""
_SLOWER = 2
"""A small network learns slowly, so it may train on to so many times `max_epochs`."""
_PAST_THE_BEST = "past the best"
"""Tells a killed call's next attempt that the part of the budget which was held back is free."""
_MOST_TIMED_ROWS, _PASS_SECONDS = 1024, 0.002
_MOST_PASSES, _TIMING_SECONDS = 20, 0.01


def preference_of(context: Context, space: Space) -> Preference:
    options, learner = context.options, context.learner
    size = learner.extensions.size
    ladders = size_ladders(space, None if size else learner.tunables.n_parameters)
    if size is None:
        check_size_can_change(space, ladders, options)
    unit = "seconds per row" if options.prefer == "fastest" else size.unit if size else "parameters"
    return Preference(options, space, ladders, unit=unit, sign=context.evaluator.objective.sign)


class PreferringSearch(Search):
    trade: Trade | None = None
    """Set once the search has run. The chosen trial is then the first of the `finalists`."""

    def __init__(
        self, context: Context, study: SearchStudy, deadline: float, progress: Callable[[Search], None]
    ) -> None:
        self.preference = preference_of(context, study.space)
        self._proposes = bool(self.preference.ladders) and not study.sampler_ends
        self._holds_back = self._is_shrinking = False
        self._measured: set[int] = set()
        super().__init__(context, study, deadline, progress)
        self.preference.baseline = self.baseline.number
        for trial in study.earlier:
            if trial.value is not None and "size" in trial.user_attrs and trial.number != self.baseline.number:
                params = study.space.complete(study.space.from_study(trial.params))
                self.preference.add(
                    SizedTrial(trial.number, params, study.sign * trial.value, trial.user_attrs["size"])
                )

    def run(self) -> None:
        super().run()
        self._holds_back, usual = False, self.finalists[0]
        if self.baseline_finished:
            self._tell(self.baseline, cut_short=False)
        self._measure(usual)
        held = {each.number: each for each in (*self.finalists, self.baseline) if each.number in self.preference.trials}
        self.trade = self.preference.trade(held, usual.number)
        # The larger finalists stay, as teachers.
        chosen = held[self.trade.chosen.number]
        self.finalists = [chosen, *(each for each in self.finalists if each is not chosen)]

    @property
    def budget(self) -> Budget:
        whole = super().budget
        if not self._holds_back:
            return whole
        trials = max(0, (whole.n_trials or 0) - max(1, self.resumption.position.earlier_trials))
        epochs = ((self.options.trainings or 1) - 1) * (whole.baseline_epochs or 0)
        return replace(
            whole,
            n_trials=whole.n_trials and whole.n_trials - math.ceil(HELD_BACK * trials),
            epochs_left=max(0, whole.epochs_left - int(HELD_BACK * epochs)),
        )

    def _search_deadline(self) -> float:
        end, began = super()._search_deadline(), self.deadline - self._budget.seconds
        return end - HELD_BACK * (end - began) if self._holds_back and self._budget.timed else end

    def _measure_baseline(self) -> None:
        super()._measure_baseline()  # for which nothing is held back
        self._holds_back = self._proposes and _PAST_THE_BEST not in self.resumption.position.settled

    def _run_brackets(self) -> None:
        if self._holds_back or not self._proposes:
            super()._run_brackets()
        if not self._proposes:
            return
        self._holds_back = False
        self.resumption.settle(_PAST_THE_BEST, 1)
        whole = self.budget
        if whole.timed or whole.n_trials or whole.baseline_epochs:
            while self._run_round(or_any=True) and not self._must_end():
                pass
        elif self.study.optuna_study.user_attrs.get("shrunk_within") != self.preference.within:
            for _ in range(1 if whole.heavy else _MOST_ROUNDS):
                self._run_round(or_any=False)
            self.study.optuna_study.set_user_attr("shrunk_within", self.preference.within)

    def _run_round(self, *, or_any: bool) -> bool:
        """Smaller models or, if none is left to try, a usual bracket. Returns whether any trial began."""
        budget, left, count = self.budget, self._left(), self.study.count
        unhalved = replace(budget, one_by_one=max(_ROUND, budget.cores))
        # However short the time that was held back, one round must use it.
        smaller = self.preference.propose(
            schedule.bracket_size(unhalved, left, is_first=left > 0 and not self._is_shrinking)
        )
        self._is_shrinking = bool(smaller)
        proposals = [self.study.ask_for(params) for params in smaller]
        if or_any and not smaller:
            proposals = self._ask(schedule.bracket_size(budget, left, is_first=False))
        if proposals:
            self._bracket = [self._candidate(each) for each in proposals]
            self._run_bracket(is_first=False)
        return self.study.count > count

    def _rungs(self, *, is_first: bool) -> list[Rung]:
        """Small models start slowly, so halving would prune them first. Where they cannot be told, all finish."""
        if self._is_shrinking:
            epochs = self._budget.max_epochs * (_SLOWER if self._budget.may_train_on else 1)
            return [Rung(max([epochs, *(each.epochs for each in self.finalists[:1])]), 1, "end")]
        rungs = super()._rungs(is_first=is_first)
        if self._proposes or self.options.pruner is not None:
            return rungs
        return [rung for rung in rungs if rung.then not in ("halve", "check")]

    def _to_revive(self) -> list[Proposal]:
        found = {number: self.preference.trials[number].params for number in sorted(self.preference.contenders())}
        return [Proposal(*each) for each in found.items()] or super()._to_revive()

    def _complete(self, numbers: Iterable[int]) -> None:
        """An earlier call's small model may have trained on past `max_epochs`, as here only a leader would."""
        ending = self._numbered(numbers)
        requests = [
            TrainRequest(run, len(self.study.curves[each.number]), deadline=self._search_deadline())
            for each in ending
            if each in self._revived and not self.interrupted
            for run in each.runs
        ]
        if unfinished := [request for request in requests if request.is_open]:
            self.context.train(unfinished)
        super()._complete([each.number for each in ending])

    def _worth_keeping(self, ranked: list[Candidate]) -> list[Candidate]:
        leaders, contenders = super()._worth_keeping(ranked), self.preference.contenders()
        return [each for each in ranked if each in leaders or each.number in contenders]

    def _further_folds(self) -> int:
        """The band must hold every trial to the same rows, and the time goes on smaller models."""
        return 0

    def _tell(self, each: Candidate, *, cut_short: bool, **attributes: float) -> None:
        may_win = math.isfinite(each.objective) and (self.study.admits_baseline or each is not self.baseline)
        if may_win and not (cut_short or each.diverged or self.trade):
            attributes["size"] = self._measure(each)
        super()._tell(each, cut_short=cut_short, **attributes)

    def _measure(self, each: Candidate) -> float:
        if each.number not in self._measured:
            self._measured.add(each.number)
            self.preference.add(SizedTrial(each.number, each.params, each.objective, self._size(each)))
        return self.preference.trials[each.number].size

    def _size(self, each: Candidate) -> float:
        if self.options.prefer == "fastest":
            return self._seconds_per_row(each)
        size = self.learner.extensions.size
        return size.of(each.run) if size else self.learner.tunables.n_parameters(each.run.spec.params) or 0

    def _seconds_per_row(self, each: Candidate) -> float:
        """The quickest of several passes, since whatever else the machine does can only slow one."""
        split = self.context.problem.split
        affordable = int(_PASS_SECONDS / max(self.learner.traits.seconds_per_row, 1e-12))
        rows = thinned(split.train, min(_MOST_TIMED_ROWS, max(len(split.val), affordable)))
        passes: list[float] = []
        while len(passes) < 2 or (len(passes) < _MOST_PASSES and sum(passes) < _TIMING_SECONDS):
            start = time.perf_counter()
            self.learner.outputs(each.run, rows)
            passes.append(time.perf_counter() - start)
        return min(passes) / len(rows)
