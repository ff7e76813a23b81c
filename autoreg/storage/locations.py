"""Where studies are kept: turn what the user passed as `storage` into an Optuna storage, and lock it."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from autoreg.core.errors import InputError
from autoreg.storage.durable import StorageError, file_lock, hide_passwords, short_digest, sync_folder
from autoreg.storage.journal import Journal

__all__ = ["Storage", "StorageError", "checkpoint_folder", "dashboard_target", "open_storage", "redact", "study_lock"]

Storage = str | Path | BaseStorage | None
JOURNAL_NAME = "journal.log"
_SQLITE_FILE = r"sqlite[+\w]*:///(?!:memory:|file:)."


def open_storage(storage: Storage) -> BaseStorage:
    """The Optuna storage for a folder or a database URL, created if need be. None is in memory."""
    if storage is None:
        return InMemoryStorage()
    if isinstance(storage, BaseStorage):
        return storage
    place = _place(storage)
    if isinstance(place, Path):
        _create_file(place)
        return Journal(place)
    # SQLAlchemy is slow to import, and most studies do without it.
    from autoreg.storage.database import Database

    database = Database(place)
    if database.file:
        _create_file(database.file)
    database.open()
    return database


def dashboard_target(storage: Storage) -> str:
    """The journal file or URL that optuna-dashboard opens. A URL keeps its password: show `redact` instead."""
    place = _place_of_object(storage) if storage is None or isinstance(storage, BaseStorage) else _place(storage)
    if place is None:
        raise InputError(f"optuna-dashboard cannot open {redact(storage)}. Pass a folder or a database URL as storage.")
    if isinstance(place, str):
        from autoreg.storage.database import Database

        database = Database(place)
        target, file = database.address.render_as_string(hide_password=False), database.file
    else:
        target, file = str(place), place
    if file is not None and not file.is_file():
        raise InputError(f"There is no study in {redact(storage)}. Pass the storage that was given to tune().")
    return target


def redact(storage: Storage) -> str:
    """A description of the storage that is safe to print or save."""
    if storage is None:
        return "memory"
    if isinstance(storage, BaseStorage):
        return hide_passwords(str(_place_of_object(storage) or type(storage).__name__))
    return hide_passwords(str(storage))


@contextmanager
def study_lock(storage: BaseStorage, study_name: str) -> Iterator[None]:
    """Wait until no other job has this study open, and hold it. A storage of unknown kind cannot be locked."""
    place = _place_of_object(storage)
    lock: AbstractContextManager[None] = nullcontext()
    if isinstance(place, Path):
        lock = file_lock(place, study_name)
    elif place is not None and re.match(f"postgres|{_SQLITE_FILE}", place):
        from autoreg.storage.database import Database

        url = place.partition("?")[0] if place.startswith("sqlite") else place
        lock = (storage if isinstance(storage, Database) else Database(url)).lock(study_name)
    with lock:
        yield


def checkpoint_folder(storage: BaseStorage, study_name: str) -> Path:
    """Beside the journal or the SQLite file. A server gets no weights, so they go in the user's cache."""
    place = _place_of_object(storage)
    if isinstance(place, str) and re.match(_SQLITE_FILE, place):
        place = Path(place.partition(":///")[2].partition("?")[0]).resolve()
    if isinstance(place, Path):
        return Path(f"{place}.{short_digest(study_name)}.checkpoints")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser())
    return cache / "autoreg" / f"{short_digest(redact(storage) + study_name)}.checkpoints"


def _place(storage: str | Path) -> Path | str:
    """The absolute path of the journal, or the URL of the database."""
    if not isinstance(storage, str | os.PathLike) or not str(storage).strip():
        got = "an empty string" if isinstance(storage, str) else f"a {type(storage).__name__}"
        raise InputError(f"storage must be a folder, a database URL or an Optuna storage, but is {got}.")
    text = os.fspath(storage)
    # A mistyped URL must not become a folder with a password in its name.
    if re.match(r"\s*\w[\w+:-]+:/", text) or hide_passwords(text) != text:
        return text
    path = Path(text).expanduser().resolve()
    if not path.is_file():
        return path / JOURNAL_NAME
    if path.name != JOURNAL_NAME:
        raise InputError(f"storage must be a folder, but {text} is a file. For SQLite, pass sqlite:///{text}.")
    return path


def _place_of_object(storage: BaseStorage | None) -> Path | str | None:
    """As `_place`, or None for a kind of storage that has no such place."""
    if isinstance(storage, Journal):
        return storage.file.path
    if isinstance(storage, RDBStorage):
        return storage.address.render_as_string(hide_password=False) if hasattr(storage, "address") else storage.url
    # Optuna has no public way to find the file of a user's own journal, which its lock must lie beside.
    file = getattr(getattr(storage, "_backend", None), "_file_path", None)
    return None if file is None else Path(file).resolve()


def _create_file(path: Path) -> None:
    if path.is_file():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose a writable folder with room.") from error
    sync_folder(path.parent)
