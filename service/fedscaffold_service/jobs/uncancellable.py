"""Waits for work that cannot be stopped, even when the caller is cancelled."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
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
