"""How one call's time is shared between the search, the baseline and the finish, and how many trials fit."""

import math
import time

from autoreg.learners.protocol import Run
from autoreg.search.candidate import Candidate
from autoreg.search.ledger import Ledger
from autoreg.workbench import Workbench

WAVE = 18
TEACHERS = 8
_LESSON_REFITS = 1.5
_LESSON_SHARE, _TREES_SHARE = 0.22, 0.08
"""Of the whole time, on a table."""
HURRIED = 0.3
"""The least share of its time that a refit or a lesson is worth starting with."""
_REFIT_SHARE, _DISTILLED_SHARE = 0.4, 0.55
_TRIAL_LENGTH = 0.7
"""The time to allow for each trial of a wave, in usual lengths."""
_STATE_BYTES = 6 << 30


def usual_epochs(bench: Workbench) -> float:
    """About how long a good trial trains. More rows make more steps in an epoch, so it needs fewer."""
    by_rows = min(60, max(8, 60 * math.sqrt(2000 / len(bench.problem.split.train))))
    return min(by_rows if bench.learner.has_epochs else math.inf, bench.learner.max_epochs)


def refit_seconds(bench: Workbench, candidate: Candidate) -> float:
    """A refit trains about half as long again as the trial took to reach its best, on more rows."""
    split, runs = bench.problem.split, [run for run in candidate.runs if run.epochs]
    best = sum(run.seconds * run.best_epoch / run.epochs for run in runs) / len(runs)
    return 1e-3 + 1.5 * best * len(split.refit) / len(split.train)


class Budget:
    def __init__(self, bench: Workbench, ledger: Ledger, deadline: float) -> None:
        """`deadline` is for the search and the finish together."""
        self.bench, self.ledger, self.deadline = bench, ledger, deadline
        self.options, self.learner, self.whole = bench.options, bench.learner, deadline - time.monotonic()
        self.timed = deadline < math.inf
        # Judged by size and not by the clock, since a result without a timeout must repeat.
        self.heavy = len(bench.problem.split.train) * self.learner.state_bytes > 5e10
        self._epochs = self._seconds = 0.0

    @property
    def is_thorough(self) -> bool:
        """Whether to spend time on choosing well and on finishing well. A few trials by count ask for neither."""
        return not self.heavy and (self.timed or self.ledger.count >= WAVE)

    @property
    def teachers(self) -> int:
        """The most models whose blend the winner may be taught."""
        ensemble, is_matrix = self.options.ensemble, self.bench.problem.is_matrix
        possible = self.learner.distiller is not None and self.options.refit and (ensemble == 1 or is_matrix)
        if not possible or self.heavy:
            return 1
        if self.is_thorough:
            return max(TEACHERS, ensemble)
        # On a table the lesson gains more than twice the trials would, so half a wave earns a smaller one.
        return max(self.ledger.count // 3, ensemble) if is_matrix and self.ledger.count >= WAVE // 2 else 1

    def lesson_seconds(self, refit: float) -> float:
        """What distilling should be given, where one refit takes so long."""
        turns = math.ceil(self.options.ensemble / self.bench.crew.hands)
        on_table = _LESSON_SHARE * self.whole if self.timed and self.bench.problem.is_matrix else 0
        return max(_LESSON_REFITS * refit * turns, on_table)

    def note(self, runs: list[Run], before: list[tuple[int, float]]) -> None:
        """Learn what an epoch costs, from runs and their earlier (epochs, seconds)."""
        self._epochs += sum(run.epochs - epochs for run, (epochs, _) in zip(runs, before, strict=True))
        self._seconds += sum(run.seconds - seconds for run, (_, seconds) in zip(runs, before, strict=True))

    def search_deadline(self, finalists: list[Candidate]) -> float:
        """What the finish does not need, the search may use."""
        if not self.timed or not self.options.refit:
            return self.deadline
        if not finalists:
            return self.deadline - _REFIT_SHARE * self.whole
        hands, costs = self.bench.crew.hands, [refit_seconds(self.bench, each) for each in finalists]
        usual = max(costs[0], sum(costs) / len(costs))
        if (
            self.teachers > 1
            and HURRIED * (math.ceil(2 / hands) + _LESSON_REFITS) * usual < _DISTILLED_SHARE * self.whole
        ):
            need, most = math.ceil(self.teachers / hands) * usual + self.lesson_seconds(usual), _DISTILLED_SHARE
            need += _TREES_SHARE * self.whole * self.bench.problem.is_matrix
        else:
            need = 1.2 * math.ceil(self.options.ensemble / hands) * usual
            most = _REFIT_SHARE if self.options.ensemble == 1 else _DISTILLED_SHARE
        return self.deadline - min(need, most * self.whole)

    def affordable_epochs(self, seconds: float) -> float:
        """How many epochs of a trial fit in this time, over all cores."""
        each = self._seconds / self._epochs if self._epochs else self.learner.seconds_per_epoch()
        return seconds * self.bench.crew.hands / (each * len(self.ledger.folds))

    def wave_size(self, seconds: float, *, needed: bool) -> int:
        """How many trials to start in the search time left. A wave that is `needed` starts however little that is."""
        options, hands = self.options, self.bench.crew.hands
        size = float(WAVE if options.pruner is None else self.bench.cores)
        if self.timed:
            fitting = self.affordable_epochs(seconds) / (_TRIAL_LENGTH * usual_epochs(self.bench))
            size = max(hands * needed, min(size, fitting) // hands * hands)
        elif options.n_trials is None and self.heavy:
            size = min(size, WAVE // 3)
        in_memory = max(1, _STATE_BYTES // max(1, self.learner.state_bytes * len(self.ledger.folds)) - 2)
        return int(max(0, min(size, in_memory, (options.n_trials or math.inf) - self.ledger.count)))

    def is_hopeless(self, baseline: Candidate, seconds: float, *, expecting: float = 0) -> bool:
        """Whether the baseline needs longer than this to finish, with its best epoch past or the one expected."""
        run, learner = baseline.run, self.learner
        if not learner.has_epochs:  # its one epoch is the whole fit
            each, least = learner.seconds_per_epoch(), float(learner.max_epochs)
        else:
            each = run.seconds / run.epochs if run.epochs else 2 * learner.seconds_per_epoch()
            least = (
                min(learner.max_epochs, max(run.best_epoch, 1, expecting) + (run.patience or learner.max_epochs))
                - run.epochs
            )
        return each * least * len(baseline.runs) > seconds
