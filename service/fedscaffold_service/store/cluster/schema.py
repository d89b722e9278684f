"""The tables that a cluster has besides those of store/schema.py. Times are PostgreSQL's."""

import uuid

from fedscaffold.errors import StorageError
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


def prepare(connection: Connection) -> str:
    """Returns the store's id. The caller holds the lock on setting up."""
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
    """Before a migration, since a replica that goes on would write records of the old format."""
    query = "SELECT 1 FROM replicas JOIN pg_stat_activity ON application_name = application"
    if not _is_new(connection) and connection.execute(query).fetchall():
        raise StorageError(
            "an older fedscaffold is still using this database; stop all its replicas, "
            "and then start this one to upgrade the store"
        )


def _is_new(connection: Connection) -> bool:
    return connection.execute("SELECT to_regclass('store')").fetchall() == [(None,)]
