import copy
from functools import partial

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch import nn, optim

from fedscaffold import InvalidRequest, JobExists
from fedscaffold.torch import create_job, frozen_tensors, load, train
from tests.sdk.torch.slope import DEVICE, Slope, descend


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.bn = nn.BatchNorm2d(2)
        self.fixed = nn.Linear(8, 4).requires_grad_(False)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.unused = nn.Parameter(torch.ones(2))
        self.to(DEVICE, memory_format=torch.channels_last)

    def forward(self, images):
        hidden = self.fixed(self.bn(self.conv(images)).flatten(1))
        return self.second(self.first(hidden).tanh()).square().mean()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(200, 200, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(200, 2, bias=False), nn.Linear(2, 200, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).square().mean()


def test_a_model_with_every_kind_of_tensor_trains_as_it_would_alone(federate):
    model, images = Everything(), torch.randn(8, 1, 4, 4, device=DEVICE)
    alone, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    sites = federate(model, corrected=["*"])
    site = Everything()
    optimizer = optim.SGD(site.parameters(), lr=0.1, momentum=0.5)
    for _ in range(3):
        with sites.torch_round(site, optimizer):
            descend(site, optimizer, images, steps=2)
    descend(alone, optim.SGD(alone.parameters(), lr=0.1, momentum=0.5), images, steps=6)
    load(model, sites.job.weights())
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert not torch.equal(model.conv.weight, start["conv.weight"])
    assert torch.equal(model.fixed.weight, start["fixed.weight"])
    assert model.bn.num_batches_tracked == 6
    assert set(sites.job.variates()) == {
        *("conv.weight", "conv.bias", "bn.weight", "bn.bias"),
        *("first.weight", "first.bias", "second.bias", "unused"),
    }


def wrapped_inside(model):
    model[0] = nn.DataParallel(torch.compile(model[0]))
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        GradSampleModule,
        nn.DataParallel,
        torch.compile,
        lambda model: torch.compile(nn.DataParallel(GradSampleModule(model))),
        wrapped_inside,
    ],
)
def test_wrappers_do_not_reach_the_job(federate, wrap):
    model = nn.Sequential(nn.Linear(2, 1))
    sites = federate(wrap(copy.deepcopy(model)))
    assert list(sites.job.weights()) == ["0.weight", "0.bias"]
    other = wrap(nn.Sequential(nn.Linear(2, 1)))
    with train(sites.invite(), other, optim.SGD(other.parameters())):
        assert torch.equal(next(other.parameters()).cpu(), model[0].weight)


def test_a_submodule_that_happens_to_be_called_module_keeps_its_name(federate):
    sites = federate(nn.ModuleDict({"module": Slope(), "head": Slope()}))
    assert list(sites.job.weights()) == ["module.w", "head.w"]


def test_a_mismatch_lists_every_difference(federate):
    sites = federate(Slope("abc"))
    model = Slope("abd")
    model.a = nn.Parameter(torch.zeros(4, dtype=torch.float64))
    model.b = nn.Parameter(torch.zeros(3))
    with pytest.raises(InvalidRequest) as refusal, sites.torch_round(model, optim.SGD([model.a])):
        pass
    assert str(refusal.value) == (
        "the model does not match the job: tensor 'a' has shape (4,), not (3,); "
        "tensor 'b' has dtype float32, not float64; tensor 'c' is missing; "
        "tensor 'd' is not expected"
    )


def tie(model):
    model.w = model.v
    return model


def freeze(model):
    model.w.requires_grad_(False)
    return model


def share_memory(model):
    model.w.data = model.v.data
    return model


def keep(model):
    return model


@pytest.mark.parametrize(
    ("in_job", "on_site", "reason"),
    [
        (freeze, keep, "'w' has requires_grad=True, but the job does not train it"),
        (tie, keep, "'w' is tied to 'v' in the job only"),
        (keep, tie, "'w' is tied to 'v' in the model only"),
        (tie, share_memory, "two parameters in the same memory"),
    ],
)
def test_kinds_and_ties_must_be_the_jobs(federate, in_job, on_site, reason):
    sites = federate(in_job(Slope("vw")))
    model = on_site(Slope("vw"))
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(InvalidRequest, match=reason), sites.torch_round(model, optimizer):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.w.data.add_(1), "'w' is frozen in the job, but has changed"),
        (lambda model: model.w.requires_grad_(), "'w' has requires_grad=True"),
        (lambda model: setattr(model, "v", nn.Parameter(model.v + 0)), "'v' was replaced"),
    ],
)
def test_a_change_that_the_update_would_lose_is_refused(federate, change, reason):
    model = freeze(Slope("vw"))
    sites = federate(model)
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(InvalidRequest, match=reason), sites.torch_round(model, optimizer):
        change(model)


@pytest.mark.parametrize("holds_base", [True, False])
def test_a_round_moves_only_the_adapters(federate, holds_base):
    model = Adapted()
    sites = federate(model, corrected=["*"])
    site = copy.deepcopy(model) if holds_base else Adapted()
    sites.join("a", frozen=frozen_tensors(site))
    optimizer = optim.SGD(site.parameters(), lr=0.1)
    moved = []
    for _ in range(2):
        with sites.torch_round(site, optimizer):
            descend(site, optimizer, torch.ones(200))
        moved.append((sites.summary.bytes_down, sites.summary.bytes_up))
    adapters, base = 800 * 4, 0 if holds_base else 200 * 200 * 4
    assert moved == [(base + 2 * adapters, adapters), (2 * adapters, adapters)]
    assert torch.equal(site.base.weight, model.base.weight)


def test_a_round_does_not_write_to_a_frozen_tensor_that_has_two_names(federate):
    model = Slope()
    model.embedding = model.head = torch.nn.Linear(2, 2).requires_grad_(False)
    before, optimizer = model.head.weight._version, optim.SGD([model.w], lr=0.1)
    with federate(model).torch_round(model, optimizer):
        descend(model, optimizer, 1.0)
    assert model.head.weight._version == before


def test_patterns_turn_a_parameter_into_a_buffer_and_freeze_a_buffer(federate):
    model = freeze(Slope("vw"))
    model.register_buffer("mask", torch.ones(1000))
    model.register_buffer("seen", torch.tensor(0))
    sites = federate(model, buffers=["w"], frozen=["m*"])
    optimizer = optim.SGD(model.parameters())
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 1.0)
        model.w += 3
        model.seen = model.seen + 1  # a new tensor
    assert (sites.job.weights()["w"].tolist(), sites.job.weights()["seen"]) == ([3, 3, 3], 1)
    assert sites.summary.bytes_up < 1000


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Slope(), {"local": ["haed.*"]}, r"'haed\.\*' matches none of 'w'"),
        (Slope(), {"local": "w"}, "list of patterns"),
        (Slope(), {"frozen": ["w"]}, "requires_grad=False"),
        (Slope(dtype=torch.complex64), {}, "'w' has dtype complex64"),
        (nn.LazyLinear(2), {}, "'weight' has no values yet"),
        (Slope().state_dict(), {}, "torch.nn.Module"),
    ],
)
def test_a_model_that_cannot_be_a_job_is_refused(coordinator, job_name, model, options, reason):
    with pytest.raises(InvalidRequest, match=reason):
        create_job(coordinator, job_name, model, **options)


def test_exist_ok_compares_the_local_patterns(coordinator, job_name):
    create = partial(create_job, coordinator, job_name, exist_ok=True)
    create(Slope("vw"), local=["w"])
    assert list(create(Slope("vw"), local=["w"]).weights()) == ["v"]
    with pytest.raises(JobExists, match="local"):
        create(Slope("v"))


def test_load_takes_any_layout_and_casts():
    model = Slope("vw", torch.bfloat16)
    read_only = np.broadcast_to(np.float64(2), 3)
    load(model, {"v": np.array([3, 2, 1], ">f4")[::-1], "w": read_only})
    assert (model.v.tolist(), model.w.tolist()) == ([1, 2, 3], [2, 2, 2])


def test_load_changes_nothing_if_the_weights_do_not_fit():
    model = Slope("vw")
    with pytest.raises(InvalidRequest, match=r"'w' has shape \(3,\), not \(1,\); tensor 'x' is"):
        load(model, {"v": np.ones(3), "w": np.ones(1), "x": np.ones(3)})
    assert not model.v.any()


@pytest.mark.filterwarnings("error")
def test_load_warns_of_tensors_that_it_leaves_unless_they_are_local():
    load(Slope("vw"), {"v": np.ones(3)}, local=["w"])
    with pytest.warns(UserWarning, match="lack 'w'"):
        load(Slope("vw"), {"v": np.ones(3)})
