"""Takes in a member's sums, adds up all members', and reads the totals: a block at a time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fedscaffold._contract.manifest import Array, Manifest
from fedscaffold._contract.sums import LARGEST_VALUE, OUT_OF_RANGE, Shapes, as_specs
from fedscaffold.errors import CorruptData, InvalidRequest
from fedscaffold_service.algorithms.mathematics import weighted_sum
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.totals import Addends
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download
from fedscaffold_service.tensors.layout import Block, Layout
from fedscaffold_service.tensors.stored import StoredTensors
from fedscaffold_service.tensors.upload import Data, Upload


def layout_of_sums(shapes: Shapes) -> Layout:
    """The layout of sums, which are stored as a model of only float64 buffers would be."""
    return Layout(Manifest(as_specs(shapes)))


class SumsUpload(Upload[Blob | None]):
    refusal = InvalidRequest

    def __init__(self, shapes: Shapes, lease: Lease) -> None:
        self._writer = lease.new_blob()
        blocks = layout_of_sums(shapes).blocks
        parts = ((block.nbytes, partial(self._take_block, block)) for block in blocks)
        super().__init__(sum(block.nbytes for block in blocks), parts)

    def _take_block(self, block: Block, data: Data) -> None:
        values = np.frombuffer(data, block.dtype)
        self._refuse_if(~(np.abs(values) <= LARGEST_VALUE), block, "the sum", OUT_OF_RANGE)
        self._writer.append(values)

    def _commit(self) -> Blob | None:
        return self._writer.commit()


def add_up(stored: StoredTensors, shapes: Shapes, addends: Addends, lease: Lease) -> Blob | None:
    def terms(block: Block) -> Iterator[tuple[int, Array]]:
        for name, sums in addends.items():
            try:
                yield 1, stored.weights(sums.values, block)
            except CorruptData as error:
                raise CorruptData(
                    f"{error}; it holds the sums of member {name!r}, and eviction drops them"
                ) from None

    writer = lease.new_blob()
    for block in layout_of_sums(shapes).blocks:
        writer.append(weighted_sum(terms(block), block.size))
    return writer.commit()


def download_of(stored: StoredTensors, shapes: Shapes, totals: Blob | None) -> Download:
    blocks = layout_of_sums(shapes).blocks
    arrays = (stored.weights(totals, block) for block in blocks)
    return Download(sum(block.nbytes for block in blocks), arrays)
