"""Which members are there to be asked and waited for."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from fedscaffold_service.rules.state import JobState

# A member's clock is set only when it is this share of the timeout behind, which spares replicas
# a write for every call. The timeout is that much longer, so that nobody goes absent early.
_CLOCK_GRAIN = 1 / 16
_LONGEST_HEARTBEAT = 20.0


def heartbeat_seconds(state: JobState) -> float:
    return min(state.options.presence_timeout / 4, _LONGEST_HEARTBEAT)


def touch(state: JobState, name: str, now: float) -> None:
    """Notes that the member has been heard from."""
    member = state.members.get(name)
    if member is None or member.standing != "enrolled":
        return
    if not member.present:
        state.change_member(name, present=True, seen_at=now)
        state.next_absence = min(state.next_absence, now + _absence_timeout(state))
        opened = state.record.round
        if name in state.seats.group("absent") and not (opened and opened.sealed):
            state.change_seat(name, status="pending", reason="")
            state.woken.add(name)
    elif now - member.seen_at > _CLOCK_GRAIN * state.options.presence_timeout:
        state.change_member(name, seen_at=now, lazily=True)


def mark_absences(state: JobState, now: float) -> None:
    if now < state.next_absence:
        return
    state.next_absence = math.inf
    why = f"silent for {state.options.presence_timeout:g} s"
    for name in sorted(state.members.group("present")):
        absent_at = state.members[name].seen_at + _absence_timeout(state)
        if now < absent_at:
            state.next_absence = min(state.next_absence, absent_at)
            continue
        mark_absent(state, name, why)
        if state.record.phase != "finished":
            state.note("absent", f"member {name!r} is absent: {why}", name)


def mark_absent(state: JobState, name: str, why: str) -> None:
    state.change_member(name, present=False)
    if name in state.seats.group("pending") and not state.options.manual:
        state.change_seat(name, status="absent", reason=why)


def renew_presence(state: JobState, seen_at: float) -> None:
    for name in list(state.members.group("present")):
        state.change_member(name, seen_at=seen_at, lazily=True)
    state.next_absence = -math.inf


def renew_clocks(state: JobState, now: float) -> None:
    """Restarts every timeout, since time in which the service could not listen is nobody's."""
    renew_presence(state, now)
    renew_round_timeout(state, state.seats, now)
    if state.record.phase == "evaluating":
        state.change(evaluated_at=now, lazily=True)


def extend_clocks(state: JobState, pause: float, now: float) -> None:
    """Gives everyone back the seconds of a pause. If short pauses renewed the clocks instead, a
    service that stutters would wait for a dead site for ever.
    """

    def later(moment: float) -> float:
        return max(moment, min(moment + pause, now))

    for name in list(state.members.group("present")):
        state.change_member(name, seen_at=later(state.members[name].seen_at), lazily=True)
    if (opened := state.record.round) is not None and not opened.sealed:
        state.change(round=replace(opened, timed_from=later(opened.timed_from)), lazily=True)
        for name in list(state.seats.group("pending")):
            state.change_seat(name, timed_from=later(state.seats[name].timed_from), lazily=True)
    if state.record.phase == "evaluating":
        state.change(evaluated_at=later(state.record.evaluated_at), lazily=True)


def renew_round_timeout(state: JobState, names: Iterable[str], now: float) -> None:
    """Restarts the round's timeout, lazily, so that a service on a full disk can be read."""
    opened = state.record.round
    if opened is None or opened.sealed:
        return
    state.change(round=replace(opened, timed_from=now), lazily=True)
    for name in state.seats.group("pending") & set(names):
        state.change_seat(name, timed_from=now, lazily=True)


def _absence_timeout(state: JobState) -> float:
    return state.options.presence_timeout * (1 + _CLOCK_GRAIN)
