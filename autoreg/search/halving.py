"""The schedule: waves of trials, cut by successive halving, in sizes that fit the time.

A rung ends at a number of epochs or, under a timeout, at a share of the time. So a wider model pays for its width
only when time is short, and nothing has to predict its cost.
"""

import math
import time
from collections.abc import Callable

from autoreg.cohort import Order, afresh
from autoreg.search.candidate import Candidate
from autoreg.search.ledger import Ledger
from autoreg.workbench import Workbench

KEPT_SHARE = 1 / 3
WAVE = 18
_MAX_WAVES_UNASKED, _WORTHWHILE_GAIN = 5, 0.01
_BASELINE_SHARE = 0.2
_REFIT_SHARE = 0.3
_STATE_BYTES = 6 << 30
_FINALISTS = 4


class SearchError(RuntimeError):
    """No trial gave a usable model."""


def usual_epochs(bench: Workbench) -> float:
    """About how long a good trial trains. More rows make more steps in an epoch, so it needs fewer."""
    by_rows = min(60, max(8, 60 * math.sqrt(2000 / len(bench.problem.split.train))))
    return min(by_rows if bench.learner.has_epochs else math.inf, bench.learner.max_epochs)


class Search:
    def __init__(self, bench: Workbench, ledger: Ledger, deadline: float, progress: Callable[["Search"], None]) -> None:
        """`deadline` is for the search and the refit together."""
        self.bench, self.ledger, self.deadline, self.progress = bench, ledger, deadline, progress
        self.options, self.learner = bench.options, bench.learner
        self.started = time.monotonic()
        self.baseline = ledger.baseline()
        self.finalists: list[Candidate] = []
        """The best candidates, best first, with their weights."""
        self.interrupted = False
        self._racing: list[Candidate] = []
        self._epochs = self._seconds = 0.0
        self.usual_epochs = usual_epochs(bench)
        self.baseline_competes = ledger.space.admits_own() and ledger.fits({})

    def run(self) -> None:
        try:
            self._waves()
            self._cross_check()
        except KeyboardInterrupt:
            self.interrupted = True
            self.bench.crew.close()
            self._retire(self._racing, keep=1)
        usable = self.baseline_competes and math.isfinite(self.baseline.cost)
        if usable and (not self.finalists or self._beats(self.baseline, self.finalists[0])):
            self.finalists.insert(0, self.baseline)
        if not self.finalists:
            self._close_baseline()
            if self.interrupted:
                raise KeyboardInterrupt
            causes = "".join(f"\n  {count} x {cause}" for cause, count in self.ledger.failures.most_common())
            raise SearchError(f"None of the {self.ledger.count} trials gave a usable model:{causes}")

    @property
    def leading_cost(self) -> float:
        return min(each.cost for each in (self.baseline, *self.finalists[:1], *self._racing))

    @property
    def baseline_finished(self) -> bool:
        runs = self.baseline.runs
        return all((run.stop or run.epochs >= self.learner.max_epochs) and not run.cut for run in runs)

    def baseline_orders(self, seconds: float, deadline: float, epochs: float = math.inf) -> list[Order]:
        runs, epochs = self.baseline.runs, int(min(epochs, self.learner.max_epochs))
        first = [run is runs[0] and not run.epochs for run in runs]
        orders = [
            Order(run, epochs, seconds / len(runs), deadline, insist) for run, insist in zip(runs, first, strict=True)
        ]
        return [order for order in orders if order.is_open]

    def baseline_is_hopeless(self, seconds: float) -> bool:
        """Whether it needs more than this to finish, even if it all but stopped improving now."""
        run, learner = self.baseline.run, self.learner
        if not learner.has_epochs:  # its one epoch is the whole fit
            each, least = learner.seconds_per_epoch(), learner.max_epochs
        else:
            each = run.seconds / run.epochs if run.epochs else 2 * learner.seconds_per_epoch()
            least = min(learner.max_epochs, max(run.best_epoch, 1) + (run.patience or learner.max_epochs)) - run.epochs
        return each * least * len(self.baseline.runs) > seconds

    def close(self, winners: list[Candidate]) -> None:
        self._close_baseline()
        self.ledger.study.set_user_attr("winners", [each.number for each in winners])

    def _close_baseline(self) -> None:
        self.ledger.tell([self.baseline], cut_short=not self.baseline_finished)

    def _beats(self, one: Candidate, other: Candidate) -> bool:
        folds = min(len(one.runs), len(other.runs))
        return one.on_folds(folds).cost < other.on_folds(folds).cost

    def _waves(self) -> None:
        ledger, options = self.ledger, self.options
        ledger.proposer.queue(ledger.inherited, guesses=False)
        ledger.proposer.queue(
            self.learner.first_guesses(self._affordable_epochs() / self.bench.crew.hands), guesses=True
        )
        revived = ledger.revive(options.ensemble)
        unasked = options.timeout is None and options.n_trials is None
        converged = unasked and not ledger.orphans and ledger.study.user_attrs.get("converged", False)
        for wave in range(10**9):
            size, best = 0 if converged else self._wave_size(wave), self._best_cost()
            if size == 0 and wave == 0 and not revived and not self.baseline_competes:
                size = 1  # the user's settings lie outside their space, so one trial must lie within it
            count = ledger.count
            self._racing = [*revived, *ledger.ask(size)]
            if not self._racing and wave and ledger.count == count:
                break
            self._race(protected=revived, is_first=wave == 0)
            revived = []
            if unasked and not ledger.own_sampler_ends:
                gained = best - self._best_cost() > _WORTHWHILE_GAIN * abs(self._best_cost())
                converged = converged or wave + 1 >= self._most_waves() or (wave > 0 and not gained)
            if not self.finalists and sum(ledger.failures.values()) >= 2 * WAVE:
                break
        if unasked:
            ledger.study.set_user_attr("converged", True)

    def _best_cost(self) -> float:
        return self.finalists[0].cost if self.finalists else math.inf

    def _is_heavy(self) -> bool:
        """Whether one trial is a long job. It is judged by size, since a result without timeout must repeat."""
        return len(self.bench.problem.split.train) * self.learner.state_bytes > 5e10

    def _most_waves(self) -> int:
        return 1 if self._is_heavy() else _MAX_WAVES_UNASKED

    def _search_deadline(self) -> float:
        """What the refit does not need, the search may use."""
        if self.deadline == math.inf or not self.options.refit:
            return self.deadline
        most = _REFIT_SHARE * (self.deadline - self.started)
        split, rounds = self.bench.problem.split, math.ceil(self.options.ensemble / self.bench.crew.hands)
        runs = [each.run for each in self.finalists[: max(2, self.options.ensemble)]]
        need = max((run.seconds * run.best_epoch / run.epochs for run in runs), default=math.inf)
        return self.deadline - min(most, 1.8 * rounds * need * len(split.refit) / len(split.train) + 0.01)

    def _affordable_epochs(self) -> float:
        """How many epochs of a trial fit in the search's remaining time, over all cores."""
        each = self._seconds / self._epochs if self._epochs else self.learner.seconds_per_epoch()
        return (self._search_deadline() - time.monotonic()) * self.bench.crew.hands / (each * len(self.ledger.folds))

    def _wave_size(self, wave: int) -> int:
        options, hands = self.options, self.bench.crew.hands
        size = float(WAVE if options.pruner is None else self.bench.cores)
        if options.timeout is None and options.n_trials is None and self._is_heavy():
            size = min(size, WAVE // 3)
        if options.timeout is not None:
            fitting = self._affordable_epochs() / (0.6 * self.usual_epochs)
            if wave and fitting < hands and self.finalists:
                return 0
            if (
                wave
                and self._cross_check_seconds() > 0.6 * (self._search_deadline() - time.monotonic())
                and self._may_cross_check()
            ):
                return 0
            size = (
                max(hands, min(size, fitting) // hands * hands) if time.monotonic() < self.deadline or not wave else 0
            )
        size = min(size, max(1, _STATE_BYTES // max(1, self.learner.state_bytes * len(self.ledger.folds)) - 2))
        return int(max(0, min(size, (options.n_trials or math.inf) - self.ledger.count)))

    def _race(self, protected: list[Candidate], *, is_first: bool) -> None:
        """Train `_racing` rung by rung until each trial has been pruned or has finished."""
        cap, timed = self.learner.max_epochs, self.options.timeout is not None
        last = max(2, min(self.bench.cores, len(self._racing) // 3), self.options.ensemble if is_first else 0)
        rungs = max(0, math.ceil(math.log(max(1, len(self._racing)) / last, 1 / KEPT_SHARE) - 0.2))
        if self.options.pruner is not None:
            self._race_under_pruner()
            rungs = 0
        for rung in range(rungs):
            epochs = max(rung + 1, round(0.6 * self.usual_epochs * KEPT_SHARE ** (rungs - 1 - rung)))
            self._train(min(epochs, cap), share=0.8 / (rungs + 1 - rung))
            keep = last if rung == rungs - 1 else max(last, math.ceil(len(self._racing) * KEPT_SHARE))
            self._halve(keep, protected)
        self._train(cap, share=1)
        # A leader that is still improving at the cap trains on.
        for times in (2, 4, 8) if self.learner.may_train_on else ():
            bar = min([self._best_cost(), *(each.cost for each in self._racing)])
            leaders = [
                each for each in self._racing if not each.stopped and each.outlook() <= bar and each.epochs >= cap
            ]
            self._retire([each for each in self._racing if each not in leaders])
            if leaders and (timed or times <= 4):
                self._train(times * cap, share=1)
        self._retire(self._racing)
        if not timed or self.baseline_finished:
            self.bench.train(self.baseline_orders(math.inf, math.inf))
            self._close_baseline()

    def _race_under_pruner(self) -> None:
        """Ask the user's pruner after every epoch. Trials train a few epochs at a time, to spare round trips."""
        epochs = 0
        while self._racing and epochs < self.learner.max_epochs and time.monotonic() < self._search_deadline():
            reported, epochs = epochs, min(self.learner.max_epochs, max(epochs + 1, round(1.25 * epochs)))
            self._train(epochs, share=1)
            for each in list(self._racing):
                for epoch in range(reported + 1, len(each.curve) + 1) if each.trial else ():
                    self.ledger.report(each, epoch)
                    if each.trial and each.trial.should_prune():
                        self._prune([each])
                        break
            self._retire([each for each in self._racing if each.stopped])

    def _train(self, epochs: int, *, share: float) -> None:
        """One rung, in at most `share` of the time left."""
        hands, now, deadline = self.bench.crew.hands, time.monotonic(), self._search_deadline()
        runs = [
            run
            for each in self._racing
            if not each.stopped
            for run in each.runs
            if not run.stop and run.epochs < epochs
        ]
        seconds = max(0.0, deadline - now) * share
        orders = self._baseline_orders(seconds, deadline, epochs, alone=not runs)
        taken = sum(order.seconds for order in orders) if orders and seconds < math.inf else 0
        each = min(seconds, max(0.0, seconds * hands - taken) / max(1, len(runs)))
        no_model = not self.finalists and not any(run.epochs for run in runs)
        runs.sort(key=lambda run: -run.seconds / max(1, run.epochs))
        trials = [Order(run, epochs, each, deadline, insist=no_model and run in self._racing[0].runs) for run in runs]
        before = [(run.epochs, run.seconds) for run in runs]
        self.bench.train([*trials[:1], *orders, *trials[1:]], lambda: self.progress(self))
        self._epochs += sum(run.epochs - old for run, (old, _) in zip(runs, before, strict=True))
        self._seconds += sum(run.seconds - old for run, (_, old) in zip(runs, before, strict=True))
        for candidate in (self.baseline, *self._racing) if self.options.pruner is None else ():
            self.ledger.report(candidate)

    def _baseline_orders(self, seconds: float, deadline: float, epochs: int, *, alone: bool) -> list[Order]:
        """The baseline is never pruned, but under a timeout it shares the time. Unfinished, it proves nothing."""
        if seconds == math.inf:
            return self.baseline_orders(seconds, deadline, 3 * epochs)
        if alone:
            return self.baseline_orders(seconds, deadline) if not self._racing else []
        if self.baseline_is_hopeless(0.4 * (self.deadline - time.monotonic()) * self.bench.crew.hands):
            return (
                []
                if self.baseline.epochs
                else self.baseline_orders(0.02 * seconds, time.monotonic() + 0.15 * seconds, 1)[:1]
            )
        return self.baseline_orders(min(1, _BASELINE_SHARE * self.bench.crew.hands) * seconds, deadline)

    def _halve(self, keep: int, protected: list[Candidate]) -> None:
        order = sorted(self._racing, key=Candidate.outlook)
        kept = {*order[:keep], *protected, *sorted(order, key=lambda each: each.cost)[:1]}
        self._retire([each for each in order if each.stopped])
        self._prune([each for each in self._racing if each not in kept])

    def _prune(self, candidates: list[Candidate]) -> None:
        self.ledger.tell(candidates, cut_short=True)
        self._racing = [each for each in self._racing if each not in candidates]
        for each in candidates:
            each.release()

    def _retire(self, candidates: list[Candidate], keep: int | None = None) -> None:
        """Record trials as complete, and keep the best few. With `keep`, all but so many count as cut short."""
        candidates = sorted(candidates, key=lambda each: each.cost)
        if keep is not None:
            self._prune(candidates[keep:])
            candidates = candidates[:keep]
        self.ledger.tell(candidates, cut_short=False)
        self._racing = [each for each in self._racing if each not in candidates]
        usable = [each for each in (*self.finalists, *candidates) if math.isfinite(each.cost)]
        usable.sort(key=lambda each: (each.diverged, each.cost, each.number))
        most = self.options.ensemble if self._is_heavy() else max(_FINALISTS, 2 * self.options.ensemble)
        self.finalists = usable[:most]
        for each in usable[most:]:
            each.release()

    def _may_cross_check(self) -> bool:
        split = self.bench.problem.split
        enough = self.options.timeout is not None or (self.ledger.count >= WAVE and not self._is_heavy())
        fresh = self.ledger.count > len(self.ledger.earlier)
        return (
            enough
            and fresh
            and len(self.ledger.folds) < len(split.folds)
            and len(split.val) < 3000
            and len(self.finalists) > 1
        )

    def _cross_check_seconds(self) -> float:
        return 2 * sum(each.seconds for each in self.finalists[:_FINALISTS]) / self.bench.crew.hands

    def _cross_check(self) -> None:
        """Train the finalists on further folds, so that the best wins and not the luckiest."""
        if not self._may_cross_check():
            return
        rivals = self.finalists[: max(_FINALISTS, self.options.ensemble)]
        for fold in self.bench.problem.split.folds[1 : 3 if self.options.timeout is None else None]:
            deadline = self._search_deadline()
            while rivals and sum(each.run.seconds for each in rivals) / self.bench.crew.hands > 0.9 * (
                deadline - time.monotonic()
            ):
                rivals.pop()
            if len(rivals) < 2:
                return
            runs = {each: afresh(each.run, fold=fold) for each in sorted(rivals, key=lambda each: -each.run.seconds)}
            self.bench.train(
                [Order(run, each.run.epochs, deadline=deadline) for each, run in runs.items()],
                lambda: self.progress(self),
            )
            if any(run.cut or not run.best_epoch or run.error for run in runs.values()):
                return
            for each, run in runs.items():
                run.state = None
                each.runs.append(run)
            rivals.sort(key=lambda each: each.cost)
            self.finalists = rivals + [each for each in self.finalists if each not in rivals]
