import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.rules.records import KeptModel
from tests.service.store.samples import VALUES, add_job, contents, read_blob, write_blob
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def start_large_blob(lease):
    writer = lease.new_blob()
    for _ in range(3):
        writer.append(np.zeros(3 << 20, np.uint8))
    return writer


@contextmanager
def silent(store):
    """It sends no beat meanwhile."""
    with store.session._using:
        yield


def test_a_sweep_spares_what_another_replica_is_writing(stores):
    writing, sweeping = stores
    job = add_job(writing)
    with writing.keeper.lease() as lease:
        small, large = write_blob(lease), start_large_blob(lease)
        sweeping.keeper.sweep()
        keys = {small, large.commit()}
        sweeping.keeper.sweep()
        with job.rows.transaction() as state:
            for number, key in enumerate(keys):
                state.models.put(number, KeptModel(number, key))
    sweeping.keeper.sweep()
    assert set(sweeping.blobs.keys()) == keys


def test_a_blob_stays_until_another_replica_has_read_it(stores):
    reading, dropping = stores
    job = add_job(reading, with_model=True)
    with reading.keeper.lease() as lease:
        with job.rows.transaction() as state:
            lease.add([key := state.models[0].weights])
        with dropping.open_job("job").rows.transaction() as state:
            state.deleted = True
        dropping.keeper.sweep()
        assert read_blob(reading, key) == VALUES.tolist()
    eventually(lambda: not reading.blobs.keys())


def test_a_sweep_waits_for_a_commit_whose_sender_has_given_up(postgres, place, stores):
    sending, sweeping = stores
    job = add_job(sending)
    sending.blobs.bucket.put(key := uuid.uuid4().hex, b"an update")
    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND wait_event_type = 'Lock'"
    with ThreadPoolExecutor(1) as pool, sending.database.connect(autocommit=False) as landing:
        landing.execute("UPDATE models SET record = %s", [f'{{"number":0,"weights":"{key}"}}'])
        landing.execute("SELECT FROM replicas WHERE id = %s FOR KEY SHARE", [sending.session.id])
        sweep = pool.submit(sweeping.keeper.sweep)
        eventually(lambda: sweep.done() or postgres.execute(waiting, [place.name]))
    sweep.result()
    assert sweeping.blobs.keys() == [key] == [contents(job)[3][0].weights]


def test_a_replica_that_was_given_up_commits_no_blob_and_blames_none(stores, set_timing):
    lost, other = stores
    job, first_id = add_job(lost, with_model=True), lost.session.id
    other.follow(lambda name: None)
    with lost.keeper.lease() as lease:
        with job.rows.transaction() as state:
            lease.add([model := state.models[0].weights])
        key = write_blob(lease)
        start_large_blob(lease)
        with other.open_job("job").rows.transaction() as state:
            state.models.remove(0)
        with silent(lost):
            set_timing(GONE_AFTER=1)
            eventually(lambda: not other.blobs.keys() and not other.blobs.bucket.unfinished())
            set_timing(GONE_AFTER=120)
        eventually(lambda: lost.session.id != first_id)
        with pytest.raises(StorageError, match="gave up"), job.rows.transaction() as state:
            state.models.put(1, KeptModel(1, key))
        with pytest.raises(StorageError, match="out of touch"):
            read_blob(lost, model)
    with pytest.raises(CorruptData, match="missing"):
        read_blob(lost, model)
    assert contents(job)[3] == {}
    assert read_blob(other, contents(add_job(lost, "new", with_model=True))[3][0].weights)


def test_an_upload_survives_the_loss_of_every_connection(postgres, place, stores):
    job = add_job(stores[0])
    with stores[0].keeper.lease() as lease:
        key = write_blob(lease)
        broken = [store.session._connection for store in stores]
        ended = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s"
        postgres.execute(ended, [place.name])
        eventually(lambda: all(s.session._connection not in [None, *broken] for s in stores))
        eventually(lambda: all(store.is_reachable() for store in stores))
        stores[1].keeper.sweep()
        with job.rows.transaction() as state:
            state.models.put(1, KeptModel(1, key))
    assert read_blob(stores[1], key) == VALUES.tolist()


def test_an_abandoned_upload_leaves_no_parts(stores):
    bucket = stores[0].blobs.bucket
    with stores[0].keeper.lease() as lease:
        key = start_large_blob(lease).key
        assert [upload.key for upload in bucket.unfinished()] == [key]
    eventually(lambda: not bucket.unfinished())


def test_a_sweep_goes_past_one_page_and_leaves_other_objects(stores):
    bucket, foreign = stores[0].blobs.bucket, ["notes.txt", f"folder/{uuid.uuid4().hex}"]
    keys = [uuid.uuid4().hex for _ in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: bucket.write_text(key, "x"), keys + foreign))
    assert sorted(bucket.keys()) == sorted(keys)
    stores[0].keeper.sweep()
    assert bucket.keys() == []
    assert [bucket.read_text(name) for name in foreign] == ["x", "x"]
