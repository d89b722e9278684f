"""Opening a round, sampling its members, and ending it with an entry in the history."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from fedscaffold._contract.records import Outcome, Participant
from fedscaffold_service.rules.convergence import has_stopped
from fedscaffold_service.rules.membership import server_variate
from fedscaffold_service.rules.metrics import means_that_fit
from fedscaffold_service.rules.records import OpenRound, Seat, StoredRoundSummary
from fedscaffold_service.rules.state import JobState

_MOST_UNAVAILABLE = 1000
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
    warming = state.options.warm_start and not record.warmed
    return 0 if warming else record.model + 1, record.attempts + 1


def open_attempt(state: JobState, number: int, attempt: int) -> OpenRound | None:
    """The open round, if it is that attempt."""
    opened = state.record.round
    return opened if opened and (opened.number, opened.attempt) == (number, attempt) else None


def has_all_rounds(state: JobState) -> bool:
    rounds = state.options.rounds
    return (rounds is not None and state.record.model >= rounds) or has_stopped(state)


def open_round(
    state: JobState,
    members: Iterable[str],
    now: float,
    *,
    config_json: str,
    last_rank: int | None = None,
) -> OpenRound:
    opened = OpenRound(
        *next_attempt(state),
        opened_at=now,
        timed_from=now,
        config_json=config_json,
        server_learning_rate=state.options.server_learning_rate,
        variate=server_variate(state),
        last_rank=last_rank,
    )
    state.change(phase="running", round=opened)
    for name in members:
        give_seat(state, name, now)
    return opened


def give_seat(state: JobState, name: str, now: float) -> None:
    seat = Seat(Participant(name=name), state.members[name].enrollment, "pending", now, now)
    if earlier := state.seats.get(name):
        kept = {field: getattr(earlier, field) for field in ("failures", "last_failure", "refusal")}
        moved = Participant(name=name, bytes_down=earlier.participant.bytes_down)
        seat = replace(seat, participant=moved, **kept)
    state.seats.put(name, seat)
    state.woken.add(name)


def set_sealed(state: JobState, opened: OpenRound, sealed: bool) -> None:
    state.change(round=replace(opened, sealed=sealed))
    if not sealed:
        for name in state.seats.group("absent") & state.members.group("present"):
            state.change_seat(name, status="pending", reason="")
        state.woken.update(state.seats.group("pending"))


def discard_round(state: JobState, why: str, now: float) -> None:
    if (opened := state.record.round) is not None:
        state.woken.update(state.seats.group("submitted"))  # who may be following a masked sum
        end_round(state, opened, now, discarded=why, drifts={})
        state.change(attempts=opened.attempt)
        state.note("discarded", f"round {opened.number} was discarded: {why}")


def end_round(
    state: JobState,
    opened: OpenRound,
    now: float,
    *,
    discarded: str | None,
    drifts: Mapping[str, float | None],
) -> StoredRoundSummary:
    participants = [
        _participant(state.seats[name], discarded, drifts.get(name)) for name in sorted(state.seats)
    ]
    counted = (each for each in participants if each.outcome == "counted")
    summary = StoredRoundSummary(
        sequence=state.record.sequence + 1,
        number=opened.number,
        attempt=opened.attempt,
        opened_at=opened.opened_at,
        closed_at=now,
        discarded=discarded,
        metrics=means_that_fit((each.examples, each.metrics) for each in counted),
        participants=participants,
        variates_restarted=state.record.variates_restarted,
        enrollments={name: n for name, seat in state.seats.items() if (n := seat.enrollment) > 1},
        unavailable=dict(islice(_unavailable(state), _MOST_UNAVAILABLE)),
        member_count=len(state.members),
    )
    state.new_history.append(summary)
    for each in participants:
        state.seats.remove(each.name)
    state.change(round=None, sequence=summary.sequence)
    if discarded is None:
        state.change(variates_restarted="")
    return summary


def _unavailable(state: JobState) -> Iterator[tuple[str, str]]:
    """The members with no seat that were not there to be asked, and why."""
    for group in ("absent", "retired", "invited", "evicted"):
        for name in sorted(state.members.group(group) - state.seats.keys()):
            member = state.members[name]
            if group != "absent" or state.trains(member):
                yield name, "left" if member.left else group


def _participant(seat: Seat, discarded: str | None, drift: float | None) -> Participant:
    outcome, reason = _OUTCOMES[seat.status], seat.participant.reason
    if discarded is not None and outcome in ("counted", "late"):
        outcome, reason = "dropped", "the round was discarded"
    elif outcome == "late":
        reason = "the round closed without its update"
    elif outcome == "counted" and seat.update is not None and seat.update.took_no_step:
        reason = "it took no step"
    seconds = None if seat.answered_at is None else max(seat.answered_at - seat.seated_at, 0.0)
    return dataclasses.replace(
        seat.participant, outcome=outcome, reason=reason, drift=drift, seconds=seconds
    )


def ranking(seed: int, number: int, attempt: int) -> Callable[[str], int]:
    """The order in which an attempt at a round asks members."""
    salt = xxh3_64_intdigest(f"{number}/{attempt}".encode(), seed)
    return lambda name: xxh3_64_intdigest(name.encode(), salt)
