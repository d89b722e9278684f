"""A channel to the service, with keepalive, retries and typed errors."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from fedscaffold._address import Address
from fedscaffold._status_codes import to_error
from fedscaffold._values import checked_timeout
from fedscaffold.errors import ServiceUnavailable, WrongState
from fedscaffold.v1 import aggregation_pb2_grpc, coordinator_pb2_grpc

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_CHANNEL_OPTIONS = (
    # Pings keep proxies from cutting the connection during long training, and expose a silent cut.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC would otherwise wait up to two minutes before it tries a restarted service.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's own retries would keep a copy of each upload, and `call` does their work.
    ("grpc.enable_retries", 0),
)

_log = logging.getLogger("fedscaffold")
# Not the global generator, whose sequence belongs to the user's training.
_jitter = random.SystemRandom()


class Connection:
    def __init__(self, address: str, retry_timeout: float | None) -> None:
        target = Address.parse(address)
        self.address = str(target)
        self._retry_timeout = checked_timeout(retry_timeout, "retry_timeout")
        self.closed = threading.Event()
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not target.is_loopback))]
        self._channel = grpc.insecure_channel(f"dns:///{target}", options)
        self.aggregation: Any = aggregation_pb2_grpc.AggregationServiceStub(self._channel)  # type: ignore[no-untyped-call]
        self.coordinator: Any = coordinator_pb2_grpc.CoordinatorServiceStub(self._channel)  # type: ignore[no-untyped-call]

    def call(self, attempt: Callable[[], T], *, deadline: float = math.inf) -> T:
        """Runs `attempt` until it succeeds or the service has been away for `retry_timeout`.

        Raises TimeoutError at `deadline`, which is on the monotonic clock.
        """
        away_since, pause = math.inf, _FIRST_PAUSE
        while True:
            started = time.monotonic()
            try:
                return self.call_once(attempt)
            except ServiceUnavailable as error:
                now = time.monotonic()
                if now >= deadline:
                    raise TimeoutError(f"timed out: {error}") from None
                if away_since == math.inf or self._ended_outage(error, now - started):
                    away_since, pause = now, _FIRST_PAUSE
                    if self._retry_timeout:
                        _log.warning("%s; retrying", error)
                if now - away_since >= self._retry_timeout:
                    raise
                self.closed.wait(min(pause * _jitter.uniform(0.5, 1), deadline - now))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def call_once(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except (grpc.RpcError, ValueError) as failure:
            if self.closed.is_set():
                raise WrongState("this connection to the service was closed") from None
            if isinstance(failure, grpc.RpcError):
                raise to_error(failure, self.address) from None
            raise

    def close(self) -> None:
        self.closed.set()
        self._channel.close()

    @staticmethod
    def _ended_outage(error: ServiceUnavailable, seconds: float) -> bool:
        """A call that outlasted gRPC's 20 s to connect had reached the service before it broke."""
        return type(error) is ServiceUnavailable and seconds > 30
