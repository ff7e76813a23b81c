"""Train on every core of this machine: in the calling process from the start, and in workers once they are ready."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress

from autoreg.cohort import Order
from autoreg.crew import worker as remote
from autoreg.crew.parcel import SharedParcel
from autoreg.crew.worker import Worker
from autoreg.trainer import Trainer

_idle: list[Worker] = []
_everyone: set[Worker] = set()
if sys.platform != "win32":  # a forked child must not talk to its parent's workers
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_everyone.clear)


def _kill_all() -> None:
    for worker in list(_everyone):
        worker.kill()


def _warm(worker: Worker, module: str) -> None:
    started = worker.executor.submit(int)
    # Registered after loky's own hook, so that it runs first: an exit need not wait for a worker's imports.
    threading._register_atexit(_kill_all)  # type: ignore[attr-defined]
    started.result()
    worker.warm(module)


def start_early(module: str, count: int) -> None:
    """Let workers import a learner's module while this process does. The next crew takes them on."""

    def start(worker: Worker) -> None:
        with suppress(RuntimeError):  # it died, or the interpreter is exiting
            _warm(worker, module)
            _idle.append(worker)

    for _ in range(count - len(_everyone)):
        _everyone.add(worker := Worker())
        threading.Thread(target=start, args=(worker,), daemon=True).start()


class LocalCrew:
    """A thread for each worker hands it orders from a shared queue. Results do not depend on who fills an order."""

    def __init__(self, trainer: Trainer, cores: int) -> None:
        self.trainer, self.cores = trainer, cores
        self.module = type(trainer.learner).__module__
        self.trouble: str | None = None
        """Why the workers could not help, if so."""
        self._queue: deque[list[Order]] = deque()
        self._changed = threading.Condition()
        self._busy, self._loading, self._expected, self._closed = 0, cores - 1, 0, False
        self._interrupt: BaseException | None = None
        self._parcel: SharedParcel | None = None
        if cores > 1:
            self._hire()

    @property
    def hands(self) -> int:
        """How many orders can be filled at once, as of now."""
        return 1 + self._expected

    def train(self, bundles: list[list[Order]], filled: Callable[[], object] = lambda: None) -> None:
        """Advance each order's run in place. The first bundle is filled here, so give the longest first."""
        with self._changed:
            self._queue.extend(bundles)
            mine = self._queue.popleft() if self._queue else None
            self._changed.notify_all()
        try:
            while mine is not None:
                self.trainer.fill(mine)
                filled()
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or not self._busy or self._interrupt)
                    if self._interrupt:
                        raise self._interrupt
                    mine = self._queue.popleft() if self._queue else None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the workers' present orders, whose results are dropped. Any later ones are filled here."""
        with self._changed:
            if not self._closed and self._parcel:
                self._parcel.close()
            self._closed, self._busy, self._expected, self._interrupt = True, 0, 0, None
            self._queue.clear()
            self._changed.notify_all()

    def _hire(self) -> None:
        try:
            self._parcel = SharedParcel(self.trainer)
        except Exception as error:
            self.trouble = f"{type(error).__name__}: {error}"
            return
        for _ in range(self.cores - 1):
            worker = _idle.pop() if _idle else None
            worker = worker if worker is not None and worker.is_alive else None
            warm = worker is not None and self.module in worker.modules
            self._expected += warm
            threading.Thread(target=self._drive, args=(worker, warm), daemon=True).start()

    def _drive(self, worker: Worker | None, counted: bool) -> None:
        assert self._parcel is not None
        healthy = True
        try:
            if (worker := worker or self._recruit()) is None:
                return
            if not counted:
                _warm(worker, self.module)
            if not self._closed:
                worker.call(remote.receive, self._parcel.path, self._parcel.spans, sys.path, os.getcwd())  # noqa: PTH109
            with self._changed:
                self._loading -= 1
                self._expected += not counted and not self._closed
                counted = True
                if not self._loading:
                    self._parcel.hide()
            while bundle := self._next_bundle():
                self._fill(worker, bundle)
        except Exception as error:
            healthy = not isinstance(error, BrokenExecutor)
            self.trouble = self.trouble or (None if self._closed else f"{type(error).__name__}: {error}")
            with self._changed:
                self._expected = max(0, self._expected - counted)
        if worker is not None and healthy:
            with suppress(RuntimeError):  # the interpreter is exiting
                worker.executor.submit(remote.release)
                _idle.append(worker)
        elif worker is not None:
            _everyone.discard(worker)

    def _recruit(self) -> Worker | None:
        """Wait for any that an earlier call is still starting, or a row of quick calls would each start their own."""
        while sum(each.is_alive for each in list(_everyone)) >= self.cores - 1:
            if self._closed:
                return None
            with suppress(IndexError):
                return _idle.pop()
            time.sleep(0.02)
        _everyone.add(worker := Worker())
        return worker

    def _next_bundle(self) -> list[Order] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return None
            self._busy += 1
            return self._queue.popleft()

    def _fill(self, worker: Worker, bundle: list[Order]) -> None:
        progress: list[dict[str, object]] = []
        try:
            progress = worker.call(remote.fill, bundle)
        except BrokenExecutor:
            progress = [{"stop": "failed", "error": "The worker process died, perhaps for lack of memory."}] * len(
                bundle
            )
            raise
        except Exception:  # the order or its result would not pickle
            with self._changed:
                self._queue.extend([] if self._closed else [bundle])
            raise
        except BaseException as interrupt:
            self._interrupt = interrupt
        finally:
            with self._changed:
                if not self._closed:
                    for order, changes in zip(bundle, progress, strict=False):
                        vars(order.run).update(changes)
                    self._busy -= 1
                self._changed.notify_all()
