import os
import re

from fedscaffold import PrivacySpent
from fedscaffold.errors import StorageError
from fedscaffold_service.jobs import reading
from tests.support.federation import submit_anyway

MARKUP = "[/red]:smile: 北京"


def table(text):
    header, *rows = (re.split(r"\s{2,}", line) for line in text.splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_status_names_who_is_awaited_with_ages_and_epsilons(cli, job, site):
    slow, private, new = site(MARKUP), site("private"), site("new")
    for number, clients in enumerate([(slow, private), (private,), (private,)], 1):
        job.open_round([client.name for client in clients])
        for client in clients:
            spent = PrivacySpent(epsilon=1.25 * number, delta=1e-5) if client is private else None
            submit_anyway(client.fetch_round(), {"w": [1.0]}, lr_sum=1, privacy=spent)
        job.close_round()
    job.open_round([MARKUP, "new"])
    submit_anyway(new.fetch_round(), {"w": [1.0]}, lr_sum=1)

    facts, members = cli("job", "status", job.name).split("\n\n")
    assert f"Waiting for {MARKUP}, for under a minute." in facts
    assert "4 (attempt 1)" in facts
    assert "It has 1 of 2 updates." in facts
    assert "kept models  0-3" in facts
    columns = ("awaited", "variate age", "epsilon")
    assert {name: [row[c] for c in columns] for name, row in table(members).items()} == {
        MARKUP: ["yes", "2", "-"],
        "private": ["no", "0", "3.75"],
        "new": ["no", "-", "-"],
    }
    as_json = cli.json("job", "status", job.name)
    assert as_json["waiting_for"] == [MARKUP]
    assert as_json["members"]["private"]["privacy"] == {"epsilon": 3.75, "delta": 1e-5}


def test_status_says_when_keep_best_names_a_metric_that_nobody_reports(cli, job):
    job.configure(keep_best=("auc", "max"))
    job.record_metrics(0, {"AUC": 0.5})
    assert "none: no kept model has the metric 'auc'" in cli("job", "status", job.name)
    job.record_metrics(0, {"auc": 0.5})
    assert "best model   0\n" in cli("job", "status", job.name)


def test_results_that_cannot_be_read_do_not_hide_the_status(cli, job, monkeypatch):
    async def full_disk(*_):
        raise StorageError("No space left on device")

    monkeypatch.setattr(reading, "evaluated_models", full_disk)
    result = cli.run("job", "status", job.name)
    assert (result.status, "Waiting to start" in result.out) == (0, True)
    assert "results cannot be read: No space left" in result.err


def test_list_shows_each_job(cli, coordinator, job_name, site):
    coordinator.create_job(job_name, {"w": 0.0}, rounds=9, algorithm="fedavg")
    site("a")
    row = table(cli("job", "list"))[job_name]
    assert [row[c] for c in ("state", "method", "rounds done", "present")] == [
        *("Waiting to start", "FedAvg, without masks", "0 of 9", "1 of 1")
    ]
    (listed,) = (each for each in cli.json("job", "list") if each["name"] == job_name)
    assert listed["options"]["rounds"] == 9


def test_a_terminal_that_lacks_a_character_still_gets_the_listing(cli, job):
    job.enroll("北京")
    process = cli.start("member", "list", job.name, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "\\u5317\\u4eac" in process.communicate()[0]
    assert process.returncode == 0
