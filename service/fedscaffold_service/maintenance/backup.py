"""Writes jobs into a backup."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO

from msgspec.json import encode

from fedscaffold._contract.wire import raw_bytes
from fedscaffold.errors import CorruptData
from fedscaffold_service.maintenance.archive import (
    SUMS_TABLES,
    ArchiveWriter,
    Contents,
    EntryKind,
    EvaluationEntry,
    JobEntry,
)
from fedscaffold_service.maintenance.snapshot import Snapshot, chosen_jobs, inventory, snapshot
from fedscaffold_service.rules.records import Identity
from fedscaffold_service.store import schema
from fedscaffold_service.store.interface import Store


@dataclass(frozen=True)
class Written:
    models: dict[str, int]
    """The latest model of each job."""
    nbytes: int


def write_backup(store: Store, file: IO[bytes], jobs: Sequence[str] = ()) -> Written:
    """Writes each job as one commit left it, and verifies every frame on its way out."""
    names = chosen_jobs(jobs, store.job_names(), "the store")
    archive = ArchiveWriter(file)
    identities = [] if jobs else list(store.identities.all().values())
    contents = Contents(schema.FORMAT_VERSION, time.time(), names, identities)
    archive.write(EntryKind.CONTENTS, encode(contents))
    models = {}
    for name in names:
        try:
            with snapshot(store, name) as job:
                _write_job(job, store.identities.all().values(), archive)
                models[name] = job.state.record.model
        except CorruptData as error:
            raise CorruptData(
                f"job {name!r} is damaged: {error}; --job backs up the others"
            ) from None
    return Written(models, archive.nbytes)


def _write_job(job: Snapshot, identities: Iterable[Identity], archive: ArchiveWriter) -> None:
    state = job.state
    entry = JobEntry(state.record, *(list(table.values()) for table in state.tables))
    theirs = {member.identity for member in entry.members}
    entry.identities = [each for each in identities if each.id in theirs]
    archive.write(EntryKind.JOB, encode(entry))
    archive.write(EntryKind.MANIFEST, job.layout.manifest.to_proto().SerializeToString())
    for item in inventory(state, job.layout).values():
        archive.write(EntryKind.BLOB, item.key.encode())
        for frame in item.read(job.blobs):
            archive.write(EntryKind.FRAME, raw_bytes(frame))
    for attempt in job.history():
        archive.write(EntryKind.ROUND_SUMMARY, attempt.encode())
    for evaluation in job.evaluations():
        archive.write(EntryKind.EVALUATION, encode(EvaluationEntry(*evaluation)))
    for kind, table in SUMS_TABLES.items():
        for sums in job.sums(table):
            archive.write(kind, encode(sums))
    archive.write(EntryKind.END)
