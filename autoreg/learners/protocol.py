"""What the rest of autoreg may know about a model. Nothing here depends on torch or scikit-learn."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from autoreg.core.options import Options
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.data.problem import Problem, Reader
from autoreg.learners.inspector import Inspector
from autoreg.learners.parameters import Parameter, Params
from autoreg.learners.runs import DistillationSet, Run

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
        """A run that starts from this one's best weights, and learns the `fold` of `distillation_set`."""


class Tunables(Protocol):
    """What can be changed about one model."""

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    @property
    def left_out(self) -> Mapping[str, str]:
        """Known parameters that cannot act on this model, with the reason."""

    def first_guesses(self, epochs: float) -> list[dict[str, Any]]:
        """Configurations worth trying first, best first, when each core has time for about `epochs` epochs."""

    def n_parameters(self, params: Params) -> int | None:
        """The number of weights in the model that these settings make, if it has such a number."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What planning needs to know about how a model trains."""

    max_epochs: int
    seconds_per_epoch: float
    """A rough guess, before any has been timed."""
    seconds_per_row: float
    """Roughly what predicting one row takes."""
    state_bytes: int = 0
    has_epochs: bool = True
    """False where an "epoch" is a larger share of the rows or more iterations, and patience does not apply."""
    may_train_on: bool = False
    """Whether a leader may pass `max_epochs`."""
    scheduled_training: Mapping[str, Any] | None = None
    """If the user has a schedule, what is known of their training, in the terms of `Discovery.training`."""
    calibrates: bool = False
    in_workers: bool = True
    """Whether other processes should share the work."""
    devices: Sequence[str] = ()
    """Where runs train, one at a time on each. The first is this process's. Empty for the CPU's cores."""
    own_loss: OwnLoss | None = None
    """The user's custom loss as a function of (y, outputs, weight)."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Size:
    """How large a trained model is."""

    unit: str
    of: Callable[[Run], int]


@dataclass(frozen=True, kw_only=True)
class Extensions:
    """What only some learners can do."""

    stacker: Stacker | None = None
    distiller: Distiller | None = None
    inspector: Callable[[Problem, Options], Inspector] | None = None
    """Looks inside the model, for diagnosis."""
    recipe: Callable[[Sequence[Run]], str] | None = None
    """Python source that trains the blend of these runs again, without autoreg."""
    unaveraged: Callable[[Run, Rows], np.ndarray] | None = None
    """Outputs (see `Target`) at the run's best epoch, without the average of its weights or any calibration."""
    size: Size | None = None
    """For a model that has no `n_parameters`."""
    make_room: Callable[[Exception], bool] | None = None
    """If the error is a lack of memory, frees what waiting runs hold. Returns whether to try again."""
    move_to: Callable[[str], None] | None = None
    """In a worker: train on this device from now on. Raises if the model does not work there."""
    state_basis: Callable[[], str] | None = None
    """A digest of what a run's state rests on, beyond `Learner.identity`. A checkpoint is used only with the same."""


@dataclass(frozen=True)
class Description:
    """A run's model in the user's terms."""

    changes: Mapping[str, str]
    """For each parameter that differs from the user's own value, how to make that change in their code."""
    techniques: Sequence[str] = ()
    """What else the model owes to how it was trained, in a few words each."""
    settled: Params = field(default_factory=dict)
    """Parameters whose values training settled, such as a number of iterations."""


class Learner(Protocol):
    """Trains copies of one model on one problem. It is pickled once to each worker."""

    @property
    def tunables(self) -> Tunables: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def extensions(self) -> Extensions: ...

    def scope(self, cores: int) -> AbstractContextManager[None]:
        """Set this process up for training on so many cores, and undo that afterwards."""

    def open(self, run: Run) -> Session: ...

    def outputs(self, run: Run, rows: Rows) -> np.ndarray:
        """Outputs (see `Target`) at the run's best epoch."""

    def refit(self, runs: Sequence[Run], rows: Rows, *, seconds: float, repeat: int) -> tuple[Run, int] | None:
        """A run that makes the most on `rows` of one configuration's `runs` (one for each fold), and the epoch to
        train it to. None if none fits in the time."""

    def export(self, runs: Sequence[Run]) -> Fitted:
        """The run at its best epoch as a plain model, or a blend of several."""

    def describe(self, run: Run) -> Description: ...

    def identity(self) -> dict[str, str]:
        """Digests of the model and of its training: scores are comparable only while these stay the same."""


class Adapter(Reader, Protocol):
    """The user's model before the task is known."""

    def scope(self, cores: int) -> AbstractContextManager[None]: ...

    def learner(self, problem: Problem) -> Learner: ...
