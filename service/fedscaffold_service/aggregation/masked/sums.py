"""The three kinds of masked sum: where each keeps its offers, and when it falls due."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from fedscaffold._contract.words import ENROLLMENT, Roster, evaluation_sum
from fedscaffold.v1 import masking_pb2
from fedscaffold_service.rules import ending, quorum, rounds, schedule, totals
from fedscaffold_service.rules.records import ROUND, StoredOffer, StoredSums
from fedscaffold_service.rules.state import JobState


class MaskedSum(ABC):
    name: str

    def __init__(self, state: JobState) -> None:
        self.state = state

    @abstractmethod
    def offer_of(self, member: str) -> StoredOffer | None: ...

    @abstractmethod
    def put(self, member: str, offer: StoredOffer) -> None: ...

    @abstractmethod
    def drop(self, member: str, why: str, now: float) -> None: ...

    @abstractmethod
    def due_members(self) -> list[str]:
        """Those of its roster, in the order of their names, if it is time for one."""

    @abstractmethod
    def fewest(self) -> int:
        """The sites with which it can go on when it stops waiting for slow ones."""

    def give_up(self, why: str, now: float, *, may_recur: bool = False) -> None:
        """Drops every offer. With `may_recur`, the cause is in what the sites have sent."""
        for member in self.offers():
            self.drop(member, why, now)

    def note_revealing(self, members: list[str]) -> None:  # noqa: B027
        """Notes that the service is about to be able to read the sum of these members."""

    def weight_of(self, member: str) -> int:
        return 1

    def offers(self) -> dict[str, StoredOffer]:
        return {name: offer for name in self.state.members if (offer := self.offer_of(name))}

    def roster_of(self, number: int, members: Iterable[str]) -> Roster:
        offers = ((self.offer_of(name), self.weight_of(name)) for name in members)
        return _roster(number, tuple((o.statement, o.signature, w) for o, w in offers if o))

    def is_whole(self) -> bool:
        """Whether its roster still holds. An earlier operation of this transaction may break it."""
        stored = self.state.record.rosters[self.name]
        return all(
            (offer := self.offer_of(name))
            and (offer.key, self.weight_of(name)) == (key, stored.weights[name])
            for name, key in stored.keys.items()
        )

    def roster(self) -> Roster:
        """The present one, as the sites see it."""
        stored = self.state.record.rosters[self.name]
        return self.roster_of(stored.number, stored.keys)


@lru_cache(4)  # each of its sites' calls needs it, and its terms take a pass over all of them
def _roster(number: int, offers: tuple[tuple[bytes, bytes, int], ...]) -> Roster:
    entries = [
        masking_pb2.RosterEntry(
            offer=masking_pb2.Offer(statement=said, signature=signed), weight=weight
        )
        for said, signed, weight in offers
    ]
    return Roster(number, entries)


class RoundsSum(MaskedSum):
    name = ROUND

    def offer_of(self, member: str) -> StoredOffer | None:
        seat = self.state.seats.get(member)
        return seat.update.offer if seat and seat.update else None

    def put(self, member: str, offer: StoredOffer) -> None:
        update = self.state.seats[member].update
        assert update is not None
        self.state.change_seat(member, update=replace(update, offer=offer))

    def drop(self, member: str, why: str, now: float) -> None:
        status = "pending" if self.state.members[member].present else "absent"
        self.state.change_seat(member, status=status, reason=why, update=None, answered_at=None)

    def due_members(self) -> list[str]:
        opened, submitted = self.state.record.round, self.state.seats.group("submitted")
        return (
            sorted(submitted)
            if opened and opened.sealed and len(submitted) >= self.fewest()
            else []
        )

    def fewest(self) -> int:
        return quorum.updates_needed(self.state)

    def give_up(self, why: str, now: float, *, may_recur: bool = False) -> None:
        if may_recur and (opened := self.state.record.round):
            schedule.run_again(self.state, opened, why, now)
        else:
            rounds.discard_round(self.state, why, now)

    def weight_of(self, member: str) -> int:
        return self.state.weight_of(self.state.members[member])


class EnrollmentSum(MaskedSum):
    name = ENROLLMENT

    def offer_of(self, member: str) -> StoredOffer | None:
        sums = self.state.members[member].sums
        return sums.offer if sums else None

    def put(self, member: str, offer: StoredOffer) -> None:
        self.state.change_member(member, sums=StoredSums(None, offer.examples, offer))

    def drop(self, member: str, why: str, now: float) -> None:
        offer, record = self.offer_of(member), self.state.record
        comes_again = offer and offer.process == self.state.members[member].process
        is_open = record.phase in ("waiting", "running")
        self.state.change_member(
            member, sums=StoredSums(None, 0) if comes_again and is_open else None
        )

    def due_members(self) -> list[str]:
        return list(plan.addends) if (plan := totals.plan(self.state)) else []

    def fewest(self) -> int:
        return len(self.state.members) + 1  # the totals are fixed once, so it waits for all

    def give_up(self, why: str, now: float, *, may_recur: bool = False) -> None:
        if may_recur:
            ending.fail(self.state, f"its sums cannot be added up: {why}")
        super().give_up(why, now)

    def note_revealing(self, members: list[str]) -> None:
        self.state.change(summed_members=tuple(members))


class EvaluationSum(MaskedSum):
    def __init__(self, state: JobState, model: int, average: bool) -> None:
        super().__init__(state)
        self.name, self.model, self.average = evaluation_sum(model, average), model, average

    def offer_of(self, member: str) -> StoredOffer | None:
        return self.state.members[member].evaluation_offers.get(self.name)

    def put(self, member: str, offer: StoredOffer) -> None:
        offers = self.state.members[member].evaluation_offers
        self.state.change_member(member, evaluation_offers=offers | {self.name: offer})

    def drop(self, member: str, why: str, now: float) -> None:
        totals.forget_offers(self.state, self.name, [member])
        if (self.state.record.phase, self.state.record.model) == ("evaluating", self.model):
            self.state.change_member(member, final_evaluation=None, declines_evaluation=False)

    def give_up(self, why: str, now: float, *, may_recur: bool = False) -> None:
        """The sites evaluate a final model again, unless that would end the same way."""
        if may_recur:
            totals.forget_offers(self.state, self.name, self.offers())
        super().give_up(why, now)
        self.state.note("discarded", f"the evaluations of {self.name} have no total: {why}")

    def due_members(self) -> list[str]:
        is_due = self.model < ending.first_open_evaluation(self.state)
        return sorted(self.offers()) if is_due else []

    def fewest(self) -> int:
        return 0  # its round is waiting for it


def sum_named(state: JobState, name: str) -> MaskedSum:
    if name in (ROUND, ENROLLMENT):
        return RoundsSum(state) if name == ROUND else EnrollmentSum(state)
    kind, model = name.split()
    return EvaluationSum(state, int(model), kind == "average")


def open_sums(state: JobState) -> Iterator[MaskedSum]:
    """Those that have a roster, or may have offers. A round's comes last."""
    names = set(state.record.rosters)
    if state.members.sums["evaluation_offers"]:
        names.update(*(member.evaluation_offers for member in state.members.values()))
    if state.members.sums["with_sums"]:
        names.add(ENROLLMENT)
    if state.seats.group("submitted"):
        names.add(ROUND)
    return (sum_named(state, name) for name in sorted(names))
