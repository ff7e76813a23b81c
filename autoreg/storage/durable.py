"""What the durable storages share: their error, their lock file, syncing, and keeping passwords out of text."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_logger = logging.getLogger("autoreg")
RESUMABLE = "The trials finished so far are kept: put that right, and the same call continues the study."


class StorageError(OSError):
    """The storage could not be read or written. What it held before is intact."""


def hide_passwords(text: str) -> str:
    """`text` with the passwords of a URL starred. It need not parse, as it may be quoted for that very reason."""
    text = re.sub(r"(?is)(password\s*=).*", r"\1***", text)
    # After "user:" comes a password: up to the last @ or, if the host was left out, anything that is not a port.
    return re.sub(r"(?s)(\w\w:/+[^:/@\[]*(?:@[^:/@]*(?=:.*@))?:)(?:.*(?=@)|(?!\d+\b)\S+)", r"\1***", text)


def short_digest(text: str) -> str:
    """Twelve hex digits that stand for any text in a file name or a database's lock."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def sync_folder(folder: Path) -> None:
    """A file's name is durable only once its folder is synced."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def announce_wait(study_name: str | None) -> None:
    if study_name is not None:
        _logger.warning("Another job has the study %r open. Waiting for it to finish.", study_name)


@contextmanager
def file_lock(beside: Path, study_name: str | None) -> Iterator[None]:
    """Hold a study of the file `beside`, or with None its schema. The system lets go when the process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(f"{beside}.{'schema' if study_name is None else short_digest(study_name)}.lock")
    try:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            announce_wait(study_name)
            lock.acquire()
    except OSError as error:
        raise StorageError(f"Cannot lock {beside}: {error}. Its folder must be writable and have room.") from error
    try:
        yield
    finally:
        lock.release()
