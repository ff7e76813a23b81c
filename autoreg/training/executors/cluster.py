"""Train on a cluster, through the joblib backend that the user chose with `joblib.parallel_config`."""

import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend

from autoreg.core.exclusive import exclusive
from autoreg.core.randomness import private_randomness
from autoreg.training.executors.payload import pack
from autoreg.training.requests import TrainRequest
from autoreg.training.trainer import Trainer

_held: dict[str, Trainer] = {}
_CALLS_HELD = 2
# Threads of one worker share its random generators and its copy of the model.
_one_at_a_time = threading.Lock()


class ClusterExecutor:
    def __init__(self, trainer: Trainer, n_jobs: int | None, on_arrival: Callable[[Any], None] | None = None) -> None:
        """Each worker calls `on_arrival` with its copy of the trainer, before it runs anything."""
        self.trainer, self.token = trainer, uuid.uuid4().hex
        self._backend = get_active_backend()[0]
        self.trouble: str | None = None
        self.n_workers = self.cores = effective_n_jobs(n_jobs or -1)
        # An array, because Dask and Ray send an array that many tasks share to each worker only once.
        self._payload = np.frombuffer(pack((trainer, on_arrival)), np.uint8)
        self._delivered, self._closed, self._stack = False, False, ExitStack()
        self._dask: Any = self._backend.client if type(self._backend).__module__ == "joblib._dask" else None
        if self._dask is None:
            return_as = "generator_unordered" if self._backend.supports_return_generator else "list"
            parallel = Parallel(n_jobs or -1, batch_size=1, pre_dispatch="all", return_as=return_as)
            self._parallel = self._stack.enter_context(parallel)

    def train(self, groups: list[list[TrainRequest]], on_done: Callable[[], object] = lambda: None) -> None:
        waiting = list(groups)
        if self._closed:
            for group in waiting:
                self.trainer.run_group(group)
            return
        # Requests that reach a worker without the data come back, and go out again with it.
        for with_data in (True,) if not self._delivered else (False, True):
            self._send(waiting, on_done, with_data=with_data)
        self._delivered = True
        # What is left was out when a worker was lost. One at a time, a trial that kills its worker fails alone.
        for request in (request for group in waiting for request in group):
            if cause := self._send([[request]], on_done, with_data=True):
                request.run.stop, request.run.error = "failed", f"The worker was lost ({cause})."

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def _send(self, waiting: list[list[TrainRequest]], on_done: Callable[[], object], *, with_data: bool) -> str | None:
        """Remove from `waiting` each group that is run. Returns what went wrong, if anything did."""
        sent, lead = list(waiting), time.time() - time.monotonic()  # machines share the wall clock only
        requests = [pack(_later(group, lead)) for group in sent]
        try:
            for number, progress in self._results(self._payload if with_data else None, requests) if sent else ():
                if progress is not None:
                    for request, changes in zip(sent[number], progress, strict=True):
                        vars(request.run).update(changes)
                    waiting.remove(sent[number])
                    on_done()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _results(self, payload: np.ndarray | None, requests: list[bytes]) -> Iterator[Any]:
        if self._dask is None:
            yield from self._parallel(delayed(_run_group)(self.token, payload, *each) for each in enumerate(requests))
            return
        # Dask gets its tasks directly, since joblib would wait for ever for one that Dask gave up on.
        from distributed import as_completed

        shared = None if payload is None else self._dask.scatter(payload, hash=False)
        submit = partial(
            self._dask.submit, _run_group, self.token, shared, **self._backend.submit_kwargs | {"pure": False}
        )
        with self._backend.retrieval_context():  # if this call is itself a task, it frees its thread meanwhile
            for task in as_completed([submit(*each) for each in enumerate(requests)], loop=self._dask.loop):
                yield task.result()


def _run_group(
    token: str, payload: np.ndarray | None, number: int, packed: bytes
) -> tuple[int, list[dict[str, Any]] | None]:
    with _one_at_a_time, exclusive(wait=False):  # the call that waits for this task may be in this very process
        if token not in _held:
            if payload is None:
                return number, None
            for old in list(_held)[: 1 - _CALLS_HELD]:
                del _held[old]
            trainer, on_arrival = pickle.loads(payload.data)
            if on_arrival:
                with private_randomness(0):
                    on_arrival(trainer)
            _held[token] = trainer
        trainer, group = _held[token], _later(pickle.loads(packed), time.monotonic() - time.time())
        with private_randomness(0), trainer.learner.scope(1):
            trainer.run_group(group)
        return number, [request.run.progress() for request in group]


def _later(group: list[TrainRequest], seconds: float) -> list[TrainRequest]:
    return [replace(request, deadline=request.deadline + seconds) for request in group]
