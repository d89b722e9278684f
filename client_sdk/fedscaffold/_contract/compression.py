"""Compressed tensors, as `Compression` in aggregation.proto lays them out."""

from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import FLOAT32, Array
from fedscaffold.errors import InvalidRequest
from fedscaffold.v1 import aggregation_pb2

Compression = Literal["bfloat16", "int8"]

COMPRESSION_CODES: dict[Compression | None, aggregation_pb2.Compression.ValueType] = {
    None: aggregation_pb2.COMPRESSION_UNSPECIFIED,
    "bfloat16": aggregation_pb2.COMPRESSION_BFLOAT16,
    "int8": aggregation_pb2.COMPRESSION_INT8,
}
COMPRESSIONS = {code: name for name, code in COMPRESSION_CODES.items()}
GROUP = 256
_SLICE = 256 * GROUP
_SCALE_BYTES = 4
_LEVELS = 127


def checked_compression(value: object) -> Compression | None:
    for compression in COMPRESSION_CODES:
        if value is compression or (isinstance(value, str) and value == compression):
            return compression
    raise InvalidRequest(f"compression must be 'bfloat16', 'int8' or None, not {quoted(value)}")


def slices(size: int) -> list[slice]:
    """Cuts a flat tensor between groups, into parts whose arithmetic stays in the CPU's cache."""
    return [slice(start, min(start + _SLICE, size)) for start in range(0, size, _SLICE)]


def compressed_bytes(compression: Compression, sizes: Sequence[int]) -> int:
    """The compressed size of parts of tensors that each start at the start of a group."""
    if compression == "bfloat16":
        return 2 * sum(sizes)
    return sum(size + _SCALE_BYTES * -(-size // GROUP) for size in sizes)


def compress(compression: Compression, values: Array, random: np.random.Generator) -> Array:
    """The bytes of one flat part. What is not finite stays so, for the service to refuse."""
    with np.errstate(all="ignore"):
        return (_to_bfloat16 if compression == "bfloat16" else _to_int8)(values, random)


def decompress(
    compression: Compression, data: bytes | memoryview, sizes: Sequence[int], dtype: np.dtype[Any]
) -> Array:
    if compression == "bfloat16":
        return np.frombuffer(data, ml_dtypes.bfloat16).astype(dtype)
    raw, values = np.frombuffer(data, np.uint8), np.empty(sum(sizes), dtype)
    unfilled = values
    for size in sizes:
        whole, rest = divmod(size, GROUP)
        for count, length in ((whole, GROUP), (1, rest)):
            if count and length:
                taken, made = count * (_SCALE_BYTES + length), count * length
                _from_int8(raw[:taken].reshape(count, -1), unfilled[:made].reshape(count, -1))
                raw, unfilled = raw[taken:], unfilled[made:]
    return values


def _to_bfloat16(values: Array, random: np.random.Generator) -> Array:
    """Rounds at random, by adding noise to the half of each float32 that a bfloat16 lacks."""
    bits = values.astype(FLOAT32).view(np.uint32)
    bits += random.integers(1 << 16, size=values.size, dtype=np.uint16)
    rounded: Array = (bits >> 16).astype("<u2").view(ml_dtypes.bfloat16)
    rounded[np.isnan(values)] = np.nan
    return rounded


def _to_int8(values: Array, random: np.random.Generator) -> Array:
    padding = -values.size % GROUP
    groups = (np.pad(values, (0, padding)) if padding else values).reshape(-1, GROUP)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    # Rounded up, so that no value lies past the last level.
    scales = np.nextafter((largest / _LEVELS).astype(FLOAT32), FLOAT32.type(np.inf))
    # NumPy promises that a seed gives the same raw bits in every release, and not the same floats.
    noise = random.bit_generator.random_raw(groups.size // 4).view(np.uint16).astype(FLOAT32)
    noise *= 2.0**-16  # the sum of a level and 16 bits is exact, so the last level stays the last
    levels = groups / scales
    levels += noise.reshape(groups.shape)
    packed = np.empty((len(groups), _SCALE_BYTES + GROUP), np.int8)
    packed[:, :_SCALE_BYTES] = scales.view(np.int8)
    packed[:, _SCALE_BYTES:] = np.floor(levels, out=levels)
    return packed.reshape(-1)[: packed.size - padding]


def _from_int8(groups: Array, values: Array) -> None:
    values[:] = groups[:, _SCALE_BYTES:].view(np.int8)
    values *= groups[:, :_SCALE_BYTES].view(FLOAT32)
