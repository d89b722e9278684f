"""This process's row in `replicas`, which tells the others that it lives and what blobs it uses."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Any, LiteralString

import psycopg

from fedscaffold.errors import StorageError
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.cluster import timing
from fedscaffold_service.store.cluster.postgres import Connection, PostgresDatabase, database_errors
from fedscaffold_service.store.cluster.schema import NOW, check_identity

_JOIN = f"""
    INSERT INTO replicas (id, application, seen_at, listening_since) VALUES (%s, %s, {NOW}, {NOW})
"""
_BEAT = f"""
    UPDATE replicas SET
        beats = beats + 1, seen_at = {NOW}, serving = %(serving)s,
        held = coalesce(%(leased)s, held),
        listening_since = coalesce(
            (SELECT min(listening_since) FROM replicas WHERE serving AND seen_at > {NOW} - %(gap)s),
            {NOW}
        )
    WHERE id = %(id)s RETURNING seen_at, listening_since
"""
# A replica that was killed has no connections, and its sites have moved at once.
_SILENT = f"""
    SELECT id, EXISTS (SELECT FROM pg_stat_activity WHERE application_name = application)
    FROM replicas WHERE serving AND {NOW} - seen_at BETWEEN %s AND %s
"""
# No timeout of PostgreSQL's covers a client that stops in the middle of a batch of statements.
_END_FROZEN_CONNECTIONS = f"""
    SELECT pg_terminate_backend(pid)
    FROM replicas JOIN pg_stat_activity ON application_name = application
    WHERE greatest(seen_at, date_part('epoch', backend_start)) < {NOW} - %s
        AND usename = current_user AND application <> %s
"""

_log = logging.getLogger("fedscaffold.service")


class Session:
    """This process's row, which outlives a connection. If the others remove it, `id` changes."""

    def __init__(self, database: PostgresDatabase, identity: str) -> None:
        self.id = ""
        self.clock = DatabaseClock()
        self.serving = False
        self.listening_since = math.inf
        """Since when some replica has been serving without a break."""
        self._frozen: set[str] = set()
        self._frozen_seen_at = -math.inf
        self._database, self._identity = database, identity
        self._leased: Callable[[], Set[Blob]] = frozenset
        self._published: Set[Blob] | None = None
        self._connection: Connection | None = None
        self._locks: set[int] = set()
        self._using = threading.RLock()
        self._beaten = threading.Condition()
        self._beat_at = -math.inf
        self._trouble: StorageError | None = None
        self._stopping, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="fedscaffold-session", daemon=True)

    def start(self, leased: Callable[[], Set[Blob]]) -> None:
        self._leased = leased
        threading.Thread(target=self._watch, name="fedscaffold-watch", daemon=True).start()
        self._beat()
        self._thread.start()

    def serve(self) -> None:
        self.serving = True
        self._beat()

    def check_in_touch(self) -> None:
        """Returns once `clock` and `listening_since` are current."""
        with self._beaten:
            self._beaten.wait_for(
                lambda: self._trouble or self.silence() < timing.OUT_OF_TOUCH_AFTER,
                timing.FROZEN_AFTER,
            )
            if self.silence() >= timing.OUT_OF_TOUCH_AFTER:
                raise StorageError(str(self._trouble or "the service's database does not answer"))

    def all_heard_since(self) -> float:
        """The time since which every site has had a replica that listens to it."""
        return max(self.listening_since, self._frozen_seen_at)

    def is_reachable(self) -> bool:
        return self._trouble is None and self.silence() < timing.FROZEN_AFTER

    def silence(self) -> float:
        return time.monotonic() - self._beat_at

    def try_lock(self, key: int) -> bool:
        """Takes an advisory lock if it is free. It goes with the connection, without a word."""
        with self._using:
            if (
                key not in self._locks
                and self._execute("SELECT pg_try_advisory_lock(%s)", [key])[0][0]
            ):
                self._locks.add(key)
            return key in self._locks

    def unlock(self, key: int) -> None:
        with self._using, suppress(StorageError):
            if key in self._locks:
                self._locks.remove(key)
                self._execute("SELECT pg_advisory_unlock(%s)", [key])

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        with self._using:
            if self._connection is not None:
                with suppress(StorageError):
                    self._execute("DELETE FROM replicas WHERE id = %s", [self.id])
            self._disconnect()
        self._closed.set()

    def _watch(self) -> None:
        """Hangs up on a frozen database, since a command has to end. A serving replica waits."""
        # Ticks and not the clock, which would count a pause of this process too.
        ticks, beat_at = 0, self._beat_at
        while not (self._closed.wait(timing.BEAT) or self.serving):
            ticks, beat_at = ticks + 1 if beat_at == self._beat_at else 0, self._beat_at
            if ticks * timing.BEAT >= timing.GONE_AFTER:
                _log.error("the database has not answered for %g s", timing.GONE_AFTER)
                self._database.hang_up()
                ticks = 0

    def _run(self) -> None:
        while not self._stopping.wait(timing.BEAT):
            try:
                self._beat()
                self._note_frozen_replicas()
                self._execute(
                    _END_FROZEN_CONNECTIONS, [timing.FROZEN_AFTER, self._database.application]
                )
            except StorageError as error:
                if self._trouble is None:
                    _log.error("%s; retrying", error)
                with self._beaten:
                    self._trouble = error
                    self._beaten.notify_all()

    def _beat(self) -> None:
        with self._using:
            self._connected()
            # Taken after the last beat has committed: other replicas count on that.
            leased = self._leased()
            row = {"id": self.id, "serving": self.serving, "gap": timing.OUT_OF_TOUCH_AFTER}
            asked_at = time.monotonic()
            found = self._execute(
                _BEAT, row | {"leased": None if leased == self._published else [*leased]}
            )
            if not found:
                self._join()
                return self._beat()
            ((now, self.listening_since),) = found
            self.clock.adjust(asked_at, now, time.monotonic())
            self._published = leased
            if self._trouble is not None:
                _log.info("the database answers again")
            with self._beaten:
                self._beat_at, self._trouble = asked_at, None
                self._beaten.notify_all()

    def _note_frozen_replicas(self) -> None:
        silent = self._execute(_SILENT, [timing.OUT_OF_TOUCH_AFTER, timing.SITES_MOVED_AFTER])
        self._frozen = {each for each, connected in silent if connected or each in self._frozen}
        if self._frozen:
            self._frozen_seen_at = self.clock.now()

    def _join(self) -> None:
        if self.id:
            _log.warning("the other replicas had given this one up; it joins them again")
        self._disconnect()  # so that the database's identity is checked
        new_id = uuid.uuid4().hex
        self._execute(_JOIN, [new_id, self._database.application])
        self.id = new_id

    def _execute(self, statement: LiteralString, parameters: Any) -> list[tuple[Any, ...]]:
        with self._using, database_errors():
            try:
                cursor = self._connected().execute(statement, parameters)
                return cursor.fetchall() if cursor.description else []
            except psycopg.Error:
                self._disconnect()
                raise

    def _connected(self) -> Connection:
        if self._connection is None:
            with database_errors("reach"):
                connection = self._database.connect()
                try:
                    check_identity(connection, self._identity)
                    # A beat that a crash loses is only a later beat.
                    connection.execute("SET synchronous_commit = off")
                except BaseException:
                    connection.close()
                    raise
            self._connection = connection
            self._database.engine.dispose()  # whatever broke this one broke the pool's too
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection, self._published = None, None
        self._locks.clear()


class DatabaseClock:
    """PostgreSQL's clock, which all replicas share, read without asking it each time."""

    def __init__(self) -> None:
        self._offset = 0.0

    def now(self) -> float:
        return time.monotonic() + self._offset

    def adjust(self, asked_at: float, reading: float, answered_at: float) -> None:
        """Moves no further than the reading proves it wrong, so a slow answer changes nothing."""
        self._offset = min(max(self._offset, reading - answered_at), reading - asked_at)
