"""What other devices forbid, imitated on the CPU. tests/system/cuda has the real thing."""

import pytest
import torch
from torch import optim
from torch.overrides import TorchFunctionMode

from fedscaffold import InvalidRequest
from fedscaffold.torch._model import comparison
from tests.sdk.torch.slope import DEVICE, Slope, assert_filled, descend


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


@pytest.fixture
def like_a_gpu(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)


CHANGES = {
    "one bit": lambda w: w.view(torch.uint8)[7, 7].bitwise_xor_(1),
    "the last value": lambda w: w[-1, -1].neg_(),
    "every sign": lambda w: w.neg_(),
    "two neighbours swapped": lambda w: w[0, :2].copy_(w[0, :2].flip(0)),
    "two long runs swapped": lambda w: (runs := w.view(-1)[:16384].view(2, -1)).copy_(runs.flip(0)),
    "a late value": lambda w: w[3900, 0].neg_(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_frozen_base_on_a_gpu_is_refused_or_undone(
    federate, like_a_gpu, monkeypatch, change, dtype
):
    monkeypatch.setattr(comparison, "_PIECE", 16384)
    model, base = Slope(), torch.randn(4100, 17, dtype=dtype, device=DEVICE)
    model.base = torch.nn.Parameter(base.clone(), requires_grad=False)
    sites, optimizer = federate(model), optim.SGD([model.w], lr=0.1)

    def round(changes=False):
        with sites.torch_round(model, optimizer):
            assert torch.equal(model.base, base)
            descend(model, optimizer, 1.0)
            if changes:
                change(model.base.data)

    round()
    change(model.base.data)
    round()
    with pytest.raises(InvalidRequest, match="'base' is frozen in the job, but has changed"):
        round(changes=True)


def test_a_frozen_column_of_a_table_is_checked_on_a_gpu(federate, like_a_gpu):
    model = Slope()
    model.register_buffer("column", torch.arange(140_000, device=DEVICE)[::2])
    sites, optimizer = federate(model, frozen=["column"]), optim.SGD([model.w], lr=0.1)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 1.0)
    assert_filled({"w": sites.job.weights()["w"]}, -0.1)
