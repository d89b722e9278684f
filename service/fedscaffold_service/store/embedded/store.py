"""The store's interface over SQLite and files."""

import logging
import time
from collections.abc import Callable, Iterator, Set
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from fedscaffold.errors import StorageError
from fedscaffold_service.machine import started_threads
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState, blobs_of
from fedscaffold_service.store.blobs import BlobStore
from fedscaffold_service.store.database import Database
from fedscaffold_service.store.embedded.files import FileBlobs, OpenFiles, allow_open_files
from fedscaffold_service.store.embedded.sqlite import SqliteDatabase
from fedscaffold_service.store.interface import JobRows, Store, StoredJob
from fedscaffold_service.store.leases import BlobKeeper
from fedscaffold_service.store.rows import read_state, save_changes

_log = logging.getLogger("fedscaffold.service")
DATABASE_FILE = "state.sqlite"
BLOB_DIRECTORY = "blobs"


class EmbeddedKeeper(BlobKeeper):
    """Deletes blobs on a thread of its own, so that no call waits for it."""

    def __init__(self, blobs: BlobStore, named: Callable[[], Set[Blob]]) -> None:
        super().__init__(blobs, named)
        self._deleter = started_threads(1, "fedscaffold-deleter")

    def sweep(self) -> None:
        # In this order: a blob whose lease has ended is by then committed, or never will be.
        found = set(self.blobs.keys())
        with self._lock:
            found -= self._leases.keys()
        self._discard(found - self._named())

    def close(self) -> None:
        with suppress(RuntimeError):  # at the interpreter's exit, its thread has already ended
            self._deleter.submit(int).result()  # a queued sweep may queue deletions of its own
        self._deleter.shutdown()

    def _sweep_soon(self) -> None:
        self._deleter.submit(self._attempt, self.sweep)

    def _delete_soon(self, keys: Set[Blob]) -> None:
        if keys:
            self._unnamed -= keys
            self._deleter.submit(self._attempt, lambda: [*map(self.blobs.delete, keys)])

    def _attempt(self, tidy: Callable[[], object]) -> None:
        try:
            tidy()
        except StorageError as error:
            _log.warning("%s; a later sweep will try again", error)
            self._sweep_is_due = True


class EmbeddedStore(Store):
    """The store in a state directory, which has one writer."""

    keeper: EmbeddedKeeper

    def __init__(self, path: Path) -> None:
        self._directory = path / BLOB_DIRECTORY
        self.database = SqliteDatabase(path / DATABASE_FILE)
        self._syncer = started_threads(1, "fedscaffold-syncer")
        self.blobs = FileBlobs(self._directory, self._syncer)
        self.keeper = EmbeddedKeeper(self.blobs, self.named_blobs)

    def now(self) -> float:
        return time.time()

    @contextmanager
    def snapshot_of(self, job: StoredJob) -> Iterator[tuple[JobState, BlobStore]]:
        """Opens every blob, since the leases are in the service's memory, out of reach.

        A blob that is gone was replaced since the state was read, so that is read again. Opening
        a file takes far less than the service needs to write one, so this catches up.
        """
        missing: set[Blob] = set()
        with closing(OpenFiles(self._directory, self._syncer)) as files:
            while True:
                state = read_state(self.database, job.name, job.instance)
                keys = blobs_of(state.records())
                allow_open_files(len(keys), job.name)
                missed_before, missing = missing, files.keep_open(keys)
                if missing <= missed_before:  # still named after it was seen to be gone: it is lost
                    break
            yield state, files

    def close(self) -> None:
        self._syncer.shutdown(cancel_futures=True)
        self.keeper.close()
        self.database.close()

    def _rows_of(self, name: str, instance: str) -> JobRows:
        return _EmbeddedRows(self.database, self.keeper, name, instance)


class _EmbeddedRows:
    """A job's rows, whose copy in memory stays current, since no other process writes them."""

    caught_up = False
    woken_elsewhere: Set[str] = frozenset()

    def __init__(self, database: Database, keeper: BlobKeeper, name: str, instance: str) -> None:
        self._database, self._keeper = database, keeper
        self._load = partial(read_state, database, name, instance)
        self._state: JobState | None = None

    @property
    def is_current(self) -> bool:
        return self._state is not None

    @contextmanager
    def transaction(self) -> Iterator[JobState]:
        state, self._state = self._state or self._load(), None
        yield state
        if state.must_store:
            self._keeper.commit(lambda: self._save(state), *state.blob_changes())
            state.mark_stored()
        self._state = None if state.deleted else state

    def must_renew_clocks(self, could_not_listen: bool) -> bool:
        return could_not_listen

    def _save(self, state: JobState) -> None:
        with self._database.writing() as connection:
            save_changes(connection, state)
            if state.deleted:
                self._database.erase_deleted()
