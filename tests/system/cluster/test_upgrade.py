"""A cluster of store format 2 is taken over by this code."""

import psycopg
import pytest

from fedscaffold import StorageError
from fedscaffold_service.store.cluster.schema import MARKER
from fedscaffold_service.store.cluster.store import open_cluster
from fedscaffold_service.store.schema import FORMAT_VERSION
from testbed.cluster import BUCKET
from tests.support.replicas import replica
from tests.system.compatibility.old_defaults import assert_goes_on_as_recorded, unpack

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(place, seaweed, tmp_path):
    """As the docs move a cluster: the dump, and every object but the marker."""
    folder = unpack("cluster.tar.xz", tmp_path / "recorded")
    with psycopg.connect(place.database) as connection:
        connection.execute((folder / "database.sql").read_text())
    for path in (folder / "bucket").rglob("*"):
        if path.is_file() and path.name != MARKER:
            key = f"{place.blobs.rpartition('/')[2]}/{path.relative_to(folder / 'bucket')}"
            seaweed.client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())
    return place


def test_a_clusters_jobs_go_on_to_the_same_bits(stored, command, tmp_path):
    with replica(stored, tmp_path) as address:
        assert command("check", *stored.flags).status == 0
        assert_goes_on_as_recorded(address)


def test_the_store_is_not_upgraded_under_a_replica_that_still_runs(stored, postgres):
    def version():
        return postgres.execute("SELECT * FROM alembic_version", database=stored.name)

    with psycopg.connect(stored.database, application_name="older", autocommit=True) as older:
        older.execute("INSERT INTO replicas VALUES ('id', 'older', true, 1, 0, 0)")
        refused = pytest.raises(StorageError, match="stop all its replicas")
        with refused, open_cluster(stored.database, stored.blobs):
            pass
        assert version() == [("2",)]
        older.execute("SET application_name = ''")  # a killed replica leaves its row
        with open_cluster(stored.database, stored.blobs):
            assert version() == [(str(FORMAT_VERSION),)]
