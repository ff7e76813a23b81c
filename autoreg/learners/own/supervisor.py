"""Run a command, and end every process that it started when it ends, on SIGTERM, or when the caller dies.

    python supervisor.py CALLER_PID TRIAL_FOLDER COMMAND...

It is a process of its own because a caller that is killed can clean up nothing. A signal to the process group would
not do: torchrun puts each rank in a new session. It imports nothing of autoreg's, so that it starts at once.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS, _GRACE_SECONDS = 0.02, 2


def supervise(caller: int, folder: str, command: list[str]) -> int:
    """The command's exit status. As in a shell, that is 128 plus the signal's number if one ended it."""
    if sys.platform == "linux":  # orphans then become our children, and stay in view
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
    process = subprocess.Popen(command)
    while process.returncode is None and os.getppid() == caller and not asked_to_stop.is_set():
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
    status = -signal.SIGTERM if process.returncode is None else process.returncode
    _end_descendants()
    if os.getppid() != caller:
        shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


def _end_descendants() -> None:
    number = signal.SIGTERM
    while descendants := psutil.Process().children(recursive=True):
        for each in descendants:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)
        psutil.wait_procs(descendants, timeout=_GRACE_SECONDS)
        number = signal.SIGKILL


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
