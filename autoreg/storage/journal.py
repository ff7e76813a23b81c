"""An Optuna journal file that survives kills and full disks, and is cheap to write.

The format is Optuna's own. Its lock file is not used, because a killed writer leaves that behind. Each write is
one append, which the system never interleaves with another, so the worst a kill can leave is a torn last record.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import TrialState

from autoreg.storage.durable import RESUMABLE, StorageError

_RECORD_START = b'{"op_code"'
_encode = json.JSONEncoder(separators=(",", ":")).encode


class JournalFile(BaseJournalBackend):
    """Every record reaches the system at once, where a kill cannot undo it. Finished trials reach the disk too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records_read = self._bytes_read = 0

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                if sys.platform != "win32":
                    os.lockf(descriptor, os.F_LOCK, 0)  # Appends from two machines are not atomic on NFS.
                _write_whole_lines(descriptor, "".join(_encode(log) + "\n" for log in logs).encode())
                if any(TrialState(log["state"]).is_finished() for log in logs if "state" in log):
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise StorageError(f"Cannot write to {self.path}: {error.strerror}. {RESUMABLE}") from error

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        if log_number_from < self._records_read:
            self._records_read = self._bytes_read = 0
        if self.path.stat().st_size == self._bytes_read:
            return
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._bytes_read)
            # What follows the last newline is torn, or still being written.
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            try:
                record = json.loads(line.decode())
            except ValueError:
                record = self._mend(line)
            self._records_read += 1
            self._bytes_read += len(line) + 1
            if self._records_read > log_number_from:
                yield record

    def _mend(self, line: bytes) -> dict[str, Any]:
        """Recover a record that was appended to a torn one, and blank the torn one so that Optuna can read on.

        Blanking moves no byte, so it needs no lock and disturbs no other reader's place in the file.
        """
        start = 0
        while (start := line.find(_RECORD_START, start + 1)) > 0:
            try:
                record: dict[str, Any] = json.loads(line[start:])
            except ValueError:
                continue
            with suppress(OSError), self.path.open("r+b") as file:
                file.seek(self._bytes_read)
                file.write(b" " * start)
            return record
        raise StorageError(
            f"Line {self._records_read + 1} of {self.path} is not a journal record. "
            "Restore the file, keep only the lines before that one, or choose another folder."
        )


def _write_whole_lines(descriptor: int, records: bytes) -> None:
    written = 0
    try:
        while written < len(records):
            written += os.write(descriptor, records[written:])
    except OSError:
        if torn := written - (records.rfind(b"\n", 0, written) + 1):
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - torn)
        raise


class Journal(JournalStorage):
    """Optuna's journal storage on a `JournalFile`."""

    def __init__(self, path: Path) -> None:
        self.file = JournalFile(path)
        super().__init__(self.file)
