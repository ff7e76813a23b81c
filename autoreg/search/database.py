"""Optuna's database storage, made to outlast a lost connection and to keep its password to itself."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage, _CachedStorage
from optuna.storages._rdb.models import StudyModel, TrialIntermediateValueModel, TrialModel
from optuna.storages._rdb.storage import _create_scoped_session
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import StaticPool, func, insert, select
from sqlalchemy.exc import SQLAlchemyError

from autoreg.search.durable import StorageError, hide_passwords
from autoreg.search.servers import Postgres, Sqlite, server_at

T = TypeVar("T")
_ATTEMPTS = 5


class _Reconnecting:
    """Stands in for an `RDBStorage`, and makes a call again if the connection was lost during it."""

    def __init__(self, server: Sqlite | Postgres) -> None:
        self._server = server
        self._turn = threading.RLock()  # Threads share the one connection.

    @cached_property
    def _rdb(self) -> RDBStorage:
        alembic = logging.getLogger("alembic")
        level = alembic.level  # Optuna overwrites it.
        try:
            with self._server.lock(None):
                engine = {"creator": self._server.connect, "poolclass": StaticPool}
                return RDBStorage(f"{self._server.dialect}://", engine_kwargs=engine)
        finally:
            alembic.setLevel(level)

    def _call(self, action: Callable[[], T], again: Callable[[], T] | None = None) -> T:
        """Run `action`. A lost connection may hide a commit, so an action unsafe to repeat gives its own `again`."""
        with self._turn:
            for _ in range(_ATTEMPTS):
                try:
                    return action()
                except (StorageInternalError, SQLAlchemyError) as error:
                    cause = error.__cause__ or error
                    problem = hide_passwords(str(getattr(cause, "orig", cause)).strip())
                    if not (self._server.lost or getattr(cause, "connection_invalidated", False)):
                        break
                    self._server.connect()
                    action = again or action
        raise StorageError(
            f"Cannot use {self._server.public_url}: {problem}. "
            "The trials finished so far are kept: put that right, and the same call continues the study."
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(RDBStorage, name)
        return lambda *args, **kwargs: self._call(lambda: method(self._rdb, *args, **kwargs))

    def _create_new_trial(self, study_id: int, template: FrozenTrial | None) -> FrozenTrial:
        def newest() -> int | None:
            with _create_scoped_session(self._rdb.scoped_session) as session:
                return session.scalar(select(func.max(TrialModel.trial_id)).where(TrialModel.study_id == study_id))

        def create() -> int:
            # Optuna's own method retries blindly, with pauses drawn from the global random state.
            with _create_scoped_session(self._rdb.scoped_session) as session:
                StudyModel.find_or_raise_by_id(study_id, session, for_update=True)
                return self._rdb._get_prepared_new_trial(study_id, template, session).trial_id

        def find_or_create() -> int:
            found = newest()
            return create() if found is None or found == before else found

        before = self._call(newest)
        return self.get_trial(self._call(create, find_or_create))

    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Sequence[float] | None) -> bool:
        def update() -> bool:
            return self._rdb.set_trial_state_values(trial_id, state, values)

        return self._call(update, lambda: self._rdb.get_trial(trial_id).state == state or update())

    def add_curve(self, trial_id: int, values: Mapping[int, float]) -> None:
        rows = []
        for step, value in values.items():
            stored, kind = TrialIntermediateValueModel.intermediate_value_to_stored_repr(value)
            rows.append(
                {"trial_id": trial_id, "step": step, "intermediate_value": stored, "intermediate_value_type": kind}
            )

        def write() -> None:
            # Rows that are there already come from a commit whose answer was lost.
            with _create_scoped_session(self._rdb.scoped_session, ignore_integrity_error=True) as session:
                self._rdb.check_trial_is_updatable(trial_id, TrialModel.find_or_raise_by_id(trial_id, session).state)
                session.execute(insert(TrialIntermediateValueModel), rows)

        self._call(write)


class Database(_CachedStorage):
    """Studies in SQLite or PostgreSQL. It connects, and creates the tables, on first use."""

    def __init__(self, url: str) -> None:
        self.server = server_at(url)
        self._reconnecting = _Reconnecting(self.server)
        super().__init__(cast(RDBStorage, self._reconnecting))

    def add_curve(self, trial_id: int, values: Mapping[int, float]) -> None:
        """Record new intermediate values in one transaction."""
        self._reconnecting.add_curve(trial_id, values)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle may become a file. Whoever loads it supplies the password, in PGPASSWORD or ~/.pgpass.
        return Database, (self.server.public_url,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
