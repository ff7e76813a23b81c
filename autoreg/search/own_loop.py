"""The search over the user's own training code, whose trials can run and report but not pause.

Trial 0 shows the space, so it runs before the study is given one. The study keeps what it showed for later calls.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from optuna.pruners import NopPruner
from optuna.samplers import BaseSampler, RandomSampler

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.learners.identity import digest_of
from autoreg.learners.own.runner import Outcome, Runner, check_baseline
from autoreg.learners.own.settings import Discovery, Settings
from autoreg.search import schedule
from autoreg.search.own_space import LoggedMetric, admits_baseline, check_options, fits, plan_own_space
from autoreg.search.own_trial import OwnTrial, Stopper
from autoreg.search.own_workers import OwnRequest, open_executor, train_together
from autoreg.search.priors import Symptoms
from autoreg.search.space import Space
from autoreg.search.stopping import Forecast, should_stop
from autoreg.search.study import Proposal, SearchStudy
from autoreg.storage.studies import OpenedStudy, open_study
from autoreg.training.executors.local import LocalExecutor

USUAL_TRAININGS = 10
"""The budget of a call that sets none."""
_MOST_FAILURES = 10
"""In a row. A trial that fails before it logs spends none of the budget."""
_RETRAINING_MARGIN = 1.2
"""On the seconds that an earlier call's winner took, which must train again to give a model."""
_CLOSING_SHARE = 0.005
"""Of the timeout, for making the result."""

ShowProgress = Callable[[float, str], object]


@contextmanager
def open_own_search(
    runner: Runner, options: Options, show: ShowProgress, kind: type["OwnSearch"] | None = None
) -> Iterator["OwnSearch"]:
    check_options(options)
    metric, started = LoggedMetric.of(options), time.monotonic()
    with _open(runner, options, metric) as opened, open_executor(runner, options) as executor:
        search = (kind or OwnSearch)(runner, options, metric, opened, executor, show, started + opened.waited)
        if options.pruner is not None and not search.runs_here:
            raise InputError("A pruner asks the study at every log, which a worker cannot. Pass n_jobs=1 with it.")
        yield search


def _open(runner: Runner, options: Options, metric: LoggedMetric) -> AbstractContextManager[OpenedStudy]:
    def identity() -> dict[str, str]:
        space = digest_of([options.space, options.max_parameters, *filter(None, [options.prefer])])
        return {"code": runner.digest(), "metric": metric.name, "space": space}

    return open_study(
        options.storage,
        options.study_name,
        identity=identity,
        direction="minimize" if metric.sign > 0 else "maximize",
        sampler=RandomSampler(options.seed),
        pruner=options.pruner or NopPruner(),
    )


@dataclass
class OwnSearch:
    runner: Runner
    options: Options
    metric: LoggedMetric
    opened: OpenedStudy
    executor: Any
    show: ShowProgress
    started: float
    """On `time.monotonic`."""
    baseline: OwnTrial = field(init=False)
    study: SearchStudy = field(init=False)
    best: OwnTrial | None = None
    spent: int = 0
    """Calls of `log` in the whole study."""
    interrupted: bool = False
    _symptoms: Symptoms = field(init=False)
    _has_model: bool = False
    """Whether the study chooses by a model of its trials."""
    _failures: int = 0
    _finished: list[tuple[int, float]] = field(default_factory=list)
    """The logs and the seconds of each run that ended by itself."""

    @property
    def winner(self) -> OwnTrial:
        return self.best or self.baseline

    @property
    def discovery(self) -> Discovery:
        return self.baseline.outcome.discovery

    @property
    def length(self) -> int:
        """The logs of one training."""
        return len(self.baseline.outcome.points)

    @property
    def deadline(self) -> float:
        return self.started + (1 - _CLOSING_SHARE) * (self.options.timeout or math.inf)

    @property
    def runs_here(self) -> bool:
        return isinstance(self.executor, LocalExecutor) and self.executor.cores == 1

    def run(self) -> None:
        stored = OwnTrial.stored(self.opened, "baseline")
        outcome = stored.outcome if stored else run_baseline(self.runner, self.metric, self.deadline)
        if outcome.stopped:
            # The time ran out in the user's own run. What it showed of the space may be partial, so nothing is stored.
            with _open(self.runner, replace(self.options, storage=None), self.metric) as self.opened:
                self._begin(outcome, Space({}, {}, {}, {}), None)
            return
        self._begin(outcome, *plan_own_space(outcome.discovery, self.options))
        if stored is None and self.options.storage is not None:
            self.baseline.store(self.opened, "baseline")
        self.baseline.lost_model = bool(stored and stored.lost_model)
        self.best = OwnTrial.stored(self.opened, "best")
        self._consider(self.baseline)
        self._symptoms = Symptoms.of(outcome.curve("val_loss"), outcome.curve("train_loss"), self.discovery.training)
        try:
            while self._run_round():
                pass
            self._train_stored_winner()
        except KeyboardInterrupt:
            self.interrupted = True
            self.executor.close()
        if self.best is None:
            raise KeyboardInterrupt if self.interrupted else self.study.failures.error(self.study.count)
        self.study.optuna_study.set_user_attr("winners", [self.best.number])

    def _begin(self, baseline: Outcome, space: Space, sampler: BaseSampler | None) -> None:
        opened, options = self.opened, self.options
        opened.name_metric(self.metric.name)
        opened.study.sampler = sampler or opened.study.sampler
        small_enough = partial(fits, baseline.discovery, options)
        self.study = SearchStudy(space, opened, sampler, sign=self.metric.sign, seed=options.seed, fits=small_enough)
        self.study.admits_baseline = admits_baseline(baseline.discovery, options, space)
        self.study.queue([])
        self.baseline = OwnTrial.of(self.study.baseline(), baseline, self.metric)
        self._tell(self.baseline)
        # A trial that was killed is charged for its curve.
        trials = opened.study.get_trials(deepcopy=False)
        self.spent = sum(trial.user_attrs.get("logs", len(trial.intermediate_values)) for trial in trials)

    def _run_round(self) -> bool:
        """One trial for each worker. Returns whether there may be another round."""
        count, asked = self.study.count, self._ask()
        share = (self._trainings * self.length - self.spent) / max(1, len(asked))
        most_logs = int(share) if math.isfinite(share) else None
        stoppers = [self._stopper(proposal.number, forecast, most_logs) for proposal, forecast in asked]
        requests = [
            OwnRequest(Settings(proposal.params, self.discovery, most_logs), stopper, self._search_deadline)
            for (proposal, _), stopper in zip(asked, stoppers, strict=True)
        ]
        try:
            train_together(self.executor, requests)
        finally:
            for (proposal, _), run, stopper in zip(asked, (each.run for each in requests), stoppers, strict=True):
                outcome = run.outcome or Outcome(stopper.points, stopped=not run.error, error=run.error)
                self._consider(self._tell(OwnTrial.of(proposal, outcome, self.metric)))
        return self.study.count > count and self._failures < _MOST_FAILURES

    def _ask(self) -> list[tuple[Proposal, Forecast | None]]:
        """Only trials that can finish, since no other can win."""
        asked: list[tuple[Proposal, Forecast | None]] = []
        has_good_run = self.best or math.isfinite(self.baseline.objective)
        if not self._has_model and has_good_run and self.study.space.axes:
            self.study.start_model(self._symptoms, timed=self._is_timed)
            self._has_model = True
        while len(asked) < self.executor.cores and self.study.count < (self.options.n_trials or math.inf):
            seconds = self._search_deadline - time.monotonic()
            logs = self._trainings * self.length - self.spent - len(asked) * self.length
            if seconds < min(each for _, each in self._finished) or logs < self.length:
                break
            if (found := self._ask_one(seconds if self._is_timed else self._in_points(logs))) is None:
                break
            asked.append(found)
        return asked

    def _ask_one(self, left: float) -> tuple[Proposal, Forecast | None] | None:
        return self.study.ask_within(left)

    def _in_points(self, logs: float) -> float:
        """Of a curve, to which not every log need add."""
        return logs * len(self.metric.objectives(self.baseline.outcome)) / self.length

    def _stopper(self, number: int, forecast: Forecast | None, most_logs: int | None) -> Stopper:
        study, length = self.study, round(self._in_points(self.length))
        rule: Callable[[list[float]], bool]
        if forecast is None:
            others = list(study.curves.values()) if self.best else []  # until one can win, none is behind
            rule = partial(schedule.should_stop, others=others, length=length, annealed=self._symptoms.annealed)
        elif self._is_timed:
            rule = partial(_stops_in_time, forecast, time.time() + self._search_deadline - time.monotonic())
        else:
            rule = partial(_stops_in_points, forecast, self._in_points(most_logs or math.inf))

        def reporting(curve: list[float]) -> bool:
            self._show(running=len(curve) / length)
            if self.options.pruner is not None:
                return study.should_prune(number, curve) and len(curve) != length
            study.report(number, curve)
            return rule(curve)

        usual_logs = self.length if all(logs == self.length for logs, _ in self._finished) else None
        return Stopper(self.metric, reporting if self.runs_here else rule, most_logs, usual_logs, self._best_objective)

    def _tell(self, trial: OwnTrial) -> OwnTrial:
        outcome, curve = trial.outcome, self.metric.objectives(trial.outcome)
        finished = not outcome.stopped and not outcome.error
        self.study.tell(
            trial.number,
            curve,
            value=trial.objective if finished else None,
            attributes={"logs": len(outcome.points), "seconds": outcome.seconds},
            cut_short=outcome.stopped,
            error=outcome.cause,
            traceback=outcome.error,
            diverged=finished and bool(curve) and math.isinf(trial.objective),
        )
        self.spent += len(outcome.points)
        self._failures = self._failures + 1 if outcome.error or not curve else 0
        if math.isfinite(trial.objective) or trial is self.baseline:
            self._finished.append((len(outcome.points), outcome.seconds))
        self._show()
        return trial

    def _consider(self, trial: OwnTrial) -> None:
        """Only the best trial keeps its model."""
        loser: OwnTrial | None = trial
        if self._takes_the_lead(trial):
            loser, self.best = self.best, trial
            if self.options.storage is not None:
                trial.store(self.opened, "best")
        if loser:
            loser.outcome.model = None

    def _takes_the_lead(self, trial: OwnTrial) -> bool:
        """A network's score is partly its seed's luck, above all near a rate that is too high. Users keep the settings
        and not the seed, so once there are enough trials, similar ones count too."""
        if self.best and self._has_model and self.discovery.training.get("steps"):
            promises_more = self.study.promises_more(trial.number, than=self.best.number)
            if promises_more is not None:
                return promises_more
        return trial.objective < self._best_objective and trial.number == self.study.winner()

    def _train_stored_winner(self) -> None:
        if (best := self.best) and best.lost_model:
            settings = Settings(best.params, self.discovery)
            outcome = self.runner.run(settings, lambda point: False, self.deadline - time.monotonic())
            again = OwnTrial.of(Proposal(best.number, best.params), outcome, self.metric)
            if math.isfinite(again.objective):
                self.best, self.baseline = again, again if best.number == self.baseline.number else self.baseline

    @property
    def _best_objective(self) -> float:
        return self.best.objective if self.best else math.inf

    @property
    def _is_timed(self) -> bool:
        return self.options.timeout is not None and self.options.trainings is None

    @property
    def _trainings(self) -> float:
        has_limit = self.options.timeout or self.options.n_trials or self.study.sampler_ends
        return self.options.trainings or (math.inf if has_limit else USUAL_TRAININGS)

    @property
    def _search_deadline(self) -> float:
        return self.deadline - (_RETRAINING_MARGIN * self.winner.outcome.seconds if self.winner.lost_model else 0)

    def _show(self, running: float = 0.0) -> None:
        options, best = self.options, self.best
        by_time = (time.monotonic() - self.started) / (options.timeout or math.inf)
        by_logs = (self.spent / max(1, self.length) + running) / self._trainings
        by_trials = (self.study.told + running) / (options.n_trials or math.inf)
        leader = f", best {self.metric.name} {self.metric.sign * best.objective:.4g}" if best else ""
        self.show(max(by_time, by_logs, by_trials), f"{self.study.count} trials{leader}")


def _stops_in_points(forecast: Forecast, points: float, curve: list[float]) -> bool:
    return should_stop(forecast, curve, points - len(curve))


def _stops_in_time(forecast: Forecast, end: float, curve: list[float]) -> bool:
    """`end` is on the wall clock, which is the one that machines share."""
    return should_stop(forecast, curve, end - time.time())


def run_baseline(runner: Runner, metric: LoggedMetric, deadline: float) -> Outcome:
    outcome = runner.run(None, lambda point: False, deadline - time.monotonic())
    check_baseline(outcome, metric.name)
    return outcome
