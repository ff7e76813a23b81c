"""The search loop: ask the schedule what to train, train it, and tell the study. The clock is read here."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from autoreg.learners.parameters import Params
from autoreg.search import constants, schedule
from autoreg.search.budget import Budget
from autoreg.search.candidate import Candidate
from autoreg.search.cross_check import add_fold
from autoreg.search.full_runs import new_run
from autoreg.search.preparation import budget_of, search_folds
from autoreg.search.resumption import Resumption
from autoreg.search.samplers import learns_from_results
from autoreg.search.schedule import Allowance, Rung, Standing
from autoreg.search.scheduled import near_own_settings, seconds_to_finish
from autoreg.search.study import Proposal, SearchStudy
from autoreg.training.context import Context
from autoreg.training.requests import TrainRequest

_MOST_SPENT = 0.9
"""The share of a timeout that killed attempts at the call may take from this one."""


class Search:
    def __init__(
        self, context: Context, study: SearchStudy, deadline: float, progress: Callable[["Search"], None]
    ) -> None:
        """`deadline` is for the search and the finish together."""
        self.context, self.study, self.deadline, self.progress = context, study, deadline, progress
        self.options, self.learner, self.folds = context.options, context.learner, search_folds(context)
        judged_alone = self.options.pruner is not None or learns_from_results(study.sampler)
        self._scheduled = self.learner.traits.scheduled_training
        # Rungs that end by the clock would compare trials at different points of the schedule, and leave some mid-way.
        self._whole_trials = self._scheduled is not None and deadline < math.inf
        if self._whole_trials:
            study.has_time_for = self._has_time_for
        one_by_one = context.executor.cores if judged_alone or self._whole_trials else 0
        if learns_from_results(study.sampler) and self.options.n_trials:
            one_by_one = min(one_by_one, math.ceil(self.options.n_trials / constants.FEWEST_ROUNDS))
        self._budget = replace(budget_of(context), seconds=deadline - time.monotonic(), one_by_one=one_by_one)
        self.baseline = Candidate(*study.baseline(), [context.baseline(fold) for fold in self.folds])
        context.restore(self.baseline.runs)
        self.finalists: list[Candidate] = []
        """The best candidates, best first, with their weights."""
        self.interrupted = False
        self.notes: list[str] = []
        """What went wrong after the search without losing the model."""
        self._bracket: list[Candidate] = []
        self._revived: list[Candidate] = []
        self._modelled = 0
        self.resumption = Resumption(context, study)
        self._position = self.resumption.position

    def run(self) -> None:
        position = self._position
        try:
            self._resume()
            self._measure_baseline()
            if position.rungs:
                self._finish_bracket()
            if position.stage == "brackets":
                self._run_brackets()
                position.stage = "cross-check"
                self._save_position()
            if position.stage == "cross-check":
                self._cross_check()
                position.stage = "finish"
                self._save_position()
        except KeyboardInterrupt:
            self.interrupted = True
            self.resumption.forget_position()  # its trials end here
            self.context.executor.close()
            self._prune(each.number for each in sorted(self._bracket, key=lambda each: each.objective)[1:])
            self._complete([each.number for each in self._bracket])
        if self._baseline_wins():
            self.finalists.insert(0, self.baseline)
        if not self.finalists:
            self._tell(self.baseline, cut_short=not self.baseline_finished)
            self.resumption.close(is_done=not self.interrupted)
            raise KeyboardInterrupt if self.interrupted else self.study.failures.error(self.study.count)

    def close(self, winners: list[Candidate]) -> None:
        self._tell(self.baseline, cut_short=not self.baseline_finished)
        if not self.baseline_finished and not self.interrupted:
            seconds = self.baseline.seconds + schedule.baseline_needs(self.budget, self._so_far(), likely=True)
            self.notes.append(f"Your own training would take about {float(f'{seconds:.2g}'):g} s to finish.")
        self.study.optuna_study.set_user_attr("winners", [each.number for each in winners])

    @property
    def budget(self) -> Budget:
        each = self._position.seconds_timed / timed if (timed := self._position.epochs_timed) else None
        workers = self.context.executor.n_workers
        budget = replace(self._budget, trials_begun=self.study.count, workers=workers, timed_epoch_seconds=each)
        if not (budget.baseline_epochs and self.options.trainings):
            return budget
        epochs = {each.number: each.epochs for each in (self.baseline, *self._bracket)}
        epochs |= {number: len(curve) for number, curve in self.study.curves.items()}
        trainings = max(self.options.trainings, 1 if self.study.admits_baseline else 2)
        return replace(budget, epochs_left=max(0, int(trainings * budget.baseline_epochs) - sum(epochs.values())))

    @property
    def leading_objective(self) -> float:
        return min(each.objective for each in (self.baseline, *self.finalists[:1], *self._bracket))

    @property
    def baseline_finished(self) -> bool:
        return all(
            (run.stop or run.epochs >= self.learner.traits.max_epochs) and not run.cut for run in self.baseline.runs
        )

    def refit_seconds(self, candidate: Candidate) -> float:
        split, runs = self.context.problem.split, [run for run in candidate.runs if run.epochs]
        to_best = sum(run.seconds * run.best_epoch / run.epochs for run in runs) / len(runs)
        length = 1 if self._scheduled else constants.REFIT_LENGTH
        return 1e-3 + length * to_best * len(split.refit) / len(split.train)

    def last_baseline_requests(self) -> list[TrainRequest]:
        """For a worker that is idle during the finish, if the baseline can still end in time."""
        seconds = self.deadline - time.monotonic()
        if self.baseline is self.finalists[0] or schedule.baseline_needs(self.budget, self._so_far()) > seconds:
            return []
        allowance = Allowance(self.learner.traits.max_epochs, constants.BASELINE_LAST_SHARE * seconds)
        return self._baseline_requests(allowance, self.deadline)

    def _resume(self) -> None:
        """If this same call was killed, take up its trials, and have the time that it had left."""
        resumption = self.resumption
        self._bracket, self.finalists, self._revived = resumption.take_up(self.baseline, self._candidate)
        self.deadline -= min(resumption.seconds_before, _MOST_SPENT * max(0.0, self._budget.seconds))
        if requests := resumption.catching_up(self.deadline):
            self.context.train(requests, lambda: self.progress(self))
        resumption.restore_timings()
        self.finalists = [each for each in self.finalists if math.isfinite(each.objective)]

    def _save_position(self) -> None:
        self.resumption.save(self.baseline, self._bracket, self.finalists, self._revived)

    def _measure_baseline(self) -> None:
        """The baseline runs first under `trainings`, whose unit is its epochs, and where whole trials take turns."""
        counts_epochs = self.options.trainings and self._budget.has_epochs
        if counts_epochs or (self._whole_trials and self._budget.one_by_one == 1 and self.study.admits_baseline):
            allowance = Allowance(self._budget.max_epochs, math.inf)
            requests = self._baseline_requests(allowance, self._search_deadline() if counts_epochs else self.deadline)
            self.context.train(requests, lambda: self.progress(self))
        if counts_epochs:
            failed = self.baseline.error or self.baseline.diverged
            epochs = round(self._budget.usual_epochs) if failed else self.baseline.epochs
            self._budget = replace(self._budget, baseline_epochs=max(1, epochs))

    def _run_brackets(self) -> None:
        study, best_objectives = self.study, self._position.best_objectives
        if not best_objectives:
            epochs = self.budget.affordable_epochs(self._left()) / self.budget.workers
            finished = self.baseline.run if self.baseline_finished else None
            near_own = near_own_settings(study.space, self._scheduled, finished) if self._scheduled else []
            study.queue([*near_own, *self.learner.tunables.first_guesses(epochs)])
            self._bracket = self._revived = [self._candidate(each) for each in self._to_revive()]
        open_ended = not (self.budget.timed or self.options.n_trials or self.options.trainings or study.sampler_ends)
        done = open_ended and not study.orphans and study.optuna_study.user_attrs.get("converged", False)
        while not best_objectives or not (
            done or (open_ended and schedule.has_converged(self.budget, best_objectives)) or self._must_end()
        ):
            is_first, count = not best_objectives, study.count
            size = 0 if done else schedule.bracket_size(self.budget, self._left(), is_first=is_first)
            if is_first and not self._revived and not study.admits_baseline:
                size = max(1, size)  # the user's settings lie outside their space, so one trial must lie within it
            self._bracket = [*self._bracket, *map(self._candidate, self._ask(size))]
            if not is_first and study.count == count:
                break
            self._run_bracket(is_first=is_first)
        if open_ended:
            study.optuna_study.set_user_attr("converged", True)

    def _has_time_for(self, params: Params) -> bool:
        """Whether such a trial could reach the end of the schedule, and leave time to refit whichever then leads."""
        ended = [each for each in (*self.finalists, self.baseline) if math.isfinite(each.objective)]
        if not (self.finalists or (ended and self.study.admits_baseline)):
            return True
        leader, split = min(ended, key=lambda each: each.objective), self.context.problem.split
        trial = seconds_to_finish(self.learner, params, like=leader)
        refit = max(trial * len(split.refit) / len(split.train), self.refit_seconds(leader)) * self.options.refit
        trial *= len(self.folds)
        return trial <= self._left() and trial + refit <= self.deadline - time.monotonic()

    def _to_revive(self) -> list[Proposal]:
        return self.study.revive(self.options.ensemble)

    def _ask(self, size: int) -> list[Proposal]:
        """Under a timeout, a model of the trials chooses only as often as that takes a small share of the time."""
        passed = self._budget.seconds - (self.deadline - time.monotonic())
        hurried = (
            self._budget.timed and (self._modelled + 1) * constants.CHOOSING_SECONDS > constants.CHOOSING_SHARE * passed
        )
        self._modelled += not hurried
        return self.study.ask(size, hurried=hurried)

    def _must_end(self) -> bool:
        if not self.finalists:
            return self.study.failures.causes.total() >= constants.MOST_FAILURES
        seconds = [each.run.seconds for each in self.finalists]
        return self._further_folds() > 0 and schedule.must_check_now(self.budget, seconds, self._left())

    def _rungs(self, *, is_first: bool) -> list[Rung]:
        return schedule.rungs(self.budget, len(self._bracket), is_first=is_first)

    def _run_bracket(self, *, is_first: bool) -> None:
        self._position.rungs = self._rungs(is_first=is_first)
        self._finish_bracket()

    def _finish_bracket(self) -> None:
        position = self._position
        while position.rungs:
            if not position.rungs[0].optional or (self._bracket and self._left() > 0):
                self._run_rung(position.rungs[0])
            position.rungs, position.allowed = position.rungs[1:], {}
        self._complete([each.number for each in self._bracket])
        if not self.budget.timed or self.baseline_finished:
            self.context.train(self._baseline_requests(Allowance(self.learner.traits.max_epochs, math.inf), math.inf))
            self._tell(self.baseline, cut_short=not self.baseline_finished)
        position.best_objectives.append(self._best_objective())

    def _run_rung(self, rung: Rung) -> None:
        self._train(rung)
        trials = self._standings(self._bracket)
        pruned = schedule.beaten(trials, rung.keep) if rung.then == "halve" else []
        if rung.then == "check":
            self._prune(each.number for each in trials if self._fails_check(each))
        self._complete(schedule.completed(rung, self._standings(self._bracket), self.budget, self._best_objective()))
        self._prune(pruned)

    def _fails_check(self, trial: Standing) -> bool:
        if self.options.pruner is not None:
            return self.study.should_prune(trial.number, trial.curve)
        others = (self.study.curves | {self.baseline.number: self.baseline.curve.tolist()}).values()
        return schedule.has_fallen_behind(trial, others, self._budget)

    def _train(self, rung: Rung) -> None:
        budget, now, deadline = self.budget, time.monotonic(), self._search_deadline()
        seconds, training = max(0.0, deadline - now) * rung.share, [each for each in self._bracket if not each.stopped]
        # After a kill, the runs may be past the start of the rung, which is where its epochs were shared out.
        position = self._position
        position.allowed = allowed = (
            schedule.epochs_for_each(budget, rung, self._standings(training)) | position.allowed
        )
        self._save_position()
        ends = {run: allowed[each.number] for each in training for run in each.runs}
        runs = [run for run, epochs in ends.items() if TrainRequest(run, epochs).is_open]
        runs.sort(key=lambda run: -run.seconds / max(1, run.epochs))
        in_step = not self._bracket or self._whole_trials
        allowance = schedule.baseline_allowance(
            budget, self._so_far(), rung, seconds, until_deadline=self.deadline - now, in_step=in_step
        )
        beside = self._baseline_requests(allowance, deadline) if runs or not self._bracket else []
        each = schedule.seconds_for_each(budget, seconds, len(runs), taken=sum(request.seconds for request in beside))
        no_model = not self.finalists and not any(run.epochs for run in runs)
        requests = [
            TrainRequest(run, ends[run], each, deadline, no_model and run in self._bracket[0].runs) for run in runs
        ]
        before = {run: (run.epochs, run.seconds) for candidate in self._bracket for run in candidate.runs}

        def after_each_run() -> None:
            # Large weights are freed once they are beaten.
            if rung.then == "halve" and not self.learner.traits.in_workers:
                through = [each for each in self._bracket if all(run.epochs > before[run][0] for run in each.runs)]
                for candidate in self._numbered(schedule.beaten(self._standings(through), rung.keep)):
                    candidate.release()
            self.progress(self)

        self.context.train([*requests[:1], *beside, *requests[1:]], after_each_run)
        position.epochs_timed += sum(run.epochs - before[run][0] for run in runs)
        position.seconds_timed += sum(run.seconds - before[run][1] for run in runs)
        for candidate in (self.baseline, *self._bracket) if self.options.pruner is None else ():
            self.study.report(candidate.number, candidate.curve.tolist())

    def _cross_check(self) -> None:
        rivals = list(self.finalists)
        for fold in self.context.problem.split.folds[1 : 1 + self._further_folds()]:
            del rivals[schedule.rivals_for_fold(self.budget, [each.run.seconds for each in rivals], self._left()) :]
            deadline = min(self.deadline, self._search_deadline() + constants.FOLD_OVERRUN * self.budget.seconds)
            if not (rivals and add_fold(self.context, rivals, fold, deadline, lambda: self.progress(self))):
                return
            rivals.sort(key=lambda each: each.objective)
            self.finalists = rivals + [each for each in self.finalists if each not in rivals]

    def _further_folds(self) -> int:
        split, has_news = self.context.problem.split, self.study.count > self._position.earlier_trials
        rivals = has_news and len(self.finalists) > 1
        return schedule.further_folds(self.budget, len(split.folds), len(split.val)) if rivals else 0

    def _prune(self, numbers: Iterable[int]) -> None:
        for each in self._numbered(sorted(numbers)):
            self._tell(each, cut_short=True)
            self._bracket.remove(each)
            each.release()

    def _complete(self, numbers: Iterable[int]) -> None:
        """Record trials as complete, and keep the weights of the best few."""
        for each in self._numbered(numbers):
            self._tell(each, cut_short=False)
            self._bracket = [other for other in self._bracket if other is not each]
            usable = [other for other in (*self.finalists, each) if math.isfinite(other.objective)]
            usable.sort(key=lambda other: (other.diverged, other.objective, other.number))
            self.finalists = self._worth_keeping(usable)
            for other in set(usable) - set(self.finalists):
                other.release()

    def _worth_keeping(self, ranked: list[Candidate]) -> list[Candidate]:
        return ranked[: schedule.finalists_kept(self._budget)]

    def _tell(self, each: Candidate, *, cut_short: bool, **attributes: float) -> None:
        traceback = next((run.traceback for run in each.runs if run.error), None)
        self.study.tell(
            each.number, each.curve.tolist(), cut_short=cut_short, error=each.error, traceback=traceback,
            diverged=each.diverged, attributes=attributes,
        )  # fmt: skip

    def _candidate(self, proposal: Proposal) -> Candidate:
        fields = {"plain": False, "calibrate": True, "lenient": "patience" not in self.options.space}
        runs = [new_run(self.context, proposal.params, fold, **fields) for fold in self.folds]
        self.context.restore(runs)
        return Candidate(*proposal, runs)

    def _baseline_requests(self, allowance: Allowance, deadline: float) -> list[TrainRequest]:
        runs, epochs = self.baseline.runs, min(allowance.epochs, self.learner.traits.max_epochs)
        seconds, deadline = allowance.seconds / len(runs), min(deadline, time.monotonic() + allowance.limit)
        requests = [
            TrainRequest(run, epochs, seconds, deadline, insist=run is runs[0] and not run.epochs) for run in runs
        ]
        return [request for request in (requests if allowance.limit == math.inf else requests[:1]) if request.is_open]

    def _baseline_wins(self) -> bool:
        if not self.study.admits_baseline or not math.isfinite(self.baseline.objective):
            return False
        return all(self.baseline.objective < each.on_folds(len(self.folds)).objective for each in self.finalists)

    def _so_far(self) -> schedule.Baseline:
        run = self.baseline.run
        return schedule.Baseline(run.epochs, run.best_epoch, run.seconds, run.spec.patience)

    def _standings(self, candidates: list[Candidate]) -> list[Standing]:
        return [each.standing(protected=each in self._revived) for each in candidates]

    def _numbered(self, numbers: Iterable[int]) -> list[Candidate]:
        by_number = {each.number: each for each in self._bracket}
        return [by_number[number] for number in numbers]

    def _search_deadline(self) -> float:
        return self.deadline - self.budget.reserved_seconds([self.refit_seconds(each) for each in self.finalists])

    def _left(self) -> float:
        """Seconds for the search."""
        return self._search_deadline() - time.monotonic()

    def _best_objective(self) -> float:
        return self.finalists[0].objective if self.finalists else math.inf
