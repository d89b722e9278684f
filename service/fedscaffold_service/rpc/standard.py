"""The handlers of gRPC's own health and reflection services."""

from collections.abc import AsyncIterator, Callable, Collection

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from fedscaffold._contract.checks import quoted
from fedscaffold_service.rpc.call import Call, Context, UnknownService

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Health:
    """gRPC's health service, without the optional Watch, which a stranger could keep open."""

    def __init__(self, services: Collection[str], is_serving: Callable[[], bool]) -> None:
        self._services, self._is_serving = services, is_serving

    async def Check(
        self, call: Call[health_pb2.HealthCheckRequest]
    ) -> health_pb2.HealthCheckResponse:
        if call.request.service not in ("", *self._services):
            raise UnknownService(f"there is no service {quoted(call.request.service)}")
        serving = self._is_serving()
        return health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")


def load_balancer_check(is_serving: Callable[[], bool]) -> grpc.GenericRpcHandler:
    """Answers AWS's load balancer, which reads only the status and wants UNIMPLEMENTED."""

    async def check(_: object, context: Context) -> None:
        await context.abort(
            grpc.StatusCode.UNIMPLEMENTED if is_serving() else grpc.StatusCode.UNAVAILABLE
        )

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "healthcheck": grpc.stream_stream_rpc_method_handler(check)
    }
    return grpc.method_handlers_generic_handler("AWS.ALB", methods)


class Reflection:
    def __init__(self, services: Collection[str]) -> None:
        self._servicer = reflection.aio.ReflectionServicer(services)

    async def ServerReflectionInfo(
        self, call: Call[reflection_pb2.ServerReflectionRequest]
    ) -> None:
        async def requests() -> AsyncIterator[object]:
            yield call.request
            while (request := await call.next_request()) is not None:
                yield request

        async for reply in self._servicer.ServerReflectionInfo(requests(), call.context):
            await call.send(reply)
