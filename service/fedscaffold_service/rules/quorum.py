"""Whom a job needs: to start, to open a round and to close one."""

import math
from collections.abc import Set
from fractions import Fraction
from functools import lru_cache

from fedscaffold._contract.options import needs_everyone
from fedscaffold._contract.words import FEWEST_SITES
from fedscaffold_service.rules.state import JobState

_FEWEST_TO_START = 2
# In a round of two, each site can work out the other's update.
_FEWEST_IN_A_ROUND = 3


@lru_cache(1024)
def share_of(fraction: float, members: int) -> int:
    """`fraction · members` rounded down, exact for the decimal typed: 0.29 of 100 is 29."""
    return math.floor(Fraction(repr(fraction)) * members)


def updates_needed(state: JobState) -> int:
    """How many updates a round needs, by the options and the policies of those who submitted."""
    opened = state.record.round
    return max(_quorum(state), opened.min_sites if opened else 1, _fewest_for_masks(state))


def _fewest_for_masks(state: JobState) -> int:
    return FEWEST_SITES if state.options.secure_aggregation else 1


def lack_for_masks(state: JobState) -> str:
    """The remedy for a masked job that knows too few members ever to go on, if it is one."""
    expects_more = state.record.phase == "waiting" and state.options.min_clients
    if expects_more or not state.options.secure_aggregation or _known(state) >= FEWEST_SITES:
        return ""
    return (
        f"secure aggregation needs {FEWEST_SITES} sites, and the job has {_known(state)}; add one, "
        "or fork the job with secure_aggregation=False, in which the service reads each update"
    )


def _known(state: JobState) -> int:
    known = sum(len(state.members.group(group)) for group in ("invited", "present", "absent"))
    return known - state.members.sums["evaluating_only"]


def _quorum(state: JobState) -> int:
    options, trainers = state.options, state.members.sums["trainers"]
    if options.manual and not options.fixed_members:
        return 1
    if needs_everyone(options):
        return max(trainers, 1)
    majority = share_of(options.fraction, options.min_clients or trainers) // 2 + 1
    fewest = _FEWEST_IN_A_ROUND if trainers >= _FEWEST_IN_A_ROUND else 1
    return options.quorum or max(majority, fewest)


def members_to_start(state: JobState) -> int:
    return state.options.min_clients or max(
        _known(state), _FEWEST_TO_START, _fewest_for_masks(state)
    )


def members_needed(state: JobState) -> int:
    """How many must be `available` for a round to open."""
    is_starting = state.record.phase == "waiting" and not state.options.fixed_members
    return members_to_start(state) if is_starting else updates_needed(state)


def available(state: JobState) -> Set[str]:
    """The members that a round can ask now."""
    present = state.members.group("present")
    if state.options.fixed_members or state.members.sums["evaluating_only"]:
        return {name for name in present if state.trains(state.members[name])}
    return present


def unavailable(state: JobState) -> list[str]:
    """The members that the job would ask if they were there."""
    awaits_invited = state.record.phase == "waiting" and not state.options.fixed_members
    return sorted(
        member.name
        for member in state.members.values()
        if (state.trains(member) and not member.present)
        or (awaits_invited and member.standing == "invited")
    )
