"""A job's state, when several replicas write it. Its row in `jobs` is the lock."""

import math
import secrets
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import sqlalchemy as sa
from msgspec import Struct, field

from fedscaffold.errors import JobNotFound
from fedscaffold_service.rules.records import JobRecord, KeptModel, Member, Seat
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.cluster import timing
from fedscaffold_service.store.cluster.postgres import PostgresDatabase, database_errors
from fedscaffold_service.store.cluster.schema import NOW
from fedscaffold_service.store.cluster.session import Session
from fedscaffold_service.store.database import decode, encode
from fedscaffold_service.store.leases import BlobKeeper
from fedscaffold_service.store.rows import load_state, save_changes

# Revisions grow by a random step, so a database that was set back does not repeat them.
_LONGEST_STEP = 1 << 24
_KEPT_CHANGES = 1000
_CHANGES_PER_TRIM = 100

_LOCK = "SELECT revision FROM jobs WHERE instance = %s FOR NO KEY UPDATE"
_CHANGES_AFTER = """
    SELECT previous, revision, made_at, record FROM changes
    WHERE job = %s AND revision > %s ORDER BY revision
"""
_CHANGED_AT = "SELECT made_at FROM changes WHERE job = %s AND revision = %s"
_LOG_CHANGE = f"""
    WITH moved AS (UPDATE jobs SET revision = %(revision)s WHERE instance = %(job)s)
    INSERT INTO changes VALUES (%(job)s, %(revision)s, %(previous)s, {NOW}, %(record)s)
    RETURNING made_at
"""
_TRIM = f"""
    DELETE FROM changes WHERE job = %(job)s AND revision < (
        SELECT revision FROM changes WHERE job = %(job)s
        ORDER BY revision DESC OFFSET {_KEPT_CHANGES} LIMIT 1
    )
"""
_NOTIFY = "SELECT pg_notify(%s, %s)"
# Even a commit that only ends a row lock would wait for the disk.
_NO_NEED_TO_SYNC = "SET LOCAL synchronous_commit = off"


class Change(Struct, frozen=True):
    """What one commit did, so that other replicas need not reread the job. None removes a row."""

    record: JobRecord | None
    members: dict[str, Member | None]
    seats: dict[str, Seat | None] = field(name="invitations")
    models: dict[int, KeptModel | None]
    woken: set[str]

    @classmethod
    def of(cls, state: JobState, before: JobRecord) -> Self:
        record = None if state.record is before else state.record
        members, seats, models = ({k: t.get(k) for k in t.stored} for t in state.tables)
        return cls(record, members, seats, models, state.woken)

    @property
    def is_empty(self) -> bool:
        return self.record is None and not (self.members or self.seats or self.models)

    @property
    def is_awaited(self) -> bool:
        return self.record is not None or bool(self.woken)

    def apply(self, state: JobState) -> None:
        if self.record is not None:
            if self.record.options != state.record.options:
                state.next_absence = -math.inf
            state.record = self.record
        changed: tuple[dict[Any, Any], ...] = (self.members, self.seats, self.models)
        for table, rows in zip(state.tables, changed, strict=True):
            for key, row in rows.items():
                if row is None:
                    table.remove(key)
                else:
                    table.put(key, row)
        timeout = state.options.presence_timeout
        for member in self.members.values():
            if member is not None and member.present:
                state.next_absence = min(state.next_absence, member.seen_at + timeout)
        state.mark_stored()


class ClusterRows:
    is_current = False  # another replica may have changed the job
    caught_up = False
    woken_elsewhere: Set[str] = frozenset()

    def __init__(
        self,
        database: PostgresDatabase,
        keeper: BlobKeeper,
        name: str,
        instance: str,
        session: Session,
        channel: str,
    ) -> None:
        self._keeper, self._name, self._instance = keeper, name, instance
        self._state: JobState | None = None
        self._shared, self._session, self._channel = database, session, channel
        self._revision = -1
        self._changed_at = -math.inf
        self._was_locked_out = self._renewed = False
        self._untrimmed = _CHANGES_PER_TRIM

    @contextmanager
    def transaction(self) -> Iterator[JobState]:
        self._session.check_in_touch()
        known, self._state, self._renewed = self._state, None, False
        with database_errors(), self._shared.engine.connect() as connection:
            revision = self._lock(connection)
            self.caught_up = known is None or revision != self._revision
            self.woken_elsewhere = frozenset()
            if known is not None and self.caught_up:
                self.woken_elsewhere = self._catch_up(connection, known)
            if known is None or revision != self._revision:
                known = self._reread(connection, revision)
            state, before = known, known.record
            yield state
            change = Change.of(state, before)
            # A crash may lose a lazy change, but every replica has to see it.
            if state.must_store or self._renewed or not change.is_empty:
                store = partial(self._store, connection, state, change)
                self._keeper.commit(store, *state.blob_changes())
                state.mark_stored()
            else:
                connection.exec_driver_sql(_NO_NEED_TO_SYNC)
                connection.commit()  # fails if the lock was lost on the way
        self._state, self._was_locked_out = None if state.deleted else state, False

    def must_renew_clocks(self, could_not_listen: bool) -> bool:
        # One replica's restart stops no clock, as long as another could listen.
        since = self._session.all_heard_since()
        self._renewed = self._was_locked_out or self._changed_at < since
        return self._renewed

    def _lock(self, connection: sa.Connection) -> int:
        asked_at = time.monotonic()
        revision: int | None = connection.exec_driver_sql(_LOCK, (self._instance,)).scalar()
        if revision is None:
            raise JobNotFound(f"job {self._name!r} was deleted")
        self._was_locked_out |= time.monotonic() - asked_at > timing.OUT_OF_TOUCH_AFTER
        return revision

    def _catch_up(self, connection: sa.Connection, state: JobState) -> set[str]:
        """Applies other replicas' changes up to any gap, and returns the members that they woke."""
        woken: set[str] = set()
        rows = connection.exec_driver_sql(_CHANGES_AFTER, (self._instance, self._revision)).all()
        for previous, revision, made_at, text in rows:
            if previous != self._revision:
                break
            change = decode(text, Change)
            change.apply(state)
            woken |= change.woken
            self._revision, self._changed_at = revision, made_at
        return woken

    def _reread(self, connection: sa.Connection, revision: int) -> JobState:
        state = load_state(connection, self._instance)
        assert state is not None, "its row is locked"
        made_at = connection.exec_driver_sql(_CHANGED_AT, (self._instance, revision)).scalar()
        self._revision, self._changed_at = revision, made_at or -math.inf
        return state

    def _store(self, connection: sa.Connection, state: JobState, change: Change) -> None:
        save_changes(connection, state)
        if not state.deleted:
            self._log(connection, change)
        if state.deleted or change.is_awaited:
            message = f"{self._shared.application}:{self._name}"
            connection.exec_driver_sql(_NOTIFY, (self._channel, message))
        if not state.must_store:
            connection.exec_driver_sql(_NO_NEED_TO_SYNC)
        self._shared.fence(connection)
        connection.commit()

    def _log(self, connection: sa.Connection, change: Change) -> None:
        previous = self._revision
        self._revision += 2 + secrets.randbelow(_LONGEST_STEP)
        row = {"job": self._instance, "previous": previous, "revision": self._revision}
        logged = connection.exec_driver_sql(_LOG_CHANGE, row | {"record": encode(change)})
        self._changed_at = logged.scalar_one()
        self._untrimmed += 1
        if self._untrimmed > _CHANGES_PER_TRIM:
            connection.exec_driver_sql(_TRIM, {"job": self._instance})
            self._untrimmed = 0
