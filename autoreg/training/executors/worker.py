"""A worker process: it stays warm between calls, holds one call's data at a time, and dies with its parent."""

import atexit
import gc
import importlib
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from subprocess import PIPE, Popen
from types import SimpleNamespace
from typing import IO, Any

import cloudpickle

from autoreg.core import device
from autoreg.training.executors.payload import unpack_shared
from autoreg.training.requests import TrainRequest

_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1") | {
    # glibc would otherwise hand each step's activations back to the system, and fault them in again on the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# Ctrl-C reaches the whole process group, and the parent answers it.
_PROGRAM = f"""import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]
from {__name__} import serve; serve()"""
_held = SimpleNamespace(trainer=None, signal=None, path=None, scope=ExitStack())


class Worker:
    """The parent's handle on one process, for whoever holds `lock`. A pool would wait for its imports at exit."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.lock, self.modules = threading.Lock(), set[str]()
        self.process: Any = None

    def is_warm(self, module: str) -> bool:
        return module in self.modules and self.process.poll() is None

    def warm(self, module: str) -> None:
        if self.process is None or self.process.poll() is not None:
            self.modules, command = set(), [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
            self.process = Popen(
                command, stdin=PIPE, stdout=PIPE, env={**os.environ, **_ENVIRONMENT, **self.environment}
            )
            atexit.register(_end, self.process)
        self.call(_import, module)
        self.modules.add(module)

    def call(self, function: Any, *args: Any) -> Any:
        message = cloudpickle.dumps((function, args))
        try:
            _send(message, self.process.stdin)
            reply = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            _end(self.process)
            raise ChildProcessError("The worker process died, perhaps for lack of memory.") from error
        if isinstance(result := pickle.loads(reply), BaseException):
            raise result
        return result


def _end(process: Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


def serve() -> None:
    """Answer the parent's calls, which come on standard input. What the user's code prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")  # the parent trains the same model, and shows its warnings once
    waiting: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        """The pipe closes when the parent ends, however it ends."""
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                waiting.put(pickle.load(requests))
        if _held.path:
            Path(_held.path).unlink(missing_ok=True)
        os._exit(0)

    threading.Thread(target=listen).start()
    while True:
        try:
            function, args = pickle.loads(waiting.get())
            reply = cloudpickle.dumps(function(*args))
        except BaseException as error:
            reply = pickle.dumps(RuntimeError(repr(error)))  # as text, since the error itself may not pickle
        with suppress(BrokenPipeError):
            _send(reply, replies)


def _send(message: bytes, pipe: IO[bytes]) -> None:
    """Wrapped once more, so that a message which cannot be unpickled still leaves the pipe at the next one."""
    pickle.dump(message, pipe)
    pipe.flush()


def _import(module: str) -> None:
    importlib.import_module(module)
    gc.freeze()  # or each collection would walk all of torch


def receive(
    path: str, spans: list[tuple[int, int]], import_path: list[str], folder: Path, device_name: str | None
) -> None:
    sys.path[:] = import_path
    os.chdir(folder)
    _held.path = path
    if device_name:
        device.choose(device_name)  # which starts it, so that its generator can be seeded
    _held.trainer, _held.signal = unpack_shared(path, spans)
    if device_name and (move_to := getattr(getattr(_held.trainer.learner, "extensions", None), "move_to", None)):
        move_to(device_name)
    _held.scope.enter_context(_held.trainer.learner.scope(1))


def run_group(group: list[TrainRequest]) -> list[dict[str, Any]]:
    _held.trainer.run_group(group, lambda: bool(_held.signal[0]))
    return [request.run.progress() for request in group]


def release() -> None:
    _held.scope.close()
    _held.trainer = _held.signal = _held.path = None
    gc.collect()  # the learner refers to itself, and holds the call's data
