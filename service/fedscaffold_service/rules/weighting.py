"""How a member gets its weight, and the refusal of a job in which only some members have one."""

from msgspec.structs import replace

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.records import Participant
from fedscaffold.errors import InvalidRequest, InvalidUpdate
from fedscaffold_service.rules.records import Member, Seat, StoredUpdate
from fedscaffold_service.rules.state import JobState


def check_examples(state: JobState, member: Member, examples: int | None) -> None:
    """Checks the examples of a member that enrolls. In a job with sums, they may come later."""
    if state.options.weighting != "examples":
        return
    if examples is None and member.examples is None and not state.options.sums:
        raise InvalidRequest(
            f"job {state.record.name!r} is weighted by examples, "
            f"so member {quoted(member.name)} must give its number of examples"
        )
    if member.standing == "enrolled" and len({examples, member.examples} - {None}) > 1:
        raise InvalidRequest(
            f"member {quoted(member.name)} is enrolled with {member.examples} examples, not "
            f"{examples}; to change its weight, it must leave or be evicted, and enroll again"
        )


def set_examples(state: JobState, member: Member, examples: int, now: float) -> None:
    """Sets a weight. The job's first takes back the open round's updates that came without."""
    name = member.name
    if examples == member.examples and member.standing == "enrolled":
        return
    is_first = state.options.weighting == "auto" and not state.members.sums["weighed"]
    submitted = sorted(state.seats.group("submitted") - {name}) if is_first else []
    unweighed = [each for each in submitted if _needs_weight(state.seats[each])]
    if unweighed and state.options.manual:
        raise InvalidUpdate(_mixed(unweighed, [name]))
    for each in unweighed:
        why = _mixed([each], [name])
        state.change_seat(
            each, status="failed", reason=why, refusal=why, update=None, answered_at=now, failures=1
        )
    state.members.put(name, replace(member, examples=examples))
    if member.has_variate and state.options.weighting != "uniform":
        state.change(variate_sum_is_stale=True)


def weigh_by_update(
    state: JobState, name: str, update: StoredUpdate, report: Participant, now: float
) -> None:
    if state.options.weighting != "auto" or state.members[name].examples is not None:
        return
    if report.examples:
        set_examples(state, state.members[name], report.examples, now)
    elif state.members.sums["weighed"] and _came_from_rows(update, report):
        enrolled = (member for member in state.members.values() if member.standing == "enrolled")
        raise InvalidUpdate(_mixed([name], sorted(m.name for m in enrolled if m.examples)))


def _needs_weight(seat: Seat) -> bool:
    return seat.update is not None and _came_from_rows(seat.update, seat.participant)


def _came_from_rows(update: StoredUpdate, report: Participant) -> bool:
    return not update.took_no_step and report.examples != 0


def _mixed(without: list[str], weighed: list[str]) -> str:
    return (
        f"{listed(without)} gave no number of examples, though {listed(weighed)} did, and the job "
        "weighs sites by them; give Client(examples=...) at every site, or create the job with "
        "weighting='uniform'"
    )
