"""Chooses which jobs a site runs. It does no I/O, and is told the time.

Sites that each waited in a different job would wait for ever, so all prefer the oldest. A job that
waits long for absent sites is set aside until one of them comes. Only a stalled program is stopped.
"""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

from fedscaffold.v1.aggregation_pb2 import ListSiteJobsResponse

SiteJob = ListSiteJobsResponse

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 600.0
# A job keeps its place through a shorter backoff, in which another could hardly start.
_SHORT_BACKOFF = 10.0
# In multiples of the patience: a job may also go on because its options have changed.
_ASIDE_FOR = 60


@dataclass
class _Place:
    """What the queue remembers of a job since its latest model."""

    model: int
    patience: float
    backoff: float = 0.0
    retry_at: float = -math.inf
    stalled_since: float = math.inf
    aside_until: float = -math.inf
    awaited: frozenset[str] = frozenset()


class JobQueue:
    """The jobs that need a site, by their instances."""

    def __init__(self, slots: int, patience: float) -> None:
        self._slots, self._patience = slots, patience
        self._places: dict[str, _Place] = {}

    def note_failure(self, job: SiteJob, now: float) -> float:
        """Gives the seconds until the job's next try."""
        place = self._place(job)
        place.backoff = min(2 * place.backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)
        place.retry_at = now + place.backoff
        return place.backoff

    def forget_failures(self) -> None:
        for place in self._places.values():
            place.backoff, place.retry_at = 0.0, -math.inf

    def choose(self, jobs: Sequence[SiteJob], running: Set[str], now: float) -> set[str]:
        """Those that should run now, of the needed `jobs`, oldest first, and the `running`."""
        self._places = {job.instance: self._place(job) for job in jobs}
        for job in jobs:
            self._follow(job, job.stalled and job.instance in running, now)
        places = self._places
        busy = running - {job.instance for job in jobs if job.stalled}

        def rank(instance: str) -> tuple[bool, bool]:
            is_aside = now < places[instance].aside_until
            return is_aside, is_aside and instance not in running

        ready = (i for i, p in places.items() if p.retry_at <= now or p.backoff < _SHORT_BACKOFF)
        others = sorted((instance for instance in ready if instance not in busy), key=rank)
        chosen = others[: max(self._slots - len(busy), 0)]
        return {*busy, *(instance for instance in chosen if places[instance].retry_at <= now)}

    def _place(self, job: SiteJob) -> _Place:
        place = self._places.get(job.instance)
        if place is None or place.model != job.model:
            place = self._places[job.instance] = _Place(job.model, self._patience)
        return place

    def _follow(self, job: SiteJob, is_stalled: bool, now: float) -> None:
        place = self._places[job.instance]
        if not place.awaited.issubset(job.absent):
            place.aside_until, place.awaited = -math.inf, frozenset()
            # Programs that take longer than the patience to start would otherwise never meet.
            place.patience *= 2
        is_timed = is_stalled and now >= place.aside_until
        place.stalled_since = min(place.stalled_since, now) if is_timed else math.inf
        if now - place.stalled_since >= place.patience:
            place.aside_until = now + _ASIDE_FOR * self._patience
            place.awaited = frozenset(job.absent)
