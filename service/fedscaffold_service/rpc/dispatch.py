"""The one way in for every RPC: reads its request, runs its handler, maps errors to statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import MethodDescriptorProto
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from fedscaffold._status_codes import CODES, ERROR_TRAILER
from fedscaffold.errors import CorruptData, FedScaffoldError, InvalidUpdate, StorageError
from fedscaffold_service.limits import Limits
from fedscaffold_service.rpc.call import Call, Context, Stalled

Handler = Callable[[Call], Awaitable[Message | None]]
"""Returns the reply, or sends a stream of them and returns None."""

# Percent-encoding triples each byte, and gRPC refuses trailers past 8 KB.
_MOST_DETAIL_BYTES = 2400

_log = logging.getLogger("fedscaffold.service")


class Dispatch:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._running: set[asyncio.Task[None] | None] = set()

    def handlers(self, service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
        """`servicer` has a `Handler` named after each RPC."""
        known = (m for m in service.methods if hasattr(servicer, m.name))
        methods = {m.name: self._method(m, getattr(servicer, m.name)) for m in known}
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    async def settled(self) -> None:
        """gRPC's stop() returns before the handlers have cleaned up."""
        if tasks := [task for task in self._running if task is not None]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _method(
        self, method: MethodDescriptor, handler: Handler
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        described = MethodDescriptorProto()
        method.CopyToProto(described)
        request_kind = GetMessageClass(method.input_type)

        async def serve(_: object, context: Context) -> None:
            call = Call(context, request_kind, self._limits.stall_timeout)
            if method.name == "SubmitUpdate":
                call.refusal = InvalidUpdate
            self._running.add(task := asyncio.current_task())
            try:
                await call.read_request(upload=described.client_streaming)
                if (reply := await handler(call)) is not None:
                    await call.send(reply)
            except Exception as error:
                await _abort(context, method.name, error)
            finally:
                self._running.remove(task)

        # On the wire every call is a stream each way. As one, its first message can time out too.
        return grpc.stream_stream_rpc_method_handler(serve)


async def _abort(context: Context, method: str, error: Exception) -> NoReturn:
    trailers: tuple[tuple[str, str], ...] = ()
    if isinstance(error, FedScaffoldError) and type(error) in CODES:
        code, details = CODES[type(error)], str(error)
        trailers = ((ERROR_TRAILER, type(error).__name__),)
        if isinstance(error, StorageError | CorruptData):
            _log.error("%s: %s", method, error)
    elif isinstance(error, Stalled):
        code, details = grpc.StatusCode.DEADLINE_EXCEEDED, str(error)
    elif isinstance(error, grpc.aio.BaseError):
        code, details = grpc.StatusCode.CANCELLED, "the stream broke"
    else:
        _log.error("%s failed", method, exc_info=error)
        code, details = grpc.StatusCode.INTERNAL, "the service hit a bug; its log has the details"
    details = details.encode()[:_MOST_DETAIL_BYTES].decode(errors="ignore")
    await context.abort(code, details, trailers)
