"""Calls that wait for a change, filed under the member that they wait for."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Waiters:
    def __init__(self) -> None:
        self._futures: dict[str, set[asyncio.Future[None]]] = {}

    @contextmanager
    def waiting(self, member: str) -> Iterator[asyncio.Future[None]]:
        """Enter it before looking at the state, so that no change falls in between."""
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        futures = self._futures.setdefault(member, set())
        futures.add(woken)
        try:
            yield woken
        finally:
            futures.remove(woken)
            if not futures:
                del self._futures[member]

    def wake(self, members: Iterable[str]) -> None:
        for member in members:
            for woken in self._futures.get(member, ()):
                if not woken.done():
                    woken.set_result(None)

    def wake_everyone(self) -> None:
        self.wake(self._futures)
