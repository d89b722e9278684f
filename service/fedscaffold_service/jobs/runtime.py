"""What all of a service's jobs share."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from fedscaffold_service.jobs.capacity import Capacity
from fedscaffold_service.jobs.pauses import PauseDetector
from fedscaffold_service.jobs.tasks import in_thread
from fedscaffold_service.limits import CORES, Limits
from fedscaffold_service.machine import started_threads
from fedscaffold_service.store.interface import Store
from fedscaffold_service.tensors.reducer import Reducer
from fedscaffold_service.tensors.stored import StoredTensors

T = TypeVar("T")

_FIRST_CLAIM_PAUSE, _LONGEST_CLAIM_PAUSE = 0.02, 0.5


class Runtime:
    """The store, the limits and the threads of one service.

    Each kind of work has its own threads, so that no transfer or close holds up a heartbeat.
    """

    def __init__(
        self,
        store: Store,
        reducer: Reducer,
        limits: Limits,
        clock: Callable[[], float],
        capacity: Capacity | None = None,
    ) -> None:
        self.store, self.reducer, self.limits, self.clock = store, reducer, limits, clock
        self.stored = StoredTensors(store.blobs)
        self.stopping = threading.Event()
        self.pause_detector = PauseDetector()
        self.capacity = capacity or Capacity()
        self.upload_slots = asyncio.Semaphore(self.capacity.uploads or limits.max_streams)
        self.database_threads = started_threads(16, "fedscaffold-database")
        # Transfers of remote blobs spend most of their time waiting.
        transfers = (2 * CORES + 2) * (4 if store.blobs.is_remote else 1)
        self.transfer_threads = started_threads(transfers, "fedscaffold-transfer")
        self.closing_threads = started_threads(8, "fedscaffold-closing")

    async def query(self, work: Callable[[], T]) -> T:
        return await in_thread(self.database_threads, work)

    @asynccontextmanager
    async def turn_to_close(self, instance: str) -> AsyncIterator[None]:
        """Spares replicas from all computing one close. Only one would commit it in any case."""
        try:
            pause = _FIRST_CLAIM_PAUSE
            while not await self.query(lambda: self.store.claim_close(instance)):
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_CLAIM_PAUSE)
            yield
        finally:
            await self.query(lambda: self.store.release_close(instance))

    def close(self) -> None:
        for threads in (self.closing_threads, self.transfer_threads, self.database_threads):
            threads.shutdown()
