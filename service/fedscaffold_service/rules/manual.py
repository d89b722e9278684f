"""Rounds that the coordinator opens, closes and aborts."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedscaffold._contract.checks import config_from_json, config_to_json
from fedscaffold.errors import WrongState
from fedscaffold_service.rules import ending, membership, quorum, rounds, totals
from fedscaffold_service.rules.records import OpenRound
from fedscaffold_service.rules.state import JobState


def open_round(
    state: JobState, names: Sequence[str], config: Mapping[str, Any], now: float
) -> OpenRound | None:
    """Opens a round, or gives None while `c` is being recomputed after a departure."""
    record = state.record
    _check_manual(state)
    ending.check_not_failed(state)
    if record.round is not None:
        raise WrongState(f"round {record.round.number} of job {record.name!r} is still open")
    if record.phase == "finished" or rounds.has_all_rounds(state):
        raise WrongState(f"job {record.name!r} has finished; configure more rounds to go on")
    if totals.are_awaited(state):
        raise WrongState(f"job {record.name!r} has no totals yet; job.totals() waits for them")
    asked = {membership.enrolled_member(state, name).name for name in names} or (
        state.members.group("present") | state.members.group("absent")
    )
    asked = {name for name in asked if state.trains(state.members[name])}
    if not asked:
        raise WrongState(f"job {record.name!r} has no enrolled member to ask")
    config_json = config_to_json(config_from_json(record.config_json) | dict(config))
    if record.variate_sum_is_stale:
        return None
    return rounds.open_round(state, asked, now, config_json=config_json)


def seal_round(state: JobState, number: int, attempt: int) -> bool:
    """Asks for the attempt to close. False if it is not open."""
    _check_manual(state)
    opened = rounds.open_attempt(state, number, attempt)
    if opened is None:
        return False
    ending.check_not_failed(state)
    if not state.seats.group("submitted"):
        raise WrongState(f"round {number} has no update to count; wait for one, or abort it")
    if len(state.seats.group("submitted")) < (needed := quorum.updates_needed(state)):
        rule = "fixed_members" if state.options.fixed_members else "a site's policy (min_sites)"
        rule = "secure_aggregation" if state.options.secure_aggregation else rule
        raise WrongState(f"round {number} needs {needed} updates, since {rule} asks for as many")
    if not opened.sealed:
        rounds.set_sealed(state, opened, True)
    return True


def abort_round(state: JobState, number: int, attempt: int, now: float) -> None:
    _check_manual(state)
    if rounds.open_attempt(state, number, attempt) is not None:
        rounds.discard_round(state, "the coordinator aborted it", now)


def _check_manual(state: JobState) -> None:
    if not state.options.manual:
        raise WrongState(f"job {state.record.name!r} is not manual: it runs its own rounds")
