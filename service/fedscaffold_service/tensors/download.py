"""What each download holds, read from the store as it is sent."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from msgspec import Struct

from fedscaffold._contract.manifest import Array
from fedscaffold_service.algorithms.algorithm import Rounding
from fedscaffold_service.rules.records import Blob, ServerVariate
from fedscaffold_service.tensors.layout import Block, Layout
from fedscaffold_service.tensors.stored import StartingPoint, StoredTensors


class Download(Struct, frozen=True):
    nbytes: int
    arrays: Iterator[Array]

    def __add__(self, other: "Download") -> "Download":
        return Download(self.nbytes + other.nbytes, chain(self.arrays, other.arrays))


@dataclass(frozen=True)
class Downloads:
    stored: StoredTensors
    layout: Layout

    def model(
        self, model: Blob | None, frozen: Blob | None, held_digests: Set[bytes] = frozenset()
    ) -> Download:
        return self.blocks(self.layout.blocks, model, frozen, held_digests)

    def server_variate(self, c: ServerVariate) -> Download:
        return self._in_float64(partial(self.stored.server_variate, c))

    def round_variate(self, c: ServerVariate, rounding: Rounding | None) -> Download:
        return self._in_float64(partial(self.stored.round_variate, c, rounding))

    def as_sites_take_it(self, start: StartingPoint, *, packed: bool) -> Download:
        """A round's `c`, in the variates' dtypes or `packed` as int8."""
        blocks, c, rounding = self.layout.corrected, start.c, start.rounding
        if packed and rounding is not None:
            arrays = (self.stored.int8_variate(c, rounding, block) for block in blocks)
            return Download(sum(block.int8_bytes for block in blocks), arrays)
        arrays = (self.stored.round_variate(c, rounding, block) for block in blocks)
        return Download(self.layout.variate_bytes, arrays)

    def member_variate(self, c_i: Blob | None) -> Download:
        arrays = (self.stored.variate(c_i, block) for block in self.layout.corrected)
        return Download(self.layout.variate_bytes, arrays)

    def blocks(
        self, blocks: list[Block], model: Blob | None, frozen: Blob | None, held_digests: Set[bytes]
    ) -> Download:
        blocks = [
            b for b in blocks if b.kind != "frozen" or b.tensors[0].digest not in held_digests
        ]
        arrays = (
            self.stored.weights(frozen if block.kind == "frozen" else model, block).astype(
                block.dtype, copy=False
            )
            for block in blocks
        )
        return Download(sum(block.nbytes for block in blocks), arrays)

    def _in_float64(self, read: Callable[[Block], Array]) -> Download:
        blocks = self.layout.corrected
        arrays = (np.asarray(read(block), np.float64) for block in blocks)
        return Download(sum(8 * block.size for block in blocks), arrays)
