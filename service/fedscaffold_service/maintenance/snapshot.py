"""A job as one commit left it, with every blob that it names and what each holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args

import sqlalchemy as sa
from google.protobuf.message import DecodeError

from fedscaffold._contract.checks import checked_name, quoted
from fedscaffold._contract.manifest import Array
from fedscaffold.errors import CorruptData, InvalidRequest, JobNotFound
from fedscaffold_service.aggregation import aggregation_of
from fedscaffold_service.aggregation.interface import DescribedBlob
from fedscaffold_service.algorithms.arrays import VARIATE_SUM, Extent
from fedscaffold_service.maintenance.archive import SumsEntry
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState, blobs_of
from fedscaffold_service.store import schema
from fedscaffold_service.store.blobs import BlobStore, frame_bytes, read_frame
from fedscaffold_service.store.database import Database
from fedscaffold_service.store.interface import Store
from fedscaffold_service.tensors.layout import Frames, Layout
from fedscaffold_service.tensors.sums import layout_of_sums


@dataclass(frozen=True)
class Snapshot:
    """A job's state and blobs, which stay readable while a service moves the job on."""

    state: JobState
    layout: Layout
    blobs: BlobStore
    database: Database

    def history(self) -> Iterator[str]:
        """Rows are only ever added, so those up to the snapshot's last are as they were."""
        return (row.record for row in self._rows(schema.history, self.state.record.sequence))

    def evaluations(self) -> Iterator[tuple[int, str, str]]:
        rows = self._rows(schema.evaluations, self.state.record.model)
        return ((row.key, row.member, row.record) for row in rows)

    def sums(self, table: sa.Table) -> Iterator[SumsEntry]:
        rows = self._rows(table, self.state.record.model)
        return (SumsEntry(row.key, row.member, row.record, row.arrays) for row in rows)

    def _rows(self, table: sa.Table, last_key: int) -> Iterator[Any]:
        record = self.state.record
        query = table.select().where(table.c.job == record.instance, table.c.key <= last_key)
        this_job = sa.select(schema.jobs.c.name).where(schema.jobs.c.instance == record.instance)
        with self.database.reading() as connection:
            yield from connection.execute(
                query.order_by(table.c.key).execution_options(yield_per=16)
            )
            if connection.scalar(this_job) is None:
                raise _deleted(record.name)


def chosen_jobs(wanted: Sequence[str], present: Sequence[str], where: str) -> list[str]:
    """Those of `present` that are wanted, or all of them if none is."""
    names = {checked_name(name, "job") for name in wanted}
    if missing := names.difference(present):
        raise JobNotFound(f"{where} has no job {quoted(min(missing))}; it has {quoted(present)}")
    return [name for name in present if name in names or not names]


@contextmanager
def snapshot(store: Store, name: str) -> Iterator[Snapshot]:
    try:
        job = store.open_job(name)
    except (DecodeError, InvalidRequest) as error:
        raise CorruptData(f"the manifest cannot be read: {error}") from None
    if job is None:
        raise _deleted(name)
    with store.snapshot_of(job) as (state, blobs):
        yield Snapshot(state, Layout(job.manifest), blobs, store.database)


def _deleted(name: str) -> JobNotFound:
    return JobNotFound(f"job {name!r} was deleted meanwhile")


@dataclass(frozen=True)
class Item:
    key: Blob
    holds: str
    frames: Frames

    def read(self, blobs: BlobStore) -> Iterator[Array]:
        offset = 0
        for dtype, size in self.frames:
            try:
                yield read_frame(blobs, self.key, offset, dtype, size)
            except CorruptData as error:
                raise CorruptData(f"{error}; it holds {self.holds}") from None
            offset += frame_bytes(dtype, size)


def inventory(state: JobState, layout: Layout) -> dict[Blob, Item]:
    described = _described(state, layout)
    items = {key: Item(key, holds, frames) for key, holds, frames in described if key}
    assert items.keys() == blobs_of(state.records()), "a kind of blob is missing from _described"
    return items


def _described(state: JobState, layout: Layout) -> Iterator[DescribedBlob]:
    record = state.record
    frames = {extent: layout.frames(extent) for extent in get_args(Extent)}
    yield record.frozen, "the frozen tensors", frames["frozen"]
    yield record.initial_variates, "the initial variates", frames["variate"]
    for variate_sum in (
        record.variate_sum,
        record.round.variate.variate_sum if record.round else None,
    ):
        yield variate_sum, VARIATE_SUM.holds, frames["variate_sum"]
    for array in state.algorithm.keeps:
        yield record.arrays.get(array.name), array.holds, frames[array.extent]
    for kept in state.models.values():
        yield kept.weights, f"model {kept.number}", frames["model"]
        if kept.step is not None:
            yield kept.step.values, f"the step to model {kept.number}", frames["step"]
    sums = layout_of_sums(state.options.sums).frames("model")
    if record.totals is not None:
        yield record.totals.values, "the totals of the sums", sums
    yield from aggregation_of(state.options).members_blobs(state, layout)
