"""Reads one block of a stored model or variate."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from fedscaffold._contract.compression import decompress
from fedscaffold._contract.manifest import Array
from fedscaffold.errors import CorruptData
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.algorithms.algorithm import Rounding
from fedscaffold_service.algorithms.arrays import Extent
from fedscaffold_service.rules.records import Blob, ServerVariate
from fedscaffold_service.store.blobs import BlobStore, read_frame
from fedscaffold_service.tensors.layout import Block

# Sites that transfer a larger model at the same time still share its blocks.
_MOST_BYTES = 16 << 20
_LEAST_SLOT_BYTES = 16 << 10  # bounds the number of slots too


@dataclass
class _Slot:
    nbytes: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    values: Array | None = None


class RecentBlocks:
    """Keeps the blocks that every site of a round needs, so that they are worked out once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable, nbytes: int, make: Callable[[], Array]) -> Array:
        """A thread that asks while another is making the block waits for it."""
        slot = self._slot(key, max(nbytes, _LEAST_SLOT_BYTES))
        with slot.lock:
            if slot.values is None:
                slot.values = make()
                slot.values.flags.writeable = False
            return slot.values

    def _slot(self, key: Hashable, nbytes: int) -> _Slot:
        with self._lock:
            if (slot := self._slots.get(key)) is not None:
                self._slots.move_to_end(key)
                return slot
            slot = self._slots[key] = _Slot(nbytes)
            self._nbytes += nbytes
            while self._nbytes > _MOST_BYTES:
                self._nbytes -= self._slots.popitem(last=False)[1].nbytes
            return slot

    def __reduce__(self) -> tuple[type["RecentBlocks"], tuple[()]]:
        # A worker starts with none.
        return RecentBlocks, ()


@dataclass(frozen=True)
class StoredTensors:
    """Reads blocks from blobs. The arrays may be read-only."""

    blobs: BlobStore
    _recent: RecentBlocks = field(default_factory=RecentBlocks, compare=False)

    def read(self, blob: Blob, extent: Extent, block: Block) -> Array:
        offset, dtype = block.offsets[extent], block.dtype_in(extent)
        return read_frame(self.blobs, blob, offset, dtype, block.size_in(extent))

    def weights(self, blob: Blob | None, block: Block) -> Array:
        """The service's own copy, which is float32 for a 16-bit trainable tensor."""
        if blob is None:
            raise CorruptData("a stored model names no blob")
        return self.read(blob, "frozen" if block.kind == "frozen" else "model", block)

    def variate(self, blob: Blob | None, block: Block) -> Array:
        if blob is None:
            return np.zeros(block.size, block.stored_dtype)
        return self.read(blob, "variate", block)

    def variate_sum(self, blob: Blob | None, block: Block) -> Array:
        return np.zeros(block.size) if blob is None else self.read(blob, "variate_sum", block)

    def server_variate(self, c: ServerVariate, block: Block) -> Array:
        if c.variate_sum is None:
            return self.variate(c.initial, block).astype(np.float64)
        return self.mean_variate(self.variate_sum(c.variate_sum, block), c, block)

    def round_variate(self, c: ServerVariate, rounding: Rounding | None, block: Block) -> Array:
        """`c` as a round's corrections and new variates take it, in the variates' dtype."""
        if rounding is None:
            nbytes = block.size * block.stored_dtype.itemsize
            return self._recent.get((c, block), nbytes, lambda: self._narrow_variate(c, block))
        packed = self.int8_variate(c, rounding, block)
        return decompress("int8", packed.data, block.sizes, block.stored_dtype)

    def int8_variate(self, c: ServerVariate, rounding: Rounding, block: Block) -> Array:
        """The bytes of `c` in int8."""

        def packed() -> Array:
            values = self._narrow_variate(c, block)
            return rounding.variate(values, block.offsets["model"], block.sizes)

        return self._recent.get((c, block, rounding), block.int8_bytes, packed)

    def mean_variate(self, variate_sum: Array, c: ServerVariate, block: Block) -> Array:
        """`c` from its sum, which is already in memory."""
        if c.initial is not None and c.initial_weight:
            variate_sum = variate_sum.copy()
            mathematics.add_weighted(variate_sum, c.initial_weight, self.variate(c.initial, block))
        return mathematics.server_variate(variate_sum, c.weight)

    def _narrow_variate(self, c: ServerVariate, block: Block) -> Array:
        return self.server_variate(c, block).astype(block.stored_dtype, copy=False)


class StartingPoint(Struct, frozen=True):
    """The blobs from which one member trains in one round."""

    model: Blob | None
    c: ServerVariate
    c_i: Blob | None
    rounding: Rounding | None

    @property
    def blobs(self) -> tuple[Blob | None, ...]:
        return (self.model, self.c_i, *self.c.blobs)
