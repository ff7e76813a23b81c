"""A run: what to train, and how far its training has come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from autoreg.data.folds import Fold
from autoreg.learners.parameters import Params

Stop = Literal["plateau", "done", "diverged", "failed"]


@dataclass(frozen=True)
class DistillationSet:
    """What a blend of teachers says about some rows."""

    inputs: np.ndarray
    outputs: np.ndarray
    weight: np.ndarray | None
    networks: int
    trees_share: float
    kept: frozenset[str]
    """The parameters that the user fixed, which hold in the distillation too."""

    def __str__(self) -> str:
        trees = f" and boosted trees ({self.trees_share:.0%} of the blend)" if self.trees_share else ""
        return f"a blend of {self.networks} refit{'s' * (self.networks > 1)} of the finalists{trees}"


@dataclass(frozen=True, kw_only=True, eq=False)
class RunSpec:
    """What to train: one configuration on one set of rows."""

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
    distillation_set: DistillationSet | None = field(default=None, repr=False)
    """The run learns this in place of the data."""

    @property
    def may_stack(self) -> bool:
        """The members of a stack share one pace, and a falling rate is a run's own."""
        return not self.anneal


@dataclass(eq=False)
class Run:
    """How far the training of a `RunSpec` has come. Trainers advance it in place."""

    spec: RunSpec
    state: Any = field(default=None, repr=False)
    """The learner's own: enough to carry on, and to predict with the best weights so far."""
    train_loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_objective: list[float] = field(default_factory=list)
    """The objective on the validation rows, negated if greater is better."""
    inverse_temperature: list[float] = field(default_factory=list)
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
    checkpoint: str | None = None
    """The name of its file, in a call that keeps checkpoints."""
    unsaved_seconds: float = 0.0
    """Of training since that file was written. The members of a stack share their time."""

    def afresh(self, **changes: Any) -> "Run":
        """The same spec, or one with these changes, with no training done."""
        return Run(replace(self.spec, **changes))

    def progress(self) -> dict[str, Any]:
        """What a worker sends back: all but the spec, which the sender has."""
        return {name: value for name, value in vars(self).items() if name != "spec"}

    @property
    def epochs(self) -> int:
        return len(self.train_loss)

    @property
    def best_inverse_temperature(self) -> float:
        """A run with no validation rows may inherit one factor."""
        factors = self.inverse_temperature
        return factors[min(self.best_epoch, len(factors)) - 1] if factors else 1.0

    @property
    def objective(self) -> float:
        return self.val_objective[self.best_epoch - 1] if self.best_epoch and self.val_objective else math.inf


def mean_curve(runs: Sequence[Run]) -> np.ndarray:
    """The validation objective by epoch over several folds. A run that stopped early keeps its last value."""
    if len(runs) == 1:
        return np.array(runs[0].val_objective)
    length = max(run.epochs for run in runs)
    curves = [run.val_objective + run.val_objective[-1:] * (length - run.epochs) for run in runs]
    return np.average(curves, axis=0, weights=[len(run.spec.fold.val) for run in runs])
