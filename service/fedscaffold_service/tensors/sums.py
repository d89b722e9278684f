"""How sums are stored: those at enrollment in blobs, and those of evaluations packed in rows."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from fedscaffold._contract.manifest import Manifest, Tensors
from fedscaffold._contract.sums import Shapes, SparseSum, as_specs
from fedscaffold.errors import CorruptData
from fedscaffold_service.algorithms.mathematics import add_weighted
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.results import PackedSums
from fedscaffold_service.tensors.download import Download
from fedscaffold_service.tensors.layout import Layout
from fedscaffold_service.tensors.stored import StoredTensors


def layout_of_sums(shapes: Shapes) -> Layout:
    """The layout of sums, which are stored as a model of only float64 buffers would be."""
    return Layout(Manifest(as_specs(shapes)))


def download_of(stored: StoredTensors, shapes: Shapes, totals: Blob | None) -> Download:
    blocks = layout_of_sums(shapes).blocks
    arrays = (stored.weights(totals, block) for block in blocks)
    return Download(sum(block.nbytes for block in blocks), arrays)


def packed(sums: Mapping[str, SparseSum]) -> PackedSums:
    """zlib over float64s. For each sum: its count, the gaps between its positions, its values."""
    parts = [
        part
        for each in sums.values()
        for part in ([len(each.values)], np.diff(each.positions, prepend=0), each.values)
    ]
    arrays = zlib.compress(np.concatenate([[], *parts]).astype("<f8").tobytes(), 1)
    return PackedSums({name: each.shape for name, each in sums.items()}, arrays)


def unpacked(shapes: Shapes, rows: Iterable[bytes]) -> Tensors:
    """The arrays of one packed row, or the totals of several."""
    totals = {name: np.zeros(shape) for name, shape in shapes.items()}
    for row in rows:
        try:
            rest = np.frombuffer(zlib.decompress(row), "<f8")
        except zlib.error as error:
            raise CorruptData(f"the sums of an evaluation cannot be read: {error}") from None
        for total in totals.values():
            count = int(rest[0])
            _, gaps, values, rest = np.split(rest, [1, 1 + count, 1 + 2 * count])
            add_weighted(total.reshape(-1), 1, values, np.cumsum(gaps).astype(np.int64))
    return totals
