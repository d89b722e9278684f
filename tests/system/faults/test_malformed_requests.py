"""Random requests for every RPC, sent to a real process whose memory is watched."""

import math
from contextlib import suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from fedscaffold import Coordinator, errors
from fedscaffold._contract.compression import compressed_bytes
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import coordinator_pb2, tensor_pb2
from testbed.service import ServiceProcess
from tests.support.puppet import CALL_SECONDS, Puppet, open_channel, refused
from tests.system.faults.strategies import MEMORY_CAP, SEEDED, assert_precise, messages

pytestmark = pytest.mark.slow

COORDINATOR = coordinator_pb2.DESCRIPTOR.services_by_name["CoordinatorService"]
AGGREGATION = pb.DESCRIPTOR.services_by_name["AggregationService"]
METHODS = {m.name: m for service in (COORDINATOR, AGGREGATION) for m in service.methods}
WEIGHTS = {"w": np.ones(3, np.float32), "half": np.ones(2, np.float16)}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with (
        ServiceProcess(tmp_path_factory.mktemp("requests") / "state") as service,
        Coordinator(service.address, retry_timeout=0) as coordinator,
        open_channel(service.address) as channel,
    ):
        idle_memory = service.peak_memory()
        yield SimpleNamespace(coordinator=coordinator, channel=channel)
        assert service.peak_memory() - idle_memory < MEMORY_CAP
        assert "Traceback" not in service.log.read_text()
        service.restart()  # whatever was accepted must also load again
        with Coordinator(service.address, retry_timeout=0) as again:
            assert all(job.status() and job.history() is not None for job in again.jobs())


def open_job(target, name, **options):
    job = target.coordinator.create_job(name, WEIGHTS, manual=True, exist_ok=True, **options)
    site = Puppet(target.channel, name, "a").enroll(examples=1)
    with suppress(errors.WrongState):
        job.open_round()
    return job, site, site.fetch().ticket


def call(target, method, requests):
    """The first reply, or None for a refusal. A watch may have nothing to say yet."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    stream = target.channel.stream_stream(path, lambda message: message.SerializeToString())
    waits = method.name == "WatchJob"
    try:
        return list(stream(iter(requests), timeout=0.05 if waits else CALL_SECONDS))
    except grpc.RpcError as failure:
        if not (waits and failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED):
            assert_precise(failure)
        return None


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"CreateJob", "SubmitUpdate"}))
def test_any_request_gets_an_answer_or_a_precise_status(target, name):
    method, (_, _, ticket) = METHODS[name], open_job(target, name)
    options = [field.name for field in coordinator_pb2.JobOptions.DESCRIPTOR.fields]
    fitting = {"job": [], "name": [name], "member": ["a"], "ticket": [ticket], "fields": options}

    @settings(SEEDED, max_examples=100 if name == "ConfigureJob" else 15)
    @given(messages(method.input_type, fitting | {"options": []}))
    def send(request):
        if name == "FetchRound" and request.wait_seconds > 0:
            request.wait_seconds = min(request.wait_seconds, 0.01)
        call(target, method, [request])

    send()
    with refused("InvalidRequest", "is not a"):
        path = f"/{method.containing_service.full_name}/{name}"
        list(target.channel.unary_stream(path)(b"\xff", timeout=CALL_SECONDS))


def test_any_job_is_created_or_gets_a_precise_status(target):
    fitting = {"manifest": [], "tensors": [], "options": [], "dtype": [1, 2], "kind": [1, 2]}
    request, replies = coordinator_pb2.CreateJobRequest, []

    @settings(SEEDED, max_examples=80)
    @given(messages(coordinator_pb2.JobHeader.DESCRIPTOR, fitting | {"name": ["w", "v", "u"]}))
    def create(header):
        header.name += str(len(replies))
        sizes = (math.prod(s.shape) * (8 if s.dtype == 1 else 4) for s in header.manifest.tensors)
        size = min(sum(sizes), 1024)
        chunks = [request(chunk=bytes(size))] if size else []
        upload = [request(header=header), *chunks, request(closing={"total_bytes": size})]
        replies.append(call(target, METHODS["CreateJob"], upload))

    create()
    assert 0 < replies.count(None) < len(replies)


@pytest.mark.parametrize(
    ("shape", "kind", "complaint"),
    [
        ([2**32, 2**32], "InvalidRequest", "too large a shape"),
        ([2**63, 0], "InvalidRequest", "too large a shape"),
        ([1] * 33, "InvalidRequest", "too large a shape"),
        ([2**40], "LimitExceeded", "max-model-bytes"),
        ([2**33], "InvalidRequest", "its tensors need"),
    ],
)
def test_a_shape_alone_costs_no_memory(target, shape, kind, complaint):
    spec = tensor_pb2.TensorSpec(name="w", dtype=2, kind=1, shape=shape)
    request = GetMessageClass(METHODS["CreateJob"].input_type)
    header = request(header={"name": "vast", "manifest": {"tensors": [spec]}})
    create = target.channel.stream_unary(
        f"/{COORDINATOR.full_name}/CreateJob", request.SerializeToString
    )
    with refused(kind, complaint):
        create(iter([header, request(closing={})]), timeout=CALL_SECONDS)


# Zero, one, and the largest and smallest values of the floating types, two bytes at a time.
PAIRS = st.sampled_from([b"\0\0", b"\x80\x3f", b"\x7f\x7f", b"\xff\x7b", b"\x01\0", b"\x7f\xfe"])
DECORATIONS = ("examples", "metrics", "privacy")


def test_any_update_that_is_accepted_leaves_a_finite_job(target):
    replies = []

    @settings(SEEDED, max_examples=80)
    @given(
        extra=st.none() | messages(pb.UpdateHeader.DESCRIPTOR, {}, only=DECORATIONS),
        form=st.sampled_from(["lr_sum", "variate", "variate_delta"]),
        lr_sum=st.sampled_from([1.0, 0.0, 5e-324, 1e-30, 1e30, 1e308]),
        compression=st.sampled_from([None, "bfloat16", "int8"]),
        pairs=st.lists(PAIRS, min_size=1, max_size=4),
        rate=st.sampled_from([1.0, 2.0, 1e30]),
    )
    def submit(extra, form, lr_sum, compression, pairs, rate):
        job, site, ticket = open_job(target, f"values {rate}", server_learning_rate=rate)
        given_form = {form: lr_sum if form == "lr_sum" else WEIGHTS}
        first, chunk, last = site.upload(ticket, WEIGHTS, **given_form)
        first.header.MergeFrom(extra or pb.UpdateHeader())
        if compression:
            first.header.compression = pb.Compression.Value(f"COMPRESSION_{compression.upper()}")
            parts = 1 if form == "lr_sum" else 2
            last.closing.total_bytes = parts * compressed_bytes(compression, [3, 2])
        chunk.chunk = b"".join(pairs * 20)[: last.closing.total_bytes]
        replies.append(call(target, METHODS["SubmitUpdate"], [first, chunk, last]))
        if replies[-1]:
            participant = job.close_round().participants["a"]
            assert math.isfinite(participant.update_norm + participant.drift)
            for tensors in (job.weights(), job.variates(), job.variates("a")):
                assert all(np.isfinite(values).all() for values in tensors.values())

    submit()
    assert 10 < replies.count(None) < len(replies) - 10
