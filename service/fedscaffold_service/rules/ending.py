"""The end of a job: the final evaluation, finishing and failing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fedscaffold.errors import JobFailed
from fedscaffold_service.rules import rounds
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState


def end_training(state: JobState, now: float) -> None:
    rounds.discard_round(state, "the job has had all its rounds", now)
    if state.options.manual:
        finish(state, now)
    else:
        state.change(phase="evaluating", evaluated_at=now)


def awaited_evaluators(state: JobState) -> Iterator[str]:
    return (
        name for name in unsettled_members(state) if not state.members[name].declines_evaluation
    )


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
    is_newcomer = record.closed_rounds > 0 and not state.members[name].counted_rounds
    return record.evaluated_model != record.model and not is_newcomer


def finish_if_evaluated(state: JobState, now: float) -> float:
    """Finishes the job once nobody is awaited. Returns when time alone could finish it."""
    if next(awaited_evaluators(state), None) is not None:
        if now < (given_up_at := state.record.evaluated_at + state.options.presence_timeout):
            return given_up_at
        begun = (state.record.model, "begun")
        if any(state.members[n].final_evaluation == begun for n in awaited_evaluators(state)):
            return math.inf
    state.change(evaluated_model=state.record.model)
    finish(state, now)
    return math.inf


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
    is_over = record.phase in ("evaluating", "finished") and (
        record.evaluated_model == record.model or next(awaited_evaluators(state), None) is None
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
