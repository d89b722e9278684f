"""A store that lasts as long as the process, for simulations. One thread at a time may use it."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import ClassVar

import sqlalchemy as sa

from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store import schema
from fedscaffold_service.store.blobs import BlobWriter
from fedscaffold_service.store.database import Database
from fedscaffold_service.store.interface import JobRows, Store
from fedscaffold_service.store.leases import BlobKeeper
from fedscaffold_service.store.rows import read_state, save_changes, save_history


class MemoryStore(Store):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.database, self.blobs = _Database(), _Blobs()
        self.keeper = _Keeper(self.blobs, set)

    def now(self) -> float:
        return self._clock()

    def _rows_of(self, name: str, instance: str) -> JobRows:
        return _Rows(self, read_state(self.database, name, instance))


class _Rows:
    """A job's rows. They are never read again, so only the history and a deletion are stored."""

    # False although the state is current, so that operations queue and share a transaction.
    is_current = False
    caught_up = False
    woken_elsewhere: Set[str] = frozenset()

    def __init__(self, store: Store, state: JobState) -> None:
        self._store, self._state = store, state

    @contextmanager
    def transaction(self) -> Iterator[JobState]:
        yield (state := self._state)
        if state.must_store:
            self._store.keeper.commit(partial(self._save, state), *state.blob_changes())
            state.mark_stored()

    def must_renew_clocks(self, could_not_listen: bool) -> bool:
        return could_not_listen

    def _save(self, state: JobState) -> None:
        if state.deleted or state.new_history:
            with self._store.database.writing() as connection:
                (save_changes if state.deleted else save_history)(connection, state)


class _Database(Database):
    def __init__(self) -> None:
        self.engine = sa.create_engine(
            "sqlite://", connect_args={"check_same_thread": False}, poolclass=sa.StaticPool
        )
        schema.metadata.create_all(self.engine)
        self._writer = self.engine.connect()

    def reading(self) -> AbstractContextManager[sa.Connection]:
        return self.engine.begin()

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._writer.begin():
            yield self._writer

    def faults(self) -> list[str]:
        return []

    def close(self) -> None:
        self._writer.close()
        super().close()


class _Blobs:
    is_remote: ClassVar[bool] = False

    def __init__(self) -> None:
        self._contents: dict[Blob, bytes] = {}

    def create(self, key: Blob) -> BlobWriter:
        return _Writer(partial(self._contents.__setitem__, key))

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        return self._contents[key][offset : offset + size]

    def prefetch(self, keys: Set[Blob], most_bytes: int) -> None: ...

    def delete(self, key: Blob) -> None:
        self._contents.pop(key, None)

    def keys(self) -> Iterable[Blob]:
        return list(self._contents)


class _Writer:
    def __init__(self, keep: Callable[[bytes], None]) -> None:
        self._keep, self._content = keep, io.BytesIO()

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        self._content.writelines(pieces)

    def commit(self) -> None:
        self._keep(self._content.getvalue())

    def abandon(self) -> None: ...


class _Keeper(BlobKeeper):
    """Deletes at once. No crash or failed write can leave a blob, so there is nothing to sweep."""

    def sweep(self) -> None: ...

    def _sweep_soon(self) -> None: ...

    def _delete_soon(self, keys: Set[Blob]) -> None:
        self._unnamed -= keys
        for key in keys:
            self.blobs.delete(key)
