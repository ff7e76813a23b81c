"""Train on every core or device here: in the calling process from the start, and in workers once they are ready."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from autoreg.core import device
from autoreg.training.executors import worker as remote
from autoreg.training.executors.payload import SharedPayload
from autoreg.training.executors.worker import Worker
from autoreg.training.requests import TrainRequest
from autoreg.training.trainer import Trainer

_workers: list[Worker] = []


def _disown_workers() -> None:
    """A forked child must not talk to its parent's workers, nor keep them alive by holding their pipes."""
    while _workers:
        if process := _workers.pop().process:
            process.stdin.raw.close()
            process.stdout.raw.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_workers)


def _workers_for(environments: Sequence[Mapping[str, str]]) -> list[Worker]:
    """One for each, and the same ones each time, so that they are warm."""
    chosen: list[Worker] = []
    for environment in environments:
        if not (free := [each for each in _workers if each.environment == environment and each not in chosen]):
            _workers.extend(free := [Worker(environment)])
        chosen.append(free[0])
    return chosen


def start_early(module: str, count: int) -> None:
    """Let workers import a learner's module while this process does. The next executor takes them on."""

    def start(worker: Worker) -> None:
        with worker.lock, suppress(OSError, RuntimeError):  # the executor will try again, and report it
            worker.warm(module)

    for worker in _workers_for([{}] * count):
        threading.Thread(target=start, args=(worker,), daemon=True).start()


class LocalExecutor:
    """A thread for each worker hands it requests from a shared queue. Results do not depend on who runs a request."""

    def __init__(self, trainer: Trainer, cores: int, devices: Sequence[str] = ()) -> None:
        """With `devices`, there is one for each of the `cores`, and this process has the first."""
        self.trainer, self.cores, self.devices = trainer, cores, devices
        self.module = type(trainer.learner).__module__
        self.trouble: str | None = None
        """Why the workers could not help, if so."""
        self._queue: deque[list[TrainRequest]] = deque()
        self._changed = threading.Condition()
        self._busy, self._loading, self._closed = 0, cores - 1, False
        self._ready: set[Worker] = set()
        self._payload: SharedPayload | None = None
        if cores > 1:
            self._start_workers()

    @property
    def n_workers(self) -> int:
        """How many requests can be run at once, as of now."""
        return 1 if self._closed else 1 + len(self._ready)

    def train(self, groups: list[list[TrainRequest]], on_done: Callable[[], object] = lambda: None) -> None:
        """Advance each request's run in place. The first group is run here, so give the longest first."""
        with self._changed:
            self._queue.extend(groups)
            mine = self._queue.popleft() if self._queue else None
            self._changed.notify_all()
        try:
            while mine is not None:
                self.trainer.run_group(mine)
                on_done()
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or not self._busy)
                    mine = self._queue.popleft() if self._queue else None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the workers' present requests, whose results are dropped. Any later ones are run here."""
        with self._changed:
            if not self._closed and self._payload:
                self._payload.close()
            self._closed, self._busy = True, 0
            self._queue.clear()
            self._changed.notify_all()

    def _start_workers(self) -> None:
        try:
            self._payload = SharedPayload(self.trainer)
        except Exception as error:
            self.trouble = f"{type(error).__name__}: {error}"
            return
        # A worker's device takes the name of this process's where it can, and then its learner need not move.
        others: list[tuple[dict[str, str], str | None]]
        others = [device.in_place_of(each, self.devices[0]) for each in self.devices[1:]]
        environments, names = zip(*others or [({}, None)] * (self.cores - 1), strict=True)
        for worker, name in zip(_workers_for(environments), names, strict=True):
            if worker.is_warm(self.module):
                self._ready.add(worker)
            threading.Thread(target=self._drive, args=(worker, name), daemon=True).start()

    def _drive(self, worker: Worker, device_name: str | None) -> None:
        assert self._payload is not None
        while not worker.lock.acquire(timeout=0.1):  # an earlier call may still be starting it
            if self._closed:
                return
        try:
            worker.warm(self.module)
            if not self._closed:
                worker.call(remote.receive, self._payload.path, self._payload.spans, sys.path, Path.cwd(), device_name)
            with self._changed:
                self._loading -= 1
                self._ready.add(worker)
                if not self._loading:
                    self._payload.hide()
            while not self._closed:
                self._run_next(worker)
        except Exception as error:
            self.trouble = self.trouble or (None if self._closed else str(error))
            self._ready.discard(worker)
        with suppress(Exception):  # it died, or never started
            worker.call(remote.release)
        worker.lock.release()

    def _run_next(self, worker: Worker) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return
            self._busy, group = self._busy + 1, self._queue.popleft()
        progress: list[dict[str, object]] = []
        try:
            progress = worker.call(remote.run_group, group)
        except ChildProcessError as error:
            progress = [{"stop": "failed", "error": str(error)}] * len(group)
            raise
        except Exception:  # the request or its result would not pickle, so another takes it
            with self._changed:
                self._queue.extend([] if self._closed else [group])
            raise
        finally:
            with self._changed:
                if not self._closed:
                    for request, changes in zip(group, progress, strict=False):
                        vars(request.run).update(changes)
                    self._busy -= 1
                self._changed.notify_all()
