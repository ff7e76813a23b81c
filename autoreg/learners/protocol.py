"""What the rest of autoreg may know about a model. Nothing here depends on torch or scikit-learn."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.learners.parameters import Parameter, Params
from autoreg.learners.runs import DistillationSet, Run

if TYPE_CHECKING:
    from autoreg.core.options import Options
    from autoreg.data.problem import Problem, Reader
    from autoreg.learners.inspector import Inspector

OwnLoss = Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]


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

    def relative_seconds(self, run: Run, members: int) -> float:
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

    def student(self, run: Run, distillation_set: DistillationSet, fold: Fold, passes: int) -> Run:
        """A run that starts from this one's best weights, and learns the distillation's rows in `fold`."""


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

    def inspector(self, problem: "Problem", options: "Options") -> "Inspector":
        """Looks inside the model, for diagnosis."""

    def identity(self) -> dict[str, str]:
        """Digests of the model and of its training: scores are comparable only while these stay the same."""


if TYPE_CHECKING:

    class Adapter(Reader, Protocol):
        """The user's model before the task is known."""

        def scope(self, cores: int) -> AbstractContextManager[None]: ...

        def learner(self, problem: Problem) -> Learner: ...
