"""A site that makes one call at a time, with no retry and no heartbeat.

It encodes tensors from the protos' text alone, so it shares no fault with the SDK's codec.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import pytest

from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import aggregation_pb2_grpc, tensor_pb2

CALL_SECONDS = 60


def open_channel(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


def kind_of(failure):
    """The name of the error, from the trailer of a failed call."""
    return dict(failure.trailing_metadata() or ()).get("fedscaffold-error")


@contextmanager
def refused(kind, saying=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert kind_of(caught.value) == kind, caught.value
    assert re.search(saying, caught.value.details()), caught.value.details()


@dataclass(frozen=True)
class Fetched:
    task: str
    ticket: pb.Ticket
    weights: dict
    correction: dict


class Puppet:
    def __init__(self, channel, job, name):
        self.name = name
        self.addressing = {"job": pb.JobRef(name=job), "member": name}
        self.connect(channel)

    def connect(self, channel):
        self.stub = aggregation_pb2_grpc.AggregationServiceStub(channel)
        return self

    def enroll(self, examples=None):
        request = pb.EnrollRequest(**self.addressing, examples=examples)
        manifest = self.stub.Enroll(request, timeout=CALL_SECONDS).manifest
        self.specs = list(manifest.tensors)
        trainable = self._of_kind(tensor_pb2.TENSOR_KIND_TRAINABLE)
        self.corrected = [spec for spec in trainable if spec.name not in manifest.uncorrected]
        return self

    def heartbeat(self):
        self.stub.Heartbeat(pb.HeartbeatRequest(**self.addressing), timeout=CALL_SECONDS)

    def leave(self):
        self.stub.Leave(pb.LeaveRequest(**self.addressing), timeout=CALL_SECONDS)

    def fail(self, ticket):
        request = pb.ReportFailureRequest(**self.addressing, ticket=ticket, reason="on purpose")
        self.stub.ReportFailure(request, timeout=CALL_SECONDS)

    def start_fetch(self, wait=0, **fields):
        request = pb.FetchRoundRequest(**self.addressing, wait_seconds=wait, **fields)
        return self.stub.FetchRound(request, timeout=2 * CALL_SECONDS)

    def fetch(self, wait=0, **fields):
        first, *chunks = self.start_fetch(wait, **fields)
        header, data = first.header, memoryview(b"".join(each.chunk for each in chunks))
        weights, correction = {}, {}
        for spec in self.specs if data else ():
            weights[spec.name], data = _take(data, spec, _dtype(spec))
        for spec in self.corrected if data else ():
            correction[spec.name], data = _take(data, spec, _variate_dtype(spec))
        assert not data
        task = pb.Task.Name(header.task).removeprefix("TASK_").lower()
        return Fetched(task, header.ticket, weights, correction)

    def upload(self, ticket, weights, *, lr_sum=None, chunk_bytes=1 << 20, **variate_form):
        """The messages of a correct upload."""
        specs = self._of_kind(tensor_pb2.TENSOR_KIND_TRAINABLE, tensor_pb2.TENSOR_KIND_BUFFER)
        header = pb.UpdateHeader(**self.addressing, ticket=ticket, tensors=specs)
        arrays = [np.asarray(weights[spec.name], _dtype(spec)) for spec in specs]
        if lr_sum is not None:
            header.lr_sum.values.append(lr_sum)
        for form, values in variate_form.items():
            getattr(header, form).SetInParent()
            arrays += [np.asarray(values[s.name], _variate_dtype(s)) for s in self.corrected]
        data = b"".join(array.tobytes() for array in arrays)
        chunks = (data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes))
        return [
            pb.SubmitUpdateRequest(header=header),
            *(pb.SubmitUpdateRequest(chunk=chunk) for chunk in chunks),
            pb.SubmitUpdateRequest(closing=tensor_pb2.Closing(total_bytes=len(data))),
        ]

    def send(self, messages):
        return receipt_of(self.stub.SubmitUpdate(iter(messages), timeout=CALL_SECONDS))

    def submit(self, ticket, weights, **form):
        return self.send(self.upload(ticket, weights, **form))

    def _of_kind(self, *kinds):
        return [spec for spec in self.specs if spec.kind in kinds]


def receipt_of(reply):
    return pb.ReceiptStatus.Name(reply.status).removeprefix("RECEIPT_STATUS_").lower()


def _dtype(spec):
    return np.dtype(tensor_pb2.DataType.Name(spec.dtype).removeprefix("DATA_TYPE_").lower())


def _variate_dtype(spec):
    return np.dtype("f8" if spec.dtype == tensor_pb2.DATA_TYPE_FLOAT64 else "f4")


def _take(data, spec, dtype):
    array = np.frombuffer(data, dtype, int(np.prod(spec.shape))).reshape(tuple(spec.shape))
    return array, data[array.nbytes :]
