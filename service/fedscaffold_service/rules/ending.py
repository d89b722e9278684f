"""The end of a job: the final evaluation, finishing, failing and resuming."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedscaffold._options import FIXED_OPTIONS, with_options
from fedscaffold._values import config_to_json
from fedscaffold.errors import InvalidOption, JobFailed
from fedscaffold_service.rules import presence, rounds
from fedscaffold_service.rules.state import JobState


def end_training(state: JobState, now: float) -> None:
    rounds.discard_round(state, "the job has had all its rounds", now)
    if state.options.manual:
        finish(state, now)
    else:
        state.change(phase="evaluating", evaluated_at=now)


def awaited_evaluators(state: JobState) -> Iterator[str]:
    settled = (state.record.model, "settled")
    present = state.members.group("present")
    return (name for name in present if state.members[name].final_evaluation != settled)


def begin_final_evaluation(state: JobState, name: str) -> bool:
    """False if the member has already evaluated or declined."""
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


def finish_if_evaluated(state: JobState, now: float) -> float:
    """Returns when to look again, if time alone can finish the job."""
    if next(awaited_evaluators(state), None) is not None:
        if now < (given_up_at := state.record.evaluated_at + state.options.presence_timeout):
            return given_up_at
        begun = (state.record.model, "begun")
        if any(state.members[n].final_evaluation == begun for n in awaited_evaluators(state)):
            return math.inf
    finish(state, now)
    return math.inf


def finish(state: JobState, now: float) -> None:
    if state.record.phase != "finished":
        rounds.discard_round(state, "the job was finished", now)
        state.change(phase="finished", failure="")
        state.note("finished", f"finished at model {state.record.model}")


def fail(state: JobState, why: str) -> None:
    state.change(phase="failed", failure=f"job {state.record.name!r} failed: {why}")
    state.note("failed", f"failed: {why}")


def fail_in_transfer(state: JobState, name: str, corruption: str) -> None:
    """A blob that the member needs for its round or its final evaluation is corrupt."""
    if state.record.phase in ("running", "evaluating"):
        own = state.members[name].variate
        if own is not None and own in corruption:
            fail(state, f"{corruption}; it is member {name!r}'s, and eviction drops it")
        else:
            fail(state, f"{corruption}; member {name!r} needed it")


def check_not_failed(state: JobState) -> None:
    if state.record.phase == "failed":
        raise JobFailed(state.record.failure)


def configure(state: JobState, changes: Mapping[str, Any], now: float) -> None:
    before = state.options
    options = with_options(before, changes)
    for name in FIXED_OPTIONS:
        if getattr(options, name) != getattr(before, name):
            raise InvalidOption(f"{name} is fixed for the life of a job")
    if options.presence_timeout != before.presence_timeout:
        # Sites learn the new pace at their next heartbeat.
        presence.renew_presence(state, now + presence.heartbeat_seconds(state))
    if "config" in changes:
        state.change(config_json=config_to_json(options.config))
    state.change(options=dataclasses.replace(options, config={}))
    extended = "rounds" in changes and not rounds.has_all_rounds(state)
    if state.record.phase == "failed":
        state.change(phase="running", failure="", failed_attempts=0, retry_at=0.0)
        presence.renew_round_timeout(state, state.invitations, now)
    elif state.record.phase in ("evaluating", "finished") and extended:
        # Its sites have gone home, so it starts as a new job does.
        state.change(phase="waiting")
        for name in state.members.group("present") - set(awaited_evaluators(state)):
            state.change_member(name, present=False)
    state.note("configured", f"configured {', '.join(changes) or 'nothing'}")
