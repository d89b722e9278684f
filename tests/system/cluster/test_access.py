"""Access that one replica gives or ends, as another sees it."""

import grpc
import numpy as np
import pytest

from fedscaffold import Client, Coordinator, errors
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1.aggregation_pb2_grpc import AggregationServiceStub
from fedscaffold_service.rpc.admission import Admission
from tests.support.deployment import bearer
from tests.support.replicas import replica
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SIZE = 2**22


@pytest.fixture
def addresses(place, tmp_path, stack):
    return [stack.enter_context(replica(place, tmp_path)) for _ in range(2)]


def test_an_identity_works_on_every_replica_until_one_revokes_it(addresses, stack):
    one, other = (stack.enter_context(Coordinator(address)) for address in addresses)
    token = one.issue_token("a")
    other.create_job("j", {"w": 0.0}, sites=["a"])
    one.create_job("k", {"w": 0.0}).add_site("a")
    clients = [
        stack.enter_context(Client(addresses[1], job=j, name="a", token=token)) for j in "jk"
    ]
    assert [(site.name, site.jobs) for site in other.sites()] == [("a", ("j", "k"))]
    one.revoke_token("a")
    for client in clients:
        with pytest.raises(errors.Unauthenticated):
            client.weights()


@pytest.mark.parametrize("ended", ["token", "identity", "admission", "membership"])
def test_a_revocation_ends_a_download_on_another_replica(addresses, stack, monkeypatch, ended):
    ended_calls, unfile = [], Admission._remove_call

    def note_the_end(admission, opened):
        if opened.ended_by is not None:
            ended_calls.append(opened)
        unfile(admission, opened)

    monkeypatch.setattr(Admission, "_remove_call", note_the_end)
    coordinator = stack.enter_context(Coordinator(addresses[0]))
    identity = coordinator.issue_token("a")
    job = coordinator.create_job("j", {"w": np.zeros(SIZE)}, sites=["a"])
    token = job.issue_token("a") if ended == "token" else identity
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    stub = AggregationServiceStub(stack.enter_context(grpc.insecure_channel(addresses[1], options)))
    request = pb.FetchModelRequest(job=pb.JobRef(name="j"), member="a")
    download = stub.FetchModel(request, metadata=bearer(token))
    next(download)
    endings = {"identity": coordinator.revoke_token, "membership": job.evict}
    endings.get(ended, job.revoke_token)("a")
    eventually(lambda: ended_calls)
    received = []
    with pytest.raises(grpc.RpcError) as caught:
        received.extend(len(reply.chunk) for reply in download)
    is_unknown = ended in ("token", "identity")
    assert caught.value.code().name == ("UNAUTHENTICATED" if is_unknown else "PERMISSION_DENIED")
    assert sum(received) < 8 * SIZE
