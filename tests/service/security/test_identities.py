import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from fedscaffold import (
    Client,
    InvalidRequest,
    JobNotFound,
    MemberEvicted,
    MemberNotFound,
    PermissionDenied,
    Unauthenticated,
)
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.jobs import steering
from tests.support.deployment import WEIGHTS, Deployment, bearer, on_loop
from tests.support.serving import files_in
from tests.support.uploads import Upload
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_way_out")


@pytest.fixture
def site():
    return f"Zürich/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def token(deployment, site):
    return deployment.coordinator.issue_token(site)


@pytest.fixture
def jobs(deployment, job_name, site, token):
    create = deployment.coordinator.create_job
    return [create(f"{job_name}-{n}", WEIGHTS, manual=True, sites=[site]) for n in (1, 2)]


def listed(deployment, site):
    return next(each for each in deployment.coordinator.sites() if each.name == site)


def test_one_token_trains_in_two_jobs_and_admission_alone_enrolls_nobody(
    deployment, jobs, site, token
):
    assert listed(deployment, site).jobs == tuple(job.name for job in jobs)
    for step, job in enumerate(jobs, 1):
        assert (job.status().enrolled, job.status().members[site].state) == (0, "invited")
        client = deployment.client(job, site, token=token)
        job.open_round()
        client.fetch_round().submit({"w": np.full(3, float(step))}, lr_sum=1)
        job.close_round()
    assert [job.weights()["w"][0] for job in jobs] == [1, 2]


def test_a_job_with_a_member_of_that_name_looks_like_no_job_until_it_adds_the_site(
    deployment, job_name, site, token
):
    def refusal():
        with pytest.raises(PermissionDenied) as caught:
            Client(deployment.address, job=job_name, name=site, token=token, tls=deployment.tls)
        return type(caught.value), str(caught.value)

    before = refusal()
    job = deployment.coordinator.create_job(job_name, WEIGHTS)
    deployment.client(job, site)
    assert refusal() == before
    job.evict(site)
    assert refusal() == before
    job.enroll(site)
    job.add_site(site)
    deployment.client(job, site, token=token)


@pytest.mark.parametrize("action", ["revoke_token", "issue_token"])
def test_ending_the_token_ends_its_calls_in_every_job_and_a_new_one_resumes(
    deployment, jobs, site, token, action
):
    clients = [deployment.client(job, site, token=token) for job in jobs]
    jobs[0].open_round()
    clients[0].fetch_round().submit(WEIGHTS, variate={"w": np.full(3, 6.0)})
    jobs[0].close_round()
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(client.fetch_round) for client in clients]
        eventually(lambda: deployment.metric("open_calls") == 2)
        getattr(deployment.coordinator, action)(site)
        assert all(isinstance(each.exception(20), Unauthenticated) for each in waiting)
    assert listed(deployment, site).revoked == (action == "revoke_token")
    deployment.client(jobs[0], site, token=deployment.coordinator.issue_token(site))
    assert jobs[0].variates(site)["w"].tolist() == [6, 6, 6]


def test_an_upload_does_not_count_once_another_replica_has_revoked_the_identity(
    deployment, jobs, site, token
):
    job = jobs[0]
    job.enroll(site)
    job.open_round()
    upload = Upload(deployment, job, site, token)
    upload.send(np.ones(3).tobytes())
    eventually(lambda: deployment.metric("open_calls") == 1)
    on_loop(steering.revoke_identity(deployment.running.registry, site))
    upload.close()
    assert upload.call.exception(60).code() == grpc.StatusCode.UNAUTHENTICATED
    assert job.status().submitted == 0


@pytest.mark.parametrize(
    ("action", "error", "undo"),
    [("evict", MemberEvicted, "enroll"), ("revoke_token", PermissionDenied, "add_site")],
)
def test_shutting_it_out_of_one_job_leaves_the_other(
    deployment, jobs, site, token, action, error, undo
):
    first, second = (deployment.client(job, site, token=token) for job in jobs)
    getattr(jobs[0], action)(site)
    with pytest.raises(error):
        first.weights()
    second.weights()
    assert listed(deployment, site).jobs == (jobs[1].name,)
    getattr(jobs[0], undo)(site)
    first.weights()


def test_a_site_that_has_left_may_come_back(deployment, jobs, site, token):
    deployment.client(jobs[0], site, token=token).leave()
    deployment.client(jobs[0], site, token=token)
    assert jobs[0].status().enrolled == 1


def test_a_token_for_one_job_outlives_the_identity(deployment, jobs, site):
    client = deployment.client(jobs[0], site)
    deployment.coordinator.revoke_token(site)
    assert client.weights()["w"].tolist() == [0, 0, 0]


def test_a_mistyped_site_is_an_error_and_makes_no_job(deployment, jobs, job_name, site):
    coordinator = deployment.coordinator
    with pytest.raises(MemberNotFound, match="no site named 'nobody'"):
        coordinator.create_job(job_name, WEIGHTS, sites=[site, "nobody"])
    with pytest.raises(InvalidRequest, match="list of names"):
        coordinator.create_job(job_name, WEIGHTS, sites=site)
    with pytest.raises(JobNotFound):
        coordinator.job(job_name)
    for action in (coordinator.revoke_token, jobs[0].add_site):
        with pytest.raises(MemberNotFound):
            action("nobody")


def test_reopening_a_job_admits_nobody_and_says_so(deployment, job_name, site, token, caplog):
    deployment.coordinator.create_job(job_name, WEIGHTS)
    deployment.coordinator.create_job(job_name, WEIGHTS, sites=[site], exist_ok=True)
    assert listed(deployment, site).jobs == ()
    assert "add_site()" in caplog.text


def test_an_identity_has_its_share_of_calls_in_each_job(tmp_path):
    with Deployment(tmp_path, max_site_streams=2) as deployment:
        metadata, stub = bearer(deployment.coordinator.issue_token("a")), deployment.stub()
        for name in "jk":
            deployment.coordinator.create_job(name, WEIGHTS, sites=["a"])

        def poll(job):
            request = pb.FetchRoundRequest(job=pb.JobRef(name=job), member="a", wait_seconds=30)
            return stub.FetchRound(request, metadata=metadata)

        polls = []
        for job in "jjkk":
            polls.append(poll(job))
            eventually(lambda: deployment.coordinator.job(job).status().present)  # noqa: B023
            eventually(lambda: deployment.metric("open_calls") == len(polls))
        assert "--max-site-streams" in poll("j").details()


def test_the_audit_trail_follows_an_identity_and_holds_no_token(deployment, jobs, site, token):
    deployment.client(jobs[0], site, token=token)
    jobs[1].add_site(site)
    deployment.coordinator.revoke_token(site)
    entries = [e for e in deployment.audit() if json.dumps(site) in json.dumps(e)]
    assert [(e["event"], e.get("job"), e["proof"]) for e in entries] == [
        ("identity_issued", None, "token"),
        ("job_created", jobs[0].name, "token"),
        ("job_created", jobs[1].name, "token"),
        ("enrolled", jobs[0].name, "identity"),
        ("site_added", jobs[1].name, "token"),
        ("identity_revoked", None, "token"),
    ]
    stored = b"".join(files_in(deployment.state_dir).values())
    assert token[-43:].encode() not in stored
