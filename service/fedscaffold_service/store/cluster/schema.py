"""A cluster's own tables, and the marker that ties its database to its blobs.

The times in the tables are PostgreSQL's.

A sweep deletes whatever the database does not name. Blobs lie under the store's id, so two stores
never see each other's. That leaves the wrong bucket, and a copy of the database, which has the same
id. The marker beside the blobs tells both.
"""

import uuid
from collections.abc import Callable, Set

from fedscaffold.errors import StorageError
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.cluster.bucket import Bucket
from fedscaffold_service.store.cluster.postgres import Connection

CLUSTER_FORMAT_VERSION = 1
NOW = "date_part('epoch', clock_timestamp())"

_TABLES = """
    CREATE TABLE store (
        id text PRIMARY KEY,
        format_version integer NOT NULL,
        paired_as text  -- the identity that this database had when it last claimed its blobs
    );
    CREATE TABLE replicas (
        id text PRIMARY KEY,
        application text NOT NULL,
        serving boolean NOT NULL DEFAULT false,
        beats bigint NOT NULL DEFAULT 0,
        seen_at double precision NOT NULL,
        listening_since double precision NOT NULL,  -- some replica has, without a break
        held text[] NOT NULL DEFAULT '{}'
    );
    CREATE TABLE changes (
        job varchar REFERENCES jobs ON DELETE CASCADE,
        revision bigint,
        previous bigint NOT NULL,
        made_at double precision NOT NULL,
        record text NOT NULL,
        PRIMARY KEY (job, revision)
    )
"""
MARKER = "database"
# A standby has the same identity as its primary. A restored dump has another.
_IDENTITY = """
    SELECT concat_ws('-', id, system_identifier, pg_database.oid, 'store'::regclass::oid), paired_as
    FROM store, pg_control_system(), pg_database WHERE datname = current_database()
"""


def prepare(connection: Connection) -> str:
    """Makes any missing tables, under the caller's lock on setting up. Returns the store's id."""
    if _is_new(connection):
        with connection.transaction():
            connection.execute(_TABLES)
            row = (uuid.uuid4().hex, CLUSTER_FORMAT_VERSION)
            connection.execute("INSERT INTO store VALUES (%s, %s)", row)
    ((store_id, version),) = connection.execute("SELECT id, format_version FROM store").fetchall()
    if version > CLUSTER_FORMAT_VERSION:
        raise StorageError(
            f"the cluster has format version {version}, and this fedscaffold reads up to "
            f"{CLUSTER_FORMAT_VERSION}; upgrade fedscaffold"
        )
    return str(store_id)


def check_prepared(connection: Connection) -> None:
    if _is_new(connection):
        raise StorageError("no replica has ever used this database; check its name")


def check_unused(connection: Connection) -> None:
    """Refuses a migration while a replica runs, since it would write the old format."""
    query = "SELECT 1 FROM replicas JOIN pg_stat_activity ON application_name = application"
    if not _is_new(connection) and connection.execute(query).fetchall():
        raise StorageError(
            "an older fedscaffold is still using this database; stop all its replicas, "
            "and then start this one to upgrade the store"
        )


def _is_new(connection: Connection) -> bool:
    return connection.execute("SELECT to_regclass('store')").fetchall() == [(None,)]


def pair(connection: Connection, bucket: Bucket, named: Callable[[], Set[Blob]]) -> str:
    """Checks or writes the marker, and returns the database's identity."""
    ((identity, paired_as),) = connection.execute(_IDENTITY).fetchall()
    marker = bucket.read_text(MARKER)
    if marker is None:
        if paired_as == identity or (paired_as and not named() <= set(bucket.keys())):
            raise StorageError(
                f"this database's blobs are not at {bucket.url}; give the --blobs that it was "
                "first used with, or copy all that lies there"
            )
        bucket.write_text(MARKER, identity)
    elif marker != identity:
        raise StorageError(
            f"the blobs at {bucket.url} belong to another copy of this database, and each would "
            "delete the other's. If that copy is retired, as after an upgrade of PostgreSQL, "
            f"delete the object {bucket.url}{MARKER} and start again"
        )
    if paired_as != identity:
        connection.execute("UPDATE store SET paired_as = %s", (identity,))
    return str(identity)


def check_identity(connection: Connection, identity: str) -> None:
    if [row[0] for row in connection.execute(_IDENTITY)] != [identity]:
        raise StorageError("--database now leads to another database; restart this replica")
