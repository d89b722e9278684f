import json

import numpy as np
import pytest

from fedscaffold import Client
from tests.service.maintenance.jobs import flip_a_bit, sql
from tests.support.waiting import eventually


def faults(cli):
    result = cli.run("check", "--state-dir", "state", "--json")
    report = json.loads(result.out)
    found = report["database_faults"] + [f for job in report["jobs"] for f in job["faults"]]
    assert result.status == bool(found)
    return found


def run_round(job, address, variates):
    job.open_round(list(variates))
    for member, value in variates.items():
        with Client(address, job=job.name, name=member) as client:
            round = client.fetch_round()
            stepped = round.weights["w"] - (value + round.correction["w"])
            round.submit({"w": stepped}, variate={"w": np.full(3, value)})
    job.close_round()


@pytest.fixture
def three(running, admin):
    """Its variates are 1, 2 and 6."""
    job = admin.create_job("three", {"w": np.zeros(3)}, manual=True)
    for member in "abc":
        job.enroll(member)
    run_round(job, running.address, {"a": 1, "b": 2, "c": 6})
    return job


def test_a_sound_job_passes_with_what_was_measured(cli, mixed, tmp_path):
    (job,) = cli.json("check", "--state-dir", "state")["jobs"]
    # Frozen tensors, initial variates, the sum, the momentum, the average, 3 models, 4 variates,
    # and 3 updates of 2 blobs.
    assert (job["model"], job["blobs"], job["invariant"]["members"]) == (2, 18, 5)
    assert job["invariant"]["error"] <= job["invariant"]["tolerance"] < 1e-12
    assert "18 blobs sound" in cli("check", "--state-dir", "state")


def test_a_flipped_bit_at_either_end_of_any_blob_is_found(cli, mixed, tmp_path):
    blobs = tmp_path / "state/blobs"
    eventually(lambda: len(list(blobs.iterdir())) == 18)
    for number, blob in enumerate(sorted(blobs.iterdir())):
        flip_a_bit(blob, -(number % 2))
    found = faults(cli)
    assert {fault.split()[1] for fault in found} == {blob.name for blob in blobs.iterdir()}
    assert all("fails its checksum" in fault for fault in found)


def test_a_lost_blob_is_named_with_its_owner(cli, three, tmp_path):
    query = "SELECT record ->> 'variate' FROM members WHERE key = 'b'"
    (tmp_path / "state/blobs" / sql(tmp_path / "state", query)[0][0]).unlink()
    result = cli.run("check", "--state-dir", "state")
    assert "is missing; it holds the variate of member 'b'" in result.out
    assert (result.status, result.err) == (1, "error: the check found 1 fault\n")


def test_a_broken_invariant_is_measured_though_every_checksum_holds(cli, three, tmp_path):
    # As if a departure had forgotten to take its variate out: c is 9 / 2, and the mean 3 / 2.
    sql(tmp_path / "state", "DELETE FROM members WHERE key = 'c'")
    (fault,) = faults(cli)
    assert fault.startswith("c is 3 from the mean of the members' variates")


def test_a_breach_far_below_float32_rounding_is_found(cli, running, three, tmp_path):
    three.enroll("tiny")
    run_round(three, running.address, {"tiny": 4e-10})
    change = "UPDATE members SET record = json_remove(record, '$.variate') WHERE key = 'tiny'"
    sql(tmp_path / "state", change)
    (fault,) = faults(cli)
    assert fault.startswith("c is 1e-10 from")


def test_rounding_from_a_large_variate_that_has_gone_is_no_fault(cli, running, three):
    for value in (np.pi * 5000, np.e):
        run_round(three, running.address, {"a": value})
    (job,) = cli.json("check", "--state-dir", "state")["jobs"]
    assert 0 < job["invariant"]["error"] <= job["invariant"]["tolerance"]


def test_it_says_when_there_is_no_invariant_to_measure(cli, admin, three):
    admin.create_job("fedavg", {"w": 0.0}, algorithm="fedavg")
    admin.create_job("new", {"w": 0.0})
    three.open_round()
    three.evict("c")
    reasons = [job["not_measured"] for job in cli.json("check", "--state-dir", "state")["jobs"]]
    assert [reason.split()[0] for reason in reasons] == ["FedAvg", "no", "a"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("DELETE FROM history", "the history has 0 of its 1 entries"),
        ("UPDATE history SET record = '{'", "StoredRoundSummary cannot be read"),
        ("UPDATE members SET record = '[]'", "Member cannot be read"),
        ("UPDATE manifests SET proto = x'ff'", "manifest"),
    ],
)
def test_damaged_rows_are_found(cli, three, tmp_path, damage, message):
    sql(tmp_path / "state", damage)
    (fault,) = faults(cli)
    assert message in fault


def test_a_file_that_is_no_database_is_an_error(cli, empty):
    (empty / "state.sqlite").write_bytes(b"x" * 4096)
    assert "not a database" in cli.error("check", "--state-dir", empty)
