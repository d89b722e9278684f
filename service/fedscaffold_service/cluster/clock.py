"""PostgreSQL's clock, which all replicas share, read without asking it each time."""

import time


class DatabaseClock:
    def __init__(self) -> None:
        self._offset = 0.0

    def now(self) -> float:
        return time.monotonic() + self._offset

    def adjust(self, asked_at: float, reading: float, answered_at: float) -> None:
        """Moves no further than the reading proves it wrong, so a slow answer changes nothing."""
        self._offset = min(max(self._offset, reading - answered_at), reading - asked_at)
