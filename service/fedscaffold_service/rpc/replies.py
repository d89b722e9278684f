"""Turns the jobs' values into messages that fit a client's default size limit."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message
from msgspec import to_builtins

from fedscaffold._contract.messages import to_message
from fedscaffold._contract.options import options_to_proto
from fedscaffold._contract.sums import shapes_to_proto
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold_service.jobs.reading import Status
from fedscaffold_service.jobs.site import Work
from fedscaffold_service.jobs.totals import FoundTotals
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.records import Member, StoredRoundSummary
from fedscaffold_service.rules.waiting import Waiting, since
from fedscaffold_service.security.gate import Caller

Item = TypeVar("Item", bound=Message)

_PAGE_BYTES = 1 << 20
MOST_AWAITED = 1000


def round_header(work: Work) -> aggregation_pb2.RoundHeader:
    task, ticket = f"TASK_{work.task.upper()}", to_builtins(work.ticket)
    return to_message(aggregation_pb2.RoundHeader, work, task=task, ticket=ticket)


def totals_header(found: FoundTotals | Waiting) -> aggregation_pb2.TotalsHeader:
    if isinstance(found, Waiting):
        return aggregation_pb2.TotalsHeader(waiting=found.detail)
    return aggregation_pb2.TotalsHeader(
        sums=shapes_to_proto(found.shapes), members=found.members, examples=found.examples
    )


def job_status(status: Status, caller: Caller) -> coordinator_pb2.JobStatus:
    record, opened = status.record, status.record.round
    options = options_to_proto(vars(status.options))
    options.config_json = "{}" if caller.is_viewer else record.config_json
    return to_message(
        coordinator_pb2.JobStatus,
        record,
        state=record.phase,
        options=options,
        round=opened.number if opened else None,
        attempt=opened.attempt if opened else None,
        detail=status.waiting.detail,
        waiting_for=status.waiting.members[:MOST_AWAITED],
        enrolled=status.present + status.absent,
        present=status.present,
        invited=status.seats,
        submitted=status.submitted,
        kept_models=status.kept.models,
        best_model=status.best_model,
        since=since(record),
        activity=status.waiting.activity,
        problems=status.waiting.problems,
        stalled=status.waiting.stalled,
        remedy=status.waiting.remedy,
        member_count=status.member_count,
        lost_rounds=status.lost_rounds,
    )


def member_pages(
    model: int, members: list[Member], with_summaries: bool
) -> Iterator[list[coordinator_pb2.MemberStatus]]:
    def status(member: Member) -> coordinator_pb2.MemberStatus:
        age = None if member.variate_round is None else model - member.variate_round
        return to_message(
            coordinator_pb2.MemberStatus,
            member,
            state=member.standing,
            variate_age=age,
            summary_json=member.summary if with_summaries else None,
        )

    return _pages(map(status, members))


def round_summaries(
    attempt: StoredRoundSummary, is_brief: bool = False
) -> Iterator[coordinator_pb2.RoundSummary]:
    sent, omitted = attempt.participants, []
    if is_brief:
        omitted = [each.bytes_down + each.bytes_up for each in sent if each.outcome == "counted"]
        sent = [each for each in sent if each.outcome != "counted"]
    left, brief = len(sent), {"omitted": len(omitted), "omitted_bytes": sum(omitted)}
    for page in _pages(to_message(coordinator_pb2.Participant, each) for each in sent):
        left -= len(page)
        yield to_message(
            coordinator_pb2.RoundSummary, attempt, participants=page, continued=left > 0, **brief
        )


def evaluations(
    results: ModelResults, means: dict[str, float]
) -> Iterator[coordinator_pb2.ReadEvaluationsResponse]:
    metrics = {name: value for name, value in means.items() if name != "loss"}
    coverage = results.coverage(means)
    examples = {name: min(rows, 2**64 - 1) for name, (_, rows) in coverage.items()}
    sites = {name: count for name, (count, _) in coverage.items()}
    for page in _pages(
        to_message(coordinator_pb2.MemberEvaluation, result, member=name)
        for name, result in results.sites.items()
    ):
        yield coordinator_pb2.ReadEvaluationsResponse(
            model=results.model,
            loss=means.get("loss"),
            metrics=metrics,
            members=page,
            metric_examples=examples,
            metric_sites=sites,
        )


def _pages(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Cuts the items into pages, of which there is one at least."""
    page: list[Item] = []
    size = 0
    for item in items:
        if size > _PAGE_BYTES:
            yield page
            page, size = [], 0
        page.append(item)
        size += item.ByteSize()
    yield page
