"""One call's messages, in and out."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, cast
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message

from fedscaffold._contract.checks import Refusal
from fedscaffold._contract.wire import CHUNK_BYTES, chunk_in
from fedscaffold.errors import InvalidRequest, InvalidUpdate
from fedscaffold.v1.aggregation_pb2 import SubmitUpdateRequest
from fedscaffold_service.security.gate import Caller
from fedscaffold_service.tensors.upload import Data

T = TypeVar("T")
Request = TypeVar("Request", covariant=True)
Context = grpc.aio.ServicerContext[bytes, bytes]


class Stalled(Exception):
    """Raised when the peer has stopped sending or reading."""


class UnknownService(Exception):
    """Raised when a health check names a service that is not here."""


class Call(Generic[Request]):
    """One call. `request` is its one request or, of an upload, the header."""

    request: Request
    caller: Caller
    read_lane: Callable[[int], Awaitable[bytes]] | None = None
    """For an upload that may have lanes: gives the next message of the lane with that number."""
    count_bytes: Callable[[int, int], None] | None = None
    """For a member's call: takes the bytes of tensors and sums that it moved, down and up."""
    received = sent = _sent_in_chunks = 0
    _first_write: asyncio.Future[None] | None = None

    def __init__(self, context: Context, request_kind: type[Message], stall_timeout: float) -> None:
        self.context = context
        self.refusal: Refusal = (
            InvalidUpdate if request_kind is SubmitUpdateRequest else InvalidRequest
        )
        self._request_kind = request_kind
        self._stall_timeout = stall_timeout

    async def read_request(self, *, upload: bool) -> None:
        data = await self._unstalled(self.context.read())
        if not isinstance(data, bytes):
            raise self.refusal("the call ended before its first message")
        message = self._parse(data)
        if upload and message.WhichOneof("part") != "header":
            raise self.refusal("the upload does not start with a header")
        self.request = message.header if upload else message

    async def next_request(self) -> Request | None:
        data = await self._unstalled(self.context.read())
        return cast(Request, self._parse(data)) if isinstance(data, bytes) else None

    async def next_chunk(self) -> Data | None:
        """The next chunk, or None at the closing message. A broken stream can look like its end."""
        data = await self._unstalled(self.context.read())
        if not isinstance(data, bytes):
            raise self.refusal("the upload ended without its closing message")
        if (chunk := self._chunk_in(data)) is None:
            message = self._parse(data)
            part = message.WhichOneof("part")
            if part == "closing":
                self._check_total(message.closing.total_bytes)
                return None
            if part != "lane" or self.read_lane is None:
                raise self.refusal(f"the upload has {part or 'an empty message'} for a chunk")
            chunk = self._chunk_in(await self._unstalled(self.read_lane(message.lane)))
            if chunk is None:
                raise self.refusal(f"lane {message.lane} has a message that is not a chunk")
        if not 0 < len(chunk) <= CHUNK_BYTES:
            raise self.refusal(f"a chunk has {len(chunk)} bytes, not 1 to {CHUNK_BYTES}")
        self.received += len(chunk)
        return chunk

    async def send(self, message: Message | bytes) -> None:
        data = message if isinstance(message, bytes) else message.SerializeToString()
        writing: Awaitable[None] = self.context.write(data)
        if self._first_write is None:
            self._first_write = asyncio.ensure_future(writing)
            self._first_write.add_done_callback(lambda done: done.cancelled() or done.exception())
            writing = asyncio.shield(self._first_write)
        await self._unstalled(writing)
        self.sent += len(data)
        if isinstance(message, bytes):
            self._sent_in_chunks += len(chunk_in(message) or b"")

    async def abort(
        self, code: grpc.StatusCode, details: str, trailers: tuple[tuple[str, str], ...]
    ) -> None:
        """Ends the call with an error, once any first write is over.

        gRPC notes only then that the headers have gone out. Any sooner it would send them again,
        which fails, and the caller would get no status at all.
        """
        if self._first_write is not None:
            await asyncio.wait([self._first_write])
        await self.context.abort(code, details, trailers)

    def end(self) -> None:
        if self.count_bytes and (self._sent_in_chunks or self.received):
            self.count_bytes(self._sent_in_chunks, self.received)

    @property
    def origin(self) -> dict[str, str]:
        """Who calls, for the audit trail."""
        caller = self.caller
        return {"by": caller.role, "proof": caller.proof, "peer": unquote(self.context.peer())}

    def _chunk_in(self, data: bytes) -> Data | None:
        if (chunk := chunk_in(data)) is not None:
            return chunk
        message = self._parse(data)
        return cast(bytes, message.chunk) if message.HasField("chunk") else None

    def _check_total(self, total_bytes: int) -> None:
        if total_bytes != self.received:
            raise self.refusal(
                f"the closing message counts {total_bytes} bytes, but {self.received} came"
            )

    def _parse(self, data: bytes) -> Any:
        try:
            return self._request_kind.FromString(data)
        except DecodeError:
            raise self.refusal(f"a message is not a {self._request_kind.__name__}") from None

    async def _unstalled(self, waiting: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._stall_timeout):
                return await waiting
        except TimeoutError:
            raise Stalled(f"the stream stalled for {self._stall_timeout:g} s") from None
