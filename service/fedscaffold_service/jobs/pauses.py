"""Measures the time in which a job could not listen to its sites, so that none is blamed for it.

That is while the whole process stands still, and while the job waits long for its store.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

_TICK = 0.1
SHORTEST_PAUSE = 0.25
"""Any less is the ordinary cost of a commit, or of a busy processor."""
LONG_PAUSE = 10.0
"""Sites may give up their calls in this time, and then have to make them all over again."""


class Pulse:
    """Ticks on the event loop, so a late tick shows that the process was stopped or starved."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = lambda: 0.0
        """Until the pulse is beating it stands still, and so nothing is a pause."""
        self.due_at = 0.0
        self.jobs: WeakSet[Pauses] = WeakSet()
        self.jobs_that_wait: set[Pauses] = set()

    @contextmanager
    def beating(self, clock: Callable[[], float]) -> Iterator[None]:
        async def beat() -> None:
            while True:
                await asyncio.sleep(_TICK)
                self.tick()

        self.clock, self.due_at = clock, clock() + _TICK
        task = asyncio.create_task(beat())
        try:
            yield
        finally:
            task.cancel()

    def tick(self) -> None:
        now = self.clock()
        for job in self.jobs if now - self.due_at >= SHORTEST_PAUSE else self.jobs_that_wait:
            if job.is_owed_time(now):
                job.on_pause()
        self.due_at = self.clock() + _TICK  # the looks above are no pause


class Pauses:
    """One job's. `on_pause` is called during a pause too, since other replicas run its timeouts."""

    def __init__(self, pulse: Pulse, on_pause: Callable[[], None]) -> None:
        self._pulse, self.on_pause = pulse, on_pause
        self._lock = threading.Lock()  # a transaction may run on a thread
        self._waiting_since: dict[object, float] = {}
        self._counted_until = pulse.clock()
        self._owed = 0.0
        pulse.jobs.add(self)

    @contextmanager
    def waiting_for_store(self) -> Iterator[None]:
        pulse, wait = self._pulse, object()
        with self._lock:
            self._waiting_since[wait] = pulse.clock()
        pulse.jobs_that_wait.add(self)
        try:
            yield
        finally:
            with self._lock:
                self._count(pulse.clock())
                del self._waiting_since[wait]
            if not self._waiting_since:
                pulse.jobs_that_wait.remove(self)

    def is_owed_time(self, now: float) -> bool:
        with self._lock:
            self._count(now)
            return self._owed > 0

    def take(self) -> float:
        """The seconds of pause since the last call, or infinity after a long one."""
        with self._lock:
            self._count(self._pulse.clock())
            owed, self._owed = self._owed, 0.0
        return owed

    def _count(self, now: float) -> None:
        began = min(next(iter(self._waiting_since.values()), now), self._pulse.due_at)
        if now - began >= SHORTEST_PAUSE and now > self._counted_until:
            uncounted = now - max(began, self._counted_until)
            self._owed += uncounted if now - began < LONG_PAUSE else math.inf
            self._counted_until = now
