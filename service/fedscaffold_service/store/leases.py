"""Deletes a blob once no row names it and nobody is writing or reading it."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Set
from typing import Self

from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import BlobStore, FrameWriter


class BlobKeeper(ABC):
    """Counts the leases on blobs. `named` reads from the database every blob that a row names."""

    def __init__(self, blobs: BlobStore, named: Callable[[], Set[Blob]]) -> None:
        self.blobs = blobs
        self._named = named
        self._lock = threading.Lock()
        self._leases: dict[Blob, int] = {}
        self._unnamed: set[Blob] = set()
        self._sweep_is_due = False

    def lease(self) -> "Lease":
        return Lease(self)

    def acquire(self, keys: Collection[Blob], *, new: bool = False) -> None:
        with self._lock:
            for key in keys:
                self._leases[key] = self._leases.get(key, 0) + 1
            if new:
                self._unnamed.update(keys)

    def release(self, keys: Iterable[Blob]) -> None:
        with self._lock:
            free = []
            for key in keys:
                if left := self._leases.pop(key) - 1:
                    self._leases[key] = left
                else:
                    free.append(key)
            self._on_released(free)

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

    @abstractmethod
    def sweep(self) -> None:
        """Deletes what a crash or a fault left behind."""

    @abstractmethod
    def _sweep_soon(self) -> None: ...

    @abstractmethod
    def _delete_soon(self, keys: Set[Blob]) -> None:
        """Runs under the lock, and takes them out of `_unnamed`."""

    def _on_released(self, keys: list[Blob]) -> None:
        """Deletes those of these blobs, whose last lease has ended, that no row names."""
        self._delete_soon(self._unnamed.intersection(keys))

    def _discard(self, keys: Set[Blob]) -> None:
        with self._lock:
            self._unnamed |= keys
            self._delete_soon({key for key in keys if key not in self._leases})


class Lease:
    """Keeps blobs alive for one call. Those that it wrote and no row came to name go with it."""

    def __init__(self, keeper: BlobKeeper) -> None:
        self._keeper = keeper
        self._keys: list[Blob] = []
        self._writers: list[FrameWriter] = []

    def add(self, keys: Iterable[Blob | None]) -> None:
        """Keeps blobs alive. Call it in the transaction that read the keys, or they may be gone."""
        leased = [key for key in keys if key]
        self._keeper.acquire(leased)
        self._keys += leased

    def new_blob(self) -> FrameWriter:
        writer = FrameWriter(self._keeper.blobs, os.urandom(16).hex())
        self._keeper.acquire([writer.key], new=True)
        self._keys.append(writer.key)
        self._writers.append(writer)
        return writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for writer in self._writers:
            writer.abandon()
        self._keeper.release(self._keys)
