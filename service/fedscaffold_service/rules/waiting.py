"""Says what a job is waiting for."""

from dataclasses import dataclass

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.own_statistics import remedy
from fedscaffold_service.rules import convergence, ending, policies, quorum, rounds, totals
from fedscaffold_service.rules.records import OpenRound
from fedscaffold_service.rules.state import JobState

_MOST_NAMED = 5


@dataclass(frozen=True)
class Waiting:
    detail: str
    members: tuple[str, ...] = ()


def waiting_for(state: JobState) -> Waiting:
    waiting, stepless = _by_phase(state), state.record.stepless
    misfits = sorted(m.name for m in state.members.values() if m.needs_own_statistics)
    remarks = (
        waiting.detail,
        stepless and f"{listed(stepless)} took no step in the last round",
        *policies.remarks(state),
        totals.mismatch(state),
        misfits and remedy(misfits),
    )
    return Waiting("; ".join(str(remark) for remark in remarks if remark), waiting.members)


def _shortfall(state: JobState) -> str:
    """The members that counted in fewer than all rounds, the fewest first."""
    closed = state.record.closed_rounds
    counts = ((member.counted_rounds, member.name) for member in state.members.values())
    if not (short := sorted(each for each in counts if each[0] < closed)):
        return ""
    named = ", ".join(f"{quoted(name)} in {count}" for count, name in short[:_MOST_NAMED])
    rest = f", and {len(short) - _MOST_NAMED} more in fewer than all" * (len(short) > _MOST_NAMED)
    return f"; of its {closed} round{'s' * (closed > 1)}, it counted {named}{rest}"


def _by_phase(state: JobState) -> Waiting:
    record = state.record
    if record.phase == "failed":
        return Waiting(record.failure)
    if record.phase == "finished":
        verdicts = convergence.verdict(state) + _shortfall(state)
        if lost := state.models[record.model].lost_rounds:
            verdicts += f"; rollbacks took {lost} of its rounds, so raise rounds to make them up"
        return Waiting(f"finished at model {record.model}{verdicts}")
    if record.phase == "evaluating":
        names = tuple(sorted(ending.awaited_evaluators(state)))
        return Waiting(f"waiting for {listed(names)} to evaluate the final model", names)
    if totals.are_awaited(state):
        return _for_sums(state)
    if record.round is None:
        return _between_rounds(state)
    waiting = _within(state, record.round)
    if not record.round.sealed and (cause := _cause(state)):
        return Waiting(f"{cause}; {waiting.detail}", waiting.members)
    return waiting


def _cause(state: JobState) -> str:
    """Why the open round lacks updates, if it has been offered some or cannot get more."""
    seats = state.seats
    unanswered = sorted(n for each in ("pending", "failed", "absent") for n in seats.group(each))
    if refused := [name for name in unanswered if seats[name].refusal]:
        return f"the update of {listed(refused)} was refused: {seats[refused[0]].refusal}"
    failed = [name for name in unanswered if seats[name].failures]
    if failed and seats.group("pending") <= set(failed) and not state.options.manual:
        return f"member {failed[0]!r} failed: {seats[failed[0]].last_failure}"
    return ""


def _for_sums(state: JobState) -> Waiting:
    if missing_sums := tuple(sorted(totals.missing_sums(state))):
        return Waiting(f"waiting for the sums of {listed(missing_sums)}", missing_sums)
    given, needed = state.members.sums["with_sums"], totals.sums_needed(state)
    if given >= needed:
        return Waiting("adding up the sums")
    option = "min_sum_sites" if needed > (state.options.min_clients or 0) else "min_clients"
    return Waiting(f"waiting for sums: {given} of the {needed} members that {option} asks for")


def _between_rounds(state: JobState) -> Waiting:
    number, attempt = rounds.next_attempt(state)
    if state.record.variate_sum_is_stale:
        return Waiting("recomputing the server's variate after a change in the members")
    if state.options.manual:
        return Waiting(f"waiting for the coordinator to open round {number}")
    present, needed = len(quorum.available(state)), quorum.members_needed(state)
    if present >= needed:
        return Waiting(f"pausing before attempt {attempt} at round {number}")
    away = quorum.unavailable(state)
    detail = f"waiting for members before round {number}: {present} of the {needed} needed present"
    return Waiting(detail + _describe_awaited(state, away), tuple(away))


def _within(state: JobState, opened: OpenRound) -> Waiting:
    if opened.sealed:
        return Waiting(f"closing round {opened.number}")
    seats = state.seats
    if pending := tuple(sorted(seats.group("pending"))):
        return Waiting(f"round {opened.number} is waiting for {listed(pending)}", pending)
    if state.options.manual:
        return Waiting(f"waiting for the coordinator to close round {opened.number}")
    detail = (
        f"round {opened.number} is waiting for more members: it has "
        f"{len(seats.group('submitted'))} of the {quorum.updates_needed(state)} "
        "updates that it needs"
    )
    if opened.min_sites > state.members.sums["trainers"]:
        return Waiting(f"{detail}, by a site's policy (min_sites)")
    failed = sorted(seats.group("failed"))
    away = [name for name in quorum.unavailable(state) if name not in seats.group("submitted")]
    detail += f"; failed: {listed(failed)}" if failed else ""
    return Waiting(detail + _describe_awaited(state, away), tuple(sorted({*failed, *away})))


def _describe_awaited(state: JobState, away: list[str]) -> str:
    """Where the awaited members are, and how to go on without them."""
    labels = {
        "invited": "not joined yet",
        "absent": "absent",
        "retired": "left",
        "evicted": "evicted",
    }
    text = ""
    for group, label in labels.items():
        if names := [name for name in away if name in state.members.group(group)]:
            text += f"; {label}: {listed(names)}"
    if away and state.options.fixed_members:
        return f"{text}; the totals include them, so only a new job can do without them"
    option = "min_clients" if state.record.phase == "waiting" else "quorum"
    if away and not getattr(state.options, option):
        return f"{text}; `fedscaffold member evict` lets the job go on without one"
    if away or state.members.group("evicted") or state.members.group("retired"):
        return f"{text}; a lower {option} would let it go on"
    return text
