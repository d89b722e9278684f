"""What the service needs of a store. `embedded` and `cluster` each provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

import sqlalchemy as sa

from fedscaffold._contract.manifest import Manifest
from fedscaffold.errors import JobExists
from fedscaffold.v1 import tensor_pb2
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.records import Blob, JobRecord, Member
from fedscaffold_service.rules.state import JobState, blobs_of
from fedscaffold_service.store.blobs import BlobStore
from fedscaffold_service.store.database import Database, decode, encode
from fedscaffold_service.store.identities import Identities
from fedscaffold_service.store.leases import BlobKeeper
from fedscaffold_service.store.results import Results
from fedscaffold_service.store.rows import load_state, save_changes
from fedscaffold_service.store.schema import jobs, manifests, members


class JobRows(Protocol):
    """A job's state in the database, and its copy in memory. One thread at a time may use it."""

    caught_up: bool
    """Whether the latest transaction began with other replicas' changes."""
    woken_elsewhere: Set[str]
    """The members whom those changes woke."""

    @property
    def is_current(self) -> bool:
        """Whether the copy is known to be up to date, so that a transaction starts without I/O."""

    def transaction(self) -> AbstractContextManager[JobState]:
        """A clean exit means that the changes are on disk. After any other, the state is reread."""

    def must_renew_clocks(self, could_not_listen: bool) -> bool:
        """Whether timeouts restart. `could_not_listen` is for a process that is new, or failed."""


@dataclass(frozen=True)
class StoredJob:
    name: str
    instance: str
    manifest: Manifest
    rows: JobRows
    results: Results


class Store(ABC):
    """A service's jobs. The defaults are for one writer, with nobody to follow or to wait for."""

    database: Database
    blobs: BlobStore
    keeper: BlobKeeper

    @abstractmethod
    def now(self) -> float:
        """The time that all of the store's users go by."""

    def is_reachable(self) -> bool:
        """Whether the database answered when it was last asked."""
        return True

    def follow(self, on_change: Callable[[str], None]) -> None:  # noqa: B027
        """Starts to serve. From a thread, it names each job that another process has changed."""

    def claim_close(self, instance: str) -> bool:
        """Claims a job's close. False while another process is computing it."""
        return True

    def release_close(self, instance: str) -> None:  # noqa: B027
        """Ends a claim, even one that failed. It never raises."""

    @contextmanager
    def snapshot_of(self, job: StoredJob) -> Iterator[tuple[JobState, BlobStore]]:
        """The job as one commit left it, whose blobs stay readable while a service moves on."""
        with self.keeper.lease() as lease:
            with job.rows.transaction() as state:
                lease.add(blobs_of(state.records()))
            yield state, self.blobs

    @abstractmethod
    def _rows_of(self, name: str, instance: str) -> JobRows: ...

    def _lock_catalogue(self, connection: sa.Connection) -> None:  # noqa: B027
        """Keeps other writers from adding a job or writing an identity during this transaction."""

    @property
    def identities(self) -> Identities:
        return Identities(self.database, self._lock_catalogue)

    def job_names(self) -> list[str]:
        with self.database.reading() as connection:
            return sorted(connection.scalars(sa.select(jobs.c.name)))

    def jobs_of(self, member: str) -> list[tuple[JobRecord, Member]]:
        """Each job that has a member of that name, oldest first, with the member."""
        query = sa.select(jobs.c.record, members.c.record).join_from(jobs, members)
        with self.database.reading() as connection:
            rows = connection.execute(query.where(members.c.key == member)).all()
        found = ((decode(job, JobRecord), decode(own, Member)) for job, own in rows)
        return sorted(found, key=lambda each: (each[0].created_at, each[0].name))

    def open_job(self, name: str) -> StoredJob | None:
        query = sa.select(jobs.c.instance, manifests.c.proto).join(manifests)
        with self.database.reading() as connection:
            row = connection.execute(query.where(jobs.c.name == name)).first()
        if row is None:
            return None
        return StoredJob(
            name,
            row.instance,
            Manifest.from_proto(tensor_pb2.Manifest.FromString(row.proto)),
            self._rows_of(name, row.instance),
            Results(self.database, row.instance),
        )

    def add_job(
        self,
        state: JobState,
        manifest: Manifest,
        limits: Limits,
        fill: Callable[[sa.Connection], None] | None = None,
    ) -> None:
        """Stores a new job. `fill` adds more of its rows in the same transaction."""
        record = state.record

        def write() -> None:
            with self.database.writing() as connection:
                self._lock_catalogue(connection)
                names = connection.scalars(sa.select(jobs.c.name)).all()
                if record.name in names:
                    raise JobExists(f"a job named {record.name!r} exists already")
                limits.check("max_jobs", len(names) + 1, "the number of jobs")
                row = {"instance": record.instance, "name": record.name, "revision": 0}
                connection.execute(jobs.insert(), row | {"record": encode(record)})
                proto = manifest.to_proto().SerializeToString()
                connection.execute(manifests.insert(), {"job": record.instance, "proto": proto})
                save_changes(connection, state)
                if fill is not None:
                    fill(connection)

        self.keeper.commit(write, blobs_of(state.records()), set())

    def named_blobs(self) -> set[Blob]:
        return named_blobs(self.database)


def named_blobs(database: Database) -> set[Blob]:
    with database.reading() as connection:
        instances = connection.scalars(sa.select(jobs.c.instance)).all()
        states = (load_state(connection, instance) for instance in instances)
        return blobs_of(record for state in states if state for record in state.records())
