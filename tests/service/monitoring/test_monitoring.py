import json
import logging
import re
import time

import pytest

from fedscaffold import Evaluation, Unauthenticated
from fedscaffold_service.monitoring import logs
from fedscaffold_service.monitoring.audit import AuditTrail
from tests.support.deployment import WEIGHTS, Deployment, on_loop
from tests.support.repository import ROOT
from tests.support.serving import files_in
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_way_out")


def test_the_audit_trail_tells_who_did_what_and_holds_no_token(deployment, job_name):
    name = 'St "Mary"'
    job = deployment.coordinator.create_job(job_name, WEIGHTS, manual=True)
    token = job.issue_token(name)
    client = deployment.client(job, name, token=token)
    job.open_round()
    client.fetch_round().submit(WEIGHTS, lr_sum=1)
    job.close_round()
    job.weights()
    job.variates(name)
    job.rollback(0)
    assert deployment.audit()[-1]["copy"] == 2
    job.fork(f"{job_name}-fork", 1)
    fork = deployment.audit()[-1]
    assert (fork["event"], fork["forked_from"], fork["model"]) == ("job_created", job_name, 1)
    client.leave()
    job.revoke_token(name)
    job.evict(name)
    job.delete()
    entries = [entry for entry in deployment.audit() if entry["job"] == job_name]
    assert [(e["event"], e["by"], e.get("member"), e.get("model")) for e in entries] == [
        ("job_created", "coordinator", None, None),
        ("token_issued", "coordinator", name, None),
        ("enrolled", "site", name, None),
        ("model_downloaded", "site", name, 0),
        ("model_downloaded", "coordinator", None, 1),
        ("variate_downloaded", "coordinator", name, None),
        ("job_rolled_back", "coordinator", None, 0),
        ("left", "site", name, None),
        ("token_revoked", "coordinator", name, None),
        ("evicted", "coordinator", name, None),
        ("job_deleted", "coordinator", None, None),
    ]
    assert all(entry["peer"].startswith("ipv4:127.0.0.1:") for entry in entries)
    stored = b"".join(files_in(deployment.state_dir).values())
    assert token[-43:].encode() not in stored
    assert deployment.admin_token.encode() not in stored


def test_no_figure_of_a_small_site_reaches_the_log_the_audit_trail_or_the_metrics(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "fedscaffold")
    value = 0.7391827  # with so few rows, any figure may be one patient's
    result = Evaluation(loss=value, examples=10, metrics={"recall": value})
    with Deployment(tmp_path) as deployment:
        job = deployment.coordinator.create_job(
            "j", WEIGHTS, rounds=1, min_clients=1, sums={"age": ()}, min_sum_sites=1
        )
        client = deployment.client(job, "small-clinic")
        client.submit_sums({"age": value}, examples=10)
        for round in client.rounds(evaluate=lambda _: result):
            step = {"w": round.weights["w"] + [value, 0, 0]}
            round.submit(step, lr_sum=1, examples=10, metrics={"loss": value})
        job.wait(60)
        assert [each.loss for each in job.evaluations()] == [value, value]
        log, audit, metrics = (
            caplog.text,
            str(deployment.audit()),
            str(deployment.metric_families()),
        )
    assert ["small-clinic" in text for text in (log, audit, metrics)] == [True, True, False]
    assert not [text for text in (log, audit, metrics) if "0.73918" in text]


def test_the_audit_file_is_rotated_by_renaming_and_a_lost_entry_goes_to_the_log(tmp_path, caplog):
    (folder := tmp_path / "logs").mkdir()
    audit = AuditTrail(folder / "audit")
    on_loop(audit.record("first"))
    (folder / "audit").rename(tmp_path / "old")
    on_loop(audit.record("second"))
    assert json.loads((folder / "audit").read_text())["event"] == "second"
    folder.rename(tmp_path / "gone")
    on_loop(audit.record("third"))
    on_loop(AuditTrail(None).record("fourth"))
    assert [record.levelname for record in caplog.records] == ["ERROR", "INFO"]
    assert '"third"' in caplog.messages[0]
    assert '"fourth"' in caplog.messages[1]


def test_metrics_count_what_happened(tmp_path):
    name = 'a "job"\\'
    with Deployment(tmp_path) as deployment:
        metric = deployment.metric
        assert (metric("refusals_total"), metric("updates_total", receipt="stale")) == (0, 0)
        job = deployment.coordinator.create_job(name, WEIGHTS, manual=True)
        client = deployment.client(job, "a")
        job.enroll("b")
        job.open_round()
        round = client.fetch_round()
        round.submit(WEIGHTS, lr_sum=1)
        round.submit(WEIGHTS, lr_sum=1)
        assert (
            metric("round_invited", job_name=name),
            metric("round_submitted", job_name=name),
        ) == (2, 1)
        job.close_round()
        with pytest.raises(Unauthenticated):
            deployment.new_coordinator("wrong").jobs()

        eventually(lambda: metric("calls_total", method="CheckAccess", code="UNAUTHENTICATED") == 1)
        eventually(lambda: metric("refusals_total") == 1)
        assert [metric("updates_total", receipt=r) for r in ("accepted", "duplicate")] == [1, 1]
        # The initial model, and the update once, since a duplicate is answered unread.
        assert metric("received_bytes_total") == 2 * 24
        assert metric("job_model", job_name=name) == 1
        assert metric("job_state", job_name=name, state="running") == 1
        assert metric("job_members", job_name=name, presence="absent") == 1
        days = (metric("certificate_expiry_timestamp_seconds") - time.time()) / 86400
        assert days == pytest.approx(825, abs=1)
        job.delete()
        assert (metric("job_model", job_name=name), metric("store_up")) == (None, 1)


@pytest.mark.parametrize("formatter", [logs._Text(), logs._Json()], ids=["text", "json"])
def test_a_sites_text_cannot_forge_a_log_line_or_drive_a_terminal(formatter):
    forged = "x\n2030-01-01 INFO forged\r\x1b[2J\u2028"
    line = formatter.format(logging.makeLogRecord({"msg": "failed: %s", "args": (forged,)}))
    assert line.isprintable()
    assert "forged" in line


def test_the_page_lists_every_metric_and_no_other(deployment):
    served = {family.name for family in deployment.metric_families()}
    served = {name for name in served if name.startswith("fedscaffold_")}
    page = (ROOT / "docs/monitoring.md").read_text()
    table = page[page.index("| metric |") : page.index("Every replica")]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    documented = {f"fedscaffold_{name.removesuffix('_total')}" for name in listed}
    assert documented == served
