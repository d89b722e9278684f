"""What one commit did to a job, so that other replicas need not read all of it again."""

import math
from typing import Any, Self

from msgspec import Struct

from fedscaffold_service.rules.records import Invitation, JobRecord, KeptModel, Member
from fedscaffold_service.rules.state import JobState


class Change(Struct, frozen=True):
    """A row that was removed is None."""

    record: JobRecord | None
    members: dict[str, Member | None]
    invitations: dict[str, Invitation | None]
    models: dict[int, KeptModel | None]
    woken: set[str]

    @classmethod
    def of(cls, state: JobState, before: JobRecord) -> Self:
        record = None if state.record is before else state.record
        members, invitations, models = ({k: t.get(k) for k in t.stored} for t in state.tables)
        return cls(record, members, invitations, models, state.woken)

    @property
    def is_empty(self) -> bool:
        return self.record is None and not (self.members or self.invitations or self.models)

    @property
    def is_awaited(self) -> bool:
        return self.record is not None or bool(self.woken)

    def apply(self, state: JobState) -> None:
        if self.record is not None:
            if self.record.options != state.options:
                state.next_absence = -math.inf
            state.record = self.record
        changed: tuple[dict[Any, Any], ...] = (self.members, self.invitations, self.models)
        for table, rows in zip(state.tables, changed, strict=True):
            for key, row in rows.items():
                if row is None:
                    table.remove(key)
                else:
                    table.put(key, row)
        timeout = state.options.presence_timeout
        for member in self.members.values():
            if member is not None and member.present:
                state.next_absence = min(state.next_absence, member.seen_at + timeout)
        state.mark_stored()
