"""When a job has masks, and what is said when it cannot."""

import stat
import subprocess
import sys

import grpc
import pytest

from fedscaffold import InvalidOption, InvalidRequest, Policy, PolicyRefusal, WrongState
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1.aggregation_pb2_grpc import AggregationServiceStub
from tests.support.deployment import WEIGHTS
from tests.support.puppet import open_channel
from tests.system.masks.reference import quadratics


@pytest.mark.parametrize(
    ("options", "has_masks"),
    [
        ({}, True),
        ({"min_clients": 3, "quorum": 3}, True),
        ({"secure_aggregation": False}, False),
        *(({name: 2}, False) for name in ("min_clients", "quorum", "min_sum_sites")),
        ({"manual": True}, False),
    ],
)
def test_a_service_with_tokens_masks_unless_the_options_rule_it_out(
    deployment, job_name, options, has_masks
):
    job = deployment.coordinator.create_job(job_name, WEIGHTS, **options)
    assert job.status().options.secure_aggregation is has_masks


def test_a_service_without_tokens_does_not(coordinator, job_name):
    assert coordinator.create_job(job_name, WEIGHTS).status().options.secure_aggregation is False


def test_a_script_that_starts_again_finds_its_job_whatever_the_default_is(deployment, job_name):
    deployment.coordinator.create_job(job_name, WEIGHTS, secure_aggregation=False)
    again = deployment.coordinator.create_job(job_name, WEIGHTS, exist_ok=True)
    assert again.status().options.secure_aggregation is False


def test_no_later_change_takes_the_masks_off_or_allows_fewer_sites(masked):
    job = masked().job
    for change in ({"secure_aggregation": False}, {"secure_aggregation": None}):
        with pytest.raises(InvalidOption, match="fixed"):
            job.configure(**change)
    with pytest.raises(InvalidOption, match=r"quorum must be at least 3.*secure_aggregation=False"):
        job.configure(quorum=2)
    with pytest.raises(WrongState, match="each site keeps its own variate"):
        job.variates("a")


def test_the_config_cannot_change_between_two_sites_enrollments_for_sums(masked):
    sites = masked(sums={"s": 2})
    sites.job.configure(config={"k": 1})
    with pytest.raises(WrongState, match="until the totals are fixed"):
        sites.join("a").job.configure(config={"k": 2})


def test_two_sites_cannot_start_and_both_ends_are_told_the_remedy(masked, caplog):
    sites = masked(None, "ab").join(*"ab")
    status = sites.job.status()
    assert status.state == "waiting"
    for text in (status.detail, caplog.text):
        assert "secure aggregation needs 3 sites, and the job has 2; add one, or fork" in text


def test_a_site_that_cannot_mask_is_refused_and_both_ends_are_told_the_remedy(masked, service):
    job = masked().job
    with open_channel(service.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        AggregationServiceStub(channel).Enroll(pb.EnrollRequest(job={"name": job.name}, member="a"))
    for text in (refusal.value.details(), job.status().detail):
        assert "its site cannot mask; upgrade fedscaffold there, or fork" in text


@pytest.mark.parametrize("policy", [Policy(secure_aggregation=True), Policy(peers=["ab" * 16])])
def test_a_policy_that_needs_masks_refuses_a_job_without(masked, policy):
    sites, rule = (
        masked(secure_aggregation=False),
        "peers" if policy.peers else "secure_aggregation",
    )
    with pytest.raises(PolicyRefusal, match="the job has no masks"):
        sites.join("a", policy=policy)
    assert sites.job.status().members["a"].refusals == (f"{rule}: the job has no masks",)


def test_a_fingerprint_may_be_copied_in_any_usual_way():
    typed = [" AB:CD" + ":00" * 14 + "\n", "abcd " + "0000\N{NO-BREAK SPACE}" * 7]
    assert Policy(peers=typed).peers == ("abcd" + "0" * 28,) * 2
    for wrong in ("abcd", ["abcd"], [7]):
        with pytest.raises(InvalidRequest, match="peers"):
            Policy(peers=wrong)


def test_sites_that_list_what_the_command_prints_train_together(masked, cli, tmp_path):
    prints = [cli.run("site", "fingerprint", "--state-dir", tmp_path / n).out for n in "abc"]
    sites = masked(rounds=1).join(*"abc", policy=Policy(peers=prints))
    sites.train(quadratics("abc"))
    assert sites.job.history()[0].counted == ["a", "b", "c"]


def test_only_its_user_reads_a_sites_folder_and_a_finished_job_leaves_only_the_key(masked):
    problem, sites = quadratics("abc"), masked(rounds=2).join(*"abc")
    for name in "abc":
        problem[name].answer(sites.fetch(name))
    sites.await_model(1)
    folder = sites.folder / "a"
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) == 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *files]} == {0o700, 0o600}
    sites.train(problem)
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["signing.key"]


def test_closing_a_client_waits_for_its_upload_but_not_for_ever(masked, caplog):
    problem, sites = quadratics("abc"), masked(rounds=1).join(*"bc").join("a", retry_timeout=0.2)
    problem["a"].answer(sites.fetch("a"))
    sites["a"].close()
    assert "last update or sums may not count" in caplog.text
    assert sites.job.status().submitted == 0

    def answer_and_close(client):
        problem[client.name].answer(client.fetch_round(timeout=60))
        client.close()

    sites.join("a").each(answer_and_close, "abc")
    assert sites.job.status().model == 1


def test_a_script_that_never_closes_its_client_stays_for_its_upload(masked):
    sites = masked(rounds=1, sums={"s": 1})
    script = f"""
from fedscaffold import Client
Client({sites.address!r}, job={sites.job.name!r}, name="a").submit_sums({{"s": [1]}}, examples=20)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as run:
        assert "stays until the other sites are ready" in run.stderr.readline()
        sites.each(lambda client: client.submit_sums({"s": [2]}, examples=20), "bc")
        assert (run.wait(60), sites.job.totals().sums["s"]) == (0, 5)


def test_a_site_on_a_thread_that_outlives_the_main_one_is_not_taken_to_have_ended(masked):
    sites = masked(rounds=1, sums={"s": 1})
    script = f"""
import threading
from fedscaffold import Client

def site():
    threading.main_thread().join()
    with Client({sites.address!r}, job={sites.job.name!r}, name="a") as client:
        client.submit_sums({{"s": [1]}}, examples=20)
        print("offered", flush=True)

threading.Thread(target=site).start()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as run:
        said = run.stdout.readline()
        sites.each(lambda client: client.submit_sums({"s": [2]}, examples=20), "bc")
        assert said + run.stdout.read() == "offered\n"
