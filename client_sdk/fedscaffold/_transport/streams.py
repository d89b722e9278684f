"""The shapes of streaming calls that sites and coordinators share."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, Protocol, TypeVar, cast

import grpc
from google.protobuf.message import Message

from fedscaffold._contract.checks import checked_timeout, quoted, whole_number
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.records import ModelChoice, Totals
from fedscaffold._contract.sums import as_specs, shapes_from_proto
from fedscaffold._contract.wire import ChunkReader, chunk_message, to_chunks
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.watchdog import Overdue
from fedscaffold.errors import FedScaffoldError, InvalidRequest
from fedscaffold.v1 import aggregation_pb2, tensor_pb2

T = TypeVar("T")
Request = TypeVar("Request", bound=Message)
Header = TypeVar("Header", covariant=True)

_POLL_SECONDS = 30.0


class _Response(Protocol[Header]):
    @property
    def header(self) -> Header: ...
    @property
    def chunk(self) -> bytes: ...
    def HasField(self, field_name: Literal["header"]) -> bool: ...


def upload(
    request: Callable[..., Request], header: Message, arrays: Iterable[Array]
) -> Iterator[Request]:
    yield request(header=header)
    nbytes = 0
    for pieces in to_chunks(arrays):
        nbytes += sum(map(len, pieces))
        yield cast(Request, chunk_message(pieces))  # the channel passes bytes through
    yield request(closing=tensor_pb2.Closing(total_bytes=nbytes))


@contextmanager
def download(responses: Iterator[_Response[Header]]) -> Iterator[tuple[Header, ChunkReader]]:
    """Gives the header and a reader of the chunks; a clean exit means that all of it came."""
    try:
        first = next(responses, None)
        if first is None or isinstance(first, memoryview) or not first.HasField("header"):
            raise FedScaffoldError("the download does not start with a header")
        reader = ChunkReader(r if isinstance(r, memoryview) else r.chunk for r in responses)
        yield first.header, reader
        reader.finish()
    finally:
        cancel(responses)


def retrying_overdue(attempt: Callable[[], T]) -> Callable[[], T]:
    """`attempt`, made again whenever it is overdue.

    This is for a call that may rightly be silent for hours. The next may reach a sound replica.
    """

    def repeated() -> T:
        while True:
            with suppress(Overdue):
                return attempt()

    return repeated


def poll_seconds(deadline: float) -> float:
    """How long one long poll may ask the service to wait."""
    return min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)


def cancel(stream: Iterator[object]) -> None:
    cast(grpc.Call, stream).cancel()


def model_fields(model: ModelChoice) -> dict[str, Any]:
    """The field of a request that chooses this model."""
    if not isinstance(model, str):
        return {} if model is None else {"model": whole_number(model, "model", 0)}
    if model not in ("best", "average"):
        raise InvalidRequest(
            f"model must be a number, 'best', 'average' or None, not {quoted(model)}"
        )
    return {model: True}


def fetch_model(
    connection: Connection, job: aggregation_pb2.JobRef, member: str, model: ModelChoice
) -> Tensors:
    request = aggregation_pb2.FetchModelRequest(job=job, member=member, **model_fields(model))

    def attempt() -> Tensors:
        with download(connection.aggregation.FetchModel(request)) as (header, reader):
            manifest = Manifest.from_proto(header.manifest)
            return manifest.with_aliases(reader.read(manifest.tensors))

    return connection.call(attempt)


def fetch_totals(
    connection: Connection,
    job: aggregation_pb2.JobRef,
    member: str,
    timeout: float | None,
    *,
    model: int | None = None,
    average: bool = False,
) -> Totals:
    deadline = time.monotonic() + checked_timeout(timeout)
    request = aggregation_pb2.FetchTotalsRequest(
        job=job, member=member, model=model, average=average
    )

    def attempt() -> Totals | str:
        request.wait_seconds = poll_seconds(deadline)
        with download(connection.aggregation.FetchTotals(request)) as (header, reader):
            sums = reader.read(as_specs(shapes_from_proto(header.sums)))
            members = tuple(header.members)
            return header.waiting or Totals(sums=sums, members=members, examples=header.examples)

    while isinstance(answer := connection.call(attempt, deadline=deadline), str):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"job {job.name!r} has no totals yet: it is {answer}")
    return answer
