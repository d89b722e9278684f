"""What each download holds, read from the store as it is sent."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from msgspec import Struct

from fedscaffold._contract import equations
from fedscaffold._contract.manifest import Array
from fedscaffold_service.algorithms.rounding import Rounding
from fedscaffold_service.rules.holdings import Changes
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
        return self._tensors(self.layout.blocks, model, frozen, held_digests)

    def changed_model(
        self, changes: Changes, model: Blob | None, frozen: Blob | None, held_digests: Set[bytes]
    ) -> Download:
        """A model as `Changes` in aggregation.proto lays it out."""
        layout, stored = self.layout, self.stored
        if changes.steps is None:
            arrays = (stored.weights(model, block) for block in layout.trainable)
            trainable = Download(layout.trainable_bytes, arrays)
        else:
            arrays = (
                stored.read(step.values, "step", block)
                for step in changes.steps
                for block in layout.trainable
            )
            trainable = Download(len(changes.steps) * layout.step_bytes, arrays)
        others = [block for block in layout.blocks if block.kind != "trainable"]
        return trainable + self._tensors(others, model, frozen, held_digests)

    def changed_variates(self, changes: Changes, start: StartingPoint) -> Download:
        blocks, rounding = self.layout.corrected, start.rounding
        assert rounding is not None
        arrays = (self.stored.int8_variate(start.c, rounding, block) for block in blocks)
        c = Download(sum(block.int8_bytes for block in blocks), arrays)
        return self.member_variate(start.c_i) + c if changes.sends_variate else c

    @property
    def most_steps(self) -> int:
        """The most steps worth sending. More would take as many bytes as the whole model."""
        return self.layout.trainable_bytes // (self.layout.step_bytes + 1)

    def correction(self, start: StartingPoint) -> Download:
        arrays = (self._correction(start, block) for block in self.layout.corrected)
        return Download(self.layout.variate_bytes, arrays)

    def server_variate(self, c: ServerVariate) -> Download:
        return self._in_float64(partial(self.stored.server_variate, c))

    def round_variate(self, c: ServerVariate, rounding: Rounding | None) -> Download:
        return self._in_float64(partial(self.stored.round_variate, c, rounding))

    def member_variate(self, c_i: Blob | None) -> Download:
        arrays = (self.stored.variate(c_i, block) for block in self.layout.corrected)
        return Download(self.layout.variate_bytes, arrays)

    def _in_float64(self, read: Callable[[Block], Array]) -> Download:
        blocks = self.layout.corrected
        arrays = (np.asarray(read(block), np.float64) for block in blocks)
        return Download(sum(8 * block.size for block in blocks), arrays)

    def _tensors(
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

    def _correction(self, start: StartingPoint, block: Block) -> Array:
        c = self.stored.round_variate(start.c, start.rounding, block)
        c_i = self.stored.variate(start.c_i, block)
        return equations.correction(c, c_i)
