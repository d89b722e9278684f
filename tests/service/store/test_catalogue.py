from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from fedscaffold.errors import JobExists, LimitExceeded, StorageError
from fedscaffold_service.limits import Limits
from fedscaffold_service.store import schema
from tests.service.store.samples import MANIFEST, add_job, add_member, new_state


def test_jobs_outlast_a_restart_and_are_listed_by_code_point(opened):
    names = ["B", "a", "a'; DROP TABLE jobs; --", "z:%s", "医院"]
    with opened() as store:
        instances = {name: add_job(store, name).instance for name in reversed(names)}
    with opened() as store:
        assert store.job_names() == names
        assert {name: store.open_job(name).instance for name in names} == instances
        assert store.open_job("a").manifest.to_proto() == MANIFEST.to_proto()
        assert store.open_job("A") is None


def test_a_members_jobs_are_found_without_opening_them(store):
    for name, member in (("x", "a"), ("y", "b"), ("z", "a")):
        with add_job(store, name).rows.transaction() as state:
            add_member(state, member, examples=ord(name))
    found = [(job.name, member.examples) for job, member in store.jobs_of("a")]
    assert found == [("x", ord("x")), ("z", ord("z"))]


@pytest.mark.parametrize(
    ("names", "refusal", "added"), [("aaaaaa", JobExists, 1), ("abcdef", LimitExceeded, 2)]
)
def test_jobs_added_at_once_share_no_name_and_keep_to_the_limit(store, names, refusal, added):
    with ThreadPoolExecutor(len(names)) as pool:
        attempts = [pool.submit(add_job, store, name, max_jobs=2) for name in names]
    errors = [type(error) for each in attempts if (error := each.exception())]
    assert errors == [refusal] * (len(names) - added)
    assert len(store.job_names()) == added


def test_a_job_whose_other_rows_fail_is_not_added(store):
    with pytest.raises(ZeroDivisionError):
        store.add_job(new_state(), MANIFEST, Limits(), lambda connection: 1 / 0)
    assert store.job_names() == []


def test_one_read_sees_one_moment(store):
    count = sa.select(sa.func.count()).select_from(schema.jobs)
    with store.database.reading() as connection:
        before = connection.scalar(count)
        add_job(store)
        assert (before, connection.scalar(count)) == (0, 0)


def test_the_migrations_make_the_tables_of_the_schema(store):
    with store.database.reading() as connection:
        inspector = sa.inspect(connection)
        for table in schema.metadata.tables.values():
            columns = {(c["name"], c["nullable"]) for c in inspector.get_columns(table.name)}
            assert columns == {(c.name, c.nullable) for c in table.columns}
            key = inspector.get_pk_constraint(table.name)["constrained_columns"]
            assert key == [column.name for column in table.primary_key]


def test_a_newer_format_is_refused(opened):
    with opened() as store, store.database.writing() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(StorageError, match="format version 999"), opened():
        pass
