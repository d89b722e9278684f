"""Keeps members present for as long as they have a call open."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedscaffold_service.rules import presence
from fedscaffold_service.rules.state import JobState


class Attendance:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._open_calls: Counter[str] = Counter()
        self._ended_at: dict[str, float] = {}
        self._next_roll_call = 0.0

    @contextmanager
    def open_call(self, member: str) -> Iterator[None]:
        with self._lock:
            self._open_calls[member] += 1
        try:
            yield
        finally:
            with self._lock:
                self._ended_at[member] = self._clock()
                self._open_calls[member] -= 1
                if not self._open_calls[member]:
                    del self._open_calls[member]

    def next_roll_call(self) -> float:
        return self._next_roll_call if self._open_calls else math.inf

    def call_the_roll(self, state: JobState, now: float) -> None:
        pause = presence.heartbeat_seconds(state)
        with self._lock:
            heard, self._ended_at = self._ended_at, {}
            if not now < self._next_roll_call <= now + pause:
                heard |= dict.fromkeys(self._open_calls, now)
                self._next_roll_call = now + pause
        for member, moment in heard.items():
            if member in state.members.group("present"):
                presence.touch(state, member, moment)
