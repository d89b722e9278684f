import pytest
import sqlalchemy as sa

from fedscaffold import Participant
from fedscaffold.errors import JobNotFound
from fedscaffold_service.rules.records import KeptModel, Member, Seat, StoredRoundSummary
from fedscaffold_service.store import schema
from tests.service.store.samples import add_job, add_member, contents


def test_a_transaction_outlasts_a_restart_to_the_bit(opened):
    invitation = Seat(Participant(name="é", reason='a\0"\\%s'), 1, "failed", 0.1 + 0.2, 5e-324)
    with opened() as store:
        job = add_job(store)
        with job.rows.transaction() as state:
            add_member(state, "é")
            add_member(state, "gone")
            state.seats.put("é", invitation)
        with job.rows.transaction() as state:
            state.change(model=2**40, variate_peak=1.7976931348623157e308)
            state.change_member("é", examples=3)
            state.members.remove("gone")
            state.models.put(2**40, KeptModel(2**40, None))
            state.models.remove(0)
    with opened() as store:
        record, members, invitations, models = contents(store.open_job("job"))
    assert (record.model, record.variate_peak) == (2**40, 1.7976931348623157e308)
    assert members == {"é": Member("é", "enrolled", examples=3)}
    assert (invitations, list(models)) == ({"é": invitation}, [2**40])


def test_a_transaction_that_raises_leaves_no_trace(store):
    job = add_job(store)
    before = contents(job)

    def change_and_fail():
        with job.rows.transaction() as state:
            add_member(state, "a")
            state.change(model=1)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        change_and_fail()
    assert contents(job) == contents(store.open_job("job")) == before


def test_a_lazy_change_is_stored_no_later_than_the_next_one_that_matters(store):
    job = add_job(store)
    with job.rows.transaction() as state:
        add_member(state, "a")
    with job.rows.transaction() as state:
        state.change_member("a", seen_at=7.0, lazily=True)
    with job.rows.transaction() as state:
        state.change(model=1)
    assert contents(store.open_job("job"))[1]["a"].seen_at == 7.0


def test_deleting_a_job_removes_all_of_its_rows_and_no_others(store):
    jobs = [add_job(store, name) for name in ("deleted", "kept")]
    for job in jobs:
        with job.rows.transaction() as state:
            add_member(state, "a")
            state.new_history.append(StoredRoundSummary(1, 1, 1, 0.0, 1.0, None, {}, []))
    with jobs[0].rows.transaction() as state:
        state.deleted = True
    with pytest.raises(JobNotFound):
        contents(jobs[0])
    with store.database.reading() as connection:
        for table in (schema.manifests, schema.members, schema.models, schema.history):
            assert connection.scalars(sa.select(table.c.job)).all() == [jobs[1].instance]
