"""Other versions of the inputs, row for row, and one learner that trains on any of them."""

import copy
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError
from autoreg.core.options import Training
from autoreg.core.randomness import private_randomness
from autoreg.data.inputs import Rows, as_inputs, count, take
from autoreg.learners.dispatch import open_adapter
from autoreg.learners.protocol import Learner, Session
from autoreg.learners.runs import Run, RunSpec
from autoreg.search.full_runs import has_model, share_of_time
from autoreg.training.context import Context, set_up
from autoreg.training.requests import TrainRequest

CODES = (0.75, 0.5, 0.25)
"""The autoencoder's code as a share of the inputs, from the weakest regulariser to the strongest."""
_PRETRAINING = Training(lr=5e-3, batch_size=128, max_epochs=60, patience=5)
_PRETRAINING_SHARE = 0.1
_MOST_VALUES = 50_000_000


@dataclass(frozen=True, kw_only=True, eq=False)
class SpecOnInputs(RunSpec):
    inputs: int = 0

    @property
    def may_stack(self) -> bool:
        return not self.inputs and super().may_stack  # stacks are the first learner's


class LearnerOfInputs:
    """Stands in for the first learner, and hands each run to the one that holds its inputs. So all train together."""

    def __init__(self, learners: list[Learner]) -> None:
        self.learners = learners

    def open(self, run: Run) -> Session:
        return self._learner_of(run).open(run)

    def outputs(self, run: Run, rows: Rows) -> np.ndarray:
        return self._learner_of(run).outputs(run, rows)

    def _learner_of(self, run: Run) -> Learner:
        return self.learners[run.spec.inputs if isinstance(run.spec, SpecOnInputs) else 0]

    def __getattr__(self, name: str) -> Any:
        if name == "learners" or name.startswith("__"):  # asked for while unpickling
            raise AttributeError(name)
        return getattr(self.learners[0], name)


def learner_on(context: Context, model: Any, inputs: Any) -> Learner:
    """The model's learner for other inputs, with the same targets and the same split."""
    problem, options = context.problem, context.options
    adapter = open_adapter(model, options)
    with private_randomness(options.seed), adapter.scope(1):
        inputs, *_ = adapter.inspect(inputs, problem.y, problem.split.train, encoded=True)
        return adapter.learner(replace(problem, inputs=inputs))


def transformed(context: Context, transform: Any) -> Any:
    """The inputs after a function, or after a scikit-learn transformer that is fitted on the training rows alone."""
    problem = context.problem
    inputs = copy.deepcopy(problem.inputs)  # it may work in place, and these may be the user's own arrays
    with private_randomness(context.options.seed):
        if hasattr(transform, "fit"):
            from sklearn.base import clone

            rows = problem.split.train
            transform = clone(transform).fit(take(inputs, rows), problem.y[rows]).transform
        inputs = as_inputs(transform(inputs))
    if count(inputs) != len(problem.y):
        raise InputError(f"It turned {len(problem.y):,} rows into {count(inputs):,}. Return one row for each row.")
    return inputs


def why_no_autoencoder(context: Context) -> str | None:
    inputs = context.problem.inputs
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind != "f" or inputs[0].size < 2:
        return "the inputs are not one floating-point array with several columns"
    return f"the inputs hold over {_MOST_VALUES:,} values" if inputs.size > _MOST_VALUES else None


def reconstructions(context: Context) -> list[tuple[float, np.ndarray, float]]:
    """For each size of code: the inputs after an autoencoder pretrained on the training rows, and its seconds.

    The autoencoder stays frozen in front of the model, so one pass over the rows stands for it.
    """
    from autoreg.learners.torch.models.autoencoder import autoencoder

    inputs, split = context.problem.inputs, context.problem.split
    flat = inputs.reshape(len(inputs), -1)
    centre, spread = flat[split.train].mean(0), flat[split.train].std(0)
    standard = ((flat - centre) / np.where(spread > 0, spread, 1)).astype(np.float32)
    train, val = ((standard[rows],) * 2 for rows in (split.train, split.val))
    deadline = share_of_time(context, _PRETRAINING_SHARE)
    options = replace(context.options, training=_PRETRAINING, space={}, metric=None, weights="reset")
    own = set_up(autoencoder, Data(train, val, task="regression"), options)
    found = []
    with own.workers(alone=True):
        for number, code in enumerate(CODES):
            run = own.baseline(params={"code": code}, plain=False)
            seconds = (deadline - time.monotonic()) / (len(CODES) - number)
            own.train([TrainRequest(run, _PRETRAINING.max_epochs, seconds=seconds, deadline=deadline)])
            if has_model(run):
                rebuilt = own.learner.export([run]).outputs(standard) * spread + centre
                found.append((code, rebuilt.astype(inputs.dtype).reshape(inputs.shape), run.seconds))
    return found
