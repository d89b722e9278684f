"""Blobs as files in one directory."""

import os
import re
from collections.abc import Sequence, Set
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fedscaffold._contract.files import sync_directory, sync_file
from fedscaffold.errors import StorageError
from fedscaffold_service.machine import raise_open_files_limit
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import CorruptBlob, as_storage_error

_KEY = re.compile("[0-9a-f]{32}")
_EARLY_SYNC_BYTES = 4 << 20


class FileWriter:
    """Writes a blob in place. A file that was cut short is harmless, since no row names it.

    `syncer` syncs a large file while more of it arrives, which leaves little for the commit.
    """

    def __init__(self, path: Path, syncer: Executor) -> None:
        self._path, self._syncer = path, syncer
        self._descriptor: int | None = None
        self._size = self._size_at_sync = 0
        self._early_sync: Future[None] | None = None

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        self._size += sum(map(len, pieces))
        self._append(pieces)
        is_syncing = self._early_sync is not None and not self._early_sync.done()
        if self._size - self._size_at_sync >= _EARLY_SYNC_BYTES and not is_syncing:
            self._end_early_sync()
            self._early_sync = self._syncer.submit(_sync_early, self._path)
            self._size_at_sync = self._size

    def commit(self) -> None:
        descriptor = self._append([])
        self._end_early_sync()
        with as_storage_error("sync a file in its state directory"):
            sync_file(descriptor)
            self._descriptor = None
            os.close(descriptor)
            sync_directory(self._path.parent)

    def abandon(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _end_early_sync(self) -> None:
        """Ends the early sync and raises its error, since a system may report that only once."""
        if self._early_sync is not None and not self._early_sync.cancel():
            self._early_sync.result()

    def _append(self, pieces: Sequence[bytes | memoryview]) -> int:
        if self._descriptor is None:
            with as_storage_error("create a file in its state directory"):
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with as_storage_error("write to its state directory"):
            for piece in pieces:
                while piece:
                    piece = piece[os.write(self._descriptor, piece) :]
        return self._descriptor


def _sync_early(path: Path) -> None:
    """Syncs a file through a new descriptor, since the writer may close its own at any time."""
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except OSError:  # the blob was abandoned, or descriptors are short; a commit syncs it all
        return
    with as_storage_error("sync a file in its state directory"):
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class FileBlobs:
    directory: Path
    syncer: Executor
    is_remote: ClassVar[bool] = False

    def create(self, key: Blob) -> FileWriter:
        return FileWriter(self.directory / key, self.syncer)

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        try:
            descriptor = os.open(f"{self.directory}/{key}", os.O_RDONLY)
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise CorruptBlob(f"blob {key} is missing", key) from None
        except OSError as error:
            raise StorageError(f"the service cannot read blob {key}: {error.strerror}") from error

    def prefetch(self, keys: Set[Blob], most_bytes: int) -> None:
        pass

    def delete(self, key: Blob) -> None:
        with as_storage_error(f"delete blob {key}"):
            (self.directory / key).unlink(missing_ok=True)

    def keys(self) -> list[Blob]:
        with as_storage_error("list its blobs"):
            return [name for name in os.listdir(self.directory) if _KEY.fullmatch(name)]


@dataclass(frozen=True)
class OpenFiles(FileBlobs):
    """Reads through open files, which outlive their deletion and leave nothing after a crash."""

    descriptors: dict[Blob, int] = field(default_factory=dict)

    def keep_open(self, keys: Set[Blob]) -> set[Blob]:
        """Closes all others, and returns those of `keys` that are not there."""
        for key in self.descriptors.keys() - keys:
            os.close(self.descriptors.pop(key))
        missing = set()
        for key in keys - self.descriptors.keys():
            try:
                self.descriptors[key] = os.open(self.directory / key, os.O_RDONLY)
            except FileNotFoundError:
                missing.add(key)
        return missing

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        if key not in self.descriptors:
            raise CorruptBlob(f"blob {key} is missing", key)
        try:
            return os.pread(self.descriptors[key], size, offset)
        except OSError as error:
            raise CorruptBlob(f"blob {key} cannot be read: {error.strerror}", key) from error

    def close(self) -> None:
        self.keep_open(set())


def allow_open_files(count: int, job: str) -> None:
    needed = count + 256
    if (limit := raise_open_files_limit()) < needed:
        raise StorageError(
            f"job {job!r} needs {needed} open files, and the limit is {limit}; "
            "raise it with `ulimit -n`"
        )
