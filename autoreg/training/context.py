"""A model and its data, checked and ready to train. Every feature that trains starts here."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from joblib import cpu_count, effective_n_jobs

from autoreg.core import cluster, device
from autoreg.core.intervals import Scored, blocks_of
from autoreg.core.metrics import Metric, check_metric, default_metric, loss_metric, resolve_metric, with_requirements
from autoreg.core.options import Options
from autoreg.core.randomness import private_randomness
from autoreg.core.target import BLOCK
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows, thinned
from autoreg.data.problem import Problem, prepare
from autoreg.learners.dispatch import open_adapter
from autoreg.learners.inspector import Inspector
from autoreg.learners.protocol import Learner
from autoreg.learners.runs import Run, RunSpec
from autoreg.training.checkpoints import Checkpoints
from autoreg.training.evaluator import Evaluator
from autoreg.training.executors.cluster import ClusterExecutor
from autoreg.training.executors.local import LocalExecutor
from autoreg.training.requests import TrainRequest, grouped
from autoreg.training.trainer import Trainer

_READING_SHARE = 0.2
"""Of the timeout, for the first pass over a Dataset."""
_SCORING_SHARE = 0.03
"""Of the timeout, for one prediction of the validation or the test rows."""
_MAX_OUTPUT_VALUES = 50_000_000


class Executor(Protocol):
    trouble: str | None
    cores: int
    """That it will have once all its workers are ready."""

    @property
    def n_workers(self) -> int: ...

    def train(self, groups: list[list[TrainRequest]], on_done: Callable[[], object] = ...) -> None: ...

    def close(self) -> None: ...


@dataclass
class Context:
    problem: Problem
    learner: Learner
    metric: Metric
    """What is reported. The search steers by `evaluator.objective`, which differs only under the user's own loss."""
    evaluator: Evaluator
    options: Options
    model_name: str
    started: float
    """On `time.monotonic`."""
    checkpoints: Checkpoints | None = field(default=None, repr=False)
    """Set before `workers`, by a call that should survive a kill."""
    executor: Executor = field(init=False, repr=False)
    """Set within `workers`."""

    @property
    def deadline(self) -> float:
        return self.started + (self.options.timeout or math.inf)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def cores(self) -> int:
        """How many cores, devices or machines share the training."""
        if cluster.is_configured():
            return effective_n_jobs(self.options.n_jobs or -1)
        return len(self.learner.traits.devices) or self._cpu_cores

    @property
    def _cpu_cores(self) -> int:
        return cpu_count() if self.options.n_jobs in (None, -1) else self.options.n_jobs

    @property
    def gains_from_threads(self) -> bool:
        """Whether a step is long enough for one run to use several cores here."""
        return (
            isinstance(self.executor, LocalExecutor)
            and not self.learner.traits.devices
            and self.learner.traits.has_epochs
            and self.learner.traits.seconds_per_row > 1.2e-5
        )

    @contextmanager
    def workers(self, *, alone: bool = False) -> Iterator["Context"]:
        """Start the executor. Within this, the process is set up for training, and afterwards it is as it was."""
        trainer = Trainer(self.learner, self.evaluator, self.checkpoints.saver if self.checkpoints else None)
        shared, devices = self.learner.traits.in_workers, self.learner.traits.devices
        threads = 1 if shared or devices[1:] else self._cpu_cores  # as many as a worker has, if there are any
        with private_randomness(self.options.seed), self.learner.scope(threads):
            if cluster.is_configured() and not alone:
                self.executor = ClusterExecutor(
                    trainer, self.options.n_jobs, partial(_pick_device, self.options.device)
                )
            else:
                self.executor = LocalExecutor(trainer, self.cores if (shared or devices) and not alone else 1, devices)
            try:
                yield self
            finally:
                self.executor.close()

    def train(self, requests: list[TrainRequest], on_done: Callable[[], object] = lambda: None) -> None:
        """Advance each request's run in place, on all cores. Give the longest first."""
        self.restore(request.run for request in requests)
        self.executor.train(grouped(requests, self.learner.extensions.stacker, self.executor.cores), on_done)

    def restore(self, runs: Iterable[Run]) -> None:
        """Bring new runs to where a killed call left them."""
        if self.checkpoints:
            self.checkpoints.restore(runs)

    def inspector(self) -> Inspector:
        make = self.learner.extensions.inspector
        return make(self.problem, self.options) if make else Inspector()

    def baseline(self, fold: Fold | None = None, **changes: Any) -> Run:
        """A run of the user's model as they train it, or with some `params` changed."""
        training = self.options.training
        patience = training.patience if self.learner.traits.has_epochs else None
        fold = fold or self.problem.split.folds[0]
        spec = RunSpec(params={}, fold=fold, plain=True, patience=patience, min_delta=training.min_delta)
        return Run(replace(spec, **changes))

    def scored(
        self, rows: Rows, outputs: np.ndarray, metric: Metric | None = None, threshold: float | None = None
    ) -> Scored:
        """A score that gives intervals, and paired gains over another on the same rows."""
        metric, split = metric or self.metric, self.problem.split
        blocks = blocks_of(split.units[rows], in_order=split.in_order, most=30 if metric.scorer is None else 12)
        if metric.target.by_loss:  # the rows of a batch share one loss, so they must be left out together
            blocks = np.unique(outputs[:, BLOCK], return_inverse=True)[1]
        return Scored.of(metric, self.problem.y[rows], outputs, blocks, self.problem.weights(rows), threshold)

    def guess(self, rows: Rows) -> np.ndarray:
        """Outputs that ignore the inputs: the training rows' class shares, or their mean."""
        train = self.problem.split.train
        guess = self.problem.target.guess(self.problem.y[train], self.problem.weights(train))
        return np.broadcast_to(guess, (len(rows), *guess.shape))


def _pick_device(asked: Any, trainer: Trainer) -> None:
    """On a cluster's worker. Unless the user named devices, a model that fails on its accelerator takes its CPU."""
    if move_to := trainer.learner.extensions.move_to:
        try:
            move_to(device.claim(asked))
        except Exception:
            if asked is not None:
                raise
            move_to(device.CPU)


def set_up(model: Any, data: Any, options: Options) -> Context:
    """Check the call and prepare the data. Nothing is trained yet."""
    started = time.monotonic()
    adapter = open_adapter(model, options)
    with private_randomness(options.seed), adapter.scope(1):
        problem = prepare(data, adapter, deadline=started + _READING_SHARE * (options.timeout or math.inf))
        learner = adapter.learner(problem)
    problem, target = _affordable(problem, learner, options), problem.target
    loss = loss_metric(target, learner.traits.own_loss)
    if options.metric is not None:
        objective = metric = resolve_metric(options.metric, target)
        check_metric(metric, problem.y[problem.split.train[:500]], problem.weights(problem.split.train[:500]))
    else:
        metric = loss if target.kind == "custom" else default_metric(target)
        objective = loss if learner.traits.own_loss else metric
    if required := options.requirements:
        metric = with_requirements(metric, required, named=options.metric is not None)
    options = replace(options, refit=False) if metric.rules_out_refit else options
    metric.check_goal(options.goal)
    name = model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
    return Context(
        problem, learner, metric, Evaluator(problem.y, problem.weight, objective, loss), options, name, started
    )


def _affordable(problem: Problem, learner: Learner, options: Options) -> Problem:
    """Score fewer rows where a slow model would spend its time, or huge outputs the memory, on scoring."""
    split, target = problem.split, problem.target
    values = target.n_values
    seconds = max(0.05, _SCORING_SHARE * (options.timeout or math.inf))
    most = int(max(32, min(_MAX_OUTPUT_VALUES / values, seconds / max(learner.traits.seconds_per_row, 1e-12))))
    # A stored study's scores must mean the same in every call, so the clock has no say in its validation rows.
    most_val = most if options.storage is None else int(max(32, _MAX_OUTPUT_VALUES / values))
    if len(split.val) <= most_val and len(split.test) <= most:
        return problem

    # Rows left out to save time must not pass for a shortage that cross-validation should make up for.
    folds = split.folds if len(split.val) <= most_val else (Fold(split.train, thinned(split.val, most_val)),)
    split = replace(split, folds=folds, test=thinned(split.test, most))
    used = f"{len(split.val):,} validation and {len(split.test):,} test rows"
    note = f"Scoring this model is costly, so only {used} were used."
    return replace(problem, split=split, notes=(*problem.notes, note))
