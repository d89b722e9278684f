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


class PauseDetector:
    """Detects that the process was stopped or starved, by a late tick on the event loop."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = lambda: 0.0
        """Until `start` it stands still, and so nothing is a pause."""
        self.due_at = 0.0
        self.jobs: WeakSet[PauseMeter] = WeakSet()
        self.waiting_jobs: set[PauseMeter] = set()

    def start(self, clock: Callable[[], float]) -> None:
        self.clock, self.due_at = clock, clock() + _TICK

    async def keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self.tick()

    def tick(self) -> None:
        now = self.clock()
        for job in self.jobs if now - self.due_at >= SHORTEST_PAUSE else self.waiting_jobs:
            if job.has_paused(now):
                job.on_pause()
        self.due_at = self.clock() + _TICK  # the looks above are no pause


class PauseMeter:
    """Measures how long one job could not hear its sites.

    `on_pause` is called during a pause too, since other replicas run its timeouts.
    """

    def __init__(self, detector: PauseDetector, on_pause: Callable[[], None]) -> None:
        self._detector, self.on_pause = detector, on_pause
        self._lock = threading.Lock()  # a transaction may run on a thread
        self._waiting_since: dict[object, float] = {}
        self._counted_until = detector.clock()
        self._paused = 0.0
        detector.jobs.add(self)

    @contextmanager
    def waiting_for_store(self) -> Iterator[None]:
        detector, wait = self._detector, object()
        with self._lock:
            self._waiting_since[wait] = detector.clock()
        detector.waiting_jobs.add(self)
        try:
            yield
        finally:
            with self._lock:
                self._count(detector.clock())
                del self._waiting_since[wait]
            if not self._waiting_since:
                detector.waiting_jobs.remove(self)

    def has_paused(self, now: float) -> bool:
        with self._lock:
            self._count(now)
            return self._paused > 0

    def take(self) -> float:
        """The seconds of pause since the last call, or infinity after a long one."""
        with self._lock:
            self._count(self._detector.clock())
            paused, self._paused = self._paused, 0.0
        return paused

    def _count(self, now: float) -> None:
        began = min(next(iter(self._waiting_since.values()), now), self._detector.due_at)
        if now - began >= SHORTEST_PAUSE and now > self._counted_until:
            uncounted = now - max(began, self._counted_until)
            self._paused += uncounted if now - began < LONG_PAUSE else math.inf
            self._counted_until = now
