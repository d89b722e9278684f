"""Cancels calls that would otherwise wait in silence.

Pings cannot do that, since a proxy answers them for a frozen service. Nor can a deadline, since a
slow link or a long queue may take any time. So a health check tells those from a freeze.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc

from fedscaffold.errors import ServiceUnavailable

TICK = 0.25
QUIET = 15.0
"""Seconds without a message on any call, after which the service is asked whether it lives."""
PROBE = 15.0
"""Seconds that it has to say so."""
OVERDUE = 300.0
"""Seconds without a message on one call. A balancer may be sending the checks to other replicas."""
GRACE = 3.0
"""Seconds past the caller's deadline for an answer to begin, so that a timeout of 0 gets one."""


class Overdue(ServiceUnavailable):
    """The service lives, but has left this call unanswered."""


@dataclass(eq=False)
class Watched:
    """One call. `deadline` is on the monotonic clock, and lapses when the answer begins."""

    deadline: float
    moved_at: float = field(default_factory=time.monotonic)
    failure: BaseException | None = None
    """Why this end broke the call off."""


class Watchdog:
    """The guard of one channel's calls. Its thread runs only while some call waits."""

    def __init__(self, service: str, is_frozen: Callable[[], bool]) -> None:
        self._service, self._is_frozen = service, is_frozen
        self._lock = threading.Lock()
        self._waiting: dict[Watched, grpc.RpcContext | grpc.Future[bytes]] = {}
        self._heard_at = -math.inf
        self._is_running = self._is_probing = False

    @contextmanager
    def waiting(
        self, watched: Watched, call: "grpc.RpcContext | grpc.Future[bytes]"
    ) -> Iterator[None]:
        """Watches the call while the block waits for its next message."""
        watched.moved_at = time.monotonic()
        try:
            with self._lock:
                self._waiting[watched] = call
                if not self._is_running:
                    _start(self._run)
                    self._is_running = True
            yield
        except BaseException as error:
            call.cancel()
            if watched.failure is None or not isinstance(error, Exception):
                raise
            raise watched.failure from watched.failure.__cause__
        finally:
            with self._lock:
                self._waiting.pop(watched, None)
        watched.deadline = math.inf
        self.moved(watched)

    def moved(self, watched: Watched) -> None:
        watched.moved_at = self._heard_at = time.monotonic()

    def _run(self) -> None:
        while True:
            time.sleep(TICK)
            with self._lock:
                if not self._waiting:
                    self._is_running = False
                    return
                self._check_calls(time.monotonic())

    def _check_calls(self, now: float) -> None:
        for watched in self._waiting:
            if now - max(watched.deadline, watched.moved_at) >= GRACE:
                self._cancel(watched, ServiceUnavailable(f"{self._service} has not answered"))
            elif now - watched.moved_at >= OVERDUE:
                why = f"{self._service} has left a call unanswered for {OVERDUE:g} s"
                self._cancel(watched, Overdue(why))
        if not self._is_probing and self._quiet_for(QUIET, now):
            _start(self._probe)
            self._is_probing = True

    def _probe(self) -> None:
        is_frozen = self._is_frozen()
        with self._lock:
            self._is_probing = False
            if not is_frozen:
                self._heard_at = time.monotonic()
            for watched in self._quiet_for(PROBE, time.monotonic()):
                why = f"{self._service} has stopped answering, even to a health check"
                self._cancel(watched, ServiceUnavailable(why))

    def _quiet_for(self, seconds: float, now: float) -> list[Watched]:
        return [w for w in self._waiting if now - max(w.moved_at, self._heard_at) >= seconds]

    def _cancel(self, watched: Watched, why: ServiceUnavailable) -> None:
        watched.failure = watched.failure or why
        self._waiting[watched].cancel()


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="fedscaffold-watchdog", daemon=True).start()
