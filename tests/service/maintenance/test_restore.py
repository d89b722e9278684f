import io
import stat
from pathlib import Path

import numpy as np
import pytest

from fedscaffold import Client, Coordinator
from fedscaffold.errors import FedScaffoldError, InvalidUpdate, JobNotFound
from fedscaffold_service.maintenance.restore import Backup
from fedscaffold_service.store import schema
from fedscaffold_service.store.embedded.directory import directory_to_fill
from testbed.service import ServiceProcess
from tests.service.maintenance.jobs import (
    flip_a_bit,
    job_in_mid_round,
    serving,
    sql,
    tensors_of,
    train,
)


def test_a_job_restored_in_mid_round_goes_on_to_the_same_bits(cli, running, mixed, empty):
    cli("backup", "file", "--state-dir", "state")
    assert "Restored job 'mixed' at model 2." in cli("restore", "file", "--state-dir", empty)
    with serving(empty) as (address, coordinator):
        restored = coordinator.job("mixed")
        assert restored.status() == mixed.status()
        assert restored.history() == mixed.history()
        assert restored.evaluations() == mixed.evaluations()
        for job, at in ((mixed, running.address), (restored, address)):
            train(at, "mixed", "d")
            assert job.close_round().counted == list("abcd")
            for model in (0, 2):
                assert job.totals(model).sums["confusion"].tolist() == [[1, 0], [0, 2]]
        assert tensors_of(restored) == tensors_of(mixed)


@pytest.mark.slow
def test_a_job_with_rounded_steps_is_restored_with_them(cli, running, admin, empty):
    job = job_in_mid_round(admin, running.address, "j", download_compression="int8")
    cli("backup", "file", "--state-dir", "state")
    cli("restore", "file", "--state-dir", empty)
    assert "20 blobs sound" in cli("check", "--state-dir", empty)
    with serving(empty) as (address, coordinator):
        restored = coordinator.job("j")
        for each, at in ((job, running.address), (restored, address)):
            train(at, "j", "d")
            each.close_round()
        assert tensors_of(restored) == tensors_of(job)
    query = "SELECT record -> 'step' ->> 'values' FROM models WHERE key = '3'"
    flip_a_bit(empty / "blobs" / sql(empty, query)[0][0], 140_000)
    assert "it holds the step to model 3" in cli.run("check", "--state-dir", empty).out


def test_every_row_of_every_table_is_restored(cli, mixed, tmp_path, empty):
    cli("backup", "file", "--state-dir", "state")
    cli("restore", "file", "--state-dir", empty)
    for table in schema.metadata.tables.values():
        if "job" in table.c:
            query = f"SELECT count(*) FROM {table.name}"
            assert sql(empty, query) == sql(tmp_path / "state", query) != [(0,)]
    assert stat.S_IMODE((empty / "state.sqlite").stat().st_mode) == 0o600
    assert stat.S_IMODE((empty / "blobs").stat().st_mode) == 0o700


@pytest.mark.slow
def test_an_update_from_after_the_backup_does_not_count_in_the_restored_job(cli, tmp_path, empty):
    with ServiceProcess(tmp_path / "state") as service:

        def run_round(job, client, value):
            job.open_round()
            client.fetch_round().submit({"w": np.float64(value)}, lr_sum=1)
            job.close_round()

        with Coordinator(service.address) as coordinator:
            job = coordinator.create_job("job", {"w": 0.0}, manual=True)
            with Client(service.address, job="job", name="a") as before:
                cli("backup", "file", "--state-dir", "state")
                run_round(job, before, 100)
                job.open_round()
                outdated = before.fetch_round()

                service.kill()
                cli("restore", "file", "--state-dir", empty)
                service.state_dir = empty
                service.start()
                job = coordinator.job("job")
                with Client(service.address, job="job", name="a") as after:
                    run_round(job, after, 1)
                assert job.open_round() == outdated.number

                with pytest.raises(JobNotFound):
                    outdated.submit({"w": np.float64(101)}, lr_sum=1)
                # A client in another language may leave both empty.
                before._calls.job.instance = before._calls.job.process = ""
                with pytest.raises(InvalidUpdate, match="not from this instance"):
                    outdated.submit({"w": np.float64(101)}, lr_sum=1)
                assert job.status().submitted == 0


def test_each_restore_is_a_new_instance_that_starts_as_the_original_does(cli, admin, tmp_path):
    admin.create_job("job", {"w": 0.0})
    for source, target in (("state", "one"), ("state", "two"), ("one", "three")):
        (tmp_path / target).mkdir()
        cli("backup", "file", "--state-dir", source)
        cli("restore", "file", "--state-dir", target)
    query = "SELECT instance FROM jobs"
    instances = [sql(tmp_path / name, query)[0][0] for name in ("state", "one", "two", "three")]
    assert len(set(instances)) == 4
    assert {instance.partition(".")[0] for instance in instances} == {instances[0]}


@pytest.mark.slow
def test_invitations_work_after_a_restore(cli, tmp_path, empty):
    cli("init")
    with ServiceProcess(tmp_path / "state", "--credentials", "credentials") as service:
        np.savez("model.npz", w=np.ones(1))
        access = ["--address", service.address, "--credentials", "credentials"]
        cli("job", "create", "job", "model.npz", *access)
        cli("member", "invite", "job", "a", *access)
        cli("backup", "file", "--state-dir", "state")
        cli("restore", "file", "--state-dir", empty)
        service.state_dir = empty
        service.restart()
        with Client.from_file("job-a.json") as client:
            assert client.weights()["w"] == 1


def test_jobs_can_be_chosen_at_either_end_and_none_is_overwritten(cli, admin, empty):
    for value, name in enumerate(["a", "b", "c", "é/d"]):
        admin.create_job(name, {"w": float(value)})
    cli("backup", "file", "--state-dir", "state", "--job", "a", "--job", "b", "--job", "e\u0301/d")
    assert "no job 'c'" in cli.error("restore", "file", "--state-dir", empty, "--job", "c")
    cli("restore", "file", "--state-dir", empty, "--job", "é/d")
    assert "'é/d' exists already" in cli.error("restore", "file", "--state-dir", empty)
    cli("restore", "file", "--state-dir", empty, "--job", "b")
    with serving(empty) as (_, coordinator):
        assert {job.name: job.weights()["w"] for job in coordinator.jobs()} == {"b": 1, "é/d": 3}


@pytest.mark.slow
def test_a_backup_goes_through_a_pipe(cli, mixed, empty):
    backup = cli.start("backup", "-", "--state-dir", "state", text=False)
    restore = cli.start("restore", "-", "--state-dir", empty, stdin=backup.stdout)
    assert "Restored 1 job" in restore.communicate()[0]
    assert backup.wait() == 0
    with serving(empty) as (_, coordinator):
        assert tensors_of(coordinator.job("mixed")) == tensors_of(mixed)


def test_a_backup_damaged_or_cut_anywhere_restores_nothing(cli, running, admin, tmp_path, empty):
    job_in_mid_round(admin, running.address, "small", size=10)
    cli("backup", "file", "--state-dir", "state")
    whole = (tmp_path / "file").read_bytes()
    with directory_to_fill(empty) as store:
        for at in [*range(0, len(whole), len(whole) // 40), len(whole) - 1]:
            flipped = whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]
            for damaged in (flipped, whole[:at]):
                with pytest.raises(FedScaffoldError, match="backup"):
                    list(Backup(io.BytesIO(damaged)).restore(store))
        assert store.job_names() == []
    assert "Checked 0 jobs" in cli("check", "--state-dir", empty)
    cli("restore", "file", "--state-dir", empty)
    assert (
        len(list((empty / "blobs").iterdir()))
        == cli.json("check", "--state-dir", empty)["jobs"][0]["blobs"]
    )


def test_the_jobs_ahead_of_the_damage_are_restored_and_named(cli, admin, tmp_path, empty):
    for name in "ab":
        admin.create_job(name, {"w": 0.0})
    cli("backup", "file", "--state-dir", "state")
    flip_a_bit(tmp_path / "file", -40)
    result = cli.run("restore", "file", "--state-dir", empty)
    assert (result.status, result.out) == (1, "Restored job 'a' at model 0.\n")
    assert "the backup is damaged" in result.err
    assert sql(empty, "SELECT name FROM jobs") == [("a",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the backup is empty"),
        (b"\x1f\x8b\x08", "decompress"),
        (b"fedscaffold backup 2\n", "format version 2"),
    ],
)
def test_another_kind_of_file_is_refused_untouched(cli, tmp_path, empty, content, message):
    (tmp_path / "file").write_bytes(content)
    assert message in cli.error("restore", "file", "--state-dir", empty)
    assert not list(empty.iterdir())


def test_a_backup_in_format_1_still_restores(cli, running, admin, empty):
    """The file is of `job_in_mid_round(..., size=10)`. Never write it again."""
    cli("restore", Path(__file__).with_name("format-1.backup"), "--state-dir", empty)
    cli("check", "--state-dir", empty)
    today = job_in_mid_round(admin, running.address, "mixed", size=10, server_momentum=0)
    today.close_round()
    with serving(empty) as (_, coordinator):
        restored = coordinator.job("mixed")
        assert restored.close_round().counted == list("abc")
        for name, weights in today.weights().items():
            np.testing.assert_allclose(restored.weights()[name], weights, atol=0.01)


def test_sums_and_totals_are_checked_and_restored(cli, running, admin, empty):
    def give(address, job, **values):
        for name, value in values.items():
            with Client(address, job=job, name=name) as client:
                client.submit_sums({"n": value}, examples=1)

    for name in ("awaited", "fixed"):
        admin.create_job(name, {"w": 0.0}, sums={"n": ()}, min_clients=3)
        give(running.address, name, a=1, b=2)
    give(running.address, "fixed", c=4)
    admin.job("fixed").totals()
    cli("check", "--state-dir", "state")
    cli("backup", "file", "--state-dir", "state")
    cli("restore", "file", "--state-dir", empty)
    with serving(empty) as (address, coordinator):
        give(address, "awaited", c=4)
        assert [job.totals().sums["n"] for job in coordinator.jobs()] == [7, 7]
