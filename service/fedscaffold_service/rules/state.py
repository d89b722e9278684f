"""All that the rules know of one job."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fedscaffold import JobOptions
from fedscaffold_service.rules.records import (
    Attempt,
    Blob,
    Invitation,
    JobRecord,
    KeptModel,
    Member,
    Record,
)
from fedscaffold_service.rules.table import Table


@dataclass(frozen=True)
class Event:
    """Something to log once it has been stored."""

    kind: str
    text: str
    member: str | None = None


class JobState:
    """Members are grouped as "present", "absent" (both enrolled) or by their other standing, and
    the open round's invitations by status.
    """

    def __init__(
        self,
        record: JobRecord,
        members: Iterable[Member] = (),
        invitations: Iterable[Invitation] = (),
        models: Iterable[KeptModel] = (),
    ) -> None:
        self.record = self.stored_record = record
        self.members = Table(
            {m.name: m for m in members},
            _member_group,
            weight=lambda m: self.weight_of(m) if m.standing == "enrolled" else 0,
            held_weight=lambda m: self.weight_of(m) if m.variate is not None else 0,
        )
        self.invitations = Table({i.member: i for i in invitations}, lambda i: i.status)
        self.models = Table({m.number: m for m in models})
        self.new_history: list[Attempt] = []
        self.deleted = False
        self.events: list[Event] = []
        self.woken: set[str] = set()
        """Members whose waiting calls have something new to look at."""
        self.next_absence = -math.inf
        """No member goes absent before this."""

    @property
    def options(self) -> JobOptions:
        return self.record.options

    @property
    def tables(self) -> tuple[Table[Any, Any], ...]:
        return (self.members, self.invitations, self.models)

    @property
    def must_store(self) -> bool:
        changed = self.deleted or self.record is not self.stored_record
        return changed or any(table.must_store for table in self.tables)

    def change(self, *, lazily: bool = False, **fields: Any) -> None:
        """`lazily` is as for a table's rows, and must not touch a blob."""
        is_stored = self.record is self.stored_record
        self.record = replace(self.record, **fields)
        if lazily and is_stored:
            self.stored_record = self.record

    def rewrite(self) -> None:
        """Makes the transaction fail unless the database takes writes."""
        self.change()

    def change_member(self, name: str, *, lazily: bool = False, **fields: Any) -> None:
        self.members.put(name, replace(self.members[name], **fields), lazily=lazily)

    def change_invitation(self, name: str, *, lazily: bool = False, **fields: Any) -> None:
        self.invitations.put(name, replace(self.invitations[name], **fields), lazily=lazily)

    def note(self, kind: str, text: str, member: str | None = None) -> None:
        self.events.append(Event(kind, text, member))

    def weight_of(self, member: Member) -> int:
        return member.examples or 1 if self.options.weighting == "examples" else 1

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


def blobs_of(records: Iterable[Record | None]) -> set[Blob]:
    return {blob for record in records if record is not None for blob in record.blobs if blob}


def _member_group(member: Member) -> str:
    if member.standing != "enrolled":
        return member.standing
    return "present" if member.present else "absent"
