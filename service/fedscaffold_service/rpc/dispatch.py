"""The one way in for every RPC: admits it, runs its handler, maps errors to statuses."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from fedscaffold._contract.messages import CODES, ERROR_TRAILER
from fedscaffold.errors import (
    CorruptData,
    PermissionDenied,
    ServiceUnavailable,
    StorageError,
    Unauthenticated,
)
from fedscaffold_service.limits import Limits
from fedscaffold_service.monitoring.metrics import Metrics
from fedscaffold_service.rpc.admission import Admission, Audience
from fedscaffold_service.rpc.call import Call, Context, Stalled, UnknownService

Handler = Callable[[Call[Any]], Awaitable[Message | None]]
"""Returns the reply, or sends a stream of them and returns None."""
_Status = tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]

# Percent-encoding triples each byte, and gRPC refuses trailers past 8 KB.
_MOST_DETAIL_BYTES = 2400
# A public call takes no slot, so that a full service still answers; it may not linger either.
_PUBLIC_SECONDS = 5.0
# Strangers must not be able to fill the log. The metrics count every refusal.
_REFUSAL_PAUSE = 5.0

_log = logging.getLogger("fedscaffold.service")


class Dispatch:
    def __init__(self, limits: Limits, admission: Admission, metrics: Metrics) -> None:
        self._limits, self._admission, self._metrics = limits, admission, metrics
        self._running: set[asyncio.Task[None] | None] = set()
        self._refusal_logged_at = -math.inf

    def handlers(
        self, service: ServiceDescriptor, servicer: object, audience: Audience = "coordinator"
    ) -> grpc.GenericRpcHandler:
        """Routes each RPC to the `Handler` of its name in `servicer`. Others are UNIMPLEMENTED."""
        known = (m for m in service.methods if hasattr(servicer, m.name))
        methods = {m.name: self._method(m, getattr(servicer, m.name), audience) for m in known}
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    async def cancel_handlers(self) -> None:
        """Cancels the handlers and waits for their clean-up, which gRPC's stop() does not."""
        if tasks := [task for task in self._running if task is not None]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _method(
        self, method: MethodDescriptor, handler: Handler, audience: Audience
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        name, request_kind = method.name, GetMessageClass(method.input_type)
        upload = "chunk" in method.input_type.fields_by_name
        timeout = self._limits.stall_timeout
        if audience == "public":
            timeout = min(timeout, _PUBLIC_SECONDS)

        async def answer(call: Call[Message]) -> None:
            if (reply := await handler(call)) is not None:
                await call.send(reply)

        async def outcome(call: Call[Message]) -> _Status:
            try:
                if audience == "public":
                    await call.read_request(upload=upload)
                    await answer(call)
                else:
                    async with self._admission.admitted(call, name, audience, upload=upload):
                        await answer(call)
            except Exception as error:
                if isinstance(error, Unauthenticated | PermissionDenied):
                    self._log_refusal(name, call.context, error)
                return _status(name, error)
            return grpc.StatusCode.OK, "", ()

        async def serve(_: object, context: Context) -> None:
            call = Call[Message](context, request_kind, timeout)
            self._running.add(task := asyncio.current_task())
            code, started = grpc.StatusCode.CANCELLED, time.monotonic()
            try:
                try:
                    code, details, trailers = await outcome(call)
                finally:
                    call.end()
                    seconds = time.monotonic() - started
                    self._metrics.count_call(name, code.name, seconds, call.received, call.sent)
                if code != grpc.StatusCode.OK:
                    stalled = code == grpc.StatusCode.DEADLINE_EXCEEDED and audience != "public"
                    with self._admission.lingering(call.caller.site if stalled else None):
                        await call.abort(code, details, trailers)
            finally:
                self._running.remove(task)

        # On the wire every call is a stream each way. As one, its first message can time out too.
        return grpc.stream_stream_rpc_method_handler(serve)

    def _log_refusal(self, method: str, context: Context, error: Exception) -> None:
        if (now := time.monotonic()) - self._refusal_logged_at >= _REFUSAL_PAUSE:
            self._refusal_logged_at, peer = now, unquote(context.peer())
            extra = {"event": "refused", "method": method, "peer": peer}
            _log.warning("refused %s from %s: %s", method, peer, error, extra=extra)


def _status(method: str, error: Exception) -> _Status:
    trailers: tuple[tuple[str, str], ...] = ()
    if isinstance(error, MemoryError):
        _log.error("%s: out of memory", method)
        error = ServiceUnavailable("the service is out of memory")
    if kind := next((each for each in type(error).__mro__ if each in CODES), None):
        code, details = grpc.StatusCode[CODES[kind]], str(error)
        trailers = ((ERROR_TRAILER, kind.__name__),)
        if isinstance(error, StorageError | CorruptData):
            _log.error("%s: %s", method, error)
    elif isinstance(error, Stalled):
        code, details = grpc.StatusCode.DEADLINE_EXCEEDED, str(error)
    elif isinstance(error, UnknownService):
        code, details = grpc.StatusCode.NOT_FOUND, str(error)
    elif isinstance(error, grpc.aio.BaseError):
        code, details = grpc.StatusCode.CANCELLED, "the stream broke"
    else:
        _log.error("%s failed", method, exc_info=error)
        code, details = grpc.StatusCode.INTERNAL, "the service hit a bug; its log has the details"
    return code, details.encode()[:_MOST_DETAIL_BYTES].decode(errors="ignore"), trailers
