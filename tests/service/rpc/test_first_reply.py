import grpc
import numpy as np
import pytest

from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from tests.support.deployment import Deployment, bearer
from tests.support.waiting import eventually


@pytest.mark.slow
def test_a_call_that_is_ended_during_its_first_reply_still_gets_its_status(tmp_path):
    with Deployment(tmp_path, stall_timeout=2) as service:
        weights = {f"{n:0250}": np.zeros(1) for n in range(1000)}
        service.coordinator.create_job("wide", weights)
        request = coordinator_pb2.GetJobRequest(
            job=aggregation_pb2.JobRef(name="wide"), with_manifest=True
        )
        narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        get = service.channel(options=narrow).unary_stream(
            "/fedscaffold.v1.CoordinatorService/GetJob"
        )
        unread = get(request.SerializeToString(), metadata=bearer(service.admin_token), timeout=20)
        eventually(lambda: service.metric("calls_total", method="GetJob", code="DEADLINE_EXCEEDED"))
        with pytest.raises(grpc.RpcError, match="the stream stalled"):
            list(unread)
