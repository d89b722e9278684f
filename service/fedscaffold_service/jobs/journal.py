"""What a job writes to the log. Each record has `job`, `event` and `member` attributes."""

import logging
import math
from collections.abc import Iterable

from fedscaffold.errors import FedScaffoldError
from fedscaffold_service.rules.state import Event, JobState
from fedscaffold_service.rules.waiting import waiting_for

_FIRST_REMINDER, _LONGEST_REMINDER = 10.0, 600.0
_WARNINGS = {"absent", "discarded", "failure", "failed", "refusal"}

_log = logging.getLogger("fedscaffold.service")


def log_events(job: str, events: Iterable[Event]) -> None:
    for event in events:
        level = logging.WARNING if event.kind in _WARNINGS else logging.INFO
        extra = {"job": job, "event": event.kind, "member": event.member}
        _log.log(level, "job %r: %s", job, event.text, extra=extra)


def log_trouble(job: str, error: Exception) -> None:
    unexpected = None if isinstance(error, FedScaffoldError) else error
    extra = {"job": job, "event": "trouble", "member": None}
    _log.error("job %r: %s", job, error, exc_info=unexpected, extra=extra)


class Reminders:
    """Says what a job is waiting for, less and less often while nothing happens."""

    def __init__(self) -> None:
        self._progress: tuple[str, int] | None = None
        self._pause = self._remind_at = 0.0

    def check(self, state: JobState, now: float) -> float:
        """Notes a reminder if one is due, and returns the time of the next."""
        record = state.record
        if record.phase in ("finished", "failed"):
            return math.inf
        if self._progress != (record.phase, record.sequence):
            self._progress, self._pause = (record.phase, record.sequence), _FIRST_REMINDER
            self._remind_at = now + self._pause
        elif now >= self._remind_at:
            state.note("waiting", waiting_for(state).detail)
            self._pause = min(2 * self._pause, _LONGEST_REMINDER)
            self._remind_at = now + self._pause
        return self._remind_at
