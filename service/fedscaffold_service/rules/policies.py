"""What sites report outside a round: their policies' refusals, failures, and odd columns."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NoReturn

from fedscaffold._contract.checks import config_from_json, listed, quoted
from fedscaffold._contract.records import FAILURES, check_findings
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold_service.rules import ending, presence
from fedscaffold_service.rules.state import JobState

_MOST_REFUSALS, _MOST_REMARKS = 8, 3


def record_refusal(state: JobState, name: str, refusal: str, stops: bool) -> None:
    """Records a policy's refusal. A job fails if it cannot do without a member that stops."""
    member = state.members[name]
    if refusal not in member.refusals:
        state.change_member(name, refusals=(*member.refusals, refusal)[-_MOST_REFUSALS:])
        state.note("refusal", _remark([name], refusal), name)
    if stops:
        state.change_member(name, stopped=True)
    is_needed = state.options.fixed_members and member.in_totals
    if stops and is_needed and state.record.phase in ("waiting", "running"):
        ending.fail(state, _remark([name], refusal))


def record_failure(state: JobState, name: str, failure: str) -> None:
    """Records why a site's program has stopped. The job waits, since the site may start again."""
    if failure not in FAILURES:
        raise InvalidRequest(f"a failure is one of {listed(FAILURES)}, not {quoted(failure)}")
    member = state.members[name]
    presence.mark_absent(state, name, FAILURES[failure])
    # What the program itself has said is more exact than that it then exited.
    is_explained = member.stopped and member.failure in ("", "data")
    if failure != member.failure and not (is_explained and failure in ("command", "ended")):
        state.change_member(name, failure=failure, stopped=True, queued=False)
        state.note("failure", f"member {name!r} has failed: {FAILURES[failure]}", name)


def record_queued(state: JobState, name: str) -> None:
    presence.mark_absent(state, name, "its site is busy with another job")
    state.change_member(name, queued=True)


def record_columns(state: JobState, name: str, findings: dict[str, str], summary: str) -> None:
    check_findings(findings, config_from_json(state.record.config_json))
    state.change_member(name, findings=findings, summary=summary)


def failures(state: JobState) -> Iterator[str]:
    """The failures that hold a job up."""
    failed = [m for m in state.members.values() if m.failure and m.standing != "evicted"]
    for failure, why in FAILURES.items():
        if names := sorted(member.name for member in failed if member.failure == failure):
            yield f"{listed(names)} failed: {why}"


def findings(state: JobState) -> Iterator[str]:
    found = sorted((m.name, *each) for m in state.members.values() for each in m.findings.items())
    for name, column, kind in found[:_MOST_REMARKS]:
        yield f"at {quoted(name)}, column {quoted(column)} is {'on ' * ('scale' in kind)}{kind}"
    if more := len(found[_MOST_REMARKS:]):
        yield f"the members' findings name {more} more"


def refuse_unmasked(state: JobState, name: str) -> NoReturn:
    """Refuses a site that cannot mask. Unlike other refusals, it leaves a word for the status."""
    why = (
        "secure_aggregation: its site cannot mask; upgrade fedscaffold there, or fork the job with "
        "secure_aggregation=False"
    )
    if name in state.members:
        record_refusal(state, name, why, stops=False)
    raise WrongState(f"job {state.record.name!r} refuses member {name!r}, since it has {why}")


def remarks(state: JobState) -> Iterator[str]:
    """The refusals that the status should tell of, besides any that has failed the job."""
    names = defaultdict(list)
    for member in state.members.values():
        for refusal in member.refusals:
            if refusal not in state.record.failure:
                names[refusal].append(member.name)
    for refusal in sorted(names)[:_MOST_REMARKS]:
        yield _remark(sorted(names[refusal]), refusal)


def _remark(names: list[str], refusal: str) -> str:
    return f"the policy of {listed(names)} refuses something ({refusal})"
