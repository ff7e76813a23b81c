"""A worker process: it stays warm between calls, holds one call's data at a time, and dies with its parent."""

import gc
import importlib
import math
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor, process_executor

from autoreg.cohort import Order
from autoreg.crew.parcel import unpack_shared

_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1") | {
    # glibc would otherwise hand each step's activations back to the system, and fault them in again on the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_held = SimpleNamespace(trainer=None, signal=None, path=None, scope=ExitStack())


class Worker:
    """The parent's handle on one process. joblib's shared pool would restart whenever the user's own code used it."""

    def __init__(self) -> None:
        self.executor = ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(),), env=_ENVIRONMENT)
        self.modules: set[str] = set()

    @property
    def is_alive(self) -> bool:
        return not self.executor._flags.broken

    def call(self, function: Any, *args: Any) -> Any:
        return self.executor.submit(function, *args).result()

    def warm(self, module: str) -> None:
        self.call(_import, module)
        self.modules.add(module)

    def kill(self) -> None:
        for process in list((self.executor._processes or {}).values()):
            process.terminate()


def _start(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it
    warnings.simplefilter("ignore")  # the parent trains the same model, and shows its warnings once

    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf  # loky would take the data that we hold for a leak

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if _held.path:
            Path(_held.path).unlink(missing_ok=True)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _import(module: str) -> None:
    importlib.import_module(module)
    gc.freeze()  # loky collects garbage every second, which would walk all of torch each time


def receive(path: str, spans: list[tuple[int, int]], import_path: list[str], folder: str) -> None:
    release()
    sys.path[:] = import_path
    os.chdir(folder)
    _held.path = path
    _held.trainer, _held.signal = unpack_shared(path, spans)
    _held.scope.enter_context(_held.trainer.learner.scope(1))


def fill(bundle: list[Order]) -> list[dict[str, Any]]:
    _held.trainer.fill(bundle, lambda: bool(_held.signal[0]))
    return [order.run.progress() for order in bundle]


def release() -> None:
    _held.scope.close()
    _held.trainer = _held.signal = _held.path = None
