"""A coordinator's handle on one job."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import grpc

from fedscaffold._contract.checks import (
    checked_name,
    checked_timeout,
    config_from_json,
    config_to_json,
    finite_metrics,
    optional_examples,
    quoted,
    whole_number,
)
from fedscaffold._contract.manifest import Manifest, Tensors
from fedscaffold._contract.messages import from_message
from fedscaffold._contract.options import (
    JobOptions,
    checked_values,
    options_from_proto,
    options_to_proto,
    proto_field,
)
from fedscaffold._contract.records import (
    Evaluation,
    JobStatus,
    MemberStatus,
    ModelChoice,
    ModelEvaluation,
    Participant,
    RoundSummary,
    Totals,
)
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.streams import (
    cancel,
    download,
    fetch_model,
    fetch_totals,
    model_fields,
    retrying_overdue,
)
from fedscaffold.errors import (
    InvalidRequest,
    JobFailed,
    ModelNotFound,
    ServiceUnavailable,
    WrongState,
)
from fedscaffold.v1 import coordinator_pb2 as pb
from fedscaffold.v1.aggregation_pb2 import JobRef

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_LONGEST_CALL = 3600.0


class Job:
    """A handle on one job, from `Coordinator.create_job` or `Coordinator.job`."""

    def __init__(self, connection: Connection, reference: JobRef) -> None:
        self.name: str = reference.name
        self._connection = connection
        self._stub = connection.coordinator
        self._reference = reference

    def status(self) -> JobStatus:
        status = self._get().status
        pages = self._collect(self._stub.ListMembers, pb.ListMembersRequest(job=self._reference))
        return job_status(status, (member for page in pages for member in page.members))

    def site_summaries(self) -> dict[str, dict[str, Any]]:
        """What each site has given `Client.report_findings` as its summary, by name."""
        request = pb.ListMembersRequest(job=self._reference, with_summaries=True)
        pages = self._collect(self._stub.ListMembers, request)
        members = (member for page in pages for member in page.members)
        return {m.name: config_from_json(m.summary_json) for m in members if m.summary_json}

    def weights(self, model: ModelChoice = None) -> Tensors:
        """The latest model, a kept one by number, `"best"` or `"average"`."""
        return fetch_model(self._connection, self._reference, "", model)

    def variates(self, member: str | None = None) -> Tensors:
        """The server's variate `c`, in float64, or a member's `c_i`."""
        name = "" if member is None else checked_name(member, "member")
        return self._read_variates(pb.ReadVariatesRequest(job=self._reference, member=name))

    def totals(
        self, model: int | Literal["average"] | None = None, *, timeout: float | None = None
    ) -> Totals:
        """Waits until the totals of the sites' sums are fixed. Raises TimeoutError.

        With a model's number or `"average"`, those of its evaluations instead.
        """
        if average := model == "average":
            if not (evaluated := self.evaluations(average=True)):
                raise ModelNotFound(f"no site has evaluated an average of job {self.name!r} yet")
            model = evaluated[-1].model
        number = None if model is None else whole_number(model, "model", 0)
        return fetch_totals(
            self._connection, self._reference, "", timeout, model=number, average=average
        )

    def history(self, *, discarded: bool = False) -> list[RoundSummary]:
        """The finished rounds, oldest first, with the discarded attempts if asked."""
        parts = self._collect(self._stub.ReadHistory, pb.ReadHistoryRequest(job=self._reference))
        attempts = round_summaries(reply.round for reply in parts)
        return [summary for _, summary in attempts if discarded or summary.discarded is None]

    def evaluations(self, *, average: bool = False) -> list[ModelEvaluation]:
        """The results of each evaluated model, oldest first.

        With `average`, those of the job's average instead, which sites evaluate when the job ends.
        """
        request = pb.ReadEvaluationsRequest(job=self._reference, average=bool(average))
        return model_evaluations(self._collect(self._stub.ReadEvaluations, request))

    def record_metrics(self, model: int, metrics: Mapping[str, float]) -> None:
        """Files the coordinator's own results under a model. `keep_best` sees them too.

        Raises ModelNotFound, after filing them, if they came too late for `keep_best`.
        """
        request = pb.RecordMetricsRequest(
            job=self._reference,
            model=whole_number(model, "model", 0),
            metrics=finite_metrics(metrics),
        )
        self._change(self._stub.RecordMetrics, request)

    def watch(self) -> Iterator[RoundSummary]:
        """Each finished round from the first, until the job finishes. Raises JobFailed."""
        request = pb.WatchJobRequest(job=self._reference)
        stream: Iterator[pb.WatchJobResponse] | None = None

        def next_attempt() -> RoundSummary | None:
            nonlocal stream
            stream = stream or self._stub.WatchJob(request)
            try:
                for sequence, summary in round_summaries(_rounds_in(stream)):
                    request.after_sequence = sequence  # where a new stream will start
                    return summary
            except (grpc.RpcError, ServiceUnavailable):
                stream = None
                raise
            return None

        try:
            while (summary := self._connection.call(retrying_overdue(next_attempt))) is not None:
                if summary.discarded is None:
                    yield summary
        finally:
            if stream is not None:
                cancel(stream)

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns once the job has finished. Raises JobFailed, or TimeoutError after `timeout`."""
        deadline = time.monotonic() + checked_timeout(timeout)
        request = pb.WatchJobRequest(job=self._reference, status_only=True)

        def attempt() -> pb.JobStatus:
            status = self._stub.GetJob(pb.GetJobRequest(job=self._reference)).status
            if status.state not in ("finished", "failed"):
                left = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
                (last,) = self._stub.WatchJob(request, timeout=left and min(left, _LONGEST_CALL))
                status = last.status
            return status

        try:
            status = self._connection.call(retrying_overdue(attempt), deadline=deadline)
        except TimeoutError:
            raise TimeoutError(f"job {self.name!r} has not finished after {timeout} s") from None
        if status.state == "failed":
            raise JobFailed(status.detail)
        return self.status()

    def configure(self, **options: Any) -> None:
        """Changes options, and resumes a failed job, or a finished one that gets more `rounds`.

        The open round keeps its `server_learning_rate` and `config`.
        """
        request = pb.ConfigureJobRequest(
            job=self._reference,
            options=options_to_proto(checked_values(options)),
            fields=map(proto_field, options),
        )
        self._change(self._stub.ConfigureJob, request)

    def finish(self) -> None:
        """Ends the job at its latest model. The open round is discarded."""
        self._change(self._stub.FinishJob, pb.FinishJobRequest(job=self._reference))

    def rollback(self, model: int | Literal["best"]) -> int:
        """Makes the next model a copy of a kept one, and returns the copy's number.

        It uses up one round, discards the open one, and resumes a failed job. The variates, the
        server's optimizer and the average start afresh. The undone models cannot be the best.
        """
        if model is None or (isinstance(model, str) and model != "best"):
            raise InvalidRequest(
                f"a rollback needs a model's number or 'best', not {quoted(model)}"
            )
        choice = model_fields(model)
        request = pb.RollBackJobRequest(job=self._reference, **choice)
        return self._change(self._stub.RollBackJob, request).model

    def fork(self, name: str, model: ModelChoice = None, **options: Any) -> "Job":
        """Starts a job whose model 0 is one of this job's, by default the latest.

        It has this job's tensors, initial variates and options, except for `options`. It waits for
        the same members, and admits their identities but no token from `issue_token`.
        """
        request = pb.ForkJobRequest(
            job=self._reference,
            name=checked_name(name, "job"),
            options=options_to_proto(checked_values(options)),
            fields=map(proto_field, options),
            **model_fields(model),
        )
        status = self._change(self._stub.ForkJob, request).status
        return Job(self._connection, JobRef(name=status.name, instance=status.instance))

    def delete(self) -> None:
        """Removes the job with its models, variates and history."""
        self._call(self._stub.DeleteJob, pb.DeleteJobRequest(job=self._reference))

    def enroll(self, name: str, *, examples: int | None = None) -> None:
        """Enrolls a member ahead of its site, or lets an evicted one back in."""
        request = pb.EnrollMemberRequest(
            job=self._reference,
            member=checked_name(name, "member"),
            examples=optional_examples(examples, 1),
        )
        self._change(self._stub.EnrollMember, request)

    def evict(self, name: str) -> None:
        """Takes a member's variate out of `c`, and keeps the member out until `enroll`."""
        request = pb.EvictMemberRequest(job=self._reference, member=checked_name(name, "member"))
        self._change(self._stub.EvictMember, request)

    def issue_token(self, name: str) -> str:
        """A token that admits this one name to this job, in place of any that it had.

        The service keeps only a hash. The name is not enrolled until its site comes.
        """
        request = pb.IssueTokenRequest(job=self._reference, member=checked_name(name, "member"))
        return self._call(self._stub.IssueToken, request).token

    def add_site(self, name: str) -> None:
        """Names one more member, as `sites` did when the job was created."""
        request = pb.AddSiteRequest(job=self._reference, member=checked_name(name, "site"))
        self._change(self._stub.AddSite, request)

    def revoke_token(self, name: str) -> None:
        """Ends a member's access to this job, by token or identity. It keeps its variate."""
        request = pb.RevokeTokenRequest(job=self._reference, member=checked_name(name, "member"))
        self._change(self._stub.RevokeToken, request)

    def open_round(
        self, members: Iterable[str] | None = None, config: Mapping[str, Any] | None = None
    ) -> int:
        """Opens a manual job's next round for `members`, or for all, and returns its number."""
        if isinstance(members, str) or not isinstance(members, Iterable | None):
            raise InvalidRequest(f"members must be a list of names, not {quoted(members)}")
        names = [checked_name(name, "member") for name in (() if members is None else members)]
        if members is not None and not names:
            raise InvalidRequest("members is empty; name one at least, or pass None for all")
        request = pb.OpenRoundRequest(
            job=self._reference,
            members=names,
            config_json=config_to_json({} if config is None else config),
        )
        return self._change(self._stub.OpenRound, request).round

    def close_round(self) -> RoundSummary:
        """Turns the updates that are in into the next model."""
        request = pb.CloseRoundRequest(**self._open_attempt())
        parts = self._connection.call(
            retrying_overdue(lambda: list(self._stub.CloseRound(request)))
        )
        ((_, summary),) = round_summaries(reply.round for reply in parts)
        return summary

    def abort_round(self) -> None:
        """Drops the open round's updates. The next round has the same number."""
        self._call(self._stub.AbortRound, pb.AbortRoundRequest(**self._open_attempt()))

    def __repr__(self) -> str:
        return f"<Job {self.name!r} at {self._connection.address}>"

    def _open_attempt(self) -> dict[str, Any]:
        """The request's fields for the open attempt, so that a retry cannot act on the next."""
        status = self._get().status
        if not status.HasField("round"):
            raise WrongState(f"job {self.name!r} has no open round")
        return {"job": self._reference, "round": status.round, "attempt": status.attempt}

    def _get(self, *, with_manifest: bool = False) -> pb.GetJobResponse:
        request = pb.GetJobRequest(job=self._reference, with_manifest=with_manifest)
        return self._call(self._stub.GetJob, request)

    def _call(self, method: Callable[[Request], Reply], request: Request) -> Reply:
        return self._connection.call(lambda: method(request))

    def _change(self, method: Callable[[Any], Reply], request: Any) -> Reply:
        """A call that must take effect once, however often it is retried."""
        request.request_id = uuid.uuid4().hex
        return self._call(method, request)

    def _read_variates(self, request: pb.ReadVariatesRequest) -> Tensors:
        def attempt() -> Tensors:
            with download(self._stub.ReadVariates(request)) as (header, reader):
                return reader.read(Manifest.from_proto(header).tensors)

        return self._connection.call(attempt)

    def _collect(
        self, method: Callable[[Request], Iterable[Reply]], request: Request
    ) -> list[Reply]:
        return self._connection.call(lambda: list(method(request)))


def round_variate_of(job: Job) -> Tensors:
    """`c` as the open round's corrections take it: in the variates' dtype, or in int8."""
    request = pb.ReadVariatesRequest(job=reference_of(job), rounded=True)
    return job._read_variates(request)  # noqa: SLF001


def manifest_of(job: Job) -> Manifest:
    return Manifest.from_proto(job._get(with_manifest=True).manifest)  # noqa: SLF001


def reference_of(job: Job) -> JobRef:
    return job._reference  # noqa: SLF001


def _rounds_in(events: Iterator[pb.WatchJobResponse]) -> Iterator[pb.RoundSummary]:
    for event in events:
        if event.HasField("round"):
            yield event.round
        elif event.status.state == "failed":
            raise JobFailed(event.status.detail)


def job_status(status: pb.JobStatus, members: Iterable[pb.MemberStatus]) -> JobStatus:
    return from_message(
        JobStatus,
        status,
        options=JobOptions(**options_from_proto(status.options)),
        members={m.name: from_message(MemberStatus, m) for m in members},
    )


def round_summaries(parts: Iterable[pb.RoundSummary]) -> Iterator[tuple[int, RoundSummary]]:
    """Each attempt with its sequence number."""
    participants: dict[str, Participant] = {}
    for part in parts:
        participants |= {each.name: from_message(Participant, each) for each in part.participants}
        if not part.continued:
            yield part.sequence, from_message(RoundSummary, part, participants=participants)
            participants = {}


def model_evaluations(parts: Iterable[pb.ReadEvaluationsResponse]) -> list[ModelEvaluation]:
    by_model: dict[int, ModelEvaluation] = {}
    for part in parts:
        summary = by_model.setdefault(part.model, from_message(ModelEvaluation, part, members={}))
        summary.members.update(
            {each.member: from_message(Evaluation, each) for each in part.members}
        )
    return list(by_model.values())
