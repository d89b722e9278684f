"""Streams tensors between the network and the store, a few large transfers at a time."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from itertools import islice
from typing import TypeVar

from fedscaffold._contract.wire import CHUNK_BYTES, chunk_message, to_chunks
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.tasks import in_thread
from fedscaffold_service.limits import CORES
from fedscaffold_service.machine import keep_freed_blocks
from fedscaffold_service.tensors.download import Download
from fedscaffold_service.tensors.upload import Data, Upload

T = TypeVar("T")
Source = Callable[[], Awaitable[Data | None]]
"""Gives the next chunk, and None after the closing message."""
Sink = Callable[[bytes], Awaitable[None]]
"""Takes a serialized chunk message."""

SMALL_BYTES = 64 << 10
"""A transfer up to this takes no turn."""
_GRACE_SECONDS = 0.25
_FAST_BYTES_PER_SECOND = 25e6
_LONGEST_STRIDE = 4


class _Turn:
    """A transfer's turn, which lasts while its peer keeps up. A slow one goes on without it."""

    def __init__(self, release: Callable[[], None] | None) -> None:
        self._release = release
        self._allowance = _GRACE_SECONDS
        self._moved = 0

    @property
    def stride(self) -> int:
        """Chunks for each switch of threads. Only a peer that has kept up is worth their memory."""
        if self._release is None:
            return 1
        return min(1 + self._moved // (2 * CHUNK_BYTES), _LONGEST_STRIDE)

    async def on_network(self, waiting: Awaitable[T]) -> T:
        if self._release is None:
            return await waiting
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._allowance, self.give_up)
        try:
            return await waiting
        finally:
            timer.cancel()
            self._allowance = timer.when() - loop.time()

    def credit(self, nbytes: int) -> None:
        self._moved += nbytes
        self._allowance = min(self._allowance + nbytes / _FAST_BYTES_PER_SECOND, 2 * _GRACE_SECONDS)

    def give_up(self) -> None:
        if self._release is not None:
            self._release()
            self._release = None


class Transfers:
    """One job's transfers. More fast ones than the cores can serve would only cost memory."""

    def __init__(
        self,
        runtime: Runtime,
        waiting_for_store: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        keep_freed_blocks()
        self._waiting_for_store = waiting_for_store
        self._slots = runtime.upload_slots
        self._threads = runtime.transfer_threads
        self._turns = asyncio.Semaphore(2 * CORES)

    async def receive(self, upload: Upload[T], source: Source) -> T:
        async with self._slot(upload.nbytes), self._turn(upload.nbytes) as turn:
            while (chunk := await turn.on_network(source())) is not None:
                upload.add(chunk)
                turn.credit(len(chunk))
                if upload.waiting >= turn.stride * CHUNK_BYTES:
                    await self._on_store(upload.process)
            return await self._on_store(upload.finish)

    async def send(self, download: Download, sink: Sink) -> None:
        messages = map(chunk_message, to_chunks(download.arrays))
        async with self._turn(download.nbytes) as turn:
            ready: deque[bytes] = deque()
            for _ in range(0, download.nbytes, CHUNK_BYTES):
                if not ready:
                    ready = await self._on_store(lambda: deque(islice(messages, turn.stride)))
                await turn.on_network(sink(ready.popleft()))
                turn.credit(CHUNK_BYTES)

    async def _on_store(self, work: Callable[[], T]) -> T:
        with self._waiting_for_store():
            return await in_thread(self._threads, work)

    @asynccontextmanager
    async def _slot(self, nbytes: int) -> AsyncIterator[None]:
        """Limits open files: an upload of a chunk or more has its blobs open while it waits."""
        if nbytes < CHUNK_BYTES:
            yield
            return
        with self._waiting_for_store():
            await self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release()

    @asynccontextmanager
    async def _turn(self, nbytes: int) -> AsyncIterator[_Turn]:
        if nbytes <= SMALL_BYTES:
            yield _Turn(None)
            return
        await self._turns.acquire()
        turn = _Turn(self._turns.release)
        try:
            yield turn
        finally:
            turn.give_up()
