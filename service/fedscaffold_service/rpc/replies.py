"""Turns the jobs' values into messages that fit a client's default size limit."""

from collections.abc import Iterable, Iterator
from typing import TypeVar, get_args

from google.protobuf.message import Message
from msgspec import to_builtins

from fedscaffold._contract.options import options_to_proto
from fedscaffold._contract.records import PrivacySpent
from fedscaffold._contract.sums import shapes_to_proto
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold_service.jobs.reading import Status
from fedscaffold_service.jobs.site import Task, Work
from fedscaffold_service.jobs.totals import FoundTotals
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.records import (
    Member,
    StoredRoundSummary,
)
from fedscaffold_service.rules.waiting import Waiting
from fedscaffold_service.security.gate import Caller

Item = TypeVar("Item", bound=Message)

_PAGE_BYTES = 1 << 20
_MOST_AWAITED = 1000
_TASK_CODES = {task: aggregation_pb2.Task.Value(f"TASK_{task.upper()}") for task in get_args(Task)}


def round_header(work: Work) -> aggregation_pb2.RoundHeader:
    return aggregation_pb2.RoundHeader(
        task=_TASK_CODES[work.task],
        ticket=aggregation_pb2.Ticket(**to_builtins(work.ticket)) if work.ticket else None,
        model=work.model,
        total_rounds=work.total_rounds,
        config_json=work.config_json,
        corrected=work.corrected,
        average=work.average,
        counted_rounds=work.counted_rounds,
        least_updates=work.least_updates,
        heartbeat_seconds=work.heartbeat_seconds,
    )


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
    return coordinator_pb2.JobStatus(
        name=record.name,
        instance=record.instance,
        state=record.phase,
        options=options,
        model=record.model,
        round=opened.number if opened else None,
        attempt=opened.attempt if opened else None,
        detail=status.waiting.detail,
        waiting_for=status.waiting.members[:_MOST_AWAITED],
        enrolled=status.present + status.absent,
        present=status.present,
        invited=status.seats,
        submitted=status.submitted,
        kept_models=status.kept.models,
        best_model=status.best_model,
        created_at=record.created_at,
    )


def member_pages(model: int, members: list[Member]) -> Iterator[list[coordinator_pb2.MemberStatus]]:
    return _pages(
        coordinator_pb2.MemberStatus(
            name=member.name,
            state=member.standing,
            present=member.present,
            examples=member.examples,
            variate_age=None if member.variate_round is None else model - member.variate_round,
            missed_rounds=member.missed_rounds,
            privacy=privacy(member.privacy),
            counted_rounds=member.counted_rounds,
            needs_own_statistics=member.needs_own_statistics,
            refusals=member.refusals,
        )
        for member in members
    )


def round_summaries(attempt: StoredRoundSummary) -> Iterator[coordinator_pb2.RoundSummary]:
    left = len(attempt.participants)
    for page in _pages(to_message(coordinator_pb2.Participant, p) for p in attempt.participants):
        left -= len(page)
        yield coordinator_pb2.RoundSummary(
            sequence=attempt.sequence,
            number=attempt.number,
            attempt=attempt.attempt,
            discarded=attempt.discarded,
            opened_at=attempt.opened_at,
            closed_at=attempt.closed_at,
            metrics=attempt.metrics,
            participants=page,
            continued=left > 0,
            rolled_back_to=attempt.rolled_back_to,
        )


def evaluations(
    results: ModelResults, means: dict[str, float]
) -> Iterator[coordinator_pb2.ReadEvaluationsResponse]:
    metrics = {name: value for name, value in means.items() if name != "loss"}
    coverage = results.coverage(means)
    examples = {name: min(rows, 2**64 - 1) for name, (_, rows) in coverage.items()}
    sites = {name: count for name, (count, _) in coverage.items()}
    for page in _pages(
        coordinator_pb2.MemberEvaluation(
            member=site.member, loss=site.loss, examples=site.examples, metrics=site.metrics
        )
        for site in results.sites
    ):
        yield coordinator_pb2.ReadEvaluationsResponse(
            model=results.model,
            loss=means.get("loss"),
            metrics=metrics,
            members=page,
            metric_examples=examples,
            metric_sites=sites,
        )


def to_message(kind: type[Item], record: object) -> Item:
    """The message whose fields have the record's values. The SDK reverses this by name too."""
    return kind(
        **{
            name: vars(value) if isinstance(value, PrivacySpent) else value
            for name, value in vars(record).items()
            if value != {}  # an empty map is slow
        }
    )


def privacy(spent: PrivacySpent | None) -> aggregation_pb2.PrivacySpent | None:
    return None if spent is None else to_message(aggregation_pb2.PrivacySpent, spent)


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
