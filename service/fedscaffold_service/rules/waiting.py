"""Says what a job is waiting for."""

from dataclasses import dataclass, replace

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.own_statistics import remedy
from fedscaffold._contract.words import FEWEST_SITES
from fedscaffold_service.rules import convergence, ending, policies, quorum, rounds, totals
from fedscaffold_service.rules.membership import has_stayed
from fedscaffold_service.rules.records import JobRecord, Member, OpenRound
from fedscaffold_service.rules.state import JobState

_MOST_NAMED = 5
# A wait is too long once it exceeds both these seconds and this many times the last round.
_SHORTEST_STALL, _STALL_FACTOR = 60.0, 3


@dataclass(frozen=True)
class Waiting:
    detail: str
    members: tuple[str, ...] = ()
    remedy: str = ""
    """What to do about it."""
    activity: str = ""
    problems: tuple[str, ...] = ()
    stalled: bool = False


def waiting_for(state: JobState, now: float = 0.0) -> Waiting:
    waiting, record = _by_phase(state), state.record
    misfits = sorted(m.name for m in state.members.values() if m.needs_own_statistics)
    if record.phase in ("waiting", "running") and (lack := quorum.lack_for_masks(state)):
        waiting = replace(waiting, remedy=lack)
    cause = _cause(state)
    problems = [
        f"{listed(record.stepless)} took no step in the last round" * bool(record.stepless),
        totals.mismatch(state) or "",
        remedy(misfits) if misfits else "",
    ]
    detail = waiting.detail
    if record.phase == "finished":
        detail += convergence.verdict(state) + _shortfall(state)
        if lost := state.models[record.model].lost_rounds:
            problems.insert(
                0, f"rollbacks took {lost} of its rounds, so raise rounds to make them up"
            )
    if queued := [name for name in waiting.members if state.members[name].queued]:
        detail += f"; busy with another job: {listed(queued)}"
    failed = () if record.phase in ("finished", "failed") else tuple(policies.failures(state))
    reported = (*policies.remarks(state), *policies.findings(state))
    remarks = (*failed, cause, detail, waiting.remedy, *problems, *reported)
    without = ""
    if record.phase == "finished":
        without = _finished_without(state)
        problems = [*convergence.doubts(state), without, *problems]
    if odd := sorted(
        m.name for m in state.members.values() if m.findings and m.standing != "evicted"
    ):
        problems.append(f"some columns at {listed(odd)} differ from the other sites'")
    stopped = [name for name in waiting.members if state.members[name].stopped]
    if refusing := [name for name in stopped if not state.members[name].failure]:
        problems.insert(0, f"the policy of {listed(refusing)} refuses the job")
    stalled = bool(waiting.members) and bool(stopped or waiting.remedy or _is_overdue(state, now))
    advice = waiting.remedy
    if stalled or (cause and waiting.members):
        first = "ask there whether the program is running; " * (not queued)
        if cause or stopped:
            first = "mend that, and see that the program is running there; "
        advice = first + (advice or _without_them(state))
    elif record.phase == "finished" and "has not converged" in detail:
        advice = "`fedscaffold job configure --rounds` resumes the job with more rounds"
    elif without:
        advice = "to include a missing site, bring it back and configure the job with more rounds"
    return Waiting(
        "; ".join(filter(None, remarks)),
        waiting.members,
        advice,
        waiting.detail or "waiting for the sites that have failed",
        tuple(filter(None, (*failed, cause, *problems))),
        stalled,
    )


def since(record: JobRecord) -> float:
    """When the present wait began. An older release did not store that."""
    if record.round is not None and record.phase == "running":
        return record.round.opened_at
    return record.since or (0.0 if record.sequence else record.created_at)


def _is_overdue(state: JobState, now: float) -> bool:
    record = state.record
    if record.round and not record.round_seconds and not state.seats.group("submitted"):
        return False  # nothing tells yet how long a round should take
    longest = max(_SHORTEST_STALL, _STALL_FACTOR * record.round_seconds)
    return 0 < since(record) < now - longest


def _finished_without(state: JobState) -> str:
    members = state.members.values()
    gone = sorted(m.name for m in members if m.missed_rounds or not has_stayed(state, m))
    return f"it finished without {listed(gone)}" if gone else ""


def _shortfall(state: JobState) -> str:
    """The members that counted in fewer than all rounds, the fewest first."""
    closed = state.record.closed_rounds
    members = (member for member in state.members.values() if not member.evaluates_only)
    counts = ((member.counted_rounds, member.name) for member in members)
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
        return Waiting(f"finished at model {record.model}")
    if record.phase == "evaluating":
        names = tuple(sorted(ending.awaited_evaluators(state)))
        whom = listed(names) or f"{ending.lacking_scores(state)} more of the sites"
        return Waiting(f"waiting for {whom} to evaluate the final model", names)
    if totals.are_awaited(state):
        return _for_sums(state)
    return _within(state, record.round) if record.round else _between_rounds(state)


def _cause(state: JobState) -> str:
    """Why the open round lacks updates, if it has been offered some or cannot get more."""
    seats, opened = state.seats, state.record.round
    if opened is None or opened.sealed or state.record.phase == "failed":
        return ""
    unanswered = sorted(n for each in ("pending", "failed", "absent") for n in seats.group(each))
    if refused := [name for name in unanswered if seats[name].refusal]:
        return f"the update of {listed(refused)} was refused: {seats[refused[0]].refusal}"
    failed = [name for name in unanswered if seats[name].failures]
    if failed and seats.group("pending") <= set(failed) and not state.options.manual:
        name = failed[0]
        is_refusal = state.members[name].stopped and not state.members[name].failure
        return "" if is_refusal else f"member {name!r} failed: {seats[name].last_failure}"
    return ""


def _for_sums(state: JobState) -> Waiting:
    if missing_sums := tuple(sorted(totals.missing_sums(state))):
        working = [name for name in missing_sums if not state.members[name].failure]
        detail = f"waiting for the sums of {listed(working)}" if working else ""
        return Waiting(detail, missing_sums)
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
    return Waiting(detail + _whereabouts(state, away), tuple(away), _remedy(state, away))


def _within(state: JobState, opened: OpenRound) -> Waiting:
    if opened.sealed:
        offers = {n: s.update.offer for n, s in state.seats.items() if s.update and s.update.offer}
        late = [n for n, offer in offers.items() if not offer.check]
        if late := sorted(late or (n for n, offer in offers.items() if not offer.seed)):
            detail = f"round {opened.number} is waiting for the masked upload of {listed(late)}"
            return Waiting(detail, tuple(late))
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
    awaited = tuple(sorted({*failed, *away}))
    return Waiting(detail + _whereabouts(state, away), awaited, _remedy(state, away))


def _whereabouts(state: JobState, away: list[str]) -> str:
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
    return text


def _remedy(state: JobState, away: list[str]) -> str:
    option = "min_clients" if state.record.phase == "waiting" else "quorum"
    if away and (state.options.fixed_members or not getattr(state.options, option)):
        return _without_them(state)
    if away or state.members.group("evicted") or state.members.group("retired"):
        return f"a lower {option} would let it go on"
    return ""


def _without_them(state: JobState) -> str:
    if state.options.fixed_members and not totals.are_awaited(state):
        return "the totals include them, so only a new job can do without them"
    sites = state.members.sums["trainers"] + len(state.members.group("invited"))
    if (
        state.options.secure_aggregation
        and state.record.phase != "evaluating"
        and sites <= FEWEST_SITES
    ):
        return f"masks need {FEWEST_SITES} sites, so add another before you evict one"
    return "`fedscaffold member evict` lets the job go on without one"


def needs_program(record: JobRecord, member: Member) -> bool:
    """Whether the job still has something for the member's site to do."""
    if record.phase in ("finished", "failed") or member.left:
        return False
    if record.phase == "evaluating":
        is_settled = member.final_evaluation == (record.model, "settled")
        return not is_settled or bool(member.evaluation_offers)
    has_sent_sums = member.sums and member.sums.values  # masked ones need their site until the end
    return record.options.get("rounds") != 0 or not (has_sent_sums or member.evaluates_only)


def is_stalled(state: JobState, name: str) -> bool:
    """Whether the member is there, and the job waits only for some that are not."""
    awaited, present = _by_phase(state).members, state.members.group("present")
    return name in present and bool(awaited) and present.isdisjoint(awaited)
