"""Calls from several threads run one at a time, since they share the global random generators and thread settings."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from multiprocessing.pool import ApplyResult
from types import FrameType
from typing import NamedTuple

_POLL_SECONDS = 0.25
_WAITS_FOR_THREADS = {
    function.__code__
    for function in (threading.Thread.join, futures.Future.result, futures.wait, futures.as_completed, ApplyResult.wait)
}


class _Call(NamedTuple):
    thread: int
    older_threads: list[threading.Thread]


_running: list[_Call] = []
"""Outermost first."""
_changed = threading.Condition()


@contextmanager
def exclusive(*, wait: bool = True) -> Iterator[None]:
    """Wait until no other thread is within this. It nests, and also serves as a decorator.

    A running call whose own code stands waiting for another thread may be waiting for this one, so this one then goes
    ahead as a nested call. `wait=False` is for code that knows that it works for the running call.
    """
    call, waited_in = _Call(threading.get_ident(), threading.enumerate()), None
    try:
        with _changed:
            while wait and _running and all(each.thread != call.thread for each in _running):
                before, waited_in = waited_in, _frame_waiting_for_threads(_running[-1])
                if waited_in is not None and waited_in is before:
                    break
                _changed.wait(_POLL_SECONDS)
            _running.append(call)
        yield
    finally:
        with _changed:
            _running[:] = [each for each in _running if each is not call]
            _changed.notify_all()


def _frame_waiting_for_threads(call: _Call) -> FrameType | None:
    tops = sys._current_frames()
    theirs, own = (
        [frame for frame, _ in traceback.walk_stack(tops[thread])] if thread in tops else []
        for thread in (call.thread, threading.get_ident())
    )
    # Any forest waits in joblib, so that counts only if this thread is one that joblib started during the call.
    in_their_pool = any(map(_is_joblib, own)) and threading.current_thread() not in call.older_threads
    return next((f for f in theirs if f.f_code in _WAITS_FOR_THREADS or (in_their_pool and _is_joblib(f))), None)


def _is_joblib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "joblib.parallel"


def _forget_calls() -> None:
    """A forked child, such as a DataLoader's worker, has none of its parent's other threads."""
    global _changed
    _changed = threading.Condition()
    _running.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_calls)
