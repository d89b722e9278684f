"""All that the rules know of one job."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from fedscaffold._contract.checks import config_to_json
from fedscaffold._contract.options import JobOptions, with_options
from fedscaffold._contract.records import Participant
from fedscaffold.errors import CorruptData, InvalidOption
from fedscaffold_service.algorithms.algorithm import AVERAGE, Algorithm, algorithm_of
from fedscaffold_service.rules.records import (
    Blob,
    JobRecord,
    KeptModel,
    Member,
    Record,
    Seat,
    StoredRoundSummary,
)
from fedscaffold_service.rules.table import Table

Answer = tuple[int, ...]
_MOST_REMEMBERED = 100
_SHOWN = {field.name for field in dataclasses.fields(Participant)}


@dataclasses.dataclass(frozen=True)
class Event:
    """Something to log once it has been stored."""

    kind: str
    text: str
    member: str | None = None


class JobState:
    """A job's record, members, seats and kept models.

    Members are grouped as "present", "absent" (both enrolled) or by their other standing, and
    the open round's seats by status.
    """

    def __init__(
        self,
        record: JobRecord,
        members: Iterable[Member] = (),
        seats: Iterable[Seat] = (),
        models: Iterable[KeptModel] = (),
    ) -> None:
        self.record = self.stored_record = record
        self._read_options()
        self.members = Table(
            {m.name: m for m in members},
            _member_group,
            trainers=self.trains,
            scorers=lambda m: m.standing == "enrolled" and not m.trains_unscored,
            weighed=lambda m: m.standing == "enrolled" and m.examples is not None,
            weight=lambda m: (
                self.weight_of(m) if m.standing == "enrolled" and self.trains(m) else 0
            ),
            evaluating_only=lambda m: m.standing == "enrolled" and m.evaluates_only,
            queued=lambda m: m.queued,
            own_variate_weight=lambda m: self.weight_of(m) if m.has_variate else 0,
            with_sums=lambda m: m.sums is not None and m.sums.is_given,
            evaluation_offers=lambda m: len(m.evaluation_offers),
        )
        self.seats = Table({s.participant.name: s for s in seats}, lambda s: s.status)
        self.models = Table({m.number: m for m in sorted(models, key=lambda m: m.number)})
        """From the oldest to the latest."""
        self.new_history: list[StoredRoundSummary] = []
        self.deleted = False
        self.events: list[Event] = []
        self.woken: set[str] = set()
        """Members whose waiting calls have something new to look at."""
        self.next_absence = -math.inf
        """No member goes absent before this."""

    @property
    def options(self) -> JobOptions:
        if self._options_as_stored is not self.record.options:
            self._read_options()
        return self._options

    @property
    def algorithm(self) -> Algorithm:
        if self._options_as_stored is not self.record.options:
            self._read_options()
        return self._algorithm

    @property
    def average(self) -> Blob | None:
        """The average of the models, in a job with `averaging`. It starts from the model."""
        return self.record.arrays.get(AVERAGE.name) or self.models[self.record.model].weights

    @property
    def tables(self) -> tuple[Table[Any, Any], ...]:
        return (self.members, self.seats, self.models)

    @property
    def must_store(self) -> bool:
        changed = self.deleted or self.record is not self.stored_record
        return changed or any(table.must_store for table in self.tables)

    def change(self, *, lazily: bool = False, **fields: Any) -> None:
        """Changes the record. `lazily` is as for a table's rows, and must not touch a blob."""
        is_stored = self.record is self.stored_record
        self.record = replace(self.record, **fields)
        if lazily and is_stored:
            self.stored_record = self.record

    def rewrite(self) -> None:
        """Makes the transaction fail unless the database takes writes."""
        self.change()

    def change_member(self, name: str, *, lazily: bool = False, **fields: Any) -> None:
        self.members.put(name, replace(self.members[name], **fields), lazily=lazily)

    def change_seat(self, name: str, *, lazily: bool = False, **fields: Any) -> None:
        """Changes fields of a seat, and of its `participant`."""
        participant = fields.pop("participant", self.seats[name].participant)
        if shown := {key: fields.pop(key) for key in _SHOWN.intersection(fields)}:
            participant = dataclasses.replace(participant, **shown)
        seat = replace(self.seats[name], participant=participant, **fields)
        self.seats.put(name, seat, lazily=lazily)

    def note(self, kind: str, text: str, member: str | None = None) -> None:
        self.events.append(Event(kind, text, member))

    def once(self, request_id: str, act: Callable[[], Answer | None]) -> Answer:
        """The answer of `act`, or for a retried request the one that it gave before."""
        if (answer := self.record.answered.get(request_id)) is None:
            self.remember(request_id, answer := act() or ())
        return answer

    def remember(self, request_id: str, answer: Answer) -> None:
        if request_id:
            answered = [*self.record.answered.items(), (request_id, answer)]
            self.change(answered=dict(answered[-_MOST_REMEMBERED:]))

    def weight_of(self, member: Member) -> int:
        return 1 if self.options.weighting == "uniform" else member.examples or 1

    def trains(self, member: Member) -> bool:
        """Whether the job's rounds are for this member."""
        if self.options.fixed_members:
            return member.in_totals
        return member.standing == "enrolled" and not member.evaluates_only

    def records(self) -> Iterator[Record]:
        yield self.record
        for table in self.tables:
            yield from table.values()

    def blob_changes(self) -> tuple[set[Blob], set[Blob]]:
        """The blobs that storing this state starts to name, and those that it stops naming.

        Two records name one blob only in the change that hands it from one to the other.
        """
        before = blobs_of(
            [self.stored_record, *(r for t in self.tables for r in t.stored.values())]
        )
        if self.deleted:
            return set(), before | blobs_of(self.records())
        after = blobs_of([self.record, *(t.get(key) for t in self.tables for key in t.stored)])
        return after - before, before - after

    def mark_stored(self) -> None:
        self.stored_record = self.record
        self.new_history = []
        for table in self.tables:
            table.mark_stored()

    def _read_options(self) -> None:
        record = self.record
        try:
            options = with_options(JobOptions(), record.options)
        except InvalidOption as error:
            name = record.name
            raise CorruptData(f"the options of job {name!r} cannot be read: {error}") from None
        self._options, self._algorithm = options, algorithm_of(options)
        self._options_as_stored = record.options


def option_fields(options: JobOptions) -> dict[str, Any]:
    """The fields of a `JobRecord` that hold them."""
    values = vars(options).copy()
    return {"config_json": config_to_json(values.pop("config")), "options": values}


def blobs_of(records: Iterable[Record | None]) -> set[Blob]:
    return {blob for record in records if record is not None for blob in record.blobs}


def _member_group(member: Member) -> str:
    if member.standing != "enrolled":
        return member.standing
    return "present" if member.present else "absent"
