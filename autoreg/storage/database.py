"""Studies in SQLite or PostgreSQL: Optuna's own storage, with a lock, plain errors, and a password kept to itself."""

import logging
import os
import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from math import inf, isfinite
from pathlib import Path
from typing import Any, Self

from optuna.storages import RDBStorage
from sqlalchemy import URL, column, event, insert, make_url, table
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, IntegrityError

from autoreg.core.errors import InputError
from autoreg.storage.durable import RESUMABLE, StorageError, announce_wait, file_lock, hide_passwords, short_digest

# Both ends give up on a silent peer in 15 s, so that a dead machine does not keep its lock.
_KEEPALIVES = {"keepalives_idle": 5, "keepalives_interval": 2, "keepalives_count": 5}
_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000}
_BUSY_SECONDS = 20
_CURVE_COLUMNS = ("trial_id", "step", "intermediate_value", "intermediate_value_type")
_CURVES = table("trial_intermediate_values", *map(column, _CURVE_COLUMNS))


class Database(RDBStorage):
    """It connects, and creates the tables, on first use. So a pickled study loads without its server."""

    heartbeat_interval = None

    def __init__(self, url: str) -> None:
        self.address = _parsed(url)
        self.file = Path(str(self.address.database)) if self.address.drivername == "sqlite" else None
        public = self.address._replace(password=None).difference_update_query(["password", "sslpassword"])
        self.url = public.render_as_string()
        self._lock_holder: Any = None

    @cached_property
    def scoped_session(self) -> Any:  # type: ignore[override]
        self.open()
        return vars(self)["scoped_session"]

    def open(self) -> None:
        alembic = logging.getLogger("alembic")
        level = alembic.level  # Optuna overwrites it.
        try:
            with self.lock(None):  # Creating the tables from two processes at once fails.
                super().__init__(self.url, engine_kwargs={"creator": self._connect, "pool_pre_ping": True})
        finally:
            alembic.setLevel(level)
        event.listen(self.engine, "handle_error", self._explain)
        event.listen(self.engine, "commit", self._check_lock)
        self.engine.dispose()

    def add_curve(self, trial_id: int, values: Mapping[int, float]) -> None:
        """Record intermediate values in one statement. Optuna takes 2 ms for each, as long as a small epoch."""
        kinds = {inf: "INF_POS", -inf: "INF_NEG"}
        rows = [
            (trial_id, step, *((value, "FINITE") if isfinite(value) else (None, kinds.get(value, "NAN"))))
            for step, value in values.items()
        ]
        with self.engine.begin() as connection:
            connection.execute(insert(_CURVES), [dict(zip(_CURVE_COLUMNS, row, strict=True)) for row in rows])

    @contextmanager
    def lock(self, study_name: str | None) -> Iterator[None]:
        """Hold a study, or with None the schema. In PostgreSQL the lock lasts as long as a connection of its own."""
        if self.file:
            with file_lock(self.file, study_name):
                yield
            return
        key = int(short_digest(f"autoreg {study_name!r}"), 16)
        with closing(self._connect()) as holder:
            holder.autocommit = True
            if not self._ask(holder, "SELECT pg_try_advisory_lock(%s)", key):
                announce_wait(study_name)
                self._ask(holder, "SELECT pg_advisory_lock(%s)", key)
            before, self._lock_holder = self._lock_holder, holder
            try:
                yield
            finally:
                self._lock_holder = before
                if "engine" in vars(self):
                    self.engine.dispose()  # A kept result should not use up a connection.

    def _check_lock(self, _: object) -> None:
        """Another job may have the study once the lock's connection is lost, so nothing more may be written."""
        if self._lock_holder is not None:
            self._ask(self._lock_holder, "SELECT 1")

    def _ask(self, connection: Any, query: str, *values: object) -> Any:
        try:
            return connection.execute(query, values).fetchone()[0]
        except connection.OperationalError as error:
            problem = error.args[0]
        raise self._error(problem)

    def _explain(self, context: ExceptionContext) -> None:
        # Optuna expects some integrity errors, and the pool replaces an idle connection that fails its ping.
        error = context.sqlalchemy_exception
        if error and not isinstance(error, IntegrityError) and not context.is_pre_ping:
            raise self._error(context.original_exception)

    def _error(self, problem: object) -> StorageError:
        return StorageError(f"Cannot use {self.url}: {hide_passwords(str(problem).strip())}. {RESUMABLE}")

    def _connect(self) -> Any:
        if self.file:
            return sqlite3.connect(self.file, timeout=_BUSY_SECONDS, check_same_thread=False)
        try:
            import psycopg
        except ImportError:
            raise InputError('PostgreSQL needs its driver: pip install "psycopg[binary]"') from None
        given = self.address.translate_connect_args(username="user", database="dbname")
        settings: dict[str, Any] = {**_KEEPALIVES, **_TIMEOUTS, **given, **self.address.query}
        try:
            _connections.add(connection := psycopg.connect(**settings))
            for name, value in _KEEPALIVES.items():
                connection.execute("SELECT set_config(%s, %s, false)", (f"tcp_{name}", str(value)))
            connection.commit()
            return connection
        except psycopg.Error as error:
            problem = hide_passwords(str(error).strip())
        # Raised out here to chain nothing: the driver's error holds the connection, and so the password.
        if self._lock_holder is not None:
            raise self._error(problem)
        raise InputError(f"Cannot connect to {self.url}. Check the URL and that the server is up: {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle may become a file. Whoever loads it supplies the password, in PGPASSWORD or ~/.pgpass.
        return Database, (self.url,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _parsed(text: str) -> URL:
    url = None
    with suppress(ArgumentError, ValueError):  # Their messages can quote part of a password.
        url = make_url(text)
    # A bare @ in a password would pass the rest of it off as the host, which errors quote.
    if url is None or (url.password is not None and text.split(":", 2)[2].count("@") > 1):
        raise InputError(
            f"Cannot read the URL {hide_passwords(text)}. Write postgresql://user:password@host:port/database, "
            "with any @ in the password as %40, or sqlite:///path.db."
        )
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:") or url.host or url.query:
        raise InputError(
            f"Cannot store a study at {hide_passwords(text)}. Pass a folder, sqlite:///relative/path.db, "
            "sqlite:////absolute/path.db, a postgresql:// URL, or an Optuna storage object for anything else."
        )
    return URL.create("sqlite", database=str(Path(str(url.database)).expanduser().resolve()))


def _drop_connections_in_child() -> None:
    """A forked child that kept these sockets would hold its parent's locks after the parent was killed."""
    for connection in (each for each in _connections if not each.closed):
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)


_connections: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_connections_in_child)
