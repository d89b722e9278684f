"""Deletes a blob once no row names it and no replica is writing or reading it.

No call pays for this. Each replica publishes its leases with every beat. A lease is taken before
the blob is written, or under the lock of the job that names it, so the second beat after the blob
was listed or dropped shows every lease that matters.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Set
from contextlib import suppress

from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.cluster import timing
from fedscaffold_service.store.cluster.blobs import BucketBlobs
from fedscaffold_service.store.cluster.postgres import PostgresDatabase, required_replicas
from fedscaffold_service.store.cluster.schema import NOW
from fedscaffold_service.store.cluster.session import Session
from fedscaffold_service.store.leases import BlobKeeper

_BEATS = "SELECT id, beats FROM replicas WHERE id <> %s"
_LEASED = "SELECT DISTINCT unnest(held) FROM replicas WHERE id <> %s"
_GIVE_UP = f"DELETE FROM replicas WHERE greatest(seen_at, %s) < {NOW} - %s RETURNING id"
_AWAIT_COMMITS = "SELECT id FROM replicas WHERE id = %s FOR UPDATE"
_BEATS_TO_WAIT_AT_CLOSE = 4

_log = logging.getLogger("fedscaffold.service")


class ClusterKeeper(BlobKeeper):
    def __init__(
        self,
        blobs: BucketBlobs,
        named: Callable[[], Set[Blob]],
        database: PostgresDatabase,
        session: Session,
    ) -> None:
        super().__init__(blobs, named)
        self._blobs, self._database, self._session = blobs, database, session
        self._leased_under: dict[Blob, str] = {}
        """The session's id when each lease began."""
        blobs.may_have_lost = self.may_have_lost
        self._to_delete: set[Blob] = set()
        self._next_sweep = -math.inf
        self._give_up_at = math.inf
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fedscaffold-keeper", daemon=True)

    def start(self) -> None:
        self._session.start(self.leased)
        self._thread.start()

    def leased(self) -> set[Blob]:
        with self._lock:
            return set(self._leases)

    def may_have_lost(self, key: Blob) -> bool:
        """Whether this replica was silent for so long that the others ignored its lease."""
        session = self._session
        given_up = self._leased_under.get(key, session.id) != session.id
        return given_up or session.silence() >= timing.FROZEN_AFTER

    def acquire(self, keys: Iterable[Blob], *, new: bool = False) -> None:
        keys = list(keys)
        super().acquire(keys, new=new)
        for key in keys:
            self._leased_under.setdefault(key, self._session.id)

    def commit(self, write: Callable[[], None], added: Set[Blob], dropped: Set[Blob]) -> None:
        writers = {self._leased_under.get(key, self._session.id) for key in added}
        token = required_replicas.set(writers)
        try:
            super().commit(write, added, dropped)
        finally:
            required_replicas.reset(token)

    def sweep(self) -> None:
        replica, bucket = self._session.id, self._blobs.bucket
        found, unfinished = bucket.stored(), bucket.unfinished()
        idle = self._not_leased(found | {upload.key for upload in unfinished})
        self._await_commits(replica)
        for upload in unfinished:
            if upload.key in idle:
                bucket.abort(upload)
        # One that was named a moment ago may have found a reader since, so leases are read again.
        self._discard((found & idle) - self._named())
        self._collect()

    def close(self) -> None:
        self._give_up_at = time.monotonic() + _BEATS_TO_WAIT_AT_CLOSE * timing.BEAT
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
            with suppress(StorageError):  # another replica's sweep will
                self._session.check_in_touch()
                self._collect()

    def _on_released(self, keys: list[Blob]) -> None:
        for key in keys:
            self._leased_under.pop(key, None)
        super()._on_released(keys)

    def _delete_soon(self, keys: Set[Blob]) -> None:
        self._unnamed -= keys
        self._to_delete |= keys

    def _sweep_soon(self) -> None:
        self._next_sweep = -math.inf

    def _run(self) -> None:
        last_trouble = ""
        while not self._stopping.wait(timing.BEAT):
            if not self._session.is_reachable():
                continue
            try:
                self._remove_silent_replicas()
                self._collect()
                if self._session.serving and time.monotonic() >= self._next_sweep:
                    self._next_sweep = time.monotonic() + timing.SWEEP
                    self.sweep()
                last_trouble = ""
            except (StorageError, CorruptData) as error:
                if str(error) != last_trouble and not self._stopping.is_set():
                    _log.warning("%s; a later sweep will try again", error)
                last_trouble = str(error)
                self._next_sweep = min(self._next_sweep, time.monotonic() + timing.GONE_AFTER)

    def _collect(self) -> None:
        with self._lock:
            to_delete = set(self._to_delete)
        if free := self._not_leased(to_delete):
            self._blobs.delete_all([*free])
            with self._lock:
                self._to_delete -= free

    def _not_leased(self, keys: set[Blob]) -> set[Blob]:
        if not keys:
            return keys
        first = beats = self._beats()
        while any(beats[each] < first[each] + 2 for each in first.keys() & beats.keys()):
            if time.monotonic() > self._give_up_at:
                raise StorageError("the service is stopping")
            time.sleep(timing.BEAT / 2)
            self._remove_silent_replicas()
            beats = self._beats()
        with self._database.reading() as connection:
            elsewhere = set(connection.exec_driver_sql(_LEASED, (self._session.id,)).scalars())
        return keys - elsewhere - self.leased()

    def _beats(self) -> dict[str, int]:
        with self._database.reading() as connection:
            rows = connection.exec_driver_sql(_BEATS, (self._session.id,))
            return {row.id: row.beats for row in rows}

    def _remove_silent_replicas(self) -> None:
        # Silence counts only while the database was being reached.
        session = self._session
        if session.serving and session.silence() < timing.OUT_OF_TOUCH_AFTER:
            with self._database.writing() as connection:
                limits = (session.listening_since, timing.GONE_AFTER)
                gone = connection.exec_driver_sql(_GIVE_UP, limits).all()
            if gone:
                _log.warning("gave up on %d silent replica(s)", len(gone))
                self._sweep_soon()

    def _await_commits(self, own_id: str) -> None:
        """A commit whose sender lost the connection, and let go of its blobs, may still land."""
        for replica in [*self._beats(), own_id]:
            with self._database.writing() as connection:
                found = connection.exec_driver_sql(_AWAIT_COMMITS, (replica,)).first()
        if found is None:
            raise StorageError("this replica was given up during its sweep")
