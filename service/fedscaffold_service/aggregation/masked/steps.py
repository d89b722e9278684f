"""What a site says of its offer, and what the service tells it to do next."""

from msgspec.structs import replace

from fedscaffold._contract.masks import SEED_BYTES
from fedscaffold._contract.sums import Shapes
from fedscaffold._contract.wire import CHUNK_BYTES
from fedscaffold._contract.words import ENROLLMENT, Roster
from fedscaffold.errors import InvalidRequest
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2
from fedscaffold_service.aggregation.masked.sums import MaskedSum, open_sums
from fedscaffold_service.rules import tickets
from fedscaffold_service.rules.records import ROUND, Blob, StoredOffer, StoredRoster
from fedscaffold_service.rules.state import JobState

Found = tuple[MaskedSum, StoredOffer, StoredRoster | None]


def next_step(state: JobState, member: str, key: bytes) -> list[pb.FollowSumResponse] | None:
    """The answer to FollowSum, or None while the site must wait."""
    if (found := _find(state, member, key)) is None:
        sums = state.members[member].sums
        return step("AGAIN" if sums and not sums.is_given else "OVER")
    each, offer, roster = found
    if roster and roster.step == "upload" and not offer.check:
        # Every site gets every entry, and a message costs far more than its bytes.
        entries = each.roster().entries
        size = max(CHUNK_BYTES // max(entry.ByteSize() for entry in entries), 1)
        pages = (entries[start : start + size] for start in range(0, len(entries), size))
        return [*step("MASK", roster.number), *(pb.FollowSumResponse(entries=p) for p in pages)]
    if roster and roster.step == "reveal" and not offer.seed:
        return step("REVEAL", roster.number)
    return None


def step(action: str, roster: int = 0) -> list[pb.FollowSumResponse]:
    code = masking_pb2.SumAction.Value(f"SUM_ACTION_{action}")
    return [pb.FollowSumResponse(step=masking_pb2.SumStep(action=code, roster=roster))]


def reveal(state: JobState, member: str, key: bytes, number: int, seed: bytes) -> None:
    if len(seed) != SEED_BYTES:
        raise InvalidRequest(f"a seed has {SEED_BYTES} bytes, not {len(seed)}")
    match _find(state, member, key):
        case (each, offer, StoredRoster(step="reveal") as roster) if roster.number == number:
            if not offer.seed:
                each.put(member, replace(offer, seed=seed))


def withdraw(state: JobState, member: str, key: bytes, why: str, now: float) -> None:
    match _find(state, member, key):
        case (each, offer, _) if not offer.seed:
            each.drop(member, why, now)
            state.woken.add(member)
            if each.name == ENROLLMENT:
                state.change_member(member, sums=None)
            elif each.name == ROUND:
                tickets.fail_seat(state, member, why, now)


def awaiting(
    state: JobState, member: str, words: masking_pb2.MaskedWords
) -> tuple[Shapes, Roster] | None:
    """The shapes and the roster of an upload, if its sum is waiting for that upload."""
    found = _awaiting(state, member, words)
    return found and (found[1].shapes, found[0].roster())


def accept_words(
    state: JobState, member: str, words: masking_pb2.MaskedWords, blob: Blob | None, nbytes: int
) -> bool:
    if (found := _awaiting(state, member, words)) is None:
        return False
    each, offer, _ = found
    each.put(member, replace(offer, words=blob, check=words.check))
    if each.name == ROUND:
        state.change_seat(member, bytes_up=state.seats[member].participant.bytes_up + nbytes)
    return True


def _awaiting(state: JobState, member: str, words: masking_pb2.MaskedWords) -> Found | None:
    match found := _find(state, member, words.exchange_key):
        case (_, offer, StoredRoster(step="upload") as roster) if roster.number == words.roster:
            return None if offer.check else found
    return None


def _find(state: JobState, member: str, key: bytes) -> Found | None:
    for each in open_sums(state):
        if (offer := each.offer_of(member)) and offer.key == key:
            roster = state.record.rosters.get(each.name)
            is_in = roster and roster.keys.get(member) == key and each.is_whole()
            return each, offer, roster if is_in else None
    return None
