"""Blobs: the interface to their storage, and their format.

A blob is a row of frames: the bytes of one block, and then their checksum. That is seeded with the
blob's key and the frame's offset, so bytes that are sound but in the wrong place fail it too.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.wire import raw_bytes
from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.rules.records import Blob

_CHECKSUM_BYTES = 8


class CorruptBlob(CorruptData):
    def __init__(self, message: str, blob: Blob = "") -> None:
        super().__init__(message)
        self.blob = blob


@contextmanager
def as_storage_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the service cannot {action}: {error.strerror or error}") from error


class BlobWriter(Protocol):
    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Appends the pieces."""

    def commit(self) -> None:
        """Returns once the blob would survive a power cut."""

    def abandon(self) -> None:
        """Frees what an uncommitted writer holds. It never raises, and may follow `commit`."""


class BlobStore(Protocol):
    """Where blobs are kept. A passing fault raises StorageError. A remote one is picklable."""

    is_remote: ClassVar[bool]
    """Whether even a small read waits for a network."""

    def create(self, key: Blob) -> BlobWriter: ...

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        """Gives fewer bytes past the blob's end, and raises CorruptBlob if it is missing."""

    def prefetch(self, keys: Set[Blob], most_bytes: int) -> None:
        """A hint that all of these will be read, and that none is larger. It never raises."""

    def delete(self, key: Blob) -> None:
        """Deletes a blob, if it is there."""

    def keys(self) -> Iterable[Blob]: ...


def frame_bytes(dtype: np.dtype[Any], size: int) -> int:
    return size * dtype.itemsize + _CHECKSUM_BYTES


def framed(key: Blob, offset: int, values: Array) -> tuple[memoryview, bytes]:
    payload = raw_bytes(values)
    return payload, _checksum(key, offset, payload)


def read_frame(blobs: BlobStore, key: Blob, offset: int, dtype: np.dtype[Any], size: int) -> Array:
    length = size * dtype.itemsize
    frame = memoryview(blobs.read(key, offset, length + _CHECKSUM_BYTES))
    if frame[length:] != _checksum(key, offset, frame[:length]):
        raise CorruptBlob(f"blob {key} fails its checksum at byte {offset}", key)
    return np.frombuffer(frame, dtype, size)


class FrameWriter:
    """Writes frames to a blob, which it makes at the first one."""

    def __init__(self, blobs: BlobStore, key: Blob) -> None:
        self.key = key
        self._blobs = blobs
        self._writer: BlobWriter | None = None
        self._offset = 0

    def append(self, values: Array) -> None:
        if self._writer is None:
            self._writer = self._blobs.create(self.key)
        self._writer.write(framed(self.key, self._offset, values))
        self._offset += frame_bytes(values.dtype, values.size)

    def commit(self) -> Blob | None:
        """The blob's key once it is durable, or None if there was no frame."""
        if self._writer is None:
            return None
        self._writer.commit()
        return self.key

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.abandon()


def _checksum(key: Blob, offset: int, payload: memoryview) -> bytes:
    return xxh3_64_digest(payload, xxh3_64_intdigest(key.encode(), offset))
