"""Puts a service together, and takes it down in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

import grpc

from fedscaffold._contract.address import Address
from fedscaffold.errors import InvalidRequest, ServiceUnavailable
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold_service.backends import open_reducer, open_store
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.tasks import in_background
from fedscaffold_service.machine import started_threads
from fedscaffold_service.monitoring.audit import AuditTrail
from fedscaffold_service.monitoring.metrics import Metrics
from fedscaffold_service.rpc import standard
from fedscaffold_service.rpc.admission import Admission
from fedscaffold_service.rpc.aggregation import AggregationService
from fedscaffold_service.rpc.coordinator import CoordinatorService
from fedscaffold_service.rpc.dispatch import Dispatch
from fedscaffold_service.rpc.rotation import Credentials
from fedscaffold_service.security.gate import Gate
from fedscaffold_service.security.own_user import own_user
from fedscaffold_service.security.server_tls import ServerTLS
from fedscaffold_service.settings import Settings

AUDIT_FILE = "audit.jsonl"

_SERVER_OPTIONS = (
    # Otherwise a second server would share the port without an error.
    ("grpc.so_reuseport", 0),
    # Sites ping during long training, and the service pings to learn of those that have vanished.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    # A fixed window: one that grows lets each waiting upload park megabytes in this process.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 << 10),
    # gRPC would otherwise cancel calls at random once a thousand arrive together.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)

_log = logging.getLogger("fedscaffold.service")


@dataclass(frozen=True)
class RunningService:
    address: Address
    registry: Registry
    metrics_address: Address | None


@asynccontextmanager
async def running_service(
    settings: Settings, *, drain_seconds: float = 0.0, clock: Callable[[], float] | None = None
) -> AsyncIterator[RunningService]:
    """Runs a service. On the way out, transfers under way get `drain_seconds` to finish."""
    check_exposure(settings)
    credentials, limits = Credentials(settings.protection), settings.limits
    async with AsyncExitStack() as stack:
        store = await asyncio.to_thread(
            stack.enter_context, open_store(settings.state_dir, settings.database, settings.blobs)
        )
        default_audit_log = None if settings.database else settings.state_dir / AUDIT_FILE
        # One for the audit trail, and one that rereads the credentials.
        file_threads = stack.enter_context(started_threads(2, "fedscaffold-files"))
        audit = AuditTrail(settings.audit_log or default_audit_log, file_threads)
        reducer = stack.enter_context(open_reducer(store, settings.dask))
        runtime = Runtime(store, reducer, limits, clock or store.now, settings.capacity)
        if clock is None:  # a given clock may leap, and that is no pause
            runtime.pause_detector.start(store.now)
            await stack.enter_async_context(in_background(runtime.pause_detector.keep_ticking()))
        registry = Registry(stack.enter_context(closing(runtime)))
        stack.push_async_callback(registry.close)
        mutual_tls = settings.protection.client_ca is not None
        gate = Gate(registry, credentials.admin, credentials.viewer)
        admission = Admission(gate, limits, mutual_tls=mutual_tls)
        if settings.database:
            await stack.enter_async_context(in_background(admission.review_transfers()))
        metrics = Metrics(registry)
        metrics.gauge("open_calls", "Calls that hold a slot.", lambda: admission.open_calls)
        if tls := credentials.tls:
            name, text = "certificate_expiry_timestamp_seconds", "When the certificate ends."
            metrics.gauge(name, text, lambda: tls.expires.timestamp())
        following = credentials.follow(admission, audit, file_threads)
        await stack.enter_async_context(in_background(following))
        metrics_address = None
        if settings.metrics_listen is not None:
            metrics_address = stack.enter_context(metrics.served_at(settings.metrics_listen))
        most = settings.capacity.connections
        cap = [("grpc.max_allowed_incoming_connections", most)] if most else []
        server = grpc.aio.server(options=[*_SERVER_OPTIONS, *cap])
        address = _bind(server, settings.listen, credentials.tls)
        if settings.is_personal:
            admission.admit_only(stack.enter_context(own_user()), address)
        dispatch = Dispatch(limits, admission, metrics)
        stack.push_async_callback(dispatch.cancel_handlers)
        _add_services(
            server,
            dispatch,
            AggregationService(registry, audit, metrics),
            CoordinatorService(registry, audit, admission),
            store.is_reachable,
        )
        await registry.all()
        await server.start()
        try:
            yield RunningService(address, registry, metrics_address)
        finally:
            registry.stop_waiting()
            await server.stop(drain_seconds)


def check_exposure(settings: Settings) -> None:
    listen, metrics = settings.listen, settings.metrics_listen
    if lacking := settings.protection.exposure_at(listen):
        if not settings.insecure:
            raise InvalidRequest(
                f"{listen} is not loopback, so it needs {lacking}: run `fedscaffold init` and "
                "give --credentials DIR, or give --insecure"
            )
        _log.warning("other machines can reach %s without %s", listen, lacking)
    elif settings.insecure and settings.protection.admin_token is None:
        _log.warning("every user of this machine can control the service at %s", listen)
    if metrics is not None and not metrics.is_loopback:
        _log.warning("anyone who can reach %s can read the metrics, with the jobs' names", metrics)


def _add_services(
    server: grpc.aio.Server,
    dispatch: Dispatch,
    for_sites: AggregationService,
    for_coordinator: CoordinatorService,
    is_serving: Callable[[], bool],
) -> None:
    aggregation = aggregation_pb2.DESCRIPTOR.services_by_name["AggregationService"]
    coordinator = coordinator_pb2.DESCRIPTOR.services_by_name["CoordinatorService"]
    names = [s.full_name for s in (aggregation, coordinator, standard.HEALTH, standard.REFLECTION)]
    server.add_generic_rpc_handlers(
        [
            dispatch.handlers(aggregation, for_sites, "named member"),
            dispatch.handlers(coordinator, for_coordinator),
            dispatch.handlers(standard.HEALTH, standard.Health(names, is_serving), "public"),
            dispatch.handlers(standard.REFLECTION, standard.Reflection(names), "any caller"),
            standard.load_balancer_check(is_serving),
        ]
    )


def _bind(server: grpc.aio.Server, listen: Address, tls: ServerTLS | None) -> Address:
    try:
        if tls is None:
            return Address(listen.host, server.add_insecure_port(str(listen)))
        return Address(listen.host, server.add_secure_port(str(listen), tls.credentials()))
    except RuntimeError:
        raise ServiceUnavailable(
            f"cannot listen on {listen}: the port is taken, or the host is not this machine"
        ) from None
