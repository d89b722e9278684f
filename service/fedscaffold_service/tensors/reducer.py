"""Runs a reduction's blocks on an executor, and writes their results in order."""

import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from fedscaffold._contract.manifest import FLOAT64, Array
from fedscaffold.errors import ServiceUnavailable
from fedscaffold_service.rules.closing import Reduced
from fedscaffold_service.store.blobs import frame_bytes
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.reduction import ReducedBlock, Reduction


class Reducer(Protocol):
    def __call__(self, reduction: Reduction, lease: Lease, stopping: threading.Event) -> Reduced:
        """Runs a reduction, and returns once the new blobs, which `lease` makes, are on disk."""


def prefetch(reduction: Reduction) -> None:
    most_bytes = sum(frame_bytes(FLOAT64, block.size) for block in reduction.blocks)
    reduction.stored.blobs.prefetch({key for key in reduction.plan.blobs if key}, most_bytes)


@dataclass(frozen=True)
class ExecutorReducer:
    executor: Executor
    blocks_in_flight: int

    def __call__(self, reduction: Reduction, lease: Lease, stopping: threading.Event) -> Reduced:
        prefetch(reduction)
        writers = {array.name: lease.new_blob() for array in reduction.outputs}

        def written(block: ReducedBlock) -> Array | None:
            if stopping.is_set():
                raise ServiceUnavailable("the service is stopping")
            for name, values in block.frames.items():
                writers[name].append(values)
            return block.squared_drifts

        with closing(self._in_order(reduction)) as blocks:
            drifts = reduction.drifts(map(written, blocks))
        return Reduced(
            {n: key for n, writer in writers.items() if (key := writer.commit())}, drifts
        )

    def _in_order(self, reduction: Reduction) -> Generator[ReducedBlock, None, None]:
        if reduction.count == 1:
            yield reduction.reduce(0)
            return
        running: deque[Future[ReducedBlock]] = deque()
        try:
            for number in range(reduction.count):
                if len(running) == self.blocks_in_flight:
                    yield running.popleft().result()
                running.append(self.executor.submit(reduction.reduce, number))
            while running:
                yield running.popleft().result()
        finally:
            wait([future for future in running if not future.cancel()])
