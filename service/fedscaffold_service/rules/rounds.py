"""Opening a round, and ending it with an entry in the history."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from fedscaffold_service.rules.membership import server_variate
from fedscaffold_service.rules.metrics import mean_metrics
from fedscaffold_service.rules.records import (
    Attempt,
    Invitation,
    OpenRound,
    Outcome,
    Participation,
)
from fedscaffold_service.rules.state import JobState

_OUTCOMES: dict[str, Outcome] = {
    "submitted": "counted",
    "pending": "late",
    "failed": "failed",
    "absent": "absent",
    "dropped": "dropped",
}


def next_attempt(state: JobState) -> tuple[int, int]:
    """The number and attempt of the round that is open, or else of the next."""
    record = state.record
    warming = record.options.warm_start and not record.warmed
    return 0 if warming else record.model + 1, record.attempts + 1


def has_all_rounds(state: JobState) -> bool:
    return state.options.rounds is not None and state.record.model >= state.options.rounds


def open_round(
    state: JobState,
    members: Iterable[str],
    now: float,
    *,
    config_json: str,
    last_rank: int | None = None,
    request_id: str = "",
) -> OpenRound:
    opened = OpenRound(
        *next_attempt(state),
        opened_at=now,
        timed_from=now,
        config_json=config_json,
        server_learning_rate=state.options.server_learning_rate,
        variate=server_variate(state),
        last_rank=last_rank,
        request_id=request_id,
    )
    state.change(phase="running", round=opened)
    for name in members:
        invite(state, name, now)
    return opened


def invite(state: JobState, name: str, now: float) -> None:
    invitation = Invitation(name, state.members[name].enrolment, "pending", now, now)
    if earlier := state.invitations.get(name):
        invitation = replace(invitation, failures=earlier.failures, bytes_down=earlier.bytes_down)
    state.invitations.put(name, invitation)
    state.woken.add(name)


def set_sealed(state: JobState, opened: OpenRound, sealed: bool) -> None:
    state.change(round=replace(opened, sealed=sealed))
    if not sealed:
        for name in state.invitations.group("absent") & state.members.group("present"):
            state.change_invitation(name, status="pending", reason="")
        state.woken.update(state.invitations.group("pending"))


def discard_round(state: JobState, why: str, now: float) -> None:
    if (opened := state.record.round) is not None:
        end_round(state, opened, now, discarded=why, drifts={})
        state.change(attempts=opened.attempt)
        state.note("discarded", f"round {opened.number} was discarded: {why}")


def end_round(
    state: JobState,
    opened: OpenRound,
    now: float,
    *,
    discarded: str | None,
    drifts: Mapping[str, float],
) -> Attempt:
    participants = [
        _participation(state.invitations[name], discarded, drifts.get(name))
        for name in sorted(state.invitations)
    ]
    reports = [each.report for each in participants if each.outcome == "counted"]
    attempt = Attempt(
        sequence=state.record.sequence + 1,
        number=opened.number,
        attempt=opened.attempt,
        opened_at=opened.opened_at,
        closed_at=now,
        discarded=discarded,
        metrics=mean_metrics((report.examples, report.metrics) for report in reports),
        participants=participants,
    )
    state.new_history.append(attempt)
    for each in participants:
        state.invitations.remove(each.name)
    state.change(round=None, sequence=attempt.sequence)
    return attempt


def _participation(
    invitation: Invitation, discarded: str | None, drift: float | None
) -> Participation:
    outcome, reason = _OUTCOMES[invitation.status], invitation.reason
    if discarded is not None and outcome in ("counted", "late"):
        outcome, reason = "dropped", "the round was discarded"
    elif outcome == "late":
        reason = "the round closed without its update"
    update, answered_at = invitation.update, invitation.answered_at
    return Participation(
        name=invitation.member,
        enrolment=invitation.enrolment,
        outcome=outcome,
        reason=reason,
        report=invitation.report,
        update_norm=update.norm if update else None,
        drift=drift,
        bytes_down=invitation.bytes_down,
        bytes_up=update.bytes_up if update else 0,
        seconds=None if answered_at is None else max(answered_at - invitation.invited_at, 0.0),
    )
