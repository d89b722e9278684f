"""Methods like a generated stub's, but watched, and with chunks that bypass protobuf.

Messages are made and parsed here and not inside gRPC, which would report an error in either, such
as a MemoryError, as a failure of the call.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodDescriptorProto
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fedscaffold._contract.wire import chunk_in
from fedscaffold._transport.watchdog import Watchdog, Watched
from fedscaffold.errors import FedScaffoldError, LimitExceeded

_MAX_MESSAGE_BYTES = 4 << 20  # gRPC's default, which the service keeps


class Method:
    """One RPC. A chunk goes out as the bytes of its message, and comes in as a view.

    On the wire every call is a stream each way, so each takes the shape that needs fewest threads.
    """

    def __init__(self, channel: grpc.Channel, method: MethodDescriptor, watchdog: Watchdog) -> None:
        described = MethodDescriptorProto()
        method.CopyToProto(described)
        self._uploads, self._downloads = described.client_streaming, described.server_streaming
        path = f"/{method.containing_service.full_name}/{method.name}"
        self._send_one: Any = channel.unary_stream(path)
        self._send_many: Any = channel.stream_stream(path)
        # A watch mostly ends by being cancelled, and only a thread of gRPC's frees such a call.
        self._is_watch = method.name == "WatchJob"
        self._reply = GetMessageClass(method.output_type)
        self._has_chunks = "chunk" in method.output_type.fields_by_name
        self.watchdog = watchdog

    def __call__(self, request: Any, *, deadline: float = math.inf, **options: Any) -> Any:
        watched = Watched(deadline)
        if self._uploads or self._is_watch:
            requests = request if self._uploads else [request]
            call = self._send_many(self._upload(requests, watched), **options)
        else:
            call = self._send_one(_serialized(request), **options)
        if self._downloads:
            return _Replies(self, call, watched)
        with self.watchdog.waiting(watched, call):
            replies = list(islice(call, 2))
        if len(replies) != 1:
            raise FedScaffoldError(f"the answer is not a {self._reply.__name__}")
        return self.parse(replies[0])

    def parse(self, data: bytes) -> Message | memoryview:
        try:
            return (self._has_chunks and chunk_in(data)) or self._reply.FromString(data)
        except DecodeError:
            raise FedScaffoldError(f"the answer is not a {self._reply.__name__}") from None

    def _upload(self, requests: Iterable[Message | bytes], watched: Watched) -> Iterator[bytes]:
        try:
            for request in requests:
                yield _serialized(request)
                self.watchdog.moved(watched)
        except Exception as error:  # without its closing message, the upload is refused
            watched.failure = error


class _Replies:
    """A call's replies. The time between two calls of `next` is the reader's, and unwatched."""

    def __init__(self, method: Method, call: Any, watched: Watched) -> None:
        self._method, self._call, self._watched = method, call, watched
        self.cancel = call.cancel

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message | memoryview:
        with self._method.watchdog.waiting(self._watched, self._call):
            data = next(self._call, None)
        if data is None:
            raise StopIteration
        return self._method.parse(data)


def _serialized(request: Message | bytes) -> bytes:
    data = request if isinstance(request, bytes) else request.SerializeToString()
    if len(data) > _MAX_MESSAGE_BYTES:
        raise LimitExceeded(
            f"the names, metrics and options of this request take {len(data)} bytes; "
            f"the limit for one message is {_MAX_MESSAGE_BYTES}"
        )
    return data
