"""Tensors to chunks of bytes and back, as tensor.proto lays them out."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from xxhash import xxh3_128

from fedscaffold._contract.manifest import Array, Tensors, TensorSpec
from fedscaffold._contract.records import ReceiptStatus
from fedscaffold.errors import FedScaffoldError
from fedscaffold.v1 import aggregation_pb2

PROTOCOL = 3
"""As CheckAccess gives it. Raise it with each change to the protos that the SDK relies on."""
CHUNK_BYTES = 1 << 20
RECEIPT_CODES: dict[ReceiptStatus, aggregation_pb2.ReceiptStatus.ValueType] = {
    "accepted": aggregation_pb2.RECEIPT_STATUS_ACCEPTED,
    "duplicate": aggregation_pb2.RECEIPT_STATUS_DUPLICATE,
    "stale": aggregation_pb2.RECEIPT_STATUS_STALE,
}


def unknown_fields(message: Message) -> list[int]:
    """The numbers of the fields that a newer release has set."""
    fields = UnknownFieldSet(message)
    return sorted({fields[index].field_number for index in range(len(fields))})


def raw_bytes(array: Array) -> memoryview:
    """The array's little-endian, row-major bytes; not a copy, if it already lies that way."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def sha256_of(array: Array) -> bytes:
    return hashlib.sha256(raw_bytes(array)).digest()


class CacheDigest:
    """The digest of `Holdings` in aggregation.proto, which is the same wherever arrays are cut."""

    def __init__(self, arrays: Iterable[Array] = ()) -> None:
        self._hash = xxh3_128()
        for array in arrays:
            self.add(array)

    def add(self, array: Array) -> None:
        self._hash.update(raw_bytes(array))

    @property
    def value(self) -> bytes:
        return self._hash.digest()


def to_chunks(arrays: Iterable[Array]) -> Iterator[list[memoryview]]:
    """Each chunk as the pieces that make it up."""
    pieces: list[memoryview] = []
    room = CHUNK_BYTES
    for array in arrays:
        data = raw_bytes(array)
        while len(data) >= room:
            yield [*pieces, data[:room]]
            data, pieces, room = data[room:], [], CHUNK_BYTES
        if data:
            pieces.append(data)
            room -= len(data)
    if pieces:
        yield pieces


# Every stream's message has its `chunk` in field 2. Framing that one field here spares the two
# copies of each chunk that protobuf would make at each end.
def chunk_message(pieces: Sequence[memoryview]) -> bytes:
    return b"".join([_chunk_prefix(sum(map(len, pieces))), *pieces])


def chunk_in(message: bytes) -> memoryview | None:
    """The chunk, if the message is one in its usual encoding. Any other is protobuf's to parse."""
    for start in (4, 3, 2):
        if len(message) > start and message[:start] == _chunk_prefix(len(message) - start):
            return memoryview(message)[start:]
    return None


def _chunk_prefix(length: int) -> bytes:
    prefix = bytearray(b"\x12")
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


class ChunkReader:
    """Fills arrays from a download's chunks."""

    def __init__(self, chunks: Iterable[bytes | memoryview]) -> None:
        self._chunks = iter(chunks)
        self._unread = memoryview(b"")

    def read(self, specs: Sequence[TensorSpec]) -> Tensors:
        return {spec.name: self.read_array(spec.shape, spec.dtype) for spec in specs}

    def finish(self) -> None:
        """Reads to the end of the stream, where a failed download raises its status."""
        if self._unread or any(self._chunks):
            raise FedScaffoldError("the download is longer than its tensors")

    def read_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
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
