"""Moves each masked sum from its offers through its roster and uploads to its seeds.

These are rules like those in `rules`: they do no I/O, and are told the time.
"""

import math

from msgspec.structs import replace

from fedscaffold._contract.masks import CHECK_BYTES, Mask
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation.masked.sums import MaskedSum, open_sums
from fedscaffold_service.rules import membership, rounds, schedule
from fedscaffold_service.rules.records import ROUND, Blob, StoredOffer, StoredRoster
from fedscaffold_service.rules.state import JobState


def advance(state: JobState, now: float) -> float:
    """Runs the job's rules and the sums' in turn, until neither has more to do."""
    _advance_sums(state, now)
    moment = schedule.advance(state, now)
    while _advance_sums(state, now):
        moment = schedule.advance(state, now)
    deadlines = (_deadline(state, roster) for roster in state.record.rosters.values())
    return min([moment, *(deadline for deadline in deadlines if deadline > now)])


def note_request(state: JobState, member: str, request: pb.FetchRoundRequest, now: float) -> None:
    key = state.members[member].variate_key
    if key and key not in request.holdings.variates:
        _restart_variates(state, f"member {member!r} no longer has its own", now)


def recover(state: JobState, blob: Blob, now: float) -> bool:
    for each in open_sums(state):
        for member, offer in each.offers().items():
            if offer.words == blob:
                each.give_up(f"the upload of member {member!r} was damaged in the store", now)
                return True
    return False


def _restart_variates(state: JobState, why: str, now: float) -> None:
    """The service cannot take one site's variate out of their sum, so all start afresh."""
    rounds.discard_round(state, f"the variates started afresh, since {why}", now)
    membership.reset_variates(state)
    state.change(variates_restarted=why)
    state.note("restarted", f"the variates start afresh, since {why}")


def _advance_sums(state: JobState, now: float) -> bool:
    """Returns whether it changed anything."""
    if is_stale := state.record.variate_sum_is_stale:
        _restart_variates(state, "a member departed or changed its weight", now)
    return any([is_stale, *(_advance(each, now) for each in open_sums(state))])


def _advance(each: MaskedSum, now: float) -> bool:
    state, offers = each.state, each.offers()
    roster, due = state.record.rosters.get(each.name), each.due_members()
    if offers and state.record.phase == "failed":
        state.woken.update(offers)
        each.give_up("the job failed", now)
        return True
    losses = {
        name: _loss(each, name, offer, bool(roster or due), now) for name, offer in offers.items()
    }
    if lost := {name: why for name, why in losses.items() if why}:
        state.woken.update(lost)
        for name, why in lost.items():
            each.drop(name, why, now)
    elif roster is None:
        if due:
            _fix_roster(each, due, now)
        return bool(due)
    elif missing := [
        n for n, key in roster.keys.items() if n not in offers or offers[n].key != key
    ]:
        _end_roster(each, roster, missing, now)
    elif roster.step == "upload" and all(offers[name].check for name in roster.keys):
        each.note_revealing(list(roster.keys))
        _set_roster(each, replace(roster, step="reveal", since=now))
    elif roster.step == "reveal" and all(offers[name].seed for name in roster.keys):
        own_masks = Mask(subtracted=(offers[name].seed for name in roster.keys))
        if own_masks.check(offers[name].check for name in roster.keys) == bytes(CHECK_BYTES):
            _set_roster(each, replace(roster, step="add"))
        else:
            each.give_up(
                "its sites' masks did not cancel, so their sum is noise", now, may_recur=True
            )
    else:
        return False
    return True


def _loss(each: MaskedSum, name: str, offer: StoredOffer, is_needed: bool, now: float) -> str:
    """Why the sum cannot count on an offer any longer, if it cannot."""
    state = each.state
    member, roster = state.members[name], state.record.rosters.get(each.name)
    if roster and roster.weights.get(name) not in (None, each.weight_of(name)):
        return "its weight was changed"
    if offer.seed or (roster and roster.step == "add"):
        return ""
    if offer.process != member.process:
        return "its site was restarted before the sum was made"
    if is_needed and not member.present:
        return f"silent for {state.options.presence_timeout:g} s"
    if (
        roster
        and roster.step == "reveal"
        and name in roster.keys
        and now >= _deadline(state, roster)
    ):
        return "it did not reveal its seed"
    is_late = roster and not offer.check and now >= _deadline(state, roster)
    if is_late and sum(bool(other.check) for other in each.offers().values()) >= each.fewest():
        return "its upload took longer than round_timeout"
    return ""


def _deadline(state: JobState, roster: StoredRoster) -> float:
    options = state.options
    if roster.step == "reveal":  # which takes a site no time
        return roster.since + options.presence_timeout
    return roster.since + (options.round_timeout or math.inf)


def _fix_roster(each: MaskedSum, members: list[str], now: float) -> None:
    state, offers = each.state, each.offers()
    number = state.record.last_roster + 1
    keys, weights = {n: offers[n].key for n in members}, {n: each.weight_of(n) for n in members}
    stored = StoredRoster(number, keys, weights, now)
    roster = each.roster_of(number, members)
    unchanged = {
        place: name for offer in offers.values() for place, name in offer.unchanged.items()
    }
    if each.name != ROUND and len(members) < state.options.min_sum_sites:
        stored = replace(stored, step="add")  # with no upload, to record that it has no total
    elif fault := roster.fault() or roster.exposed_tensor(unchanged):
        state.woken.update(offers)
        each.give_up(fault, now, may_recur=True)
        return
    elif restarting := [s.member for s in roster.statements if s.restarts_variates]:
        why = f"member {restarting[0]!r} stopped training a corrected tensor"
        stored = replace(stored, restarts_variates=why)
    state.change(last_roster=number)
    _set_roster(each, stored)


def _end_roster(each: MaskedSum, roster: StoredRoster, missing: list[str], now: float) -> None:
    """Ends a roster that has lost members, or all of them, as when its sum has been made."""
    state = each.state
    state.change(rosters={n: r for n, r in state.record.rosters.items() if n != each.name})
    state.woken.update(roster.keys)
    if len(missing) == len(roster.keys):
        if roster.restarts_variates and roster.step == "add":
            _restart_variates(state, roster.restarts_variates, now)
    elif roster.step == "upload":
        for name, offer in each.offers().items():
            each.put(name, replace(offer, words=None, check=b""))
    else:
        each.give_up(f"member {missing[0]!r} was lost while the sites revealed their seeds", now)


def _set_roster(each: MaskedSum, roster: StoredRoster) -> None:
    each.state.change(rosters=each.state.record.rosters | {each.name: roster})
    if roster.step != "add":
        each.state.woken.update(roster.keys)
