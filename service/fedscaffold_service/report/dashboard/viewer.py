"""Makes the page that a browser asks for, from timelines that all browsers share."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from fedscaffold import (
    Coordinator,
    InvalidRequest,
    Job,
    JobNotFound,
    JobStatus,
    ServiceUnavailable,
    Unauthenticated,
    WrongState,
)
from fedscaffold._tooling import connection_of, reference_of, statuses_of
from fedscaffold_service.report.job_pages import Focus, job_page, jobs_compared, list_page
from fedscaffold_service.report.page import Page
from fedscaffold_service.report.sites import to_look_at_in_list
from fedscaffold_service.report.timeline import Timeline

_MOST_COMPARED = 10
_KEPT_TIMELINES = 16
_READ_SECONDS = 1.5
_ANSWER_SECONDS = 15.0
# The service rereads its tokens twice a second, so it may learn of a rotation after we do.
_ROTATION_PAUSES = (0.0, 0.5, 1.5)
_REDRAW_SECONDS = 20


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
    drawn: tuple[object, Page] | None = None


class Viewer:
    def __init__(self, connect: Callable[[], Coordinator]) -> None:
        self._connect, self._coordinator = connect, connect()
        self._followed: OrderedDict[str, _Followed] = OrderedDict()
        self._listed: dict[str, tuple[JobStatus, list[str]]] = {}
        self._lock = threading.Lock()

    def page(self, choice: PageChoice) -> Page:
        """Makes that page, or raises the service's error if it cannot be read."""
        for pause in _ROTATION_PAUSES:
            coordinator = self._coordinator
            with suppress(Unauthenticated, _Replaced):
                return self._page_in_time(coordinator, choice)
            time.sleep(pause)
            self._reconnect(coordinator)
        return self._page_in_time(self._coordinator, choice)

    def close(self) -> None:
        self._coordinator.close()

    def _page_in_time(self, coordinator: Coordinator, choice: PageChoice) -> Page:
        """Closing the connection ends every call on it, which frees the server's threads."""
        timer = threading.Timer(_ANSWER_SECONDS, self._reconnect, [coordinator])
        timer.daemon, started = True, time.monotonic()
        timer.start()
        try:
            return self._page(coordinator, choice)
        except WrongState:
            if not connection_of(coordinator).closed.is_set():
                raise
            is_late = time.monotonic() - started > _ANSWER_SECONDS / 3
            raise (ServiceUnavailable if is_late else _Replaced)(
                "the service has not answered"
            ) from None
        finally:
            timer.cancel()

    def _page(self, coordinator: Coordinator, choice: PageChoice) -> Page:
        if choice.job is not None:
            try:
                return self._job_page(coordinator.job(choice.job), choice.focus)
            except (JobNotFound, InvalidRequest) as error:
                return _message("No such job", str(error))
        if len(choice.compared) > _MOST_COMPARED:
            return _message("Too many jobs", f"Compare {_MOST_COMPARED} jobs at the most.")
        if not choice.compared:
            return self._list_page(coordinator)
        followed, gone = {}, []
        for name in choice.compared:
            try:
                job = coordinator.job(name)
                followed[job.name] = self._updated(job, _READ_SECONDS / len(choice.compared))
            except (JobNotFound, InvalidRequest):
                gone.append(name)
        with ExitStack() as locks:
            for each in sorted(followed.values(), key=id):  # one order, so that none deadlocks
                locks.enter_context(each.lock)
            return jobs_compared([each.timeline for each in followed.values()], gone)

    def _list_page(self, coordinator: Coordinator) -> Page:
        """Reads a job's results again only once its status has changed."""
        statuses, listed = statuses_of(coordinator), {}
        deadline = time.monotonic() + _READ_SECONDS
        for status in statuses:
            if (known := self._listed.get(status.name)) and known[0] == status:
                listed[status.name] = known
            elif time.monotonic() < deadline:
                listed[status.name] = status, to_look_at_in_list(coordinator, status)
        self._listed = listed
        return list_page(statuses, {name: sites for name, (_, sites) in listed.items()})

    def _job_page(self, job: Job, focus: Focus) -> Page:
        followed = self._updated(job, _READ_SECONDS)
        with followed.lock:
            key = followed.timeline.changes, focus, time.monotonic() // _REDRAW_SECONDS
            if followed.drawn is None or followed.drawn[0] != key:
                followed.drawn = key, job_page(followed.timeline, focus)
            return followed.drawn[1]

    def _updated(self, job: Job, seconds: float) -> _Followed:
        # A job that was restored, or made again under the same name, is another instance.
        instance = reference_of(job).instance
        found = self._followed.get(instance) or _Followed(Timeline(job))
        with self._lock:
            found = self._followed.setdefault(instance, found)
            self._followed.move_to_end(instance)
            if len(self._followed) > _KEPT_TIMELINES:
                self._followed.popitem(last=False)
        with found.lock:
            found.timeline.job = job  # on the present connection
            found.timeline.update(seconds)
        return found

    def _reconnect(self, old: Coordinator) -> None:
        """Connects again, with the token that its file has now."""
        with self._lock:
            if self._coordinator is old:
                self._coordinator = self._connect()
                old.close()


class _Replaced(ServiceUnavailable):
    """Another request closed the connection that this one was using."""


def _message(heading: str, text: str) -> Page:
    page = Page(heading)
    page.add("message", heading=heading, text=text)
    return page
