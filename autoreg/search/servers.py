"""Connections to SQLite and PostgreSQL, and how a job holds a lock in each."""

import os
import sqlite3
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from autoreg.errors import InputError
from autoreg.search.durable import StorageError, announce_wait, file_lock, hide_passwords, short_digest

RECONNECT_SECONDS = 20.0
_POLL_SECONDS = 0.1
# Both ends give up on a silent peer in 15 s, so a dead session's lock is free before reconnecting gives up.
_KEEPALIVES = {"keepalives_idle": 5, "keepalives_interval": 2, "keepalives_count": 5}
_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000}


class Sqlite:
    """A database file, locked by files beside it."""

    dialect = "sqlite"
    lost = False

    def __init__(self, url: URL) -> None:
        if url.database in (None, "", ":memory:") or url.host or url.query:
            raise InputError(
                f"{hide_passwords(str(url))} does not name a file alone. "
                "Write sqlite:///relative/path.db or sqlite:////absolute/path.db."
            )
        self.path = Path(str(url.database)).expanduser().resolve()
        self.url = self.public_url = URL.create(self.dialect, database=str(self.path)).render_as_string()

    def connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path, timeout=RECONNECT_SECONDS, check_same_thread=False)

    def lock(self, study_name: str | None) -> AbstractContextManager[None]:
        return file_lock(self.path, study_name)


class Postgres:
    """One session that both holds the advisory locks and writes, so that nothing is written once a lock is lost."""

    dialect = "postgresql+psycopg"

    def __init__(self, url: URL) -> None:
        url = url.set(drivername=self.dialect)
        self.url = url.render_as_string(hide_password=False)
        public = url._replace(password=None).difference_update_query(["password", "sslpassword"])
        self.public_url = public.render_as_string()
        self._options = {**_KEEPALIVES, **_TIMEOUTS, **url.translate_connect_args(username="user", database="dbname")}
        self._options.update(url.query)
        self._session: Any = None
        self._held: set[int] = set()
        _servers.add(self)

    @property
    def lost(self) -> bool:
        return self._session is not None and self._session.closed

    def connect(self) -> Any:
        """The live session. One that was lost is replaced, and its locks are taken again."""
        if self._session is None:
            self._session = self._open()
        deadline = time.monotonic() + RECONNECT_SECONDS
        while self.lost:
            try:
                self._session = self._open()
            except (InputError, StorageError) as error:
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"The database connection was lost, and did not come back in {RECONNECT_SECONDS:g} s. "
                        f"The trials finished so far are kept, and the same call continues the study. {error}"
                    ) from None
                time.sleep(_POLL_SECONDS)
        return self._session

    def _open(self) -> Any:
        try:
            import psycopg
        except ImportError:
            raise InputError('PostgreSQL needs its driver: pip install "psycopg[binary]"') from None
        try:
            session = psycopg.connect(**self._options)
            for name, value in _KEEPALIVES.items():
                _ask(session, "SELECT set_config(%s, %s, false)", f"tcp_{name}", str(value))
            if all(_ask(session, "SELECT pg_try_advisory_lock(%s)", key) for key in self._held):
                weakref.finalize(self, session.close)
                return session
        except psycopg.Error as error:
            problem = hide_passwords(str(error).strip())
        else:
            session.close()
            raise StorageError("Another job has taken over the study.")
        # Raised out here to chain nothing: the driver's error holds the connection, and so the password.
        raise InputError(f"Cannot connect to {self.public_url}. Check the URL and that the server is up: {problem}")

    @contextmanager
    def lock(self, study_name: str | None) -> Iterator[None]:
        key = int(short_digest(f"autoreg {study_name!r}"), 16)
        if not self._try_lock(key):
            if study_name is not None:
                announce_wait(study_name)
            while not self._try_lock(key):
                time.sleep(_POLL_SECONDS)
        self._held.add(key)
        try:
            yield
        finally:
            self._held.discard(key)
            with suppress(self._session.OperationalError):  # A session that is gone holds no lock.
                self._session.rollback()
                _ask(self._session, "SELECT pg_advisory_unlock(%s)", key)
            if study_name is not None and not self._held:
                self._session.close()  # A kept result should not use up a connection. Reading it opens one again.

    def _try_lock(self, key: int) -> bool:
        session = self.connect()
        try:
            return bool(_ask(session, "SELECT pg_try_advisory_lock(%s)", key))
        except session.OperationalError:
            if self.lost:
                return False
            raise

    def disown(self) -> None:
        """In a forked child, drop the socket unannounced. Left open, it would keep a killed parent's locks."""
        self._held.clear()
        if self._session is not None and not self._session.closed:
            with Path(os.devnull).open("rb") as nothing:
                os.dup2(nothing.fileno(), self._session.fileno(), inheritable=False)
            self._session.close()


def _ask(session: Any, query: str, *values: object) -> Any:
    (answer,) = session.execute(query, values).fetchone()
    session.commit()
    return answer


def _disown_all() -> None:
    for server in _servers:
        server.disown()


_servers: weakref.WeakSet[Postgres] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def server_at(text: str) -> Sqlite | Postgres:
    """The database that a URL names. Nothing is opened yet."""
    url = None
    with suppress(ArgumentError, ValueError):  # Their messages can quote part of a password.
        url = make_url(text)
    # A bare @ in a password would pass the rest of it off as the host, which errors quote.
    if url is None or (url.password is not None and text.split(":", 2)[2].count("@") > 1):
        raise InputError(
            f"Cannot read the URL {hide_passwords(text)}. Write postgresql://user:password@host:port/database, "
            "with any @ in the password as %40, or sqlite:///path.db."
        )
    match url.get_backend_name():
        case "sqlite":
            return Sqlite(url)
        case "postgresql" | "postgres":
            return Postgres(url)
    raise InputError(
        f"Cannot store a study at {hide_passwords(text)}. Pass a folder, a sqlite:// or postgresql:// URL, "
        "or an Optuna storage object for anything else."
    )
