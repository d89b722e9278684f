import threading

import grpc
import numpy as np
import pytest

from fedscaffold import Evaluation, LimitExceeded, ServiceUnavailable
from fedscaffold._tooling import manifest_of
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import coordinator_pb2, coordinator_pb2_grpc
from tests.support.deployment import WEIGHTS, Deployment, bearer
from tests.support.uploads import Upload
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_way_out")


MIB = 1 << 20


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    limits = {"max_tensors": 2, "max_name_length": 16, "max_metrics_bytes": 20, "max_members": 2}
    with Deployment(tmp_path_factory.mktemp("small"), max_model_bytes=64, **limits) as deployment:
        yield deployment


def opened(deployment, name, weights=WEIGHTS, members="a"):
    job = deployment.coordinator.create_job(name, weights, manual=True)
    for member in members:
        job.enroll(member)
    job.open_round()
    return job


def test_a_model_at_each_limit_is_accepted(small):
    job = small.coordinator.create_job("j" * 16, {"t" * 16: np.ones(4), "u": np.ones(4)})
    assert len(job.weights()) == 2


@pytest.mark.parametrize(
    ("name", "weights", "flag"),
    [
        ("j", {"w": np.zeros(33, np.float16)}, "--max-model-bytes"),
        ("j", {name: np.zeros(1) for name in "abc"}, "--max-tensors"),
        ("j" * 17, WEIGHTS, "--max-name-length"),
        ("j", {"t" * 17: np.zeros(1)}, "--max-name-length"),
    ],
)
def test_a_model_past_a_limit_is_refused_and_leaves_nothing(small, name, weights, flag):
    before = small.blobs()
    with pytest.raises(LimitExceeded, match=flag):
        small.coordinator.create_job(name, weights)
    assert small.blobs() == before


def test_a_huge_model_is_refused_on_its_header_alone(small, job_name):
    manifest = manifest_of(small.coordinator.create_job(job_name, WEIGHTS)).to_proto()
    manifest.tensors[0].shape[:] = [2**20, 2**20]
    answered = threading.Event()

    def header_only():
        yield coordinator_pb2.CreateJobRequest(header={"name": "huge", "manifest": manifest})
        answered.wait()

    stub = coordinator_pb2_grpc.CoordinatorServiceStub(small.channel())
    call = stub.CreateJob.future(header_only(), metadata=bearer(small.admin_token))
    assert call.exception(60).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    answered.set()


def test_members_are_limited_however_they_come(small, job_name):
    job = small.coordinator.create_job(job_name, WEIGHTS)
    job.enroll("a")
    job.issue_token("b")
    for join in (job.enroll, job.issue_token):
        with pytest.raises(LimitExceeded, match="--max-members"):
            join("c")
    with pytest.raises(LimitExceeded, match="--max-members"):
        small.client(job, "c", token=small.admin_token)
    with pytest.raises(LimitExceeded, match="--max-name-length"):
        job.issue_token("m" * 17)
    small.client(job, "b")


def test_metrics_are_limited_however_they_come(small, job_name):
    job, metrics = opened(small, job_name), {"abc": 1, "de": 2}  # 5 + 2 × 8 bytes
    client = small.client(job, "a")
    with pytest.raises(LimitExceeded, match="--max-metrics-bytes"):
        next(client.rounds(evaluate=lambda _: Evaluation(loss=1, examples=10, metrics=metrics)))
    with pytest.raises(LimitExceeded, match="--max-metrics-bytes"):
        job.record_metrics(0, metrics)
    job.abort_round()
    job.open_round()
    round = client.fetch_round()
    with pytest.raises(LimitExceeded, match="--max-metrics-bytes"):
        round.submit(WEIGHTS, lr_sum=1, examples=10, metrics=metrics)
    receipt = round.submit(WEIGHTS, lr_sum=1, examples=10, metrics={"ab": 1, "de": 2})
    assert receipt.status == "accepted"


def test_an_upload_is_refused_at_its_first_byte_too_many(small, job_name):
    job = opened(small, job_name)
    upload = Upload(small, job, "a", job.issue_token("a"))
    upload.send(bytes(25))
    assert "longer than the 24 bytes" in upload.call.exception(60).details()


def test_deleting_a_job_makes_room_for_another(tmp_path):
    with Deployment(tmp_path, max_jobs=1) as deployment:
        first = deployment.coordinator.create_job("first", WEIGHTS)
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            deployment.coordinator.create_job("second", WEIGHTS)
        first.delete()
        deployment.coordinator.create_job("second", WEIGHTS)


def test_one_site_cannot_take_every_slot_and_a_full_service_is_retried(tmp_path):
    with Deployment(tmp_path, max_streams=3, max_site_streams=2) as deployment:
        job = deployment.coordinator.create_job("j", WEIGHTS, manual=True)
        tokens, stub = {name: job.issue_token(name) for name in "ab"}, deployment.stub()
        first, second = (deployment.client(job, n, token=tokens[n]) for n in "ab")

        def poll(name):
            request = pb.FetchRoundRequest(job={"name": "j"}, member=name, wait_seconds=30)
            return stub.FetchRound(request, metadata=bearer(tokens[name]))

        polls = [poll("a"), poll("a")]
        eventually(lambda: deployment.metric("open_calls") == 2)
        with pytest.raises(ServiceUnavailable, match="--max-site-streams"):
            first.weights()
        assert second.weights()
        eventually(lambda: deployment.metric("open_calls") == 2)
        polls.append(poll("b"))
        eventually(lambda: deployment.metric("open_calls") == 3)
        with pytest.raises(ServiceUnavailable, match="--max-streams"):
            job.status()
        deployment.coordinator._connection.ping(60)
        threading.Timer(0.1, polls[0].cancel).start()
        assert deployment.client(job, "b", token=tokens["b"], retry_timeout=60).weights()


def test_a_stalled_call_times_out_and_frees_its_slot_and_its_file(tmp_path):
    with Deployment(tmp_path, stall_timeout=2) as deployment:
        deployment.coordinator._connection.retry_timeout = 60  # on a busy machine, it stalls too
        weights = {"w": np.zeros(MIB)}
        job = opened(deployment, "j", weights)
        token, before = job.issue_token("a"), deployment.blobs()
        upload = Upload(deployment, job, "a", token)
        for _ in range(6):
            upload.send(np.ones(MIB // 8).tobytes())
        stub, never = deployment.stub([("grpc.http2.bdp_probe", 0)]), threading.Event()
        silent = stub.SubmitUpdate.future(iter(never.wait, True), metadata=bearer(token))
        request = pb.FetchModelRequest(job={"name": "j"}, member="a")
        unread = stub.FetchModel(request, metadata=bearer(token))
        next(unread)

        assert upload.call.exception(60).code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert silent.exception(60).code() == grpc.StatusCode.DEADLINE_EXCEEDED
        never.set()
        eventually(lambda: deployment.metric("open_calls") == 0)
        eventually(lambda: deployment.blobs() == before)
        round = deployment.client(job, "a", token=token, retry_timeout=60).fetch_round()
        assert round.submit(weights, lr_sum=1).status == "accepted"


def test_downloads_that_a_site_never_reads_count_against_that_site_alone(tmp_path):
    with Deployment(tmp_path, stall_timeout=2, max_site_streams=2) as deployment:
        deployment.coordinator._connection.retry_timeout = 60  # on a busy machine, it stalls too
        job = deployment.coordinator.create_job("j", {"w": np.zeros(MIB)})
        token, stub = job.issue_token("a"), deployment.stub([("grpc.http2.bdp_probe", 0)])
        request = pb.FetchModelRequest(job={"name": "j"}, member="a")
        unread = [stub.FetchModel(request, metadata=bearer(token)) for _ in range(2)]
        stalled = {"method": "FetchModel", "code": "DEADLINE_EXCEEDED"}
        eventually(lambda: deployment.metric("calls_total", **stalled) == 2)
        assert deployment.metric("open_calls") == 0
        with pytest.raises(ServiceUnavailable, match="--max-site-streams"):
            deployment.client(job, "a", token=token)
        for download in unread:
            download.cancel()
        deployment.client(job, "a", token=token, retry_timeout=60)
