"""What the sites' policies have refused. Each site enforces its own, and only reports it here."""

from collections import defaultdict
from collections.abc import Iterator

from fedscaffold._contract.checks import listed
from fedscaffold_service.rules import ending
from fedscaffold_service.rules.state import JobState

_MOST_REFUSALS, _MOST_REMARKS = 8, 3


def record_refusal(state: JobState, name: str, refusal: str, stops: bool) -> None:
    """Records a policy's refusal. A job fails if it cannot do without a member that stops."""
    member = state.members[name]
    if refusal not in member.refusals:
        state.change_member(name, refusals=(*member.refusals, refusal)[-_MOST_REFUSALS:])
        state.note("refusal", _remark([name], refusal), name)
    is_needed = state.options.fixed_members and member.in_totals
    if stops and is_needed and state.record.phase in ("waiting", "running"):
        ending.fail(state, _remark([name], refusal))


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
