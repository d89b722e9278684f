"""A cluster's store: PostgreSQL and S3, which any number of processes share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import sqlalchemy as sa

from fedscaffold_service.store.cluster import schema, timing
from fedscaffold_service.store.cluster.blobs import BucketBlobs
from fedscaffold_service.store.cluster.bucket import Bucket
from fedscaffold_service.store.cluster.follower import Follower
from fedscaffold_service.store.cluster.job_rows import ClusterRows
from fedscaffold_service.store.cluster.keeper import ClusterKeeper
from fedscaffold_service.store.cluster.postgres import PostgresDatabase, database_errors, lock_key
from fedscaffold_service.store.cluster.session import Session
from fedscaffold_service.store.cluster.trial import checked_bucket
from fedscaffold_service.store.interface import JobRows, Store, named_blobs
from fedscaffold_service.store.schema import FORMAT_VERSION


class ClusterStore(Store):
    database: PostgresDatabase
    keeper: ClusterKeeper

    def __init__(
        self, database: PostgresDatabase, bucket: Bucket, store_id: str, identity: str
    ) -> None:
        self.session = Session(database, identity)
        self.database, self.blobs = database, BucketBlobs(bucket)
        self.keeper = ClusterKeeper(self.blobs, self.named_blobs, database, self.session)
        self._id, self._channel = store_id, f"fedscaffold_{store_id}"
        self._running = ExitStack()
        self._running.callback(database.close)
        self._running.callback(self.session.close)
        self._running.callback(self.keeper.close)

    def now(self) -> float:
        return self.session.clock.now()

    def is_reachable(self) -> bool:
        return self.session.is_reachable()

    def follow(self, on_change: Callable[[str], None]) -> None:
        self.session.serve()
        self._running.enter_context(closing(Follower(self.database, self._channel, on_change)))

    def claim_close(self, instance: str) -> bool:
        return self.session.try_lock(lock_key(self._id, "close", instance))

    def release_close(self, instance: str) -> None:
        self.session.unlock(lock_key(self._id, "close", instance))

    def _lock_catalogue(self, connection: sa.Connection) -> None:
        key = lock_key(self._id, "catalogue")
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(%s)", (key,))

    def close(self) -> None:
        self._running.close()

    def _rows_of(self, name: str, instance: str) -> JobRows:
        return ClusterRows(self.database, self.keeper, name, instance, self.session, self._channel)


@contextmanager
def open_cluster(
    database_url: str, blobs_url: str, *, prepare: bool = True
) -> Iterator[ClusterStore]:
    """Joins the other replicas. `prepare` makes or migrates the tables, one process at a time."""
    with closing(PostgresDatabase(database_url)) as database:
        bucket = Bucket.parse(blobs_url)
        with database_errors("reach"), closing(database.connect()) as connection:
            # The timeout frees the lock if this process freezes.
            connection.execute(f"SET idle_session_timeout = '{5 * timing.GONE_AFTER:.0f}s'")
            connection.execute("SET lock_timeout = 0")
            connection.execute("SELECT pg_advisory_lock(%s)", (lock_key("setting up"),))
            if prepare:
                if database.format_version() < FORMAT_VERSION:
                    schema.check_unused(connection)
                database.migrate()
            else:
                schema.check_prepared(connection)
                database.check_is_current()
            store_id = schema.prepare(connection)
            bucket = bucket.under(store_id)
            if prepare:
                bucket = checked_bucket(bucket)
            identity = schema.pair(connection, bucket, lambda: named_blobs(database))
        with closing(ClusterStore(database, bucket, store_id, identity)) as store:
            store.keeper.start()
            yield store
