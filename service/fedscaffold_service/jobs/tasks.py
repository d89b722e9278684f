"""Ties work on threads and in tasks to its caller, so that none outlives a cancelled call."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class UncancellableFuture(asyncio.Future[T]):
    """A future that refuses cancellation, so that a cancelled task first waits for its result."""

    def cancel(self, msg: Any = None) -> bool:
        return False

    def follow(self, work: asyncio.Future[T]) -> None:
        if work.cancelled():
            super().cancel()
        elif (error := work.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(work.result())


def in_thread(threads: Executor, work: Callable[[], T]) -> asyncio.Future[T]:
    return uncancellable(asyncio.get_running_loop().run_in_executor(threads, work))


def uncancellable(work: asyncio.Future[T]) -> asyncio.Future[T]:
    """Puts off a cancellation until `work` is over, since it may be using the caller's blobs."""
    if work.done():
        return work
    outcome: UncancellableFuture[T] = UncancellableFuture()
    work.add_done_callback(outcome.follow)
    return outcome


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `work` meanwhile, and then cancels it and waits for it."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
