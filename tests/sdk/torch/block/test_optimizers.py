"""Several optimizers, and parameters that rest for a while."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim

from fedscaffold import InvalidRequest
from fedscaffold.torch._block.gradient_record import GradientRecord
from tests.sdk.torch.slope import Slope, assert_filled, descend

X = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)


def two_layers():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).double()


def gan_steps(model, optimizers, _round):
    generator, critic = model
    for _ in range(2):
        for sign, optimizer, resting in zip((-1, 1), optimizers, (critic, generator), strict=True):
            resting.requires_grad_(False)
            optimizer.zero_grad()
            (sign * (critic(generator(X)).tanh() - critic(X).tanh()).mean()).backward()
            optimizer.step()
            resting.requires_grad_(True)


def joint_steps(model, optimizers, _round):
    for _ in range(2):
        model.zero_grad()
        (model(X) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


def steps_with_a_backbone_frozen_at_first(model, optimizers, round):
    model[0].requires_grad_(round > 0)
    joint_steps(model, optimizers, round)


LOOPS = {
    "GAN": (gan_steps, lambda m: [optim.Adam(part.parameters(), lr=0.1) for part in m]),
    "Muon beside AdamW": (
        joint_steps,
        lambda m: [optim.Muon([m[0].weight]), optim.AdamW([m[0].bias, *m[1].parameters()])],
    ),
    "frozen, AdamW": (
        steps_with_a_backbone_frozen_at_first,
        lambda m: [optim.AdamW(m.parameters())],
    ),
    "frozen, SGD": (
        steps_with_a_backbone_frozen_at_first,
        lambda m: [optim.SGD(m.parameters(), 0.1)],
    ),
}


@pytest.mark.parametrize("algorithm", ["scaffold", "fedavg"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_lone_site_that_restarts_trains_as_it_would_alone(federate, tmp_path, loop, algorithm):
    steps, make_optimizers = LOOPS[loop]
    alone = two_layers()
    start, sites = copy.deepcopy(alone), federate(alone, algorithm=algorithm)
    its_optimizers = make_optimizers(alone)
    for round in range(3):
        steps(alone, its_optimizers, round)
        model = copy.deepcopy(start)
        optimizers = make_optimizers(model)
        with sites.torch_round(model, optimizers, state_dir=tmp_path):
            steps(model, optimizers, round)
    for name, tensor in alone.state_dict().items():
        np.testing.assert_allclose(sites.job.weights()[name], tensor, atol=1e-12)


def test_each_optimizer_corrects_and_records_its_own_parameters(federate):
    model = Slope("vw")
    sites = federate(model).make_correction_one()
    first, second = optim.SGD([model.v], lr=0.1), optim.SGD([model.w], lr=0.5, momentum=0.5)
    with sites.torch_round(model, (first, second)) as run:
        descend(model, first, 2.0, steps=3)
        descend(model, second, 4.0)
    weights, variates = sites.job.weights(), sites.job.variates("a")
    np.testing.assert_allclose([weights["v"][0], weights["w"][0]], [-0.9, -2.5])
    np.testing.assert_allclose([variates["v"][0], variates["w"][0]], [2, 4])
    assert run.steps == 4


@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize("held", [True, False])
def test_a_frozen_parameter_is_not_corrected_and_takes_c_as_its_variate(federate, held, momentum):
    model = Slope("vw")
    sites = federate(model).make_correction_one()
    sites.set_variate("a", 5.0)
    model.v.requires_grad_(False)
    optimizer = optim.SGD(model.parameters() if held else [model.w], lr=0.1, momentum=momentum)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0)
    weights, variates = sites.job.weights(), sites.job.variates("a")
    np.testing.assert_allclose([weights["v"][0], weights["w"][0]], [0, -0.1 * (2 + 3.5 - 5)])
    np.testing.assert_allclose([variates["v"][0], variates["w"][0]], [3.5, 2])


def test_a_parameter_thawed_in_the_round_gets_the_mean_of_its_own_steps(federate):
    model = Slope("vw")
    sites = federate(model).make_correction_one()
    model.v.requires_grad_(False)
    optimizer = optim.Adam([model.w])
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 1.0)
        optimizer.add_param_group({"params": [model.v.requires_grad_()]})
        descend(model, optimizer, 3.0)
    variates = sites.job.variates("a")
    np.testing.assert_allclose([variates["v"][0], variates["w"][0]], [3, 2])


def test_a_frozen_parameter_that_changes_is_refused(federate):
    model = Slope("vw")
    sites = federate(model)
    model.v.requires_grad_(False)
    optimizer = optim.SGD([model.w])

    def loop():
        descend(model, optimizer, 1.0)
        model.v += 1

    with pytest.raises(InvalidRequest, match=r"^'v' changed"), sites.torch_round(model, optimizer):
        loop()


def test_the_correction_follows_a_parameter_to_another_device():
    parameters = {"w": torch.zeros(3)}
    record = GradientRecord(parameters, {}, {"w": torch.ones(3)}, altered=False)
    parameters["w"] = moved = torch.zeros(3, device="meta")
    optimizer = optim.SGD([moved])
    record.correct(optimizer, optimizer.param_groups[0], {"w": torch.zeros_like(moved)})
    assert record._sums._tensors["w"].is_meta
    assert record._correction._tensors["w"].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a second device")
def test_a_model_may_move_to_its_device_inside_the_block(federate):
    model = Slope().cpu()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer, proximal=1):
        descend(model.cuda(), optimizer, 2.0)
    assert_filled(sites.job.weights(), -0.3)
