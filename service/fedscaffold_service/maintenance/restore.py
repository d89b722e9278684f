"""Adds a backup's jobs to a store."""

import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import IO, Any, TypeVar

import numpy as np
import sqlalchemy as sa
from msgspec.structs import asdict, replace

from fedscaffold._contract.manifest import Manifest
from fedscaffold._contract.records import JobInstance
from fedscaffold.errors import CorruptData, InvalidRequest, JobExists
from fedscaffold.v1 import tensor_pb2
from fedscaffold_service.limits import Limits
from fedscaffold_service.maintenance.archive import (
    SUMS_TABLES,
    ArchiveReader,
    Contents,
    EntryKind,
    EvaluationEntry,
    JobEntry,
    SumsEntry,
)
from fedscaffold_service.maintenance.snapshot import Item, chosen_jobs, inventory
from fedscaffold_service.rules.records import Blob, JobRecord, StoredRoundSummary
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store import schema
from fedscaffold_service.store.database import decode, encode
from fedscaffold_service.store.interface import Store
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.store.migrations.versions import v3_old_defaults
from fedscaffold_service.store.rows import save_changes
from fedscaffold_service.tensors.layout import Layout

T = TypeVar("T")

_ROWS_AT_ONCE = 16
_HISTORY = (
    sa.select(schema.history.c.record)
    .where(schema.history.c.job == sa.bindparam("job"))
    .execution_options(yield_per=_ROWS_AT_ONCE)
)


class Backup:
    """A backup to restore. Opening it checks its start, before anything is done to a store."""

    def __init__(self, file: IO[bytes], jobs: Sequence[str] = ()) -> None:
        self._archive = ArchiveReader(file)
        self._contents = _entry(self._archive, EntryKind.CONTENTS, Contents)
        if self._contents.store_format > schema.FORMAT_VERSION:
            raise InvalidRequest(
                f"the backup is of a store with format version {self._contents.store_format}, and "
                f"this fedscaffold reads up to {schema.FORMAT_VERSION}; upgrade fedscaffold"
            )
        self.created_at = self._contents.created_at
        self.jobs = chosen_jobs(jobs, self._contents.jobs, "the backup")
        self._identities = [] if jobs else self._contents.identities
        self.namesakes: set[str] = set()
        """Sites that the store knew under another identity, which restored jobs do not admit."""

    def restore(self, store: Store) -> Iterator[JobRecord]:
        """Yields each job once it is stored. A job is restored whole or not at all."""
        if taken := set(self.jobs).intersection(store.job_names()):
            raise JobExists(
                f"a job named {min(taken)!r} exists already, so nothing was restored; "
                "delete it, restore elsewhere, or choose other jobs with --job"
            )
        with store.database.writing() as connection:
            store.identities.add_missing(connection, self._identities)
        left = set(self.jobs)
        for name in self._contents.jobs:
            if name in left:
                yield self._restore_job(store)
                left.remove(name)
            elif left:
                _skip_job(self._archive)

    def _restore_job(self, store: Store) -> JobRecord:
        archive, text = self._archive, self._archive.read(EntryKind.JOB).decode()
        entry = self._upgraded(text, history=())
        proto = tensor_pb2.Manifest.FromString(archive.read(EntryKind.MANIFEST))
        manifest = Manifest.from_proto(proto)
        saved = JobState(entry.record, entry.members, entry.seats, entry.models)
        items = inventory(saved, Layout(manifest))
        # A site may hold a ticket for a round that this job will open again, from other weights.
        # A new instance voids every such ticket.
        original = JobInstance.parse(saved.record.instance).original
        instance = str(JobInstance(original, uuid.uuid4().hex))
        with store.keeper.lease() as lease:
            # New keys, since this store may still be deleting the blobs of the job that was saved.
            keys = {}
            while items:
                key = archive.read(EntryKind.BLOB).decode()
                keys[key] = _copy_blob(archive, items.pop(key), lease)
            state = JobState(saved.record)
            _put_records(state, entry, instance, keys)

            def fill(connection: sa.Connection) -> None:
                store.identities.add_missing(connection, entry.identities)
                _copy_results(archive, self._contents.store_format, instance, connection)
                if self._contents.store_format < schema.FORMAT_VERSION:
                    # An upgrade needs the history, which comes after the records in a backup.
                    history = connection.scalars(_HISTORY, {"job": instance})
                    state.mark_stored()
                    _put_records(state, self._upgraded(text, history), instance, keys)
                    save_changes(connection, state)

            store.add_job(state, manifest, Limits(max_jobs=sys.maxsize), fill)
        here = store.identities.all()
        self.namesakes |= {e.name for e in entry.identities if here[e.name].id != e.id}
        return state.record

    def _upgraded(self, text: str, history: Iterable[str]) -> JobEntry:
        entry = decode(text, dict[str, Any])
        if self._contents.store_format < 3:
            v3_old_defaults.upgrade_job(
                entry["record"], entry["members"], entry["invitations"], history
            )
        return decode(encode(entry), JobEntry)


def _skip_job(archive: ArchiveReader) -> None:
    while (kind := archive.next_kind()) is not EntryKind.END:
        archive.read(kind)
    archive.read(EntryKind.END)


def _copy_blob(archive: ArchiveReader, item: Item, lease: Lease) -> Blob:
    writer = lease.new_blob()
    for dtype, size in item.frames:
        if len(frame := archive.read(EntryKind.FRAME)) != size * dtype.itemsize:
            raise CorruptData(f"the backup has a frame of the wrong size in {item.holds}")
        writer.append(np.frombuffer(frame, dtype))
    writer.commit()
    return writer.key


def _put_records(
    state: JobState, entry: JobEntry, instance: str, keys: Mapping[Blob, Blob]
) -> None:
    saved = JobState(entry.record, entry.members, entry.seats, entry.models)
    state.record = replace(saved.record.with_blobs(keys), instance=instance)
    for table, rows in zip(state.tables, saved.tables, strict=True):
        for key, row in rows.items():
            table.put(key, row.with_blobs(keys))


def _copy_results(
    archive: ArchiveReader, store_format: int, instance: str, connection: sa.Connection
) -> None:
    attempts = _attempts(archive, store_format)
    for table, rows in ((schema.history, attempts), (schema.evaluations, _evaluations(archive))):
        remaining = (row | {"job": instance} for row in rows)
        while batch := list(islice(remaining, _ROWS_AT_ONCE)):
            connection.execute(table.insert(), batch)
    for kind, table in SUMS_TABLES.items():
        while archive.next_kind() is kind:
            row = asdict(_entry(archive, kind, SumsEntry))
            connection.execute(table.insert(), row | {"job": instance})
    archive.read(EntryKind.END)


def _attempts(archive: ArchiveReader, store_format: int) -> Iterator[dict[str, Any]]:
    while archive.next_kind() is EntryKind.ROUND_SUMMARY:
        text = archive.read(EntryKind.ROUND_SUMMARY).decode()
        if store_format < 3:
            text = v3_old_defaults.upgraded_attempt(text)
        each = decode(text, StoredRoundSummary)
        yield {"key": each.sequence, "number": each.number, "attempt": each.attempt, "record": text}


def _evaluations(archive: ArchiveReader) -> Iterator[dict[str, Any]]:
    while archive.next_kind() is EntryKind.EVALUATION:
        each = _entry(archive, EntryKind.EVALUATION, EvaluationEntry)
        yield {"key": each.model, "member": each.member, "record": each.record}


def _entry(archive: ArchiveReader, kind: EntryKind, content: type[T]) -> T:
    return decode(archive.read(kind).decode(), content)
