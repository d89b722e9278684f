"""Format 3's migration, on rows of format 2. tests/system/compatibility has whole stores."""

import json

import pytest

from fedscaffold.errors import CorruptData
from fedscaffold_service.backends import open_store
from fedscaffold_service.store.migrations.versions.v3_old_defaults import upgrade_job
from tests.service.maintenance.jobs import sql
from tests.system.compatibility.old_defaults import unpack


def upgraded(**record):
    upgrade_job(record := {"options": {}} | record, [], [], ())
    return record


@pytest.mark.parametrize(
    ("stored", "added"),
    [
        ({}, {"weighting": "uniform", "min_clients": 2, "quorum": 2}),
        ({"weighting": "examples", "min_clients": 5, "quorum": None}, {"quorum": 3}),
        ({"weighting": "uniform", "min_clients": 5, "quorum": 1}, {}),
        ({"weighting": "uniform", "min_clients": 2, "fraction": 0.1}, {"quorum": 1}),
        # In floats, 0.58 * 100 is just under 58.
        ({"weighting": "uniform", "min_clients": 100, "fraction": 0.58}, {"quorum": 30}),
    ],
)
def test_the_old_defaults_become_explicit(stored, added):
    assert upgraded(options=dict(stored))["options"] == stored | added | {
        "secure_aggregation": False
    }


@pytest.mark.parametrize(
    ("rollback", "opening", "answered"),
    [("r", "o", {"r": [7], "o": [8, 2]}), ("", "", {})],
)
def test_requests_that_may_be_retried_keep_their_answers(rollback, opening, answered):
    record = upgraded(
        last_rollback={"request_id": rollback, "source": 4, "copy": 7},
        round={"number": 8, "attempt": 2, "request_id": opening},
    )
    assert record["answered"] == answered
    assert "last_rollback" not in record
    assert record["round"] == {"number": 8, "attempt": 2}


OF_JOB = "(SELECT instance FROM jobs WHERE name = 'default')"


def test_a_damaged_entry_in_a_history_does_not_stop_the_upgrade(tmp_path):
    unpack("state.tar.xz", tmp_path)
    sql(tmp_path, f"UPDATE history SET record = '{{' WHERE key = 1 AND job = {OF_JOB}")
    with open_store(tmp_path):
        ((text,),) = sql(tmp_path, f"SELECT record FROM jobs WHERE instance = {OF_JOB}")
    assert json.loads(text)["closed_rounds"] == 1


@pytest.mark.parametrize("record", ["{", "{}"])
def test_a_damaged_job_is_named_and_the_store_stays_as_it_was(tmp_path, record):
    unpack("state.tar.xz", tmp_path)
    sql(tmp_path, f"UPDATE members SET record = ? WHERE job = {OF_JOB}", record)
    tables = [f"SELECT * FROM {name}" for name in ("jobs", "members", "alembic_version")]
    before = [sql(tmp_path, query) for query in tables]
    with pytest.raises(CorruptData, match="job 'default' is damaged"), open_store(tmp_path):
        pass
    assert [sql(tmp_path, query) for query in tables] == before
