"""The service's replies as records."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from fedscaffold._contract.options import JobOptions, options_from_proto
from fedscaffold._contract.records import (
    Evaluation,
    JobStatus,
    MemberStatus,
    ModelEvaluation,
    Participant,
    PrivacySpent,
    RoundSummary,
    SiteIdentity,
)
from fedscaffold.v1 import coordinator_pb2

Record = TypeVar("Record")


def job_status(
    status: coordinator_pb2.JobStatus, members: Iterable[coordinator_pb2.MemberStatus]
) -> JobStatus:
    return _record(
        JobStatus,
        status,
        waiting_for=tuple(status.waiting_for),
        kept_models=tuple(status.kept_models),
        options=JobOptions(**options_from_proto(status.options)),
        members={m.name: _record(MemberStatus, m, refusals=tuple(m.refusals)) for m in members},
    )


def round_summaries(
    parts: Iterable[coordinator_pb2.RoundSummary],
) -> Iterator[tuple[int, RoundSummary]]:
    """Each attempt with its sequence number."""
    participants: dict[str, Participant] = {}
    for part in parts:
        participants |= {each.name: _record(Participant, each) for each in part.participants}
        if not part.continued:
            yield part.sequence, _record(RoundSummary, part, participants=participants)
            participants = {}


def model_evaluations(
    parts: Iterable[coordinator_pb2.ReadEvaluationsResponse],
) -> list[ModelEvaluation]:
    by_model: dict[int, ModelEvaluation] = {}
    for part in parts:
        summary = by_model.setdefault(part.model, _record(ModelEvaluation, part, members={}))
        summary.members.update(
            {each.member: _record(Evaluation, each, sums={}) for each in part.members}
        )
    return list(by_model.values())


def site_identity(reply: coordinator_pb2.ListIdentitiesResponse) -> SiteIdentity:
    return _record(SiteIdentity, reply, jobs=tuple(reply.jobs))


def _record(kind: type[Record], message: Any, **given: Any) -> Record:
    """Fills the fields not `given` from the message's of the same name; an unset one is None."""
    for name, may_be_unset in _fields(kind, type(message)):  # type: ignore[arg-type]
        if name in given:
            continue
        if may_be_unset and not message.HasField(name):
            given[name] = None
        elif name in ("metrics", "metric_examples", "metric_sites"):
            values = getattr(message, name)  # a protobuf map's items() is slow
            given[name] = {key: values[key] for key in sorted(values)}
        elif name == "privacy":
            given[name] = _record(PrivacySpent, message.privacy)
        else:
            given[name] = getattr(message, name)
    return kind(**given)


@functools.cache
def _fields(kind: Any, message_type: Any) -> list[tuple[str, bool]]:
    """Each field's name, and whether it may be unset. Cached for a history's millions of rows."""
    optional = {field.name for field in message_type.DESCRIPTOR.fields if field.has_presence}
    return [(field.name, field.name in optional) for field in dataclasses.fields(kind)]
