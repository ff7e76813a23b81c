"""The search: waves of trials cut by successive halving, then the finalists checked on further folds.

A rung ends at a number of epochs or, under a timeout, at a share of the time. So a wider model pays for its width
only when time is short, and nothing has to predict its cost.
"""

import itertools
import math
import time
from collections.abc import Callable

from autoreg.cohort import Order, afresh
from autoreg.search.budget import WAVE, Budget, usual_epochs
from autoreg.search.candidate import Candidate
from autoreg.search.ledger import Ledger
from autoreg.workbench import Workbench

KEPT_SHARE = 1 / 3
_MAX_WAVES_UNASKED, _WORTHWHILE_GAIN = 5, 0.01
_BASELINE_SHARE = 0.2
_LAST_RUNG = 0.6
"""Where the last cut falls, as a share of a good trial's length."""
_FINALISTS = 6
_CHECKED_FOLDS = 2
"""No new wave starts unless time would remain to check the finalists on so many folds."""
_ENOUGH_VALIDATION_ROWS = 3000


class SearchError(RuntimeError):
    """No trial gave a usable model."""


class Search:
    def __init__(self, bench: Workbench, ledger: Ledger, deadline: float, progress: Callable[["Search"], None]) -> None:
        """`deadline` is for the search and the finish together."""
        self.bench, self.ledger, self.deadline, self.progress = bench, ledger, deadline, progress
        self.options, self.learner, self.budget = bench.options, bench.learner, Budget(bench, ledger, deadline)
        self.baseline = ledger.baseline()
        self.baseline_competes = ledger.space.admits_own() and ledger.fits({})
        self.finalists: list[Candidate] = []
        """The best candidates, best first, with their weights."""
        self.interrupted = False
        self._racing: list[Candidate] = []

    def run(self) -> None:
        try:
            self._waves()
            self._cross_check()
        except KeyboardInterrupt:
            self.interrupted = True
            self.bench.crew.close()
            self._prune(sorted(self._racing, key=lambda each: each.cost)[1:])
            self._retire(self._racing)
        if self._baseline_wins():
            self.finalists.insert(0, self.baseline)
        if not self.finalists:
            self._close_baseline()
            if self.interrupted:
                raise KeyboardInterrupt
            causes = "".join(f"\n  {count} x {cause}" for cause, count in self.ledger.failures.most_common())
            causes = causes or " they were all pruned. Pass a milder pruner, or more trials."
            raise SearchError(f"None of the {self.ledger.count} trials gave a usable model:{causes}")

    def close(self, winners: list[Candidate]) -> None:
        self._close_baseline()
        self.ledger.study.set_user_attr("winners", [each.number for each in winners])

    @property
    def leading_cost(self) -> float:
        return min(each.cost for each in (self.baseline, *self.finalists[:1], *self._racing))

    @property
    def baseline_finished(self) -> bool:
        runs = self.baseline.runs
        return all((run.stop or run.epochs >= self.learner.max_epochs) and not run.cut for run in runs)

    def last_baseline_orders(self) -> list[Order]:
        """For a core that is idle during the finish, if the baseline can still end in time."""
        seconds = self.deadline - time.monotonic()
        if self.baseline is self.finalists[0] or self.budget.is_hopeless(self.baseline, seconds):
            return []
        return self._baseline_orders(0.9 * seconds, self.deadline)

    def _baseline_orders(self, seconds: float, deadline: float, epochs: float = math.inf) -> list[Order]:
        runs, epochs = self.baseline.runs, int(min(epochs, self.learner.max_epochs))
        orders = (Order(run, epochs, seconds / len(runs), deadline, run is runs[0] and not run.epochs) for run in runs)
        return [order for order in orders if order.is_open]

    def _close_baseline(self) -> None:
        self.ledger.tell([self.baseline], cut_short=not self.baseline_finished)

    def _baseline_wins(self) -> bool:
        if not self.baseline_competes or not math.isfinite(self.baseline.cost):
            return False
        return all(self.baseline.cost < each.on_folds(len(self.baseline.runs)).cost for each in self.finalists)

    def _seconds_left(self) -> float:
        return self.budget.search_deadline(self.finalists) - time.monotonic()

    def _best_cost(self) -> float:
        return self.finalists[0].cost if self.finalists else math.inf

    def _waves(self) -> None:
        ledger, budget = self.ledger, self.budget
        epochs = budget.affordable_epochs(self._seconds_left()) / self.bench.crew.hands
        ledger.proposer.queue(ledger.inherited, guesses=False)
        ledger.proposer.queue(self.learner.first_guesses(epochs), guesses=True)
        revived = ledger.revive(self.options.ensemble)
        unasked = not budget.timed and self.options.n_trials is None and not ledger.own_sampler_ends
        done = unasked and not ledger.orphans and ledger.study.user_attrs.get("converged", False)
        for wave in itertools.count():
            size = 0 if done else budget.wave_size(self._seconds_left(), needed=not wave)
            if wave == 0 and not revived and not self.baseline_competes:
                size = max(1, size)  # the user's settings lie outside their space, so one trial must lie within it
            count, best = ledger.count, self._best_cost()
            self._racing = [*revived, *ledger.ask(size)]
            if wave and ledger.count == count:
                break
            self._race(protected=revived, is_first=wave == 0)
            revived, gained = [], best - self._best_cost() > _WORTHWHILE_GAIN * abs(self._best_cost())
            enough = budget.heavy or wave + 1 >= _MAX_WAVES_UNASKED or (wave > 0 and not gained)
            if self.options.pruner is not None:  # its waves hold only one trial for each core
                enough = ledger.count > (WAVE // 3 if budget.heavy else 2 * WAVE)
            done = (
                done
                or (unasked and enough)
                or (
                    self._may_cross_check()
                    and self._fold_seconds(self.finalists) * _CHECKED_FOLDS > 0.6 * self._seconds_left()
                )
                or (not self.finalists and sum(ledger.failures.values()) >= 2 * WAVE)
            )
        if unasked:
            ledger.study.set_user_attr("converged", True)

    def _race(self, protected: list[Candidate], *, is_first: bool) -> None:
        """Train `_racing` rung by rung until each trial has been pruned or has finished."""
        cap, size = self.learner.max_epochs, len(self._racing)
        # A blend wants several different finalists, and those of the first wave differ most.
        wanted = (
            max(self.options.ensemble, min(_FINALISTS, size // 3) if self.budget.teachers > 1 else 0) if is_first else 0
        )
        last = max(2, min(self.bench.cores, size // 3), wanted)
        rungs = max(0, math.ceil(math.log(max(1, size) / last, 1 / KEPT_SHARE) - 0.2))
        if self.options.pruner is not None:
            self._race_under_pruner()
            rungs = 0
        for rung in range(rungs):
            left = rungs - 1 - rung
            epochs = max(rung + 1, round(_LAST_RUNG * usual_epochs(self.bench) * KEPT_SHARE**left))
            keep = max(last, math.ceil(len(self._racing) * KEPT_SHARE) if left else 0)
            self._train(min(epochs, cap), share=0.8 / (left + 2), meanwhile=self._releaser(keep, protected))
            self._halve(keep, protected)
        self._train(cap, share=1)
        # A leader that is still improving at the cap trains on.
        for times in (2, 4, 8)[: 3 if self.budget.timed else 2] if self.learner.may_train_on else ():
            bar = min([self._best_cost(), *(each.cost for each in self._racing)])
            self._retire([each for each in self._racing if each.stopped or each.outlook() > bar or each.epochs < cap])
            if self._racing:
                self._train(times * cap, share=0.5)
        self._retire(self._racing)
        if not self.budget.timed or self.baseline_finished:
            self.bench.train(self._baseline_orders(math.inf, math.inf))
            self._close_baseline()

    def _race_under_pruner(self) -> None:
        """Ask the user's pruner after every epoch. Trials train a few epochs at a time, to spare round trips."""
        epochs = 0
        while self._racing and epochs < self.learner.max_epochs and self._seconds_left() > 0:
            reported, epochs = epochs, min(self.learner.max_epochs, max(epochs + 1, round(1.25 * epochs)))
            self._train(epochs, share=1)
            for each in list(self._racing):
                for epoch in range(reported + 1, len(each.curve) + 1):
                    self.ledger.report(each, epoch)
                    if each.trial and each.trial.should_prune():
                        self._prune([each])
            self._retire([each for each in self._racing if each.stopped])

    def _train(self, epochs: int, *, share: float, meanwhile: Callable[[], object] = lambda: None) -> None:
        """One rung, in at most `share` of the time left."""
        hands, deadline = self.bench.crew.hands, self.budget.search_deadline(self.finalists)
        seconds = max(0.0, deadline - time.monotonic()) * share
        runs = [run for each in self._racing if not each.stopped for run in each.runs if Order(run, epochs).is_open]
        runs.sort(key=lambda run: -run.seconds / max(1, run.epochs))
        beside = self._baseline_share(seconds, deadline, epochs) if runs or not self._racing else []
        taken = sum(order.seconds for order in beside) if self.budget.timed else 0
        each = min(seconds, max(0.0, seconds * hands - taken) / max(1, len(runs)))
        no_model = not self.finalists and not any(run.epochs for run in runs)
        orders = [Order(run, epochs, each, deadline, insist=no_model and run in self._racing[0].runs) for run in runs]
        before = [(run.epochs, run.seconds) for run in runs]
        self.bench.train([*orders[:1], *beside, *orders[1:]], lambda: (meanwhile(), self.progress(self)))
        self.budget.note(runs, before)
        for candidate in (self.baseline, *self._racing) if self.options.pruner is None else ():
            self.ledger.report(candidate)

    def _baseline_share(self, seconds: float, deadline: float, epochs: int) -> list[Order]:
        """The baseline is never pruned, but under a timeout it shares the time. Unfinished, it proves nothing."""
        hands, now = self.bench.crew.hands, time.monotonic()
        if not self.budget.timed or not self._racing:
            return self._baseline_orders(seconds, deadline, 3 * epochs)
        improving = self.baseline.run.best_epoch >= self.baseline.epochs - 2
        expecting = usual_epochs(self.bench) * improving
        if not self.budget.is_hopeless(self.baseline, 0.3 * (self.deadline - now) * hands, expecting=expecting):
            return self._baseline_orders(min(1, _BASELINE_SHARE * hands) * seconds, deadline)
        return [] if self.baseline.epochs else self._baseline_orders(0.02 * seconds, now + 0.1 * seconds, 1)[:1]

    def _halve(self, keep: int, protected: list[Candidate]) -> None:
        beaten = _beaten(self._racing, keep, protected)
        self._retire(sorted((each for each in self._racing if each.stopped), key=Candidate.outlook))
        self._prune([each for each in self._racing if each in beaten])

    def _releaser(self, keep: int, protected: list[Candidate]) -> Callable[[], None]:
        """Where weights are large, free a trial's as soon as enough others have ended the rung ahead of it."""
        before = {run: run.epochs for each in self._racing for run in each.runs}

        def release() -> None:
            through = [each for each in self._racing if all(run.epochs > before[run] for run in each.runs)]
            for each in _beaten(through, keep, protected):
                each.release()

        return (lambda: None) if self.learner.in_workers else release

    def _prune(self, candidates: list[Candidate]) -> None:
        self.ledger.tell(candidates, cut_short=True)
        self._racing = [each for each in self._racing if each not in candidates]
        for each in candidates:
            each.release()

    def _retire(self, candidates: list[Candidate]) -> None:
        """Record trials as complete, and keep the best few."""
        self.ledger.tell(candidates, cut_short=False)
        self._racing = [each for each in self._racing if each not in candidates]
        usable = [each for each in (*self.finalists, *candidates) if math.isfinite(each.cost)]
        usable.sort(key=lambda each: (each.diverged, each.cost, each.number))
        most = self.options.ensemble if self.budget.heavy else max(_FINALISTS, self.options.ensemble)
        self.finalists = usable[:most]
        for each in usable[most:]:
            each.release()

    def _may_cross_check(self) -> bool:
        split, ledger = self.bench.problem.split, self.ledger
        few_rows = len(ledger.folds) < len(split.folds) and len(split.val) < _ENOUGH_VALIDATION_ROWS
        return few_rows and self.budget.is_thorough and len(self.finalists) > 1 and ledger.count > len(ledger.earlier)

    def _fold_seconds(self, rivals: list[Candidate]) -> float:
        each = [rival.run.seconds for rival in rivals]
        return max(sum(each) / self.bench.crew.hands, *each)

    def _cross_check(self) -> None:
        """Train the finalists on further folds, so that the best wins and not the luckiest."""
        rivals, folds = list(self.finalists), self.bench.problem.split.folds
        for fold in folds[1 : None if self.budget.timed else 1 + _CHECKED_FOLDS] if self._may_cross_check() else ():
            while rivals and self._fold_seconds(rivals) > 0.95 * self._seconds_left():
                rivals.pop()
            if len(rivals) < min(3, len(self.finalists)):
                return
            runs = {each: afresh(each.run, fold=fold) for each in sorted(rivals, key=lambda each: -each.run.seconds)}
            late = self.budget.search_deadline(self.finalists) + 0.05 * self.budget.whole
            orders = [Order(run, each.run.epochs, deadline=min(late, self.deadline)) for each, run in runs.items()]
            self.bench.train(orders, lambda: self.progress(self))
            if any(order.is_open or not order.run.best_epoch or order.run.error for order in orders):
                return
            for each, run in runs.items():
                run.state = None
                each.runs.append(run)
            rivals.sort(key=lambda each: each.cost)
            self.finalists = rivals + [each for each in self.finalists if each not in rivals]


def _beaten(rivals: list[Candidate], keep: int, protected: list[Candidate]) -> list[Candidate]:
    """Those still training that are neither among the most promising nor the best so far."""
    order = sorted(rivals, key=Candidate.outlook)
    best = min(order, key=lambda each: each.cost, default=None)
    return [each for each in order[keep:] if not each.stopped and each is not best and each not in protected]
