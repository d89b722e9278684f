"""Deletes a blob once no row names it and nobody is writing or reading it."""

import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from fedscaffold.errors import StorageError
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import BlobStore
from fedscaffold_service.store.frames import FrameWriter

_log = logging.getLogger("fedscaffold.service")


class BlobKeeper:
    """`named` reads from the database every blob that a row names."""

    def __init__(self, blobs: BlobStore, named: Callable[[], Set[Blob]]) -> None:
        self.blobs = blobs
        self._named = named
        self._lock = threading.Lock()
        self._holds: Counter[Blob] = Counter()
        self._unnamed: set[Blob] = set()
        self._sweep_is_due = False
        self._deleter = ThreadPoolExecutor(1, "fedscaffold-deleter")

    def lease(self) -> "Lease":
        return Lease(self)

    def hold(self, keys: Iterable[Blob], *, new: bool = False) -> None:
        with self._lock:
            self._holds.update(keys)
            if new:
                self._unnamed.update(keys)

    def release(self, keys: Iterable[Blob]) -> None:
        with self._lock:
            free = []
            for key in keys:
                self._holds[key] -= 1
                if not self._holds[key]:
                    del self._holds[key]
                    free.append(key)
                    self._let_go(key)
            self._delete_soon(self._unnamed.intersection(free))

    def commit(self, write: Callable[[], None], added: Set[Blob], dropped: Set[Blob]) -> None:
        """Runs the `write` that names `added` and stops naming `dropped`.

        A write that fails may still take effect, until a later one has succeeded. So it deletes
        neither set, and leaves them to a sweep.
        """
        with self._lock:
            self._unnamed -= added
            sweep, self._sweep_is_due = self._sweep_is_due, False
        try:
            write()
        except BaseException:
            self._sweep_is_due = True
            raise
        self._discard(dropped)
        if sweep:
            self._sweep_soon()

    def sweep(self) -> None:
        """Deletes what a crash or a fault left behind."""
        # In this order: a blob that is no longer held has by then been committed, or never will be.
        found = set(self.blobs.keys())
        with self._lock:
            found -= self._holds.keys()
        self._discard(found - self._named())

    def close(self) -> None:
        with suppress(RuntimeError):  # at the interpreter's exit, its thread has already ended
            self._deleter.submit(int).result()  # a queued sweep may queue deletions of its own
        self._deleter.shutdown()

    def _let_go(self, key: Blob) -> None:
        """The last hold on it has ended."""

    def _sweep_soon(self) -> None:
        self._deleter.submit(self._attempt, self.sweep)

    def _discard(self, keys: Set[Blob]) -> None:
        with self._lock:
            self._unnamed |= keys
            self._delete_soon({key for key in keys if key not in self._holds})

    def _delete_soon(self, keys: Set[Blob]) -> None:
        if keys:
            self._unnamed -= keys
            self._deleter.submit(self._attempt, lambda: self._delete(keys))

    def _delete(self, keys: Set[Blob]) -> None:
        for key in keys:
            self.blobs.delete(key)

    def _attempt(self, tidy: Callable[[], None]) -> None:
        try:
            tidy()
        except StorageError as error:
            _log.warning("%s; a later sweep will try again", error)
            self._sweep_is_due = True


class Lease:
    """Keeps blobs alive for one call. Those that it wrote and no row came to name go with it."""

    def __init__(self, keeper: BlobKeeper) -> None:
        self._keeper = keeper
        self._keys: list[Blob] = []
        self._writers: list[FrameWriter] = []

    def hold(self, keys: Iterable[Blob | None]) -> None:
        """Call it in the transaction that read the keys, so that they cannot go in between."""
        held = [key for key in keys if key]
        self._keeper.hold(held)
        self._keys += held

    def new_blob(self) -> FrameWriter:
        writer = FrameWriter(self._keeper.blobs, uuid.uuid4().hex)
        self._keeper.hold([writer.key], new=True)
        self._keys.append(writer.key)
        self._writers.append(writer)
        return writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for writer in self._writers:
            writer.abandon()
        self._keeper.release(self._keys)
