"""A cluster of store format 2 is taken over by this code."""

import psycopg
import pytest

from fedscaffold_service.store.cluster.pairing import MARKER
from testbed.cluster import BUCKET
from tests.support.replicas import replica
from tests.system.compatibility.old_defaults import go_on, recorded_outcome, unpack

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
        assert go_on(address) == recorded_outcome()
