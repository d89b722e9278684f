"""Makes the page that a browser asks for, from timelines that all browsers share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from fedscaffold import Coordinator, InvalidRequest, Job, JobNotFound, Unauthenticated
from fedscaffold._tooling import connection_of, reference_of, statuses_of
from fedscaffold_service.report.job_pages import Focus, job_page, jobs_compared, list_page
from fedscaffold_service.report.page import Page
from fedscaffold_service.report.timeline import Timeline

_MOST_COMPARED = 10
_KEPT_TIMELINES = 16
_READ_SECONDS = 1.5
_ANSWER_SECONDS = 5.0


@dataclass(frozen=True)
class PageChoice:
    """The page that a browser asks for. With neither `job` nor `compared`, the list of jobs."""

    job: str | None = None
    focus: Focus = field(default_factory=Focus)
    compared: tuple[str, ...] = ()


@dataclass
class _Followed:
    timeline: Timeline
    lock: threading.Lock = field(default_factory=threading.Lock)
    drawn: tuple[tuple[int, Focus], Page] | None = None


class Viewer:
    def __init__(self, connect: Callable[[], Coordinator]) -> None:
        self._connect, self._coordinator = connect, connect()
        self._followed: OrderedDict[str, _Followed] = OrderedDict()
        self._lock = threading.Lock()

    def page(self, choice: PageChoice, *, opening: bool = False) -> Page:
        """Makes that page, or raises the service's error if it cannot be read."""
        coordinator = self._coordinator
        try:
            # Other calls would wait on a frozen service, and use up the server's threads.
            connection_of(coordinator).ping(_ANSWER_SECONDS)
            if choice.job is not None:
                return self._job_page(coordinator.job(choice.job), choice.focus, opening)
            if len(choice.compared) > _MOST_COMPARED:
                return _message("Too many jobs", f"Compare {_MOST_COMPARED} jobs at the most.")
            if choice.compared:
                jobs = {job.name: job for job in map(coordinator.job, choice.compared)}
                with self._updated(list(jobs.values()), opening) as followed:
                    return jobs_compared([each.timeline for each in followed])
            return list_page(statuses_of(coordinator))
        except (JobNotFound, InvalidRequest) as error:
            return _message("No such job", str(error))
        except Unauthenticated:
            self._reconnect(coordinator)
            raise

    def close(self) -> None:
        self._coordinator.close()

    def _job_page(self, job: Job, focus: Focus, opening: bool) -> Page:
        with self._updated([job], opening) as (followed,):
            key = followed.timeline.changes, focus
            if followed.drawn is None or followed.drawn[0] != key:
                followed.drawn = key, job_page(followed.timeline, focus)
            return followed.drawn[1]

    @contextmanager
    def _updated(self, jobs: Sequence[Job], opening: bool) -> Iterator[list[_Followed]]:
        followed = list(map(self._follow, jobs))
        with ExitStack() as locks:
            for each in sorted(followed, key=id):  # one order for all, so that none deadlocks
                locks.enter_context(each.lock)
                if opening:
                    each.timeline.revisit_evaluations()
                each.timeline.update(_READ_SECONDS / len(jobs))
            yield followed

    def _follow(self, job: Job) -> _Followed:
        # A job that was restored, or made again under the same name, is another instance.
        instance = reference_of(job).instance
        found = self._followed.get(instance) or _Followed(Timeline(job))
        with self._lock:
            found = self._followed.setdefault(instance, found)
            self._followed.move_to_end(instance)
            if len(self._followed) > _KEPT_TIMELINES:
                self._followed.popitem(last=False)
        return found

    def _reconnect(self, refused: Coordinator) -> None:
        """Connects again, since the token may have been rotated in its file."""
        with self._lock:
            if self._coordinator is refused:
                self._coordinator = self._connect()
                self._followed.clear()
                refused.close()


def _message(heading: str, text: str) -> Page:
    page = Page(heading)
    page.add("message", heading=heading, text=text)
    return page
