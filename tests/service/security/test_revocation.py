from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from fedscaffold import (
    TLS,
    Client,
    MemberEvicted,
    MemberNotFound,
    PermissionDenied,
    Unauthenticated,
)
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.rules import membership
from tests.support.deployment import WEIGHTS, Deployment, bearer, on_loop
from tests.support.site_certificates import issue
from tests.support.uploads import Upload
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_way_out")


@pytest.fixture
def job(deployment, job_name):
    return deployment.coordinator.create_job(job_name, WEIGHTS, manual=True)


def wait_for_open_calls(deployment, count):
    eventually(lambda: deployment.metric("open_calls") == count)


def revoke_as_another_replica_would(deployment, job, name):
    """Changes the job's state, and tells nothing to this service's open calls."""

    async def revoke():
        running = await deployment.running.registry.find(job.name)
        await running.transactions.run(lambda state, _: membership.end_access(state, name))

    on_loop(revoke())


@pytest.mark.parametrize("action", ["revoke_token", "issue_token", "evict"])
def test_a_waiting_call_ends_with_its_token(deployment, job, action):
    client = deployment.client(job, "a")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.fetch_round)
        wait_for_open_calls(deployment, 1)
        getattr(job, action)("a")
        assert isinstance(waiting.exception(timeout=20), Unauthenticated)  # a poll lasts 30 s


def test_a_download_that_is_under_way_ends(deployment, job_name):
    job = deployment.coordinator.create_job(job_name, {"w": np.zeros(2**21)})
    stub = deployment.stub([("grpc.http2.bdp_probe", 0)])
    request = pb.FetchModelRequest(job=pb.JobRef(name=job_name), member="a")
    download = stub.FetchModel(request, metadata=bearer(job.issue_token("a")))
    next(download)
    job.revoke_token("a")
    wait_for_open_calls(deployment, 0)
    received = []
    with pytest.raises(grpc.RpcError) as caught:
        received.extend(len(reply.chunk) for reply in download)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert sum(received) < 8 * 2**21


@pytest.mark.parametrize("elsewhere", [False, True])
def test_an_upload_that_is_under_way_does_not_count(deployment, job, elsewhere):
    job.enroll("a")
    job.open_round()
    upload = Upload(deployment, job, "a", job.issue_token("a"))
    upload.send(np.ones(3).tobytes())
    wait_for_open_calls(deployment, 1)
    if elsewhere:
        revoke_as_another_replica_would(deployment, job, "a")
        upload.close()
    else:
        job.revoke_token("a")
    assert upload.call.exception(60).code() == grpc.StatusCode.UNAUTHENTICATED
    assert job.status().submitted == 0


@pytest.mark.parametrize("method", ["Enroll", "Leave", "Heartbeat", "CheckAccess", "FetchModel"])
def test_a_token_revoked_on_another_replica_is_refused_here(deployment, job, method):
    token = job.issue_token("a")
    deployment.client(job, "a", token=token)
    revoke_as_another_replica_would(deployment, job, "a")
    request = getattr(pb, f"{method}Request")(job=pb.JobRef(name=job.name), member="a")
    call = deployment.channel().unary_stream(f"/fedscaffold.v1.AggregationService/{method}")
    assert (
        call(request.SerializeToString(), metadata=bearer(token)).code().name == "UNAUTHENTICATED"
    )


def test_a_site_cannot_submit_with_its_neighbours_ticket(deployment, job):
    job.enroll("a")
    job.enroll("b")
    job.open_round()
    upload = Upload(deployment, job, "a", job.issue_token("a"), ticket_of="b")
    upload.send(np.ones(3).tobytes())
    upload.close()
    assert "not for member 'a'" in upload.call.exception(60).details()
    assert job.status().submitted == 0


def test_rotation_keeps_the_variate_and_a_token_alone_moves_nothing(deployment, job):
    client = deployment.client(job, "a")
    job.open_round()
    client.fetch_round().submit(WEIGHTS, variate={"w": np.full(3, 6.0)})
    job.close_round()
    job.revoke_token("a")
    job.issue_token("newcomer")
    assert job.variates()["w"].tolist() == [6, 6, 6]
    deployment.client(job, "a")
    assert job.variates("a")["w"].tolist() == [6, 6, 6]


def test_a_token_outlives_leaving_but_not_eviction(deployment, job):
    token = job.issue_token("a")
    deployment.client(job, "a", token=token).leave()
    deployment.client(job, "a", token=token)
    job.evict("a")
    with pytest.raises(MemberEvicted):
        job.issue_token("a")
    job.enroll("a")
    with pytest.raises(Unauthenticated):
        deployment.client(job, "a", token=token)


def test_revoking_a_mistyped_name_is_an_error(job):
    with pytest.raises(MemberNotFound):
        job.revoke_token("nobody")


def test_a_name_is_the_same_member_in_any_unicode_form(deployment, job):
    token = job.issue_token("Zu\u0308rich/1.2")
    request = pb.EnrollRequest(job=pb.JobRef(name=job.name), member="Zu\u0308rich/1.2")
    deployment.stub().Enroll(request, metadata=bearer(token))
    deployment.client(job, "Z\u00fcrich/1.2", token=token)
    assert job.status().enrolled == 1


def test_a_certificate_admits_its_name_until_it_is_evicted(tmp_path, ca):
    ca.cert_pem.write_to_path(tmp_path / "sites.crt")
    with Deployment(tmp_path, client_ca=tmp_path / "sites.crt", admin_tls=issue(ca)) as deployment:
        job = deployment.coordinator.create_job("j", WEIGHTS)
        tls = TLS(ca=deployment.keys.ca, **issue(ca, "fedscaffold://site/j/St%20Mary"))
        with pytest.raises(PermissionDenied, match="only member 'St Mary'"):
            deployment.client(job, "other", token=None, tls=tls)
        client = deployment.client(job, "St Mary", token=None, tls=tls)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.fetch_round)
            wait_for_open_calls(deployment, 1)
            job.evict("St Mary")
            assert isinstance(waiting.exception(timeout=20), MemberEvicted)


def test_a_service_without_credentials_still_holds_a_token_to_its_member(
    service, coordinator, job_name
):
    job = coordinator.create_job(job_name, WEIGHTS)
    token = job.issue_token("a")
    with pytest.raises(PermissionDenied):
        Client(service.address, job=job_name, name="b", token=token)
    with Client(service.address, job=job_name, name="a", token=token) as client:
        job.revoke_token("a")
        with pytest.raises(Unauthenticated):
            client.weights()
