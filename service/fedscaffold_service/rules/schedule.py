"""When an automatic job opens, tops up, seals or discards a round."""

import heapq
import math

from fedscaffold_service.rules import ending, presence, rounds, totals
from fedscaffold_service.rules.quorum import available, members_needed, share_of, updates_needed
from fedscaffold_service.rules.records import ROUND, OpenRound, Seat
from fedscaffold_service.rules.rounds import ranking
from fedscaffold_service.rules.state import JobState

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0


def advance(state: JobState, now: float) -> float:
    """Does all that is due, and returns the time at which more may be."""
    presence.mark_absences(state, now)
    due_at = _advance_rounds(state, now)
    if len({(r.phase, r.sequence, not r.round) for r in (state.record, state.stored_record)}) > 1:
        state.change(since=now)
    return min(due_at, state.next_absence)


def _advance_rounds(state: JobState, now: float) -> float:
    is_training = state.record.phase in ("waiting", "running")
    if is_training and rounds.has_all_rounds(state) and not totals.are_awaited(state):
        ending.end_training(state, now)
    if state.record.phase == "evaluating":
        return ending.finish_if_evaluated(state, now)
    if state.record.phase in ("finished", "failed"):
        return math.inf
    if (opened := state.record.round) is not None and opened.sealed:
        is_being_masked = ROUND in state.record.rosters  # which a newcomer cannot join
        if is_being_masked or len(state.seats.group("submitted")) >= updates_needed(state):
            return math.inf
        rounds.set_sealed(state, opened, False)
    if state.options.manual or totals.are_awaited(state):
        return math.inf
    if state.record.round is None:
        if now < state.record.retry_at:
            return state.record.retry_at
        _open_if_ready(state, now)
    opened = state.record.round
    return math.inf if opened is None else _advance_open_round(state, opened, now)


def _open_if_ready(state: JobState, now: float) -> None:
    options, present = state.options, available(state)
    if state.record.variate_sum_is_stale or len(present) < members_needed(state):
        return
    number, attempt = rounds.next_attempt(state)
    count = max(updates_needed(state), share_of(options.fraction, len(present)))
    asked, last_rank = list(present), None
    if number > 0 and count < len(present):
        rank = ranking(options.seed, number, attempt)
        asked = heapq.nsmallest(count, present, key=rank)
        last_rank = rank(asked[-1])
    rounds.open_round(state, asked, now, config_json=state.record.config_json, last_rank=last_rank)


def _advance_open_round(state: JobState, opened: OpenRound, now: float) -> float:
    timeout = state.options.round_timeout or math.inf
    overdue = now >= opened.timed_from + timeout
    if not state.options.accept_failures and (failure := _first_failure(state, overdue)):
        run_again(state, opened, failure, now, ", as accept_failures is off")
        return state.record.retry_at if state.record.phase == "running" else math.inf
    pending = state.seats.group("pending")
    lacking = updates_needed(state) - len(state.seats.group("submitted"))
    if lacking <= 0 and (overdue or not pending):
        rounds.set_sealed(state, opened, True)
        return math.inf
    if not overdue:
        return min(_top_up(state, opened, lacking - len(pending), now), opened.timed_from + timeout)
    # A late member's update is still welcome, but the round no longer counts on it.
    next_retry = _top_up(state, opened, lacking - len(_deadlines(state, timeout, now)), now)
    return min([next_retry, *_deadlines(state, timeout, now)])


def _deadlines(state: JobState, timeout: float, now: float) -> list[float]:
    """The deadlines of the pending members that are not late yet."""
    pending = (state.seats[name] for name in state.seats.group("pending"))
    return [at for seat in pending if (at := seat.timed_from + timeout) > now]


def _top_up(state: JobState, opened: OpenRound, lacking: int, now: float) -> float:
    """Asks other present members, and then failed ones whose backoff is over."""
    if lacking <= 0:
        return math.inf
    present, seats = available(state), state.seats
    rank = ranking(state.options.seed, opened.number, opened.attempt)
    others = (present - seats.keys()) | (present & seats.group("dropped"))
    retries = {n: _retry_time(seats[n]) for n in present & seats.group("failed")}
    chosen = heapq.nsmallest(lacking, others, key=rank)
    ready = sorted((at, name) for name, at in retries.items() if at <= now)
    chosen += [name for _, name in ready[: lacking - len(chosen)]]
    for name in chosen:
        rounds.give_seat(state, name, now)
    return min((at for at in retries.values() if at > now), default=math.inf)


def _first_failure(state: JobState, overdue: bool) -> str | None:
    for status in ("failed", "absent", "pending") if overdue else ("failed", "absent"):
        if names := state.seats.group(status):
            name = min(names)
            if status == "pending":
                return f"member {name!r} was later than round_timeout"
            verb = "failed" if status == "failed" else "went absent"
            return f"member {name!r} {verb} ({state.seats[name].participant.reason})"
    return None


def run_again(state: JobState, opened: OpenRound, failure: str, now: float, rule: str = "") -> None:
    """Discards an attempt that counts towards `max_attempts`."""
    rounds.discard_round(state, failure, now)
    failed_attempts = state.record.failed_attempts + 1
    state.change(failed_attempts=failed_attempts, retry_at=now + _backoff(failed_attempts))
    if failed_attempts >= state.options.max_attempts:
        ending.fail(
            state,
            f"round {opened.number} was discarded {failed_attempts} times{rule}; the last time, "
            f"{failure}",
        )


def _retry_time(failed: Seat) -> float:
    return (failed.answered_at or 0.0) + _backoff(failed.failures)


def _backoff(failures: int) -> float:
    return min(_FIRST_BACKOFF * 2.0 ** min(failures - 1, 32), _LONGEST_BACKOFF)
