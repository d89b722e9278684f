"""A blob is a row of frames: the bytes of one block, and then their checksum.

The checksum is seeded with the blob's key and the frame's offset, so bytes that are sound but in
the wrong place fail it too.
"""

from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.wire import raw_bytes
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import BlobStore, BlobWriter, CorruptBlob

_CHECKSUM_BYTES = 8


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
