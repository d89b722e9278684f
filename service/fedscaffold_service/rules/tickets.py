"""Exactly once: which work a member gets, and which of its answers count."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from fedscaffold._contract.records import Participant, ReceiptStatus
from fedscaffold.errors import InvalidUpdate
from fedscaffold_service.rules import rounds, weighting
from fedscaffold_service.rules.records import StoredRoundSummary, StoredUpdate
from fedscaffold_service.rules.state import JobState

Verdict = Literal["wanted", "duplicate", "stale", "ended"]
"""Only the history knows whether an update for an attempt that has "ended" is a duplicate."""


class Ticket(Struct, frozen=True):
    instance: str
    round: int
    attempt: int
    member: str
    enrollment: int = field(name="enrolment")  # as the proto spells it


def pending_ticket(state: JobState, name: str) -> Ticket | None:
    opened = state.record.round
    if opened is None or opened.sealed or name not in state.seats.group("pending"):
        return None
    enrollment = state.seats[name].enrollment
    return Ticket(state.record.instance, opened.number, opened.attempt, name, enrollment)


def judge(state: JobState, name: str, ticket: Ticket) -> Verdict:
    if ticket.instance != state.record.instance:
        raise InvalidUpdate(f"the ticket is not from this instance of job {state.record.name!r}")
    if ticket.member != name:
        raise InvalidUpdate(f"the ticket is not for member {name!r}")
    if (ticket.round, ticket.attempt) < rounds.next_attempt(state):
        return "ended"
    opened, seat = rounds.open_attempt(state, ticket.round, ticket.attempt), state.seats.get(name)
    if opened is None or seat is None or not 0 < ticket.enrollment <= seat.enrollment:
        raise _never_issued(ticket)
    if ticket.enrollment < seat.enrollment or seat.status == "dropped":
        return "stale"
    if seat.status == "submitted":
        return "duplicate"
    return "stale" if opened.sealed else "wanted"


def judge_by_history(ticket: Ticket, attempt: StoredRoundSummary | None) -> ReceiptStatus:
    enrollment = attempt.enrollments.get(ticket.member, 1) if attempt else 0
    for each in attempt.participants if attempt else ():
        if each.name == ticket.member and 0 < ticket.enrollment <= enrollment:
            was_counted = (each.outcome, enrollment) == ("counted", ticket.enrollment)
            return "duplicate" if was_counted else "stale"
    raise _never_issued(ticket)


def accept(
    state: JobState, name: str, update: StoredUpdate, report: Participant, now: float
) -> None:
    """Seats an update that `judge` wants."""
    weighting.weigh_by_update(state, name, update, report, now)
    state.change_seat(
        name,
        status="submitted",
        answered_at=now,
        update=update,
        participant=report,
        update_norm=update.norm,
        bytes_down=state.seats[name].participant.bytes_down,
        bytes_up=update.bytes_up,
    )
    member, opened = state.members[name], state.record.round
    if opened is not None and member.min_sites > opened.min_sites:
        state.change(round=replace(opened, min_sites=member.min_sites))


def record_spending(state: JobState, name: str, report: Participant) -> None:
    """Records the privacy that an update spent by leaving its site, even if it is not counted."""
    spent, known = report.privacy, state.members[name].privacy
    if spent and not (known and known.delta == spent.delta and known.epsilon >= spent.epsilon):
        state.change_member(name, privacy=spent)


def record_refusal(state: JobState, name: str, ticket: Ticket, why: str) -> None:
    """Notes a refusal, to explain a stuck round. The member may still send a better update."""
    if judge(state, name, ticket) == "wanted":
        state.change_seat(name, refusal=why, lazily=True)


def record_failure(state: JobState, name: str, ticket: Ticket, reason: str, now: float) -> None:
    if judge(state, name, ticket) == "wanted" and state.seats[name].status != "failed":
        fail_seat(state, name, reason, now)


def fail_seat(state: JobState, name: str, reason: str, now: float) -> None:
    failures, (number, _) = state.seats[name].failures + 1, rounds.next_attempt(state)
    state.change_seat(
        name,
        status="failed",
        reason=reason,
        answered_at=now,
        failures=failures,
        last_failure=reason,
    )
    state.note("failure", f"member {name!r} failed round {number}: {reason}", name)


def _never_issued(ticket: Ticket) -> InvalidUpdate:
    return InvalidUpdate(
        f"member {ticket.member!r} was given no such ticket "
        f"for attempt {ticket.attempt} at round {ticket.round}"
    )
