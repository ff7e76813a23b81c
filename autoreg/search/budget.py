"""What a search may spend, and how that is shared with the refit. Plain numbers in and out: nothing reads a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoreg.search import constants as c


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """The limits of one call, and what the schedule needs to know about the work, as of now."""

    seconds: float = math.inf
    """In all, for the search and what follows it."""
    n_trials: int | None = None
    trials_begun: int = 0
    epochs_left: float = math.inf
    """For all trials together, under `trainings`."""
    baseline_epochs: int | None = None
    """Known under `trainings`, where the baseline runs first."""
    frugal: bool = False
    """Whether nothing but one refit may follow the trials."""
    one_by_one: int = 0
    """If trials are judged one by one and not by halving, how many train at once."""
    cores: int = 1
    workers: int = 1
    """Those of the cores that are ready."""

    rows: int
    folds: int = 1
    state_bytes: int = 0
    max_epochs: int
    has_epochs: bool = True
    """False where each "epoch" is a larger fit, and the baseline is a single one."""
    may_train_on: bool = False
    guessed_epoch_seconds: float = 1.0
    timed_epoch_seconds: float | None = None

    ensemble: int = 1
    refit: bool = True
    can_distil: bool = False
    is_table: bool = False

    @property
    def timed(self) -> bool:
        return self.seconds < math.inf

    @property
    def heavy(self) -> bool:
        return self.rows * self.state_bytes > c.HEAVY

    @property
    def usual_epochs(self) -> float:
        """About how long a good trial trains."""
        if self.baseline_epochs:
            return self.baseline_epochs
        by_rows = min(c.USUAL_EPOCHS, max(c.FEWEST_USUAL_EPOCHS, c.USUAL_EPOCHS * math.sqrt(c.USUAL_ROWS / self.rows)))
        return min(by_rows, self.max_epochs) if self.has_epochs else self.max_epochs

    @property
    def finishing_epochs(self) -> int:
        """What to allow a trial that is to reach its end."""
        return min(self.max_epochs, math.ceil(c.FINISHING_LENGTH * self.usual_epochs))

    @property
    def is_thorough(self) -> bool:
        """Whether to spend time on choosing well and on finishing well. A few trials by count ask for neither."""
        return not (self.heavy or self.frugal) and (self.timed or self.trials_begun >= c.BRACKET)

    @property
    def teachers(self) -> int:
        """The most models whose blend may be distilled into the winner."""
        if not (self.can_distil and self.refit and (self.ensemble == 1 or self.is_table)) or self.heavy or self.frugal:
            return 1
        if self.is_thorough:
            return max(c.TEACHERS, self.ensemble)
        earned = self.is_table and self.trials_begun >= c.FEWEST_TO_DISTIL
        return max(self.trials_begun // c.TRIALS_PER_TEACHER, self.ensemble) if earned else 1

    def distilling_seconds(self, refit: float) -> float:
        """What distilling should be given, where one refit takes so long."""
        on_table = c.DISTILLING_SHARE * self.seconds if self.timed and self.is_table else 0
        return max(c.DISTILLING_REFITS * refit * self._turns(self.ensemble), on_table)

    def reserved_seconds(self, refits: Sequence[float]) -> float:
        """What the search must leave, given the seconds that each finalist's refit would take, best first."""
        if not self.timed or not self.refit:
            return 0.0
        if not refits:
            # An estimator whose one fit takes longer than the whole call is never refitted.
            too_slow = not self.has_epochs and self.guessed_epoch_seconds * self.max_epochs > self.seconds * self.cores
            return 0.0 if too_slow else c.REFIT_SHARE * self.seconds
        usual, most = max(refits[0], sum(refits) / len(refits)), c.DISTILLED_SHARE * self.seconds
        if self.teachers > 1 and c.HURRIED * (self._turns(2) + c.DISTILLING_REFITS) * usual < most:
            trees = c.TREES_SHARE * self.seconds * self.is_table
            return min(self._turns(self.teachers) * usual + self.distilling_seconds(usual) + trees, most)
        most = c.REFIT_SHARE * self.seconds if self.ensemble == 1 else most
        return min(c.REFIT_MARGIN * self._turns(self.ensemble) * usual, most)

    def affordable_epochs(self, seconds: float) -> float:
        """How many epochs of a trial fit in this time, over all workers."""
        return seconds * self.workers / ((self.timed_epoch_seconds or self.guessed_epoch_seconds) * self.folds)

    def side_by_side(self, seconds: Sequence[float]) -> float:
        """How long jobs of these lengths take on all workers."""
        return max(sum(seconds) / self.workers, *seconds)

    def _turns(self, jobs: int) -> int:
        return math.ceil(jobs / self.workers)
