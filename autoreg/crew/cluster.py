"""Train on a cluster, through the joblib backend that the user chose with `joblib.parallel_config`."""

import pickle
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend

from autoreg.cohort import Order
from autoreg.crew.parcel import pack
from autoreg.exclusive import exclusive
from autoreg.randomness import private_randomness
from autoreg.trainer import Trainer

_held: dict[str, Trainer] = {}
_CALLS_HELD = 2
# Threads of one worker share its random generators and its copy of the model.
_one_at_a_time = threading.Lock()


def is_configured() -> bool:
    """Whether a backend other than joblib's own local ones is active, such as Dask's or Ray's."""
    return type(get_active_backend()[0]).__module__ not in ("joblib._parallel_backends", "joblib.parallel")


class ClusterCrew:
    def __init__(self, trainer: Trainer, n_jobs: int | None) -> None:
        self.trainer, self.token = trainer, uuid.uuid4().hex
        self.trouble: str | None = None
        self.hands = self.cores = effective_n_jobs(n_jobs or -1)
        # An array, because Dask and Ray send an array that many tasks share to each worker only once.
        self._parcel = np.frombuffer(pack(trainer), np.uint8)
        self._delivered, self._closed, self._stack = False, False, ExitStack()
        backend = get_active_backend()[0]
        streams = backend.supports_return_generator
        if type(backend).__module__ == "joblib._dask" and "submit" not in vars(backend):
            backend.submit = partial(_submit_reporting_losses, backend.submit)
            # With one worker left, joblib would run the trial that killed the others in this process.
            backend.effective_n_jobs = lambda n_jobs: max(2, self.hands)
            for name in ("submit", "effective_n_jobs"):
                self._stack.callback(delattr, backend, name)
        parallel = Parallel(
            n_jobs or -1, batch_size=1, pre_dispatch="all", return_as="generator_unordered" if streams else "list"
        )
        self._parallel = self._stack.enter_context(parallel)

    def train(self, bundles: list[list[Order]], filled: Callable[[], object] = lambda: None) -> None:
        waiting = list(bundles)
        if self._closed:
            for bundle in waiting:
                self.trainer.fill(bundle)
            return
        # Orders that reach a worker without the data come back, and go out again with it.
        for with_data in (True,) if not self._delivered else (False, True):
            self._send(waiting, filled, with_data=with_data)
        self._delivered = True
        # What is left was out when a worker was lost. One at a time, a trial that kills its worker fails alone.
        for order in (order for bundle in waiting for order in bundle):
            if cause := self._send([[order]], filled, with_data=True):
                order.run.stop, order.run.error = "failed", f"The worker was lost ({cause})."

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def _send(self, waiting: list[list[Order]], filled: Callable[[], object], *, with_data: bool) -> str | None:
        """Remove from `waiting` each bundle that is filled. Returns what went wrong, if anything did."""
        sent, lead = list(waiting), time.time() - time.monotonic()  # machines share the wall clock only
        parcel = self._parcel if with_data else None
        orders = (pack(_later(bundle, lead)) for bundle in sent)
        try:
            for number, progress in (
                self._parallel(delayed(_fill)(self.token, parcel, *each) for each in enumerate(orders)) if sent else ()
            ):
                if progress is not None:
                    for order, changes in zip(sent[number], progress, strict=True):
                        vars(order.run).update(changes)
                    waiting.remove(sent[number])
                    filled()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


def _submit_reporting_losses(submit: Callable[..., Any], task: Any, callback: Callable[[Any], None]) -> Any:
    """joblib's Dask backend never calls back for a task that Dask gave up on, so the call would wait for ever."""
    future = submit(task, callback=callback)
    future.add_done_callback(lambda done: callback(done.exception()) if done.exception() else None)
    return future


def _fill(token: str, parcel: np.ndarray | None, number: int, packed: bytes) -> tuple[int, list[dict[str, Any]] | None]:
    with _one_at_a_time, exclusive(wait=False):  # the call that waits for this task may be in this very process
        if token not in _held:
            if parcel is None:
                return number, None
            for old in list(_held)[: 1 - _CALLS_HELD]:
                del _held[old]
            _held[token] = pickle.loads(parcel.data)
        trainer, bundle = _held[token], _later(pickle.loads(packed), time.monotonic() - time.time())
        with private_randomness(0), trainer.learner.scope(1):
            trainer.fill(bundle)
        return number, [order.run.progress() for order in bundle]


def _later(bundle: list[Order], seconds: float) -> list[Order]:
    return [replace(order, deadline=order.deadline + seconds) for order in bundle]
