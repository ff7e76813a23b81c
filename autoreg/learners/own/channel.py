"""How a command's processes report to autoreg: a line of JSON over a socket in the trial's private folder.

Each message has a connection of its own, so a process may fork, and a rank that dies leaves nothing half open.
"""

import atexit
import json
import os
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autoreg.learners.own.session import Point, Session
from autoreg.learners.own.settings import Settings

SOCKET_FILE, SETTINGS_FILE = "socket", "settings.json"
STOP, GO_ON = b"S", b"G"
_FOLLOWER_SECONDS = 10
"""How long another rank waits for rank 0 to reach the same log. The wait has a limit since rank 0 may never log."""


def join_trial(folder: str) -> Session:
    """The session of this process, which is part of a command that autoreg runs."""
    return _Client(Path(folder)).session


class _Client:
    def __init__(self, folder: Path) -> None:
        self.address = str(folder / SOCKET_FILE)
        file = folder / SETTINGS_FILE
        self.session = Session(Settings.from_json(file.read_text()) if file.exists() else None, self.report)
        self.logs = self.rank = 0
        atexit.register(self.leave)

    def report(self, point: Point) -> bool:
        self.logs, self.rank = self.logs + 1, _rank()
        # A process may end with no exit handlers, so what it has found goes along now and then.
        is_power_of_two = self.logs.bit_count() == 1
        message = {"rank": self.rank, "number": self.logs, "point": point} | (self._found() if is_power_of_two else {})
        try:
            return self._send(message, _FOLLOWER_SECONDS if self.rank else None) != GO_ON
        except TimeoutError:
            return False

    def leave(self) -> None:
        if self.logs or self.session.refusal:  # or else it is a helper, such as a loader's worker
            with suppress(OSError):
                end = {} if self.rank else {"kept": self.session.kept(), "n_parameters": self.session.n_parameters()}
                self._send({"refusal": self.session.refusal} | end | self._found(), _FOLLOWER_SECONDS)

    def _found(self) -> dict[str, Any]:
        if self.rank or self.session.settings:
            return {}
        return {"discovery": asdict(self.session.discovery())}

    def _send(self, message: dict[str, Any], seconds: float | None) -> bytes:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(self.address)
            connection.sendall(json.dumps(message).encode() + b"\n")
            return connection.recv(1)


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", 0))
