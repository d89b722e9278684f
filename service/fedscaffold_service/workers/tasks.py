"""The tasks that run on Dask workers. They read and write the bucket, and never see the database.

Each writes whole parts of the new blobs. Some stores want all of a blob's parts but the last to be
of one size. A part may therefore end inside a block, which two tasks then compute. That does not
happen where all blocks are alike.
"""

import pickle
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import accumulate

from fedscaffold import __version__
from fedscaffold._contract.manifest import Array
from fedscaffold.errors import ServiceUnavailable
from fedscaffold_service.store.blobs import framed
from fedscaffold_service.store.cluster.blobs import PartWriter
from fedscaffold_service.store.cluster.bucket import MOST_PARTS, SMALLEST_PART, Bucket, Multipart
from fedscaffold_service.tensors.reducer import prefetch
from fedscaffold_service.tensors.reduction import Reduction

_MOST_BLOCKS_TO_STAY_IN_STEP = 64


@dataclass(frozen=True)
class Cuts:
    """Where the frames of one blob go. A block that adds no frame to it has a size of 0."""

    offsets: list[int]
    """Of each block, and of the end."""
    part_bytes: int

    @property
    def parts(self) -> range:
        return range(-(-self.offsets[-1] // self.part_bytes))

    def span(self, parts: Sequence[int]) -> range:
        """The bytes of consecutive parts."""
        end = (parts[-1] + 1) * self.part_bytes
        return range(parts[0] * self.part_bytes, min(end, self.offsets[-1]))

    def block_at(self, byte: int) -> int:
        return bisect_right(self.offsets, byte) - 1

    def blocks_in(self, span: range) -> list[int]:
        blocks = range(self.block_at(span[0]), self.block_at(span[-1]) + 1)
        return [block for block in blocks if self.offsets[block] < self.offsets[block + 1]]


@dataclass(frozen=True)
class Task:
    blocks: set[int] = field(default_factory=set)
    parts: dict[str, list[int]] = field(default_factory=dict)
    """Consecutive ones of each blob, counted from 0."""


def cuts_of(blobs: Mapping[str, Sequence[int]]) -> dict[str, Cuts]:
    """Each blob's cuts, from its frames' sizes. A part of each has room for as many blocks."""
    least = {
        name: -(-max(SMALLEST_PART, sum(sizes) // MOST_PARTS + 1) // max(sizes))
        for name, sizes in blobs.items()
    }
    several = (least[name] for name, sizes in blobs.items() if sum(sizes) > SMALLEST_PART)
    common = min(max(several, default=0), _MOST_BLOCKS_TO_STAY_IN_STEP)
    return {
        name: Cuts([0, *accumulate(sizes)], max(least[name], common) * max(sizes))
        for name, sizes in blobs.items()
    }


def tasks_of(blobs: Mapping[str, Cuts]) -> list[Task]:
    """A task for each part of the blob that has most. Others go to the task at their middle."""
    lead = max(blobs.values(), key=lambda cuts: len(cuts.parts))
    tasks = [Task() for _ in lead.parts]
    for name, cuts in blobs.items():
        for part in cuts.parts:
            blocks = cuts.blocks_in(cuts.span([part]))
            middle = lead.offsets[blocks[len(blocks) // 2]] // lead.part_bytes
            task = tasks[part if cuts is lead else min(middle, len(tasks) - 1)]
            task.blocks.update(blocks)
            task.parts.setdefault(name, []).append(part)
    return tasks


@dataclass(frozen=True)
class Output:
    """One of the new blobs."""

    upload: Multipart
    cuts: Cuts


@dataclass(frozen=True)
class WorkerInput:
    reduction: Reduction
    bucket: Bucket
    outputs: dict[str, Output]


@dataclass(frozen=True)
class WrittenParts:
    tags: dict[str, list[str]]
    squared_drifts: dict[int, Array | None]


def checked_input(version: str, pickled: bytes) -> bytes:
    if version != __version__:
        raise ServiceUnavailable(f"a worker has fedscaffold {__version__}, not {version}")
    return pickled


def reduce_blocks(pickled: bytes, task: Task) -> WrittenParts:
    """Running it twice is harmless: it writes the same bytes to the same parts."""
    # Unpickled here, so that what the task reads ahead goes with it.
    given: WorkerInput = pickle.loads(pickled)
    if len(task.blocks) == given.reduction.count:
        prefetch(given.reduction)
    squared_drifts = {}
    with ExitStack() as stack:
        shares = {
            name: stack.enter_context(closing(_Share(given.bucket, given.outputs[name], parts)))
            for name, parts in task.parts.items()
        }
        for number in sorted(task.blocks):
            block = given.reduction.reduce(number)
            for name in block.frames.keys() & shares.keys():
                shares[name].add(number, block.frames[name])
            squared_drifts[number] = block.squared_drifts
        return WrittenParts({name: each.finish() for name, each in shares.items()}, squared_drifts)


class _Share(PartWriter):
    """Writes those bytes of each frame that lie in one task's parts."""

    def __init__(self, bucket: Bucket, output: Output, parts: list[int]) -> None:
        super().__init__(bucket, lambda: output.upload, lambda _: output.cuts.part_bytes, parts[0])
        self._output, self._span = output, output.cuts.span(parts)

    def add(self, block: int, values: Array) -> None:
        offset = self._output.cuts.offsets[block]
        for piece in framed(self._output.upload.key, offset, values):
            view = memoryview(piece).cast("B")
            self.write([view[max(self._span.start - offset, 0) : max(self._span.stop - offset, 0)]])
            offset += len(view)
