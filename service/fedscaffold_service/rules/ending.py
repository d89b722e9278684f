"""The end of a job: the final evaluation, finishing and failing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from fedscaffold.errors import JobFailed
from fedscaffold_service.rules import rounds
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState


def end_training(state: JobState, now: float) -> None:
    rounds.discard_round(state, "the job has had all its rounds", now)
    if state.options.manual or has_no_model(state):
        finish(state, now)
    else:
        state.change(phase="evaluating", evaluated_at=now)


def has_no_model(state: JobState) -> bool:
    return state.options.rounds == 0 and state.models[state.record.model].weights is None


def awaited_evaluators(state: JobState) -> set[str]:
    return {*_willing(state), *_owing_scores(state)}


def _willing(state: JobState) -> Iterator[str]:
    """The members that may yet evaluate. One whose program has crashed may be starting again."""
    members, settled = state.members, (state.record.model, "settled")
    crashed = (n for n in members.group("absent") if members[n].failure == "command")
    restarting = (name for name in crashed if members[name].final_evaluation != settled)
    names = chain(unsettled_members(state), restarting)
    return (name for name in names if not members[name].declines_evaluation)


def _owing_scores(state: JobState) -> list[str]:
    """The members that the job awaits however long: for their score alone, or in their queue."""
    everyone = state.options.rounds == 0 and not state.options.min_clients
    if not (everyone or state.members.sums["evaluating_only"] or state.members.sums["queued"]):
        return []
    settled = (state.record.model, "settled")
    members = (m for m in state.members.values() if m.standing in ("invited", "enrolled"))
    owing = (m for m in members if everyone or m.evaluates_only or (m.queued and m.counted_rounds))
    return [member.name for member in owing if member.final_evaluation != settled]


def lacking_scores(state: JobState) -> int:
    """How many more members must be through with the model of a job that has no rounds."""
    if state.options.rounds != 0:
        return 0
    settled = (state.record.model, "settled")
    given = sum(member.final_evaluation == settled for member in state.members.values())
    return max((state.options.min_clients or 1) - given, 0)


def unsettled_members(state: JobState) -> Iterator[str]:
    """The present members that are not yet through with the latest model."""
    settled = (state.record.model, "settled")
    present = state.members.group("present")
    return (name for name in present if state.members[name].final_evaluation != settled)


def mark_settled_absent(state: JobState) -> None:
    """Marks absent those that have settled their final evaluation, since they have gone home."""
    for name in state.members.group("present") - set(unsettled_members(state)):
        state.change_member(name, present=False)


def begin_final_evaluation(state: JobState, name: str) -> bool:
    """Notes that a member begins. False if it has already evaluated or declined."""
    model = state.record.model
    if state.members[name].final_evaluation == (model, "settled"):
        return False
    state.change_member(name, final_evaluation=(model, "begun"))
    return True


def settle_final_evaluation(state: JobState, name: str, now: float) -> None:
    settled = (state.record.model, "settled")
    if state.members[name].final_evaluation != settled:
        state.change_member(name, final_evaluation=settled)
        state.change(evaluated_at=now)


def takes_evaluation(state: JobState, name: str) -> bool:
    """Whether the job takes this member's evaluation. A finished job's results stand, but one that
    ended with no final evaluation, as a manual job does, still takes it from those who trained.
    """
    record = state.record
    if record.phase != "finished" or state.options.manual:
        return True
    member = state.members[name]
    is_newcomer = record.closed_rounds > 0 and not (member.counted_rounds or member.evaluates_only)
    return record.evaluated_model != record.model and not is_newcomer


def finish_if_evaluated(state: JobState, now: float) -> float:
    """Finishes the job once nobody is awaited. Returns when time alone could finish it."""
    awaited_until = _awaited_until(state)
    # A masked sum that loses a site takes back its evaluation, and so opens the model's again.
    evaluated = None if now < awaited_until else state.record.model
    if state.record.evaluated_model != evaluated:
        state.change(evaluated_model=evaluated)
    if evaluated is None:
        return awaited_until
    if not state.members.sums["evaluation_offers"]:
        finish(state, now)
    return math.inf


def _awaited_until(state: JobState) -> float:
    willing, begun = [state.members[n] for n in _willing(state)], (state.record.model, "begun")
    is_under_way = any(m.present and m.final_evaluation == begun for m in willing)
    if is_under_way or lacking_scores(state) or _owing_scores(state):
        return math.inf
    return state.record.evaluated_at + state.options.presence_timeout if willing else -math.inf


@dataclass(frozen=True)
class Publishing:
    """Which evaluations' totals are final. Whoever first needs them has them added up."""

    before_model: int
    least_members: int

    @classmethod
    def of(cls, state: JobState) -> "Publishing | None":
        if not state.record.has_evaluation_sums:
            return None
        return cls(first_open_evaluation(state), state.options.min_sum_sites)


def first_open_evaluation(state: JobState) -> int:
    """The first model that sites may still evaluate. They are done with each before it."""
    record = state.record
    if record.round is not None:
        return record.model + (record.round.sealed and record.round.number > 0)
    is_owed = record.phase == "evaluating" and (lacking_scores(state) or _owing_scores(state))
    is_over = record.phase in ("evaluating", "finished") and (
        record.evaluated_model == record.model or not (is_owed or any(_willing(state)))
    )
    return record.model + is_over


def finish(state: JobState, now: float) -> None:
    if state.record.phase != "finished":
        rounds.discard_round(state, "the job was finished", now)
        state.change(phase="finished", failure="")
        state.note("finished", f"finished at model {state.record.model}")


def fail(state: JobState, why: str) -> None:
    state.change(phase="failed", failure=f"job {state.record.name!r} failed: {why}")
    state.note("failed", f"failed: {why}")


def fail_in_transfer(state: JobState, name: str, blob: Blob, corruption: str) -> None:
    """Fails the job, since a blob that the member needs to train or evaluate is corrupt."""
    if state.record.phase in ("running", "evaluating"):
        if blob == state.members[name].variate:
            fail(state, f"{corruption}; it is member {name!r}'s, and eviction drops it")
        else:
            fail(state, f"{corruption}; member {name!r} needed it")


def check_not_failed(state: JobState) -> None:
    if state.record.phase == "failed":
        raise JobFailed(state.record.failure)
