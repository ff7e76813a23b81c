"""Trials of the user's own training code, in the form that the executors carry."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from joblib import cpu_count

from autoreg.core import cluster, device
from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.learners.own.command import CommandRunner
from autoreg.learners.own.runner import Outcome, Runner
from autoreg.learners.own.session import Point, Report
from autoreg.learners.own.settings import Settings
from autoreg.training.executors.cluster import ClusterExecutor
from autoreg.training.executors.local import LocalExecutor


@dataclass
class OwnRun:
    outcome: Outcome | None = None
    """None until it has ended."""
    error: str | None = None
    """Set by the executor if the worker was lost."""

    def progress(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class OwnRequest:
    settings: Settings
    report: Report
    deadline: float = math.inf
    """On `time.monotonic`."""
    run: OwnRun = field(default_factory=OwnRun)


@dataclass(frozen=True)
class OwnTrainer:
    """What a worker holds."""

    runner: Runner

    def run_group(self, group: list[OwnRequest], cancelled: Callable[[], bool] = lambda: False) -> None:
        (request,) = group
        seconds = request.deadline - time.monotonic()

        def report(point: Point) -> bool:
            return request.report(point) or cancelled()

        request.run.outcome = self.runner.run(request.settings, report, seconds)

    @property
    def learner(self) -> "OwnTrainer":
        return self

    @contextmanager
    def scope(self, threads: int) -> Iterator[None]:
        """Trials that run side by side take one thread each."""
        if (torch := sys.modules.get("torch")) is None:
            yield
            return
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


@contextmanager
def open_executor(runner: Runner, options: Options) -> Iterator[Any]:
    """By default trials run here, one at a time: the user's code may use every device, or write to one file."""
    trainer: Any = OwnTrainer(runner)
    executor: Any
    if devices := _devices(runner, options):
        executor = LocalExecutor(trainer, len(devices), devices)
    elif cluster.is_configured():
        executor = ClusterExecutor(trainer, options.n_jobs)
    else:
        executor = LocalExecutor(trainer, cpu_count() if options.n_jobs == -1 else options.n_jobs or 1)
    try:
        yield executor
    finally:
        executor.close()


def train_together(executor: Any, requests: list[OwnRequest]) -> None:
    """A trial in this process takes one thread too, so that its result does not depend on who ran it."""
    with executor.trainer.scope(1) if executor.cores > 1 else nullcontext():
        executor.train([[request] for request in requests])


def _devices(runner: Runner, options: Options) -> tuple[str, ...]:
    """One for each trial that runs at once. In a worker, its device goes by the name of the first."""
    if options.device is None:
        return ()
    if cluster.is_configured():
        raise InputError(
            "On a cluster your code picks its device. Leave device out, and show each worker only its own."
        )
    devices = device.choose(options.device)
    if isinstance(runner, CommandRunner):
        runner.device = devices[0]
    elif devices[0] != (usual := device.choose(None, most=1)[0]):
        raise InputError(
            f"Your code picks its own device in this process, so device must start with {usual!r}. To use only others, "
            "hide that one from the process, or tune your script as a command."
        )
    return device.several(devices)
