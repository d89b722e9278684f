"""Puts a service together, and takes it down in order."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedscaffold._address import Address
from fedscaffold.errors import InvalidRequest, ServiceUnavailable
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.rpc.aggregation import AggregationService
from fedscaffold_service.rpc.coordinator import CoordinatorService
from fedscaffold_service.rpc.dispatch import Dispatch
from fedscaffold_service.settings import Settings
from fedscaffold_service.store.directory import open_state_directory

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


@dataclass(frozen=True)
class RunningService:
    address: Address
    registry: Registry


@asynccontextmanager
async def running_service(
    settings: Settings, *, drain_seconds: float = 0.0, clock: Callable[[], float] = time.time
) -> AsyncIterator[RunningService]:
    """On the way out, transfers that are under way get `drain_seconds` to finish."""
    if not settings.listen.is_loopback and not settings.insecure:
        raise InvalidRequest(f"{settings.listen} is not loopback, so it needs --insecure")
    async with AsyncExitStack() as stack:
        store = await asyncio.to_thread(
            stack.enter_context, open_state_directory(settings.state_dir)
        )
        registry = Registry(
            stack.enter_context(closing(Runtime(store, settings.limits, clock=clock)))
        )
        stack.push_async_callback(registry.close)
        dispatch = Dispatch(settings.limits)
        stack.push_async_callback(dispatch.settled)
        server = grpc.aio.server(
            options=_SERVER_OPTIONS, maximum_concurrent_rpcs=settings.limits.max_streams
        )
        checker = await _add_services(server, dispatch, registry)
        address = _bind(server, settings.listen)
        await registry.all()
        await server.start()
        try:
            yield RunningService(address, registry)
        finally:
            await checker.enter_graceful_shutdown()
            registry.stop_waiting()
            await server.stop(drain_seconds)


async def _add_services(
    server: grpc.aio.Server, dispatch: Dispatch, registry: Registry
) -> health.aio.HealthServicer:
    aggregation = aggregation_pb2.DESCRIPTOR.services_by_name["AggregationService"]
    coordinator = coordinator_pb2.DESCRIPTOR.services_by_name["CoordinatorService"]
    server.add_generic_rpc_handlers(
        [
            dispatch.handlers(aggregation, AggregationService(registry)),
            dispatch.handlers(coordinator, CoordinatorService(registry)),
        ]
    )
    names = [aggregation.full_name, coordinator.full_name]
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    for name in ["", *names]:
        await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return checker


def _bind(server: grpc.aio.Server, listen: Address) -> Address:
    try:
        return Address(listen.host, server.add_insecure_port(str(listen)))
    except RuntimeError:
        raise ServiceUnavailable(
            f"cannot listen on {listen}: the port is taken, or the host is not this machine"
        ) from None
