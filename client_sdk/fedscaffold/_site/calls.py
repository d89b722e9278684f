"""The calls of AggregationService, for any member of one job. It starts no thread."""

import logging
import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedscaffold._contract.arrays import as_arrays
from fedscaffold._contract.checks import (
    MAX_REASON_LENGTH,
    finite_metrics,
    optional_examples,
    printable,
    quoted,
    real_number,
    whole_number,
)
from fedscaffold._contract.compression import Compression
from fedscaffold._contract.manifest import Manifest, Tensors, TensorSpec
from fedscaffold._contract.records import Evaluation, ModelChoice, Receipt
from fedscaffold._contract.sums import (
    MOST_EVALUATION_VALUES,
    checked_shapes,
    checked_sums,
    shapes_of,
    shapes_to_proto,
)
from fedscaffold._contract.wire import RECEIPT_CODES, ChunkReader, sha256_of
from fedscaffold._site.aggregation import aggregation_of
from fedscaffold._site.aggregation.held_model import WrongResult
from fedscaffold._site.aggregation.interface import Enrollment
from fedscaffold._site.update import Update
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.lanes import Link
from fedscaffold._transport.streams import download, model_fields, poll_seconds
from fedscaffold.errors import CorruptData, FedScaffoldError, InvalidRequest
from fedscaffold.v1 import aggregation_pb2 as pb

_TASKS = frozenset(pb.Task.values())

_log = logging.getLogger("fedscaffold")


@dataclass(frozen=True)
class FetchedWork:
    """What FetchRound gave."""

    header: pb.RoundHeader
    weights: Tensors = field(default_factory=dict)
    correction: Tensors = field(default_factory=dict)
    start: object = None
    """What the aggregation needs back, to make the upload."""


class SiteCalls:
    """The calls that members make to one job, with the tensors that they keep between rounds."""

    def __init__(
        self,
        connection: Connection,
        job: pb.JobRef,
        manifest: Manifest,
        *,
        compression: Compression | None = None,
        enrollment: Enrollment | None = None,
    ) -> None:
        self.compression = compression
        self.connection = connection
        self.job = job
        self.manifest = manifest
        self._stub = connection.aggregation
        self._link = Link(connection, sum(spec.nbytes for spec in manifest.uploaded))
        self._frozen: Tensors = {}
        self.aggregation = aggregation_of(connection, self._link, manifest, enrollment)

    @property
    def lacking_frozen(self) -> list[TensorSpec]:
        return [spec for spec in self.manifest.frozen if spec.name not in self._frozen]

    def hold_frozen(self, tensors: Mapping[str, Any], *, copy: bool = False) -> None:
        """Keeps those of `tensors` that equal the job's frozen ones, to spare their download."""
        arrays = as_arrays(tensors, "frozen", InvalidRequest)
        for spec in self.lacking_frozen:
            array = arrays.get(spec.name)
            if array is None or (array.shape, array.dtype) != (spec.shape, spec.dtype):
                continue
            if sha256_of(array) == spec.digest:
                self._frozen[spec.name] = array.copy() if copy else array.view()
                self._frozen[spec.name].flags.writeable = False

    def fetch_model(self, member: str, model: ModelChoice) -> Tensors:
        """Downloads all but the frozen tensors that the site holds. Those are read-only."""
        held = self._held_digests()
        request = pb.FetchModelRequest(
            job=self.job, member=member, held_digests=held, **model_fields(model)
        )

        def attempt() -> Tensors:
            with download(self._stub.FetchModel(request)) as (_, reader):
                return self._read_weights(reader, held, {})

        return self.connection.call(attempt)

    def fetch(
        self,
        member: str,
        *,
        evaluates: bool = False,
        evaluates_average: bool = False,
        header_only: bool = False,
        waits: bool = True,
        deadline: float = math.inf,
        free_last_round: Callable[[], None] | None = None,
    ) -> FetchedWork:
        """One long poll, which waits no later than `deadline` for work to start.

        `free_last_round` is called before a round's tensors are read.
        """
        held_digests = self._held_digests()

        def attempt() -> FetchedWork:
            self._link.measure(self.job, member)
            request = pb.FetchRoundRequest(
                job=self.job,
                member=member,
                wait_seconds=poll_seconds(deadline) if waits else 0,
                evaluates=evaluates,
                evaluates_average=evaluates_average,
                held_digests=held_digests,
                header_only=header_only,
                wanted_lanes=self._link.wanted_lanes,
            )
            self.aggregation.describe(request)
            with download(self._stub.FetchRound(request)) as (header, reader):
                if header.task not in _TASKS:
                    raise _newer("task")
                self._link.prepare(header.lanes)
                if header_only or header.task not in (pb.TASK_TRAIN, pb.TASK_EVALUATE):
                    return FetchedWork(header)
                if free_last_round and header.task == pb.TASK_TRAIN:
                    free_last_round()
                read_weights = partial(self._read_weights, reader, held_digests)
                parts = self.aggregation.read_download(
                    header, reader, read_weights, self.compression
                )
                return FetchedWork(header, *parts)

        with self.aggregation.raising_failures():
            try:
                return self.connection.call(attempt, deadline=deadline)
            except WrongResult as error:
                _log.warning("%s, so it downloads them whole", error)
                return self.connection.call(attempt, deadline=deadline)

    def total_rounds(self, member: str) -> int | None:
        """The job's `rounds`, without waiting for one."""
        header = self.fetch(member, evaluates=True, header_only=True, waits=False).header
        return header.total_rounds if header.HasField("total_rounds") else None

    def submit(self, round_header: pb.RoundHeader, update: Update, start: object = None) -> Receipt:
        header, arrays = update.encode(self.manifest, self._frozen, round_header.corrected)
        header.job.CopyFrom(self.job)
        header.member = round_header.ticket.member
        header.ticket.CopyFrom(round_header.ticket)
        return _receipt(self.aggregation.send_update(header, arrays, start, round_header.lanes))

    def submit_sums(self, member: str, sums: Tensors, examples: int, rows_digest: str) -> Receipt:
        specs = shapes_to_proto(shapes_of(sums))
        header = pb.SumsHeader(
            job=self.job, member=member, sums=specs, examples=examples, rows_digest=rows_digest
        )
        return _receipt(self.aggregation.send_sums(header, sums))

    def submit_evaluation(
        self, member: str, model: int, result: Evaluation, *, average: bool = False
    ) -> Receipt:
        sums = checked_sums(result.sums)
        checked_shapes(shapes_of(sums), MOST_EVALUATION_VALUES)
        request = pb.SubmitEvaluationRequest(
            job=self.job,
            member=member,
            model=whole_number(model, "model", 0),
            loss=real_number(result.loss, "the evaluation's loss"),
            examples=optional_examples(result.examples, 1) or 0,
            metrics=finite_metrics(result.metrics),
            average=average,
        )
        return _receipt(self.aggregation.send_evaluation(request, sums))

    def report_failure(self, ticket: pb.Ticket, reason: str, *, deadline: float = math.inf) -> None:
        request = pb.ReportFailureRequest(
            job=self.job,
            member=ticket.member,
            ticket=ticket,
            reason=printable(reason[:MAX_REASON_LENGTH]),
        )
        self._link.prepare(0)
        self.connection.call(lambda: self._stub.ReportFailure(request), deadline=deadline)

    def report_refusal(self, member: str, rule: str, why: str, *, stops: bool) -> None:
        request = pb.ReportFailureRequest(
            job=self.job, member=member, rule=rule, reason=why[:MAX_REASON_LENGTH], stops=stops
        )
        self.connection.call(lambda: self._stub.ReportFailure(request))

    def report_stop(self, member: str, failure: str, *, deadline: float = math.inf) -> None:
        request = pb.ReportFailureRequest(job=self.job, member=member, failure=failure)
        self.connection.call(lambda: self._stub.ReportFailure(request), deadline=deadline)

    def report_columns(self, member: str, findings: Mapping[str, str], summary_json: str) -> None:
        request = pb.ReportColumnsRequest(
            job=self.job, member=member, findings=findings, summary_json=summary_json
        )
        self.connection.call(lambda: self._stub.ReportColumns(request))

    def heartbeat(self, member: str) -> float:
        """Makes one attempt at a heartbeat, and returns the seconds until the next."""
        request = pb.HeartbeatRequest(job=self.job, member=member)
        return self.connection.call_once(lambda: self._link.heartbeat(request)).heartbeat_seconds

    def leave(self, member: str) -> None:
        self._link.prepare(0)
        request = pb.LeaveRequest(job=self.job, member=member, request_id=uuid.uuid4().hex)
        self.connection.call(lambda: self._stub.Leave(request))

    def close(self) -> None:
        try:
            self.aggregation.close()
        finally:
            self.connection.close()

    def _held_digests(self) -> set[bytes]:
        """Tensors with the same bytes share a digest, so it is held only when all of them are."""
        return {s.digest for s in self.manifest.frozen} - {s.digest for s in self.lacking_frozen}

    def _read_weights(
        self, reader: ChunkReader, held_digests: set[bytes], kept: Tensors
    ) -> Tensors:
        """The whole model. What the site has `kept` is copied, since it trains in place."""
        tensors = self.manifest.tensors
        specs = [s for s in tensors if s.name not in kept and s.digest not in held_digests]
        received = {name: array.copy() for name, array in kept.items()} | reader.read(specs)
        for spec in self.manifest.frozen:
            if spec.name in received:
                if sha256_of(received[spec.name]) != spec.digest:  # masks rely on the digest
                    raise CorruptData(
                        f"frozen tensor {quoted(spec.name)} does not match its digest"
                    )
                received[spec.name].flags.writeable = False
                self._frozen[spec.name] = received[spec.name]
        received |= self._frozen
        return self.manifest.with_aliases({s.name: received[s.name] for s in tensors})


def _receipt(code: int) -> Receipt:
    for status, known in RECEIPT_CODES.items():
        if code == known:
            return Receipt(status=status)
    raise _newer("receipt")


def _newer(what: str) -> FedScaffoldError:
    return FedScaffoldError(f"the service sent a {what} of a newer kind; upgrade fedscaffold here")
