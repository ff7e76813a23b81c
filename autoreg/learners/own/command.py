"""Run a command, such as `python train.py` or `torchrun ...`, once for each trial."""

import json
import math
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autoreg.core import device
from autoreg.core.errors import InputError
from autoreg.learners.own.calls import TRIAL_VARIABLE
from autoreg.learners.own.channel import GO_ON, SETTINGS_FILE, SOCKET_FILE, STOP
from autoreg.learners.own.digest import digest_of_command
from autoreg.learners.own.runner import Outcome
from autoreg.learners.own.session import Report
from autoreg.learners.own.settings import Discovery, Settings

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 10
"""How long a trial that was told to stop may take to end by itself."""
_OUTPUT_READ, _OUTPUT_KEPT = 1 << 16, 8000


class CommandRunner:
    """The command's output is hidden, and the end of it is kept if it fails.

    With several ranks, rank 0's logs are the curves. Any other rank that logs stops at the same log.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self.command, self.folder = [os.fspath(word) for word in command], Path.cwd()
        self.name, self.notes = shlex.join(self.command), list[str]()
        self.device: str | None = None
        """The only one that the command sees, by its name in the process that runs it."""
        if os.name != "posix":
            raise InputError("Tuning a command needs Linux or macOS. Pass your training function to autoreg.tune.")
        if not self.command or shutil.which(self.command[0]) is None:
            raise InputError(
                f"The command {' '.join(self.command)!r} does not start with a program that can be found. Write it as "
                "you would run it, such as: python train.py"
            )

    def digest(self) -> str:
        return digest_of_command(self.command, self.folder)

    def run(self, settings: Settings | None, report: Report, seconds: float = math.inf) -> Outcome:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="autoreg-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(Path(folder, SOCKET_FILE)))
            listener.listen(socket.SOMAXCONN)
            if settings is not None:
                Path(folder, SETTINGS_FILE).write_text(settings.to_json())
            server = _Server(report, settings.discovery if settings else Discovery(), start + seconds)
            process = self._start(folder)
            try:
                server.serve(listener, process)
            finally:
                listener.close()
                server.close()
                process.terminate()
                process.wait()
            if server.refusal:
                raise InputError(server.refusal)
            if process.returncode and not server.outcome.stopped:
                server.outcome.error = _describe_failure(process.returncode, Path(folder, "output"))
        server.outcome.seconds = time.monotonic() - start
        return server.outcome

    def _start(self, folder: str) -> "subprocess.Popen[bytes]":
        with Path(folder, "output").open("wb") as output:
            # -P keeps this package's modules from hiding the standard library's.
            return subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, str(os.getpid()), folder, *self.command],
                cwd=self.folder,
                env=os.environ | (device.only(self.device) if self.device else {}) | {TRIAL_VARIABLE: folder},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is the caller's to answer, and a kill of its group spares this
            )


class _Server:
    """Answers the messages of `channel` until the command ends."""

    def __init__(self, report: Report, discovery: Discovery, deadline: float) -> None:
        self.report, self.deadline, self.outcome = report, deadline, Outcome(discovery=discovery)
        self.refusal: str | None = None
        self.waiting: list[tuple[int, socket.socket]] = []
        """Connections that wait for the answer to rank 0's log of this number."""

    def serve(self, listener: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        while process.poll() is None:
            if time.monotonic() > self.deadline:
                self.outcome.stopped = True
                return
            if select.select([listener], [], [], _POLL_SECONDS)[0]:
                self._receive(listener.accept()[0])
                self._answer()

    def close(self) -> None:
        for _, connection in self.waiting:
            connection.close()

    def _receive(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as stream:
            line = stream.readline()
        message = json.loads(line) if line.endswith(b"\n") else {}  # its sender may have been killed
        self.waiting.append((message.get("number", 0), connection))
        self.refusal = self.refusal or message.get("refusal")
        self.outcome.kept = message.get("kept", self.outcome.kept)
        self.outcome.n_parameters = message.get("n_parameters", self.outcome.n_parameters)
        if "discovery" in message:
            self.outcome.discovery = Discovery.from_dict(message["discovery"])
        if message.get("rank") == 0 and not self.outcome.stopped:
            self.outcome.points.append(message["point"])
            if self.report(message["point"]):
                self.outcome.stopped = True
                self.deadline = min(self.deadline, time.monotonic() + _GRACE_SECONDS)

    def _answer(self) -> None:
        logs, stopped = len(self.outcome.points), self.outcome.stopped
        for number, connection in list(self.waiting):
            if number <= logs or stopped:
                self.waiting.remove((number, connection))
                with connection, suppress(OSError):  # a rank that tired of waiting has hung up
                    connection.sendall(STOP if stopped and (number >= logs or not number) else GO_ON)


def _describe_failure(status: int, output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _OUTPUT_READ))
        text = file.read().decode(errors="replace")
    # The first traceback is the cause. Those of other ranks and of the launcher follow it.
    first = text.find("Traceback (most recent call last)")
    text = text[first:] if first >= 0 else text[-_OUTPUT_KEPT // 4 :]
    if len(text) > _OUTPUT_KEPT:
        text = f"{text[: _OUTPUT_KEPT * 3 // 4]}\n[...]\n{text[-_OUTPUT_KEPT // 4 :]}"
    if status == 128 + signal.SIGKILL:
        return f"{text}\nThe command was killed, as happens when the machine runs out of memory.".lstrip()
    return f"The command ended with status {status}.\n{text}".rstrip()
