"""What the rest of autoreg may know about a model. Nothing here depends on torch or scikit-learn."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from autoreg.data.inputs import Rows
from autoreg.data.splits import Fold

if TYPE_CHECKING:
    from autoreg.data.problem import Problem, Reader
    from autoreg.learners.examiner import Examiner
    from autoreg.options import Options

Params = Mapping[str, Any]
OwnLoss = Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]
Stop = Literal["plateau", "done", "diverged", "failed"]


@dataclass(frozen=True)
class Parameter:
    """One setting that acts on this model."""

    own: Any
    """The value that leaves the model as the user has it."""
    values: tuple[Any, ...]
    """Worth trying, in order of strength."""
    log: bool = False
    """Whether the values are spread by ratio."""
    searched: bool = True
    """False for one that is tuned only when `space` names it."""
    bounds: tuple[float, float] | None = None
    """The numbers that it can take at all."""
    closed: bool = False
    """Whether `values` are the only ones."""


@dataclass(frozen=True)
class Lesson:
    """What a blend of teachers says about some rows."""

    inputs: np.ndarray
    outputs: np.ndarray
    weight: np.ndarray | None
    networks: int
    trees_share: float
    kept: frozenset[str]
    """The parameters that the user fixed, which hold in the lesson too."""

    def __str__(self) -> str:
        trees = f" and boosted trees ({self.trees_share:.0%} of the blend)" if self.trees_share else ""
        return f"a blend of {self.networks} refit{'s' * (self.networks > 1)} of the finalists{trees}"


@dataclass(kw_only=True, eq=False)
class Run:
    """One configuration on one set of rows, and how far its training has come."""

    params: Params
    """A parameter left out keeps the user's own value."""
    fold: Fold
    repeat: int = 0
    """Runs with different numbers differ in their order of rows and, unless pretrained, their first weights."""
    plain: bool = False
    """Train exactly as the user does: no warm-up and no averaging of weights."""
    calibrate: bool = False
    """Scale the logits to fit the validation rows, if the learner can keep that in the model."""
    patience: int | None = None
    min_delta: float = 0.0
    lenient: bool = False
    """Outlast the patience while training still gains, and the validation rows are too few to say that it harms."""
    anneal: tuple[float, float] | None = None
    """The learning rate falls to zero between these epochs."""
    carries_on: bool = False
    """Whether it starts from another run's best weights, and so is a good model at any point."""
    lesson: Lesson | None = field(default=None, repr=False)
    """The run learns this in place of the data."""

    state: Any = field(default=None, repr=False)
    """The learner's own: enough to carry on, and to predict with the best weights so far."""
    train_loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_cost: list[float] = field(default_factory=list)
    """The objective on the validation rows, negated if greater is better."""
    sharpness: list[float] = field(default_factory=list)
    """The factor on the logits at each epoch."""
    watched: list[float] = field(default_factory=list)
    """What a scheduler that watches the validation rows saw at each epoch. A refit, which has none, inherits it."""
    best_epoch: int = 0
    """Counted from 1. Without validation rows it is the last."""
    outputs: np.ndarray | None = field(default=None, repr=False)
    """For the validation rows, at the best epoch."""
    noise: float = 0.0
    """How far two epochs' validation losses may differ by the luck of the rows, once the patience has run out."""
    seconds: float = 0.0
    stop: Stop | None = None
    error: str | None = None
    traceback: str | None = field(default=None, repr=False)
    """Of the error, as text, so that it can come back from a worker."""
    cut: bool = False
    """Whether a deadline broke into an epoch."""

    def progress(self) -> dict[str, Any]:
        """What a worker sends back: all but the rows, which the sender has."""
        return {name: value for name, value in vars(self).items() if name not in ("fold", "lesson")}

    @property
    def epochs(self) -> int:
        return len(self.train_loss)

    @property
    def may_stack(self) -> bool:
        """The members of a stack share one pace, and a falling rate is a run's own."""
        return not self.anneal

    @property
    def best_sharpness(self) -> float:
        """A run with no validation rows may inherit one factor."""
        return self.sharpness[min(self.best_epoch, len(self.sharpness)) - 1] if self.sharpness else 1.0

    @property
    def cost(self) -> float:
        return self.val_cost[self.best_epoch - 1] if self.best_epoch and self.val_cost else math.inf


def mean_curve(runs: Sequence[Run]) -> np.ndarray:
    """The validation cost by epoch over several folds. A run that stopped early keeps its last value."""
    if len(runs) == 1:
        return np.array(runs[0].val_cost)
    length = max(run.epochs for run in runs)
    curves = [run.val_cost + run.val_cost[-1:] * (length - run.epochs) for run in runs]
    return np.average(curves, axis=0, weights=[len(run.fold.val) for run in runs])


class Session(Protocol):
    """A run, loaded and ready to train."""

    exhausted: bool
    """Whether another epoch would change nothing."""

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> float:
        """Train epoch number `epoch` (from 0) and give its loss. `hurry()` is the share of the time used up:
        the epoch ends early, though after at least one step, once that reaches 1."""

    def outputs(self, rows: Rows) -> np.ndarray:
        """Outputs (see `Target`) of the model as it would be returned now."""

    def end_epoch(self, val_loss: float, *, best: bool) -> None:
        """With `best`, remember the present weights as the ones to restore."""

    def state(self) -> Any: ...


class Stack(Protocol):
    """A `Session` of several runs, which take each step together."""

    @property
    def exhausted(self) -> bool: ...

    def train_epoch(self, epoch: int, hurry: Callable[[], float]) -> list[float]: ...

    def outputs(self, rows: Rows) -> list[np.ndarray]: ...

    def end_epoch(self, val_losses: list[float], *, best: list[bool]) -> None: ...

    def states(self) -> list[Any]: ...


class Stacker(Protocol):
    """For a learner that can train several runs as one."""

    def key(self, run: Run) -> Hashable | None:
        """Runs may share a stack if they have the same key, rows and epochs. None for one that must train alone."""

    def most(self, run: Run) -> int:
        """How many such runs one stack may hold."""

    def cost(self, run: Run, members: int) -> float:
        """The time that so many such runs take in a stack, over the time that one takes alone."""

    def open(self, runs: list[Run]) -> Stack:
        """After a fault in it, its `states` are those of the last whole epoch."""

    def lacks_memory(self, error: Exception) -> bool: ...


class Fitted(Protocol):
    """A trained model, apart from any data."""

    @property
    def model(self) -> Any: ...

    def outputs(self, inputs: Any) -> np.ndarray:
        """Outputs (see `Target`) for encoded inputs."""


class Distiller(Protocol):
    """For a learner that takes soft targets, on inputs that are one array."""

    def outputs(self, run: Run, inputs: np.ndarray) -> np.ndarray:
        """Outputs (see `Target`) at the run's best epoch."""

    def student(self, run: Run, lesson: Lesson, fold: Fold, passes: int) -> Run:
        """A run that starts from this one's best weights, and learns the lesson's rows in `fold`."""


class Learner(Protocol):
    """Trains copies of one model on one problem. It is pickled once to each worker."""

    parameters: Mapping[str, Parameter]
    left_out: Mapping[str, str]
    """Known parameters that cannot act on this model, with the reason."""
    notes: Sequence[str]
    has_epochs: bool
    """False where an "epoch" is a larger share of the rows or more iterations, and patience does not apply."""
    calibrates: bool
    distiller: Distiller | None
    stacker: Stacker | None
    max_epochs: int
    may_train_on: bool
    """Whether a leader may pass `max_epochs`."""
    in_workers: bool
    """Whether other processes should share the work."""
    state_bytes: int
    own_loss: OwnLoss | None
    """The user's custom loss as a function of (y, outputs, weight)."""

    def first_guesses(self, epochs: float) -> list[dict[str, Any]]:
        """Configurations worth trying first, best first, when each core has time for about `epochs` epochs."""

    def settled(self, run: Run) -> dict[str, Any]:
        """Parameters whose values training settled, such as a number of iterations, as the run's model has them."""

    def n_parameters(self, params: Params) -> int | None: ...

    def seconds_per_row(self) -> float:
        """Roughly what predicting one row costs."""

    def seconds_per_epoch(self) -> float:
        """A rough guess, before any has been timed."""

    def scope(self, cores: int) -> AbstractContextManager[None]:
        """Set this process up for training on so many cores, and undo that afterwards."""

    def open(self, run: Run) -> Session: ...

    def make_room(self, error: Exception) -> bool:
        """If the error is a lack of memory, free what waiting runs hold. Returns whether to try again."""

    def outputs(self, run: Run, rows: Rows) -> np.ndarray:
        """Outputs (see `Target`) at the run's best epoch."""

    def refit(self, runs: Sequence[Run], rows: Rows, *, seconds: float, repeat: int) -> tuple[Run, int] | None:
        """A run that makes the most on `rows` of one configuration's `runs` (one for each fold), and the epoch to
        train it to. None if none fits in the time."""

    def export(self, runs: Sequence[Run]) -> Fitted:
        """The run at its best epoch as a plain model, or a blend of several."""

    def describe(self, params: Params) -> dict[str, str]:
        """For each of `params` that differs from the user's own value, how to make that change in their code."""

    def recipe(self, run: Run) -> Sequence[str]:
        """What else the run's model owes to how it was trained, in a few words each."""

    def examiner(self, problem: "Problem", options: "Options") -> "Examiner":
        """Looks inside the model, for diagnosis."""

    def identity(self) -> dict[str, str]:
        """Digests of the model and of its training: scores are comparable only while these stay the same."""


if TYPE_CHECKING:

    class Subject(Reader, Protocol):
        """The user's model before the task is known."""

        def scope(self, cores: int) -> AbstractContextManager[None]: ...

        def learner(self, problem: Problem) -> Learner: ...
