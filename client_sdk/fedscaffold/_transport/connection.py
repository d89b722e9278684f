"""Calls to the service, with credentials, retries, failover between replicas and typed errors."""

import logging
import math
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedscaffold._contract.address import parse_replicas
from fedscaffold._contract.checks import checked_timeout
from fedscaffold._contract.credentials import TLS, Token, checked_tls, read_token
from fedscaffold._contract.wire import PROTOCOL
from fedscaffold._transport import watchdog
from fedscaffold._transport.channel import Channel, HungUp
from fedscaffold.errors import (
    InvalidRequest,
    ServiceUnavailable,
    StorageError,
    TLSError,
    WrongState,
)
from fedscaffold.v1.aggregation_pb2 import (
    CheckAccessRequest,
    JobRef,
    OpenLaneRequest,
    OpenLaneResponse,
)
from fedscaffold.v1.aggregation_pb2_grpc import AggregationServiceStub
from fedscaffold.v1.coordinator_pb2_grpc import CoordinatorServiceStub

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# A service that has only ever hung up, for this long, is refusing the client certificate.
_HANG_UP_SECONDS = 5.0
_EXIT_POLL_SECONDS = 0.2

_log = logging.getLogger("fedscaffold")
# Not the global generator, whose sequence belongs to the user's training.
_jitter = random.SystemRandom()


class _Stub:
    """A stub whose methods go to the replica in use when they are called, not looked up."""

    def __init__(self, invoke: Callable[..., Any]) -> None:
        self._invoke = invoke

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._invoke, method)


class Connection:
    """A caller's way to the service, over a `Channel` for each replica."""

    has_credentials = False
    seed: int | None = None
    """In a simulation, the site's seed, for a trainer that would replace it with its own."""

    def __init__(
        self,
        address: str | Sequence[str],
        retry_timeout: float | None,
        *,
        token: Token | None = None,
        tls: TLS | bool | None = None,
    ) -> None:
        replicas, tls = parse_replicas(address), checked_tls(tls)
        self.address = ",".join(map(str, replicas))
        self.retry_timeout = checked_timeout(retry_timeout, "retry_timeout")
        self.has_credentials = token is not None or (tls is not None and tls.key is not None)
        self._metadata = None
        if token is not None:
            if tls is None and (remote := [r for r in replicas if not r.is_loopback]):
                raise InvalidRequest(
                    f"the token would travel to {remote[0]} in the clear; "
                    "give tls=TLS(ca=...) or tls=True, or --tls-ca or --tls to a command"
                )
            self._metadata = (("authorization", f"Bearer {read_token(token)}"),)
        self.closed = threading.Event()
        self._channels = [Channel(replica, tls) for replica in replicas]
        self._in_use = 0
        # The heartbeat's thread may be trying another replica than the site's own thread.
        self._attempt = threading.local()
        self._was_reached = False
        self._is_recent = False
        self.aggregation = cast(AggregationServiceStub, _Stub(partial(self._invoke, "aggregation")))
        self.coordinator = cast(CoordinatorServiceStub, _Stub(partial(self._invoke, "coordinator")))

    def call(self, attempt: Callable[[], T], *, deadline: float = math.inf) -> T:
        """Runs `attempt` until it succeeds or the service has been away for `retry_timeout`.

        Raises TimeoutError at `deadline`, which is on the monotonic clock.
        """
        self.check_protocol(deadline=deadline)
        return self._retry(attempt, deadline)

    def check_protocol(
        self, job: str = "", member: str = "", *, deadline: float = math.inf
    ) -> None:
        """Refuses an older service once, before any request that it might half understand."""
        if self._is_recent:
            return
        request = CheckAccessRequest(job=JobRef(name=job), member=member)
        if self._retry(lambda: self.aggregation.CheckAccess(request), deadline).protocol < PROTOCOL:
            raise WrongState(
                f"the service at {self.address} is older than this SDK; have its operator upgrade "
                "fedscaffold there"
            )
        self._is_recent = True

    def _retry(self, attempt: Callable[[], T], deadline: float) -> T:
        away_since, pause, hung_up_since = math.inf, _FIRST_PAUSE, math.inf
        while True:
            started = time.monotonic()
            try:
                return self.call_once(attempt, deadline=deadline)
            except ServiceUnavailable as error:
                now = time.monotonic()
                refused = isinstance(error, HungUp) and not self._was_reached
                hung_up_since = min(hung_up_since, now) if refused else math.inf
                if now - hung_up_since >= min(_HANG_UP_SECONDS, self.retry_timeout):
                    raise TLSError(str(error)) from None
                if now >= deadline:
                    raise TimeoutError(f"timed out: {error}") from None
                if away_since == math.inf or self._ended_outage(error, now - started):
                    away_since, pause = now, _FIRST_PAUSE
                    if self.retry_timeout:
                        _log.warning("%s; retrying", error)
                if now - away_since >= self.retry_timeout:
                    raise
                self.closed.wait(min(pause * _jitter.uniform(0.5, 1), deadline - now))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def call_once(self, attempt: Callable[[], T], *, deadline: float = math.inf) -> T:
        """Tries each replica once at the most, starting with the one that last answered."""
        count, first = len(self._channels), self._in_use
        failures: list[ServiceUnavailable | TLSError] = []
        for step in range(count):
            index = (first + step) % count
            try:
                result = self._call_replica(self._channels[index], attempt, deadline)
            except (ServiceUnavailable, TLSError) as failure:
                failures.append(failure)
                if self._in_use == index:
                    self._in_use = (index + 1) % count
                if time.monotonic() >= deadline:
                    break
            else:
                self._was_reached = True
                if failures:
                    _log.warning("%s; moved to %s", failures[0], self._channels[index].address)
                return result
        # One replica's bad certificate must not stop a site that another can still serve.
        raise next((f for f in failures if isinstance(f, ServiceUnavailable)), failures[0])

    def ping(self, timeout: float) -> None:
        """Asks gRPC's health service, which needs no token, giving each replica `timeout`."""

        def attempt() -> None:
            channel = self._channel()
            check = health_pb2_grpc.HealthStub(channel.grpc).Check
            reply = check(health_pb2.HealthCheckRequest(), timeout=timeout)
            if reply.status != reply.SERVING:
                raise StorageError(f"the service at {channel.address} cannot reach its database")

        self._retry(attempt, math.inf)

    def connect_lanes(self, count: int) -> None:
        """Within an attempt: has that many connections ready at its replica, and at no other."""
        for channel in self._channels:
            channel.connect_lanes(count if channel is self._channel() else 0)

    @contextmanager
    def lane(self, requests: Iterator[OpenLaneRequest]) -> Iterator[Iterator[OpenLaneResponse]]:
        """Within an attempt: calls OpenLane at its replica, on a connection of its own."""
        with self._channel().lane() as open_lane:
            yield open_lane(requests, metadata=self._metadata)

    def in_background(self, work: Callable[[], None]) -> Callable[[float], bool]:
        """Starts work that makes calls. The result waits that many seconds for it to have ended."""
        thread = threading.Thread(target=work, name="fedscaffold-sum", daemon=True)
        thread.start()
        program = [t for t in (threading.main_thread(), threading.current_thread()) if not t.daemon]
        threading.Thread(target=self._hold_exit, args=(thread, program), daemon=False).start()

        def has_ended(seconds: float) -> bool:
            thread.join(None if seconds == math.inf else max(seconds, 0))
            return not thread.is_alive()

        return has_ended

    def _hold_exit(self, thread: threading.Thread, program: list[threading.Thread]) -> None:
        """Has a program that ends without closing its Client wait as `close` does."""
        while thread.is_alive() and any(each.is_alive() for each in program):
            thread.join(_EXIT_POLL_SECONDS)
        has_crashed = hasattr(sys, "last_value")
        if thread.is_alive() and not (has_crashed or self.closed.is_set()):
            _log.warning("this program stays until the other sites are ready for its masked upload")
            thread.join(None if self.retry_timeout == math.inf else self.retry_timeout)

    def close(self) -> None:
        self.closed.set()
        for channel in self._channels:
            channel.close()

    def _channel(self) -> Channel:
        return getattr(self._attempt, "channel", None) or self._channels[self._in_use]

    def _invoke(self, service: str, method: str, request: object, **options: Any) -> Any:
        call = self._channel().stubs[service][method]
        deadline = getattr(self._attempt, "deadline", math.inf)
        return call(request, deadline=deadline, metadata=self._metadata, **options)

    def _call_replica(self, channel: Channel, attempt: Callable[[], T], deadline: float) -> T:
        self._attempt.channel, self._attempt.deadline = channel, deadline
        try:
            return attempt()
        except (grpc.RpcError, ValueError, ServiceUnavailable) as failure:
            if self.closed.is_set():
                raise WrongState("this connection to the service was closed") from None
            if isinstance(failure, grpc.RpcError):
                raise channel.explain(failure, was_reached=self._was_reached) from None
            raise
        except RuntimeError as error:
            # A signal can land just as gRPC lets go of a lock to wait, and then masks itself.
            if isinstance(error.__context__, KeyboardInterrupt | SystemExit):
                raise error.__context__ from None
            raise
        finally:
            self._attempt.channel, self._attempt.deadline = None, math.inf

    def _ended_outage(self, error: ServiceUnavailable, seconds: float) -> bool:
        """Whether the call reached the service: it outlasted the wait for a silent one."""
        silence = (watchdog.QUIET + watchdog.PROBE) * 4 / 3
        return type(error) is ServiceUnavailable and seconds > silence * len(self._channels)


def connect(
    address: str | Sequence[str], retry_timeout: float | None, **credentials: Any
) -> Connection:
    """A new connection, or the one that the simulator gives in place of an address."""
    if isinstance(address, Connection):
        return address
    return Connection(address, retry_timeout, **credentials)
