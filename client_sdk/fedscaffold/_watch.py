"""Follows a job's rounds across broken connections."""

from collections.abc import Iterator
from typing import Any, Self

import grpc

from fedscaffold._connection import Connection
from fedscaffold._records import RoundSummary
from fedscaffold._replies import round_summaries
from fedscaffold.errors import JobFailed
from fedscaffold.v1 import coordinator_pb2 as pb
from fedscaffold.v1.aggregation_pb2 import JobRef


class Watch:
    def __init__(self, connection: Connection, job: JobRef) -> None:
        self._connection = connection
        self._request = pb.WatchJobRequest(job=job)
        self._stream: Any = None
        self._attempts: Iterator[tuple[int, RoundSummary]] = iter(())

    def next_attempt(self) -> RoundSummary | None:
        """Waits for the next closed or discarded attempt; None once the job has finished."""
        return self._connection.call(self._read)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._stream is not None:
            self._stream.cancel()

    def _read(self) -> RoundSummary | None:
        if self._stream is None:
            self._stream = self._connection.coordinator.WatchJob(self._request)
            self._attempts = round_summaries(self._parts())
        try:
            for sequence, summary in self._attempts:
                self._request.after_sequence = sequence
                return summary
        except grpc.RpcError:
            self._stream = None
            raise
        return None

    def _parts(self) -> Iterator[pb.RoundSummary]:
        for event in self._stream:
            if event.HasField("round"):
                yield event.round
            elif event.status.state == "failed":
                raise JobFailed(event.status.detail)
