import uuid

import pytest

from fedscaffold.errors import StorageError
from fedscaffold_service.rules.records import KeptModel
from fedscaffold_service.store.blobs import FrameWriter
from tests.service.store.samples import VALUES, add_job, add_member, contents, read_blob, write_blob
from tests.support.waiting import eventually


def test_a_blob_that_no_row_came_to_name_goes_with_its_lease(store):
    model = contents(add_job(store, with_model=True))[3][0].weights
    with store.keeper.lease() as lease:
        unnamed = write_blob(lease)
        lease.new_blob().append(VALUES)
        store.keeper.sweep()
        assert read_blob(store, unnamed) == VALUES.tolist()
    eventually(lambda: list(store.blobs.keys()) == [model])


def test_a_blob_that_rows_have_dropped_stays_until_its_reader_is_done(store):
    job = add_job(store, with_model=True)
    with store.keeper.lease() as reader:
        with job.rows.transaction() as state:
            reader.add([model := state.models[0].weights])
        with job.rows.transaction() as state:
            state.deleted = True
        store.keeper.sweep()
        assert list(store.blobs.keys()) == [model]
    eventually(lambda: not store.blobs.keys())


def test_a_blob_that_passes_from_one_row_to_another_stays(opened):
    with opened() as store:
        job = add_job(store, with_model=True)
        with job.rows.transaction() as state:
            add_member(state, "a", variate=(key := state.models[0].weights))
            state.models.remove(0)
    with opened() as store:
        store.keeper.sweep()
        assert read_blob(store, key) == VALUES.tolist()


def test_a_sweep_deletes_what_a_crash_left_and_nothing_else(store):
    model = contents(add_job(store, with_model=True))[3][0].weights
    orphan = FrameWriter(store.blobs, uuid.uuid4().hex)
    orphan.append(VALUES)
    orphan.commit()
    store.keeper.sweep()
    eventually(lambda: list(store.blobs.keys()) == [model])


def test_a_commit_that_reports_failure_but_took_effect_keeps_its_blob(opened, monkeypatch):
    with opened() as store:
        job, commit = add_job(store), store.keeper.commit

        def lose_the_answer(write, *changes):
            def written():
                write()
                raise StorageError("the connection broke")

            commit(written, *changes)

        def add_model():
            with store.keeper.lease() as lease:
                key = write_blob(lease)
                with job.rows.transaction() as state:
                    state.models.put(1, KeptModel(1, key))

        monkeypatch.setattr(store.keeper, "commit", lose_the_answer)
        with pytest.raises(StorageError, match="broke"):
            add_model()
        store.keeper.sweep()
    with opened() as store:
        model = contents(store.open_job("job"))[3][1]
        assert read_blob(store, model.weights) == VALUES.tolist()
