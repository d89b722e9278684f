"""Joining and departing, and what they do to the server's variate."""

from typing import Literal

from msgspec.structs import replace

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.words import MOST_SITES
from fedscaffold.errors import (
    LimitExceeded,
    MemberDisplaced,
    MemberEvicted,
    MemberNotFound,
    WrongState,
)
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules import weighting
from fedscaffold_service.rules.records import Identity, Member, ServerVariate
from fedscaffold_service.rules.state import JobState

LEFT = "it left"


def known_member(state: JobState, name: str) -> Member:
    member = state.members.get(name)
    if member is None:
        raise MemberNotFound(f"job {state.record.name!r} has no member {quoted(name)}")
    return member


def check_not_evicted(state: JobState, name: str) -> None:
    if known_member(state, name).standing == "evicted":
        raise MemberEvicted(
            f"member {quoted(name)} was evicted from job {state.record.name!r}, "
            "and stays out until the coordinator enrolls it again"
        )


def enrolled_member(state: JobState, name: str) -> Member:
    member = known_member(state, name)
    if member.standing != "enrolled":
        raise MemberNotFound(
            f"member {quoted(name)} of job {state.record.name!r} is {member.standing}, not enrolled"
        )
    return member


def enroll(state: JobState, name: str, examples: int | None, limits: Limits, now: float) -> None:
    """Enrolls a member. It has the initial variate, so the stored sum of the others' stands."""
    member = _member_or_newcomer(state, name, limits)
    weighting.check_examples(state, member, examples)
    if examples := examples or member.examples:
        weighting.set_examples(state, member, examples, now)
    elif name not in state.members:
        state.members.put(name, member)
    _mark_enrolled(state, member)


def enroll_to_evaluate(state: JobState, name: str, limits: Limits) -> None:
    """Enrolls a member that has test rows only, and so no weight, sums or seat."""
    member = _member_or_newcomer(state, name, limits)
    has_update = member.counted_rounds or member.variate or name in state.seats.group("submitted")
    if has_update or member.sums or member.in_totals:
        raise WrongState(
            f"member {quoted(name)} has given job {state.record.name!r} sums or an update, so it "
            "cannot now only evaluate; go on with its training rows, or have a new job created"
        )
    state.members.put(name, replace(member, evaluates_only=True, examples=None))
    if name in state.seats:
        state.change_seat(name, status="dropped", reason="it only evaluates")
    _mark_enrolled(state, member)


def _mark_enrolled(state: JobState, member: Member) -> None:
    if member.standing != "enrolled":
        name = member.name
        state.change_member(name, standing="enrolled", enrollment=member.enrollment + 1, left=False)
        state.note("enrolled", f"member {name!r} enrolled", name)


def check_is_expected(state: JobState, name: str) -> None:
    """Refuses an unknown name while a named member is awaited, since it is likely a typo."""
    if name in state.members or state.options.manual or state.options.min_clients:
        return
    invited = (state.members[each] for each in sorted(state.members.group("invited")))
    if awaited := [member.name for member in invited if member.token_hash is None]:
        raise MemberNotFound(
            f"job {state.record.name!r} has no member {quoted(name)}, and is waiting for "
            f"{listed(awaited)}; check the name, or have the coordinator add it with `site add`"
        )


def set_process(state: JobState, name: str, process: str, min_sites: int) -> None:
    """Notes the member's process. The calls of the one before it fail from now on."""
    member = state.members[name]
    if process and process != member.process:
        state.change_member(name, process=process, displaced_process=member.process)
        state.change_member(name, refusals=(), failure="", stopped=False, queued=False)
        state.woken.add(name)
    if min_sites != member.min_sites:
        state.change_member(name, min_sites=min_sites)


def check_process(state: JobState, name: str, process: str) -> None:
    if process and state.members[name].process not in ("", process):
        raise MemberDisplaced(
            f"another process has joined job {state.record.name!r} as {quoted(name)}, and has "
            "taken this one's place; each site needs a name of its own, and one Client"
        )


def depart(state: JobState, name: str, standing: Literal["retired", "evicted"], why: str) -> None:
    member = known_member(state, name)
    if member.standing == standing or (standing, member.standing) == ("retired", "invited"):
        return
    remains = Member(
        name,
        standing,
        enrollment=member.enrollment,
        examples=member.examples,
        privacy=member.privacy,
        in_totals=member.in_totals,
        rows_digest=member.rows_digest if member.in_totals else "",
        token_hash=None if standing == "evicted" else member.token_hash,
        identity=member.identity,
        ended_identity_hash=member.ended_identity_hash,
        process=member.process,
        min_sites=member.min_sites,
        refusals=member.refusals,
        failure=member.failure,
        stopped=member.stopped,
        findings=member.findings,
        summary=member.summary,
        evaluates_only=member.evaluates_only,
        bytes_down=member.bytes_down,
        bytes_up=member.bytes_up,
        final_evaluation=member.final_evaluation if state.options.rounds == 0 else None,
        counted_rounds=member.counted_rounds,
        last_round=member.last_round,
        left=why == LEFT,
        departed_at=state.record.model,
    )
    state.members.put(name, remains)
    if member.has_variate:
        state.change(variate_sum_is_stale=True)
    if name in state.seats:
        state.change_seat(name, status="dropped", reason=why, update=None, update_norm=None)
    state.woken.add(name)
    state.note(standing, f"member {name!r} is out: {why}", name)


def reset_variates(state: JobState) -> None:
    """Resets the variates. A new enrollment tells a client that keeps its c_i that it is void."""
    for member in list(state.members.values()):
        if member.standing == "enrolled":
            state.change_member(
                member.name,
                enrollment=member.enrollment + 1,
                variate=None,
                variate_key=b"",
                variate_magnitude=0.0,
                variate_round=None,
            )
    state.change(variate_sum=None, variate_sum_is_stale=False, variate_peak=0.0)


def end_access(state: JobState, name: str) -> None:
    """Ends a member's access, by token and by identity alike. It keeps its variate."""
    known_member(state, name)
    state.change_member(name, token_hash=None, identity=None)
    state.woken.add(name)


def admits(state: JobState, identity: Identity) -> bool:
    member = state.members.get(identity.name)
    return member is not None and member.identity == identity.id and member.standing != "evicted"


def end_identity_token(state: JobState, identity: Identity) -> None:
    if admits(state, identity):
        state.change_member(identity.name, ended_identity_hash=identity.ended_hash)
        state.woken.add(identity.name)


def give_access(state: JobState, name: str, limits: Limits, **credential: str | None) -> None:
    """Sets a member's token or identity. It enrolls nobody: `c` moves only when the site comes."""
    if name in state.members:
        check_not_evicted(state, name)
    else:
        state.members.put(name, _member_or_newcomer(state, name, limits))
    state.change_member(name, lazily=False, **credential)
    state.woken.add(name)


def has_stayed(state: JobState, member: Member) -> bool:
    """Whether it is enrolled, or went home only after the last round."""
    went_home = member.departed_at == state.record.model and state.record.phase == "finished"
    return member.standing == "enrolled" or (member.standing == "retired" and went_home)


def carried_over(state: JobState) -> tuple[Member, ...]:
    """The members that a fork starts with. It waits for those that stayed to the end."""
    return tuple(
        Member(
            member.name,
            "invited" if has_stayed(state, member) else member.standing,
            privacy=member.privacy,
            identity=member.identity,
        )
        for member in state.members.values()
    )


def count_bytes(state: JobState, name: str, down: int, up: int) -> None:
    if (member := state.members.get(name)) is not None:
        moved = {"bytes_down": member.bytes_down + down, "bytes_up": member.bytes_up + up}
        state.change_member(name, lazily=state.record.phase != "finished", **moved)


def total_weight(state: JobState) -> int:
    return state.members.sums["weight"]


def own_variate_weight(state: JobState) -> int:
    """The weight of the members with a variate of their own."""
    return state.members.sums["own_variate_weight"]


def server_variate(state: JobState) -> ServerVariate:
    """`c` between rounds, provided that the stored sum is not stale."""
    record, weight, own = state.record, total_weight(state), own_variate_weight(state)
    return ServerVariate(record.variate_sum, record.initial_variates, weight - own, weight)


def _member_or_newcomer(state: JobState, name: str, limits: Limits) -> Member:
    if name in state.members:
        return state.members[name]
    limits.check("max_members", len(state.members) + 1, "the number of members")
    if state.options.secure_aggregation and len(state.members) >= MOST_SITES:
        raise LimitExceeded(f"a job with secure_aggregation takes at most {MOST_SITES} members")
    return Member(name, "invited")
