"""The service's replies as records."""

from collections.abc import Iterable, Iterator

from fedscaffold._contract.messages import from_message
from fedscaffold._contract.options import JobOptions, options_from_proto
from fedscaffold._contract.records import (
    Evaluation,
    JobStatus,
    MemberStatus,
    ModelEvaluation,
    Participant,
    RoundSummary,
)
from fedscaffold.v1 import coordinator_pb2


def job_status(
    status: coordinator_pb2.JobStatus, members: Iterable[coordinator_pb2.MemberStatus]
) -> JobStatus:
    return from_message(
        JobStatus,
        status,
        options=JobOptions(**options_from_proto(status.options)),
        members={m.name: from_message(MemberStatus, m) for m in members},
    )


def round_summaries(
    parts: Iterable[coordinator_pb2.RoundSummary],
) -> Iterator[tuple[int, RoundSummary]]:
    """Each attempt with its sequence number."""
    participants: dict[str, Participant] = {}
    for part in parts:
        participants |= {each.name: from_message(Participant, each) for each in part.participants}
        if not part.continued:
            yield part.sequence, from_message(RoundSummary, part, participants=participants)
            participants = {}


def model_evaluations(
    parts: Iterable[coordinator_pb2.ReadEvaluationsResponse],
) -> list[ModelEvaluation]:
    by_model: dict[int, ModelEvaluation] = {}
    for part in parts:
        summary = by_model.setdefault(part.model, from_message(ModelEvaluation, part, members={}))
        summary.members.update(
            {each.member: from_message(Evaluation, each) for each in part.members}
        )
    return list(by_model.values())
