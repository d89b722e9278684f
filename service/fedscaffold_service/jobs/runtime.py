"""What all of a service's jobs share."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from fedscaffold_service.limits import Limits
from fedscaffold_service.store.catalogue import Store
from fedscaffold_service.tensors.reducer import ExecutorReducer, Reducer
from fedscaffold_service.tensors.stored import StoredTensors

T = TypeVar("T")

CORES = min(os.cpu_count() or 1, 16)


class Runtime:
    """Each kind of work has its own threads, so that no transfer or close holds up a heartbeat."""

    def __init__(
        self,
        store: Store,
        limits: Limits,
        *,
        clock: Callable[[], float] = time.time,
        reducer: Reducer | None = None,
    ) -> None:
        self.store = store
        self.stored = StoredTensors(store.blobs)
        self.limits = limits
        self.clock = clock
        self.stopping = threading.Event()
        self.database_threads = ThreadPoolExecutor(16, "fedscaffold-database")
        self.transfer_threads = ThreadPoolExecutor(2 * CORES + 2, "fedscaffold-transfer")
        self.closing_threads = ThreadPoolExecutor(8, "fedscaffold-closing")
        self._block_threads = ThreadPoolExecutor(CORES, "fedscaffold-block")
        self.reducer = reducer or ExecutorReducer(self._block_threads, 2 * CORES)

    async def query(self, work: Callable[[], T]) -> T:
        return await in_thread(self.database_threads, work)

    def close(self) -> None:
        for threads in (
            self.closing_threads,
            self._block_threads,
            self.transfer_threads,
            self.database_threads,
        ):
            threads.shutdown()


async def in_thread(threads: Executor, work: Callable[[], T]) -> T:
    return await to_the_end(asyncio.get_running_loop().run_in_executor(threads, work))


async def to_the_end(work: asyncio.Future[T]) -> T:
    """Puts off a cancellation until `work` is over, since it may be using the caller's blobs."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        work.exception()
        raise
