"""A job's open calls: whom they keep present, and what they wait for."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fedscaffold_service.rules import presence
from fedscaffold_service.rules.state import JobState


class OpenCalls:
    """Keeps members present for as long as they have a call open."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._open_calls: dict[str, int] = {}
        self._ended_at: dict[str, float] = {}
        self._next_renewal = 0.0

    @contextmanager
    def open_call(self, member: str) -> Iterator[None]:
        with self._lock:
            self._open_calls[member] = self._open_calls.get(member, 0) + 1
        try:
            yield
        finally:
            with self._lock:
                self._ended_at[member] = self._clock()
                if left := self._open_calls.pop(member) - 1:
                    self._open_calls[member] = left

    def next_renewal(self) -> float:
        return self._next_renewal if self._open_calls else math.inf

    def renew_presence(self, state: JobState, now: float) -> None:
        pause = presence.heartbeat_seconds(state)
        with self._lock:
            heard, self._ended_at = self._ended_at, {}
            if not now < self._next_renewal <= now + pause:
                heard |= dict.fromkeys(self._open_calls, now)
                self._next_renewal = now + pause
        for member, moment in heard.items():
            if member in state.members.group("present"):
                presence.touch(state, member, moment)


class Waiters:
    """Calls that wait for a change, filed under the member that they wait for."""

    def __init__(self) -> None:
        self._futures: dict[str, set[asyncio.Future[bool]]] = {}

    @contextmanager
    def waiting(self, member: str) -> Iterator[asyncio.Future[bool]]:
        """A future that `wake` ends. Enter it before reading the state, to miss no change."""
        woken: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._futures.setdefault(member, set()).add(woken)
        try:
            yield woken
        finally:
            self._futures[member].remove(woken)
            if not self._futures[member]:
                del self._futures[member]

    def wake(self, members: Iterable[str]) -> None:
        for member in members:
            for woken in self._futures.get(member, ()):
                _settle(woken, True)

    def wake_everyone(self) -> None:
        self.wake(self._futures)


async def is_woken_in_time(woken: asyncio.Future[bool], deadline: float) -> bool:
    """Awaits a future from `Waiters.waiting`, until `deadline` on the event loop's clock."""
    if woken.done():  # a caller that keeps waking itself must not hold the event loop
        await asyncio.sleep(0)
    if deadline == math.inf:
        return await woken
    timer = woken.get_loop().call_at(deadline, _settle, woken, False)
    try:
        return await woken
    finally:
        timer.cancel()


def _settle(woken: asyncio.Future[bool], in_time: bool) -> None:
    if not woken.done():
        woken.set_result(in_time)
