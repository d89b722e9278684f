"""Tensors to chunks of bytes and back, as tensor.proto lays them out."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedscaffold._manifest import Array, Tensors, TensorSpec
from fedscaffold.errors import FedScaffoldError

CHUNK_BYTES = 1 << 20


def raw_bytes(array: Array) -> memoryview:
    """The array's little-endian, row-major bytes; not a copy, if it already lies that way."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest_of(array: Array) -> bytes:
    return hashlib.sha256(raw_bytes(array)).digest()


def to_chunks(arrays: Iterable[Array]) -> Iterator[bytes]:
    pieces: list[memoryview] = []
    room = CHUNK_BYTES
    for array in arrays:
        data = raw_bytes(array)
        while len(data) >= room:
            yield b"".join([*pieces, data[:room]])
            data, pieces, room = data[room:], [], CHUNK_BYTES
        pieces.append(data)
        room -= len(data)
    if room < CHUNK_BYTES:
        yield b"".join(pieces)


class ChunkReader:
    """Fills arrays from a download's chunks."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._unread = memoryview(b"")

    def read(self, specs: Sequence[TensorSpec]) -> Tensors:
        return {spec.name: self._read_array(spec.shape, spec.dtype) for spec in specs}

    def finish(self) -> None:
        """Reads to the end of the stream, where a failed download raises its status."""
        if self._unread or any(self._chunks):
            raise FedScaffoldError("the download is longer than its tensors")

    def _read_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        unfilled = raw_bytes(array)
        while unfilled:
            if not self._unread:
                self._unread = memoryview(next(self._chunks, b""))
                if not self._unread:
                    raise FedScaffoldError("the download ended before its tensors did")
            count = min(len(unfilled), len(self._unread))
            unfilled[:count] = self._unread[:count]
            unfilled, self._unread = unfilled[count:], self._unread[count:]
        return array
