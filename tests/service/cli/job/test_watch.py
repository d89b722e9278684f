import json
import os
import pty

import pytest

from fedscaffold import Client, Coordinator
from testbed.service import ServiceProcess
from tests.support.study import run_round

MARKUP = "[/red]:smile:"


def test_watch_shows_the_wait_and_then_each_round(cli, coordinator, job_name, site):
    coordinator.create_job(job_name, {"w": 0.0}, rounds=1, min_clients=1)
    client = site(MARKUP)
    round = client.fetch_round()
    process = cli.start("job", "watch", job_name)
    assert MARKUP in process.stdout.readline()
    round.submit({"w": 1.0}, lr_sum=1, metrics={MARKUP: 0.25})
    assert client.fetch_round() is None
    lines = process.stdout.read().splitlines()
    assert process.wait() == 0
    (line,) = (line for line in lines if line.startswith("round 1  1 of 1 site"))
    assert line.endswith(f"{MARKUP}=0.25")
    assert lines[-1] == f"Job {job_name} has finished at model 1."


def test_a_terminal_gets_a_live_line_with_the_name_as_text(cli, job, site):
    site(MARKUP)
    job.open_round()
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    process = cli.start("job", "watch", job.name, stdout=terminal, env=environment)
    os.close(terminal)
    shown = b""
    while MARKUP.encode() not in shown:
        shown += os.read(screen, 4096)
    job.finish()
    while b"has finished" not in shown:
        shown += os.read(screen, 4096)
    assert process.wait() == 0
    os.close(screen)
    assert b"\x1b[2K" in shown  # the line is redrawn in place


@pytest.mark.slow
def test_watch_outlives_a_restart_and_shows_each_round_once(cli, tmp_path):
    with ServiceProcess(tmp_path / "state") as server, Coordinator(server.address) as coordinator:
        coordinator.create_job("job", {"w": 0.0}, rounds=2, min_clients=1)
        process = cli.start("job", "watch", "job", "--json", "--address", server.address)
        with Client(server.address, job="job", name="a") as client:
            for round in client.rounds():
                round.submit({"w": 1.0}, lr_sum=1)
                assert json.loads(process.stdout.readline())["number"] == round.number
                if round.number == 1:
                    server.stop()
                    server.start()
        rest, errors = process.communicate()
    assert (process.returncode, rest) == (0, "")
    assert all(line.endswith("retrying") for line in errors.splitlines())


def test_each_evaluation_follows_the_round_that_made_its_model(cli, federate):
    study = federate()
    run_round(study, {"a": 0.5, "b": 0.75})
    run_round(study, {"a": 0.75})
    study.job.record_metrics(2, {"f1": 0.5})
    study.job.finish()
    lines = [line for line in cli("job", "watch", study.job.name).splitlines() if "=" in line]
    assert [line[:7] for line in lines[1::2]] == ["round 1", "round 2"]
    assert lines[::2] == [
        "model 0  evaluated by 2 of 2 sites on 200 rows  mean of sites: loss=0.375 auc=0.625",
        "model 1  evaluated by 1 of 2 sites on 100 rows  mean of sites: loss=0.25 auc=0.75",
        "model 2  recorded by the coordinator: f1=0.5",
    ]


def test_json_is_one_round_a_line(cli, coordinator, job_name, site):
    coordinator.create_job(job_name, {"w": 0.0}, rounds=2, min_clients=1)
    for round in site("a").rounds():
        round.submit({"w": 1.0}, lr_sum=1)
    lines = cli("job", "watch", job_name, "--json").splitlines()
    assert [json.loads(line)["number"] for line in lines] == [1, 2]


def test_a_failed_job_is_an_error_that_names_the_member(cli, coordinator, job_name, site):
    coordinator.create_job(
        job_name, {"w": 0.0}, min_clients=1, accept_failures=False, max_attempts=1
    )
    site("culprit").fetch_round().fail("no GPU")
    assert "culprit" in cli.error("job", "watch", job_name)
