"""A gRPC channel to one replica, and what its failures mean."""

import os
import re
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedscaffold import errors
from fedscaffold._contract.address import Address
from fedscaffold._contract.checks import printable
from fedscaffold._contract.credentials import TLS, read_certificates, read_key_pair
from fedscaffold._contract.messages import CODES, ERROR_TRAILER
from fedscaffold._transport import watchdog
from fedscaffold._transport.methods import Method
from fedscaffold.errors import FedScaffoldError, ServiceUnavailable, TLSError
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2

_OPTIONS = (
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
    # gRPC's own retries would keep a copy of each upload, and `Connection.call` does their work.
    ("grpc.enable_retries", 0),
    # Settings in DNS records cost a query for each connection, and would override these.
    ("grpc.service_config_disable_resolution", 1),
    # The caller's thread waits for its replies itself. gRPC would start another for each call.
    ("SingleThreadedUnaryStream", 1),
)

# gRPC reports every failure to connect as UNAVAILABLE, so only its text tells them apart.
_NO_CONNECTION = "failed to connect to all addresses"
_UNTRUSTED = re.compile(r"CERTIFICATE_VERIFY_FAILED(?:: ([a-zA-Z -]+))?")
_WRONG_NAME = re.compile("Hostname Verification Check failed|is not in peer certificate")
_NOT_TLS = re.compile("WRONG_VERSION_NUMBER")
_ALERT = re.compile(r"_ALERT_(\w*(?:CERTIFICATE|UNKNOWN_CA)\w*)")
_HUNG_UP = re.compile("Socket closed|Connection reset|Broken pipe|End of TCP stream")
_PROBE_SECONDS = 3.0

_BY_NAME = {kind.__name__: kind for kind in CODES}
_RETRIED = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
}
# What gRPC makes of a proxy that resets a stream, or has an HTTP status that gRPC does not list.
_UNEXPLAINED = {grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN}
_PASSING_FAULT = re.compile(r"RST_STREAM|status: (5\d\d|408)|^Stream removed(?!.*status: \d)")
# What an HTTP 401 or 403 becomes.
_FROM_PROXIES = {
    grpc.StatusCode.UNAUTHENTICATED: errors.Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: errors.PermissionDenied,
}

answered_by_service: WeakSet[BaseException] = WeakSet()
"""The errors whose words are the service's own."""


class HungUp(ServiceUnavailable):
    """A close just after the TLS handshake: a refused client certificate, or a proxy's outage."""


class Channel:
    """The connections to one replica, with the methods that use them."""

    def __init__(self, address: Address, tls: TLS | None) -> None:
        self.address = address
        self._tls = tls
        self._options: list[tuple[str, int | str]] = [
            *_OPTIONS,
            ("grpc.enable_http_proxy", int(not address.is_loopback)),
        ]
        self._credentials = tls and _credentials(tls)
        self.grpc = self._open(tls)
        self._unused_lanes: list[grpc.Channel] = []
        self._lanes_lock = threading.Lock()
        self._watchdog = watchdog.Watchdog(f"the service at {address}", self._is_frozen)
        self.stubs = {
            "aggregation": self._methods(aggregation_pb2.DESCRIPTOR),
            "coordinator": self._methods(coordinator_pb2.DESCRIPTOR),
        }

    def explain(self, failure: grpc.RpcError, *, was_reached: bool) -> FedScaffoldError:
        details, service = failure.details() or "", f"the service at {self.address}"
        if failure.code() == grpc.StatusCode.UNAVAILABLE and _NO_CONNECTION in details:
            if problem := self._handshake_problem(details):
                return TLSError(f"{service} {problem}")
            if _HUNG_UP.search(details) and "andshake" not in details:
                if self._tls is not None:
                    return HungUp(
                        f"{service} hung up after the TLS handshake; {self._certificate_hint()}"
                    )
                if not was_reached and self._speaks_tls():
                    return TLSError(
                        f"{service} uses TLS; give tls=TLS(ca=...), or --tls-ca to a command"
                    )
        return _to_error(failure, str(self.address))

    def connect_lanes(self, count: int) -> None:
        """Has that many connections ready for `lane`, and does not wait for their handshakes."""
        with self._lanes_lock:
            while len(self._unused_lanes) > count:
                self._unused_lanes.pop().close()
            while len(self._unused_lanes) < count:
                self._unused_lanes.append(unused := self._open(self._tls))
                # gRPC connects at a channel's first call, and goes on if that is cancelled.
                HealthStub(unused).Check.future(HealthCheckRequest()).cancel()

    @contextmanager
    def lane(self) -> Iterator[Method]:
        """OpenLane, on a connection that ends with the block."""
        described = aggregation_pb2.DESCRIPTOR.services_by_name["AggregationService"]
        with self._lanes_lock:
            own = self._unused_lanes.pop() if self._unused_lanes else self._open(self._tls)
        with own:
            yield Method(own, described.methods_by_name["OpenLane"], self._watchdog)

    def close(self) -> None:
        self.connect_lanes(0)
        self.grpc.close()

    def _methods(self, file: FileDescriptor) -> dict[str, Method]:
        (service,) = file.services_by_name.values()
        return {each.name: Method(self.grpc, each, self._watchdog) for each in service.methods}

    def _is_frozen(self) -> bool:
        """Whether the replica answers no health check.

        On a slow link the check may queue behind a transfer, so a new connection is tried too.
        """
        with suppress(ValueError):  # it was closed
            if _is_silent(self.grpc, watchdog.PROBE / 3):
                with self._open(self._tls) as fresh:
                    return _is_silent(fresh, watchdog.PROBE * 2 / 3)
        return False

    def _open(self, tls: TLS | None) -> grpc.Channel:
        target = f"dns:///{self.address}"
        if tls is None:
            return grpc.insecure_channel(target, self._options)
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        credentials = (tls is self._tls and self._credentials) or _credentials(tls)
        return grpc.secure_channel(target, credentials, [*self._options, *name])

    def _handshake_problem(self, details: str) -> str | None:
        if self._tls is None:
            return None
        if untrusted := _UNTRUSTED.search(details):
            roots = "the system's roots" if self._tls.ca is None else "the given CA"
            return f"has a certificate that fails against {roots}: {untrusted[1] or 'not trusted'}"
        if _WRONG_NAME.search(details):
            return (
                f"has a certificate that is not for {self._tls.server_name or self.address.host}; "
                "use a name in it, or have the operator add this one with `fedscaffold init --host`"
            )
        if _NOT_TLS.search(details):
            return "does not use TLS"
        if alert := _ALERT.search(details):
            return f"ended the TLS handshake with {alert[1]}; {self._certificate_hint()}"
        return None

    def _certificate_hint(self) -> str:
        if self._tls is None or self._tls.certificate is None:
            return "it probably requires a client certificate, and none was given"
        return "it probably refuses this client certificate, as expired or from another CA"

    def _speaks_tls(self) -> bool:
        """Asks in TLS, since a TLS server hangs up on plain text just as a stopping one does."""
        with self._open(TLS()) as channel:
            try:
                HealthStub(channel).Check(HealthCheckRequest(), timeout=_PROBE_SECONDS)
            except grpc.RpcError as failure:
                details = failure.details() or ""
                return bool(_UNTRUSTED.search(details) or _WRONG_NAME.search(details))
        return True


def _is_silent(channel: grpc.Channel, seconds: float) -> bool:
    try:
        HealthStub(channel).Check(HealthCheckRequest(), timeout=seconds)
    except grpc.RpcError as failure:
        return failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    return False


def _to_error(failure: grpc.RpcError, address: str) -> errors.FedScaffoldError:
    """The typed error for a failed call. A `ServiceUnavailable` is worth retrying."""
    code, details = failure.code(), printable(failure.details() or "")
    trailers = dict(failure.trailing_metadata() or ())  # type: ignore[arg-type,var-annotated]
    if kind := _BY_NAME.get(trailers.get(ERROR_TRAILER, "")):
        answered_by_service.add(refusal := kind(details))
        return refusal
    if code in _RETRIED or (code in _UNEXPLAINED and _PASSING_FAULT.search(details)):
        return errors.ServiceUnavailable(f"cannot reach the service at {address}: {details}")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.LimitExceeded(details)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return errors.FedScaffoldError(
            f"the server at {address} is not a fedscaffold service, or is older than this SDK"
        )
    kind = _FROM_PROXIES.get(code, errors.FedScaffoldError)
    return kind(f"the service at {address} answered {code.name}: {details}")


def _credentials(tls: TLS) -> grpc.ChannelCredentials:
    roots = _system_roots() if tls.ca is None else read_certificates(tls.ca, "the CA certificate")
    if tls.certificate is None or tls.key is None:
        return grpc.ssl_channel_credentials(roots)
    chain, key = read_key_pair(tls.certificate, tls.key, "client")
    return grpc.ssl_channel_credentials(roots, key, chain)


def _system_roots() -> bytes | None:
    """The system's root certificates. gRPC's own list lacks a hospital's private authorities."""
    context, paths = ssl.create_default_context(), ssl.get_default_verify_paths()
    # OpenSSL would read a directory's certificates only in a handshake of its own, by these names.
    for directory in os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(
        os.pathsep
    ):
        for file in Path(directory).glob("[0-9a-f]" * 8 + ".[0-9]*") if directory else ():
            with suppress(OSError):
                context.load_verify_locations(file)
    roots = context.get_ca_certs(binary_form=True)
    return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode() or None
