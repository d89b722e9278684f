"""Reads a job's results a stretch at a time, for a program that follows a long job."""

import math
import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, TypeVar

from fedscaffold._contract.records import JobStatus, ModelEvaluation, RoundSummary
from fedscaffold._coordinator.coordinator import Coordinator, connection_of
from fedscaffold._coordinator.job import (
    Job,
    job_status,
    model_evaluations,
    reference_of,
    round_summaries,
)
from fedscaffold._transport.streams import cancel
from fedscaffold.v1 import coordinator_pb2 as pb

Record = TypeVar("Record")


def statuses_of(coordinator: Coordinator) -> list[JobStatus]:
    """Every job's status in one call, without its members."""
    connection = connection_of(coordinator)
    listed = connection.call(lambda: list(connection.coordinator.ListJobs(pb.ListJobsRequest())))
    return [job_status(reply.status, ()) for reply in listed]


class Entry(NamedTuple):
    """An attempt in the history, with the counted participants that were left out of it."""

    sequence: int
    summary: RoundSummary
    omitted: int
    omitted_bytes: int


def history_after(
    job: Job, sequence: int, seconds: float, **detail: int
) -> tuple[list[Entry], bool]:
    """The attempts that arrive in about `seconds`, and whether that was all."""
    connection = connection_of(job)
    request = pb.ReadHistoryRequest(job=reference_of(job), after_sequence=sequence, **detail)

    def entries(stream: Iterable[pb.ReadHistoryResponse]) -> Iterator[Entry]:
        for _, (*parts, last) in groupby((r.round for r in stream), lambda part: part.sequence):
            for number, summary in round_summaries([*parts, last]):
                yield Entry(number, summary, last.omitted, last.omitted_bytes)

    def attempt() -> tuple[list[Entry], bool]:
        stream = connection.coordinator.ReadHistory(request)
        return _read(entries(stream), stream, seconds)

    return connection.call(attempt)


def evaluated_models(job: Job, serial: int | None) -> tuple[int, list[int]]:
    """A new serial, and the models with results, or with new ones since an earlier serial."""
    connection = connection_of(job)
    request = pb.ListEvaluationsRequest(job=reference_of(job), after_serial=serial)
    reply = connection.call(lambda: connection.coordinator.ListEvaluations(request))
    return reply.serial, list(reply.models)


def evaluations_from(
    job: Job, model: int = 0, seconds: float = math.inf, only: Iterable[int] = ()
) -> tuple[list[ModelEvaluation], bool]:
    """The evaluations that arrive in about `seconds`, and whether that was all."""
    connection = connection_of(job)
    request = pb.ReadEvaluationsRequest(job=reference_of(job), from_model=model, models=only)

    def attempt() -> tuple[list[ModelEvaluation], bool]:
        stream = connection.coordinator.ReadEvaluations(request)
        groups = groupby(stream, lambda part: part.model)
        records = (each for _, parts in groups for each in model_evaluations(parts))
        return _read(records, stream, seconds)

    return connection.call(attempt)


def _read(
    records: Iterable[Record], stream: Iterator[object], seconds: float
) -> tuple[list[Record], bool]:
    """The time counts from the first record, so that each call gets further."""
    page: list[Record] = []
    try:
        for record in records:
            if not page:
                deadline = time.monotonic() + seconds
            elif time.monotonic() >= deadline:
                return page, False
            page.append(record)
        return page, True
    finally:
        cancel(stream)
