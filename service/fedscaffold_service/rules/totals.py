"""The sums that members give before a job starts, and which totals may be shown.

Two totals that differ by one member would reveal its sums. So a job only ever has one of those
sums, and withholds such a total of an evaluation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.records import ReceiptStatus
from fedscaffold._contract.sums import Shapes
from fedscaffold.errors import WrongState
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules import membership, quorum
from fedscaffold_service.rules.records import Blob, StoredCoverage, StoredSums
from fedscaffold_service.rules.state import JobState


@dataclass(frozen=True)
class Plan:
    """The inputs of the totals."""

    shapes: Shapes
    addends: dict[str, StoredSums]
    """By member, in the order of their names."""

    @property
    def blobs(self) -> list[Blob | None]:
        return [blob for sums in self.addends.values() for blob in sums.blobs]


@dataclass(frozen=True)
class EvaluationPlan(ABC):
    """The inputs of an evaluation's total, where the members' offers are in the job's state."""

    name: str
    model: int
    average: bool
    members: list[str]
    examples: int
    shapes: Shapes

    @property
    @abstractmethod
    def blobs(self) -> list[Blob | None]: ...


def forget_offers(state: JobState, name: str, members: Iterable[str]) -> None:
    """Forgets those members' offers for the sum of one model's evaluations."""
    for member in members:
        offers = state.members[member].evaluation_offers
        kept = {each: offer for each, offer in offers.items() if each != name}
        state.change_member(member, evaluation_offers=kept)


def are_awaited(state: JobState) -> bool:
    return bool(state.options.sums) and state.record.totals is None


def check_takes_sums(state: JobState) -> None:
    if not state.options.sums:
        raise WrongState(f"job {state.record.name!r} takes no sums; it was created without `sums`")


def check_knows_its_members(state: JobState) -> None:
    """Refuses a site while the job does not know whom to await, since totals are fixed once."""
    options = state.options
    if (options.sums or options.rounds == 0) and not (state.members or options.min_clients):
        task = "adds up sums" if options.sums else "is scored"
        raise WrongState(
            f"job {state.record.name!r} {task} once, so it must know whom to wait for; have "
            "the coordinator name its sites, with `sites` or add_site, or configure min_clients"
        )


def judge(state: JobState, name: str, examples: int, limits: Limits, now: float) -> ReceiptStatus:
    """Judges a member's sums, and sets its weight, which it needs even if they are too late."""
    if state.members[name].evaluates_only:
        return "stale"
    how = state.options.weighting
    is_weight = how == "examples" or (how == "auto" and state.members[name].examples is None)
    membership.enroll(state, name, examples if is_weight else None, limits, now)
    member = state.members[name]
    if member.in_totals or _has_given(state, name):
        return "duplicate"
    is_wanted = name in (state.record.summed_members or [name])
    return "accepted" if are_awaited(state) and is_wanted else "stale"


def _has_given(state: JobState, name: str) -> bool:
    return (sums := state.members[name].sums) is not None and sums.is_given


def check_has_given(state: JobState, name: str) -> None:
    """Refuses to have a member wait for the totals or a round that is in turn waiting for it."""
    member = state.members[name]
    lacks_weight = state.options.weighting == "examples" and member.examples is None
    is_wanted = name in (state.record.summed_members or [name])
    lacks_sums = are_awaited(state) and is_wanted and member.sums is None
    if (lacks_weight or lacks_sums) and not member.evaluates_only:
        raise WrongState(
            f"job {state.record.name!r} needs the sums {listed(state.options.sums)} from member "
            f"{quoted(name)} first; give them with submit_sums"
        )


def missing_sums(state: JobState) -> Iterator[str]:
    """The members whose sums the job waits for. With `min_clients`, only those that are here."""
    groups = ["present"] if state.options.min_clients else ["present", "absent", "invited"]
    names = (name for group in groups for name in state.members.group(group))
    members = (state.members[name] for name in state.record.summed_members or names)
    return (m.name for m in members if not (_has_given(state, m.name) or m.evaluates_only))


def sums_needed(state: JobState) -> int:
    return len(state.record.summed_members) or max(
        quorum.members_to_start(state), state.options.min_sum_sites
    )


def is_due(state: JobState) -> bool:
    return (
        state.members.sums["with_sums"] >= sums_needed(state)
        and state.record.phase in ("waiting", "running")
        and next(missing_sums(state), None) is None
    )


def plan(state: JobState) -> Plan | None:
    if not is_due(state):
        return None
    names = state.record.summed_members or sorted(state.members)
    addends = {n: sums for n in names if (sums := state.members[n].sums) and sums.is_given}
    return Plan(state.options.sums, addends)


def commit(state: JobState, done: Plan, total: Blob | None) -> None:
    """Fixes the totals and forgets each member's sums."""
    examples = sum(sums.examples for sums in done.addends.values())
    state.change(totals=StoredSums(total, examples))
    for name in [member.name for member in state.members.values() if member.sums]:
        state.change_member(name, sums=None, in_totals=name in done.addends)
    state.woken.update(state.members)
    state.note("totals", f"the totals cover {len(done.addends)} members and {examples} rows")


def covered(state: JobState) -> list[str]:
    return sorted(member.name for member in state.members.values() if member.in_totals)


def mismatch(state: JobState) -> str:
    """How the members differ from those in the totals, if they do."""
    if state.record.totals is None:
        return ""
    enrolled = {*state.members.group("present"), *state.members.group("absent")}
    enrolled = {name for name in enrolled if not state.members[name].evaluates_only}
    summed = set(covered(state))
    parts = (("leave out", enrolled - summed), ("still include", summed - enrolled))
    found = [f"{verb} {listed(sorted(names))}" for verb, names in parts if names]
    return f"the totals {', and '.join(found)}" if found else ""


def revealed_by(members: list[str], published: Iterable[StoredCoverage], least: int) -> list[str]:
    """The few whose sums would follow from an evaluation's total and one that is shown."""
    for earlier in published:
        differing = set(members).symmetric_difference(earlier.members)
        if not differing and (earlier.shapes or earlier.would_reveal):
            return earlier.would_reveal  # it has been compared with all the others
        if earlier.shapes and len(differing) < least:
            return sorted(differing)
    return []
