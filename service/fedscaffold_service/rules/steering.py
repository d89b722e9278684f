"""The two ways to change a job's course and resume it: new options, and a rollback."""

from collections.abc import Mapping
from typing import Any

from fedscaffold._contract.options import FIXED_OPTIONS, check_needs_no_model, with_options
from fedscaffold.errors import InvalidOption, WrongState
from fedscaffold_service.rules import (
    convergence,
    ending,
    membership,
    presence,
    ranking,
    rounds,
    totals,
)
from fedscaffold_service.rules.records import Blob, KeptModel, StoredRoundSummary
from fedscaffold_service.rules.state import JobState, option_fields


def configure(state: JobState, changes: Mapping[str, Any], now: float) -> None:
    before = state.options
    options = with_options(before, changes)
    for name in FIXED_OPTIONS:
        if getattr(options, name) != getattr(before, name):
            raise InvalidOption(f"{name} is fixed for the life of a job")
    if ending.has_no_model(state):
        check_needs_no_model(options)
    is_summing = totals.are_awaited(state) and state.members.sums["trainers"]
    is_scoring = state.record.phase == "evaluating" and state.members.sums["evaluation_offers"]
    if "config" in changes and options.secure_aggregation and (is_summing or is_scoring):
        raise WrongState(
            "the config cannot change until the totals are fixed, since sites can add up masked "
            "sums only with sites that were given the same"
        )
    if options.presence_timeout != before.presence_timeout:
        # Sites learn the new pace at their next heartbeat.
        presence.renew_presence(state, now + presence.heartbeat_seconds(state))
    fields = option_fields(options)
    if "config" not in changes:
        del fields["config_json"]
    state.change(**fields)
    still_kept = {array.name for array in state.algorithm.keeps}
    state.change(arrays={n: blob for n, blob in state.record.arrays.items() if n in still_kept})
    extended = "rounds" in changes or "tolerance" in changes
    if extended and (options.rounds, options.tolerance) != (before.rounds, before.tolerance):
        state.change(movement=None)
    extended = extended and not rounds.has_all_rounds(state)
    if state.record.phase == "failed" and not convergence.divergence(state):
        state.change(phase="running", failure="", failed_attempts=0, retry_at=0.0)
        presence.renew_round_timeout(state, state.seats, now)
    elif state.record.phase in ("evaluating", "finished") and extended:
        # Its sites have gone home, so it starts as a new job does.
        state.change(phase="waiting")
        ending.mark_settled_absent(state)
    state.note("configured", f"configured {', '.join(changes) or 'nothing'}")


def roll_back(state: JobState, source: int, copy: Blob | None, best: int | None, now: float) -> int:
    """Makes `copy`, which holds model `source`, the next model, and returns its number.

    The job moves forward to the copy, so that no number is reused.
    """
    if rounds.next_attempt(state)[0] == 0:
        raise WrongState(f"job {state.record.name!r} is in its warm start, with nothing to undo")
    rounds.discard_round(state, f"the job was rolled back to model {source}", now)
    _resume(state, now)
    membership.reset_variates(state)
    number, attempt = rounds.next_attempt(state)
    sequence = state.record.sequence + 1
    state.new_history.append(
        StoredRoundSummary(sequence, number, attempt, now, now, None, {}, [], rolled_back_to=source)
    )
    lost = number - source + (kept.lost_rounds if (kept := state.models.get(source)) else 0)
    state.models.put(number, KeptModel(number, copy, lost_rounds=lost))
    state.change(model=number)
    ranking.drop_old_models(state, besides={best}, last=source)
    oldest = next(iter(state.models))
    undone = (*state.record.undone, (source + 1, number - 1))
    state.change(
        sequence=sequence,
        attempts=0,
        arrays={},
        undone=tuple((first, last) for first, last in undone if last >= max(first, oldest)),
        growth=None,
    )
    state.note("rolled_back", f"rolled back: model {number} is a copy of model {source}")
    return number


def _resume(state: JobState, now: float) -> None:
    """Resumes a failed job. A finished one stays finished."""
    state.change(failed_attempts=0, retry_at=0.0)
    if state.record.phase == "failed":
        state.change(phase="running", failure="")
    elif state.record.phase == "evaluating":
        ending.mark_settled_absent(state)
        state.change(evaluated_at=now)
