"""Cuts a model into blocks. The cuts are part of the store's format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import ml_dtypes
import numpy as np

from fedscaffold._contract.compression import GROUP, compressed_bytes
from fedscaffold._contract.manifest import FLOAT64, Array, Kind, Manifest, TensorSpec, wide_dtype
from fedscaffold_service.algorithms.arrays import Extent
from fedscaffold_service.store.blobs import frame_bytes

BLOCK_ELEMENTS = 1 << 17
Frames = list[tuple[np.dtype[Any], int]]
"""The dtype and the number of elements of each frame of a blob."""

_EXTENTS: dict[Kind, tuple[Extent, ...]] = {
    "trainable": ("model", "trainable", "step"),
    "buffer": ("model",),
    "frozen": ("frozen",),
}
_EXTENTS_IF_CORRECTED: tuple[Extent, ...] = ("variate", "variate_sum")
_DTYPES: dict[Extent, np.dtype[Any]] = {"variate_sum": FLOAT64, "step": np.dtype(np.int8)}


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive elements of one dtype and the same extents, from one or several tensors."""

    kind: Kind
    dtype: np.dtype[Any]
    stored_dtype: np.dtype[Any]
    """That of the service's own copy, and of the variates."""
    size: int
    tensors: tuple[TensorSpec, ...]
    sizes: tuple[int, ...]
    """How many elements of each tensor it holds."""
    starts: Array
    trainable_numbers: Array
    """Each tensor's place among the model's trainable ones."""
    offsets: Mapping[Extent, int]
    """Where it lies in a blob of each extent that covers it."""

    def dtype_in(self, extent: Extent) -> np.dtype[Any]:
        return _DTYPES.get(extent, self.stored_dtype)

    def size_in(self, extent: Extent) -> int:
        return self.int8_bytes if extent == "step" else self.size

    @property
    def int8_bytes(self) -> int:
        return compressed_bytes("int8", self.sizes)

    @property
    def is_corrected(self) -> bool:
        return "variate" in self.offsets

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def largest(self) -> float:
        """The largest finite value of a floating block's dtype."""
        return float(ml_dtypes.finfo(self.dtype).max)  # type: ignore[no-untyped-call]

    def name_at(self, wrong: Array) -> str:
        """The tensor that holds the first element for which `wrong` is true."""
        return self.tensors[np.searchsorted(self.starts, wrong.argmax(), "right") - 1].name

    def magnitudes(self, values: Array) -> Array:
        """max |values| for each tensor."""
        most = np.maximum.reduceat(values, self.starts)
        least = np.minimum.reduceat(values, self.starts)
        return np.asarray(np.maximum(most, -least), np.float64)

    def of_tensors(self, per_trainable: Array) -> Array:
        """Given one value, or one for each of the model's trainable tensors: the block's own."""
        return per_trainable if per_trainable.size == 1 else per_trainable[self.trainable_numbers]

    def spread(self, per_tensor: Array) -> float | Array:
        """What `of_tensors` gave, for each element."""
        if per_tensor.size == 1 or (per_tensor == per_tensor[0]).all():
            return float(per_tensor[0])
        return np.repeat(per_tensor, self.sizes)


class Layout:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.blocks = list(_blocks(manifest))
        self.uploaded = [block for block in self.blocks if block.kind != "frozen"]
        self.trainable = [block for block in self.blocks if block.kind == "trainable"]
        self.corrected = [block for block in self.blocks if block.is_corrected]
        self.variate_bytes = sum(spec.nbytes for spec in manifest.variates)
        self.step_bytes = sum(block.int8_bytes for block in self.trainable)
        self.trainable_bytes = sum(spec.nbytes for spec in manifest.trainable)
        """In the dtypes of the service's own copy."""

    def frames(self, extent: Extent) -> Frames:
        return [(b.dtype_in(extent), b.size_in(extent)) for b in self.blocks if extent in b.offsets]


def _blocks(manifest: Manifest) -> Iterator[Block]:
    numbers = {spec.name: number for number, spec in enumerate(manifest.trainable)}
    corrected = {spec.name for spec in manifest.variates}
    offsets = Counter[Extent]()
    filled = (spec for spec in manifest.tensors if spec.size)
    # A frozen tensor shares no block, since a download may leave it out.
    runs = groupby(
        filled, lambda s: (s.kind, s.dtype, s.name in corrected, s.kind == "frozen" and s.name)
    )
    for (kind, dtype, is_corrected, _), run in runs:
        extents = _EXTENTS[kind] + (_EXTENTS_IF_CORRECTED if is_corrected else ())
        stored_dtype = wide_dtype(dtype) if kind == "trainable" else dtype
        for parts in _cut(run):
            tensors, sizes = zip(*parts, strict=True)
            block = Block(
                kind=kind,
                dtype=dtype,
                stored_dtype=stored_dtype,
                size=sum(sizes),
                tensors=tensors,
                sizes=sizes,
                starts=np.array([0, *accumulate(sizes[:-1])]),
                trainable_numbers=np.array([numbers.get(spec.name, 0) for spec in tensors]),
                offsets={extent: offsets[extent] for extent in extents},
            )
            yield block
            for extent in block.offsets:
                offsets[extent] += frame_bytes(block.dtype_in(extent), block.size_in(extent))


def _cut(run: Iterable[TensorSpec]) -> Iterator[list[tuple[TensorSpec, int]]]:
    """Cuts a tensor only between the groups of a compressed upload."""
    parts: list[tuple[TensorSpec, int]] = []
    room = BLOCK_ELEMENTS
    for spec in run:
        left = spec.size
        while left > room:
            taken = room - room % GROUP
            yield [*parts, (spec, taken)] if taken else parts
            left, parts, room = left - taken, [], BLOCK_ELEMENTS
        parts.append((spec, left))
        room -= left
    yield parts
