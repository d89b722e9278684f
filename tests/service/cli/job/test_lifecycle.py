import os
import pty

import pytest

from fedscaffold import JobFailed, JobNotFound, JobOptions


def test_configure_changes_only_what_is_given(cli, coordinator, job_name):
    job = coordinator.create_job(job_name, {"w": 0.0}, rounds=5, round_timeout=9, min_clients=3)
    cli("job", "configure", job_name, "--rounds", 8, "--reset", "round-timeout")
    assert job.status().options == JobOptions(rounds=8, min_clients=3, secure_aggregation=False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--reset seed", "'seed' is not an option that can be changed"),
        ("--rounds 3 --reset rounds", "both set and reset"),
        ("--config=", "is empty"),
        ('--config={"site":"Z\udcfcrich"}', "not text in this locale"),
        ("--rounds 3 --fraction 2", "fraction"),
    ],
)
def test_a_bad_change_changes_nothing(cli, job, flags, cause):
    before = job.status().options
    assert cause in cli.error("job", "configure", job.name, *flags.split())
    assert job.status().options == before


def test_configure_resumes_a_failed_job(cli, coordinator, job_name, site):
    job = coordinator.create_job(
        job_name, {"w": 0.0}, min_clients=1, accept_failures=False, max_attempts=1
    )
    site("a").fetch_round().fail("no GPU")
    with pytest.raises(JobFailed):
        job.wait(60)
    cli("job", "configure", job_name)
    assert job.status().state in ("waiting", "running")


def test_configure_says_what_a_resumed_job_waits_for(cli, coordinator, job_name, site):
    job = coordinator.create_job(job_name, {"w": 0.0}, rounds=1, min_clients=1)
    with site("a") as client:
        for round in client.rounds():
            round.submit(round.weights, lr_sum=1)
    job.wait(60)
    assert "finished at model 1" in cli("job", "configure", job_name)
    said = cli("job", "configure", job_name, "--rounds", 2, "--min-clients", 2)
    assert "waiting for members before round 2" in said


def test_finish_ends_the_job(cli, job):
    assert "model 0" in cli("job", "finish", job.name)
    assert job.wait(60).state == "finished"


def test_delete_needs_yes_in_a_script(cli, job):
    assert "--yes" in cli.error("job", "delete", job.name)
    assert job.status().model == 0
    cli("job", "delete", job.name, "--yes")
    with pytest.raises(JobNotFound):
        job.status()


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "deleted"), [(b"\n", False), (b"y\n", True)])
def test_delete_asks_at_a_terminal(cli, coordinator, job, answer, deleted):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    assert cli.start("job", "delete", job.name, stdin=terminal).wait() == (not deleted)
    os.close(keyboard)
    os.close(terminal)
    assert (job.name not in [each.name for each in coordinator.jobs()]) == deleted


def test_the_rate_of_an_adaptive_optimizer_has_no_default_to_reset_to(cli, coordinator, job_name):
    adam = {"server_optimizer": "adam", "server_learning_rate": 0.01}
    job = coordinator.create_job(job_name, {"w": 0.0}, **adam)
    reset = ("--reset", "server-learning-rate")
    assert "cannot be reset under adam" in cli.error("job", "configure", job_name, *reset)
    assert "cannot be reset under adam" in cli.error("job", "fork", job_name, "plain", *reset)
    assert job.status().options.server_learning_rate == 0.01
    cli("job", "fork", job_name, "plain", *reset, "--reset", "server-optimizer")
    assert coordinator.job("plain").status().options == JobOptions(secure_aggregation=False)
    coordinator.job("plain").delete()
