"""What other devices forbid, imitated on the CPU. tests/system/cuda has the real thing."""

import pytest
import torch
from torch import optim
from torch.overrides import TorchFunctionMode

from fedscaffold import InvalidRequest
from tests.sdk.torch.slope import Slope, assert_filled, descend


class LikeMPS(TorchFunctionMode):
    """MPS converts before it moves, so a move to float64 fails there even if it is to the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and any(each is torch.float64 for each in args):
            raise TypeError("the MPS framework doesn't support float64")
        return function(*args, **kwargs or {})


def test_accumulated_gradients_need_no_float64_on_the_device(federate):
    model = Slope(dtype=torch.float32)
    sites, optimizer = federate(model), optim.SGD(model.parameters(), lr=0.25)
    with LikeMPS(), sites.torch_round(model, optimizer):
        for _ in range(2):
            model(1.0).backward()
        optimizer.step()
    assert_filled(sites.job.weights(), -0.5)


def test_a_step_that_a_cuda_graph_captures_is_refused(federate, monkeypatch):
    model = Slope()
    sites, optimizer = federate(model), optim.SGD(model.parameters(), lr=0.1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(InvalidRequest, match="CUDA graph"), sites.torch_round(model, optimizer):
        descend(model, optimizer, 1.0)
    assert sites.job.status().submitted == 0
