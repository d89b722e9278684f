import numpy as np
import pytest
import torch
from torch import optim

from fedscaffold.torch import train
from tests.sdk.torch.slope import Slope, assert_filled, descend

OPTIMIZERS = {
    "SGD": lambda groups: optim.SGD(groups, lr=0.1),
    "momentum": lambda groups: optim.SGD(groups, lr=0.1, momentum=0.9),
    "Nesterov": lambda groups: optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "Adam": lambda groups: optim.Adam(groups, lr=torch.tensor(0.1, dtype=torch.float64)),
    "AdamW": lambda groups: optim.AdamW(groups, lr=0.1, weight_decay=0.5),
    "RMSprop": lambda groups: optim.RMSprop(groups),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_constant_gradient_is_the_variate_under_groups_and_a_schedule(federate, kind):
    model = Slope("vw")
    sites = federate(model).make_correction_one()
    optimizer = OPTIMIZERS[kind]([{"params": [model.v], "lr": 0.003}, {"params": [model.w]}])
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _round in range(2):
        with sites.torch_round(model, optimizer):
            for _epoch in range(3):
                descend(model, optimizer, 2.0, steps=4)
                scheduler.step()
        assert_filled(sites.job.variates("a"), 2, 1e-10)


def test_the_variate_does_not_depend_on_the_number_of_steps(federate):
    model = Slope()
    sites = federate(model)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    clients = {steps: sites[f"site-{steps}"] for steps in (1, 100)}
    sites.job.open_round()
    for steps, client in clients.items():
        with train(client.fetch_round(), model, optimizer):
            descend(model, optimizer, 2.0, steps)
    sites.job.close_round()
    assert_filled(sites.job.variates("site-1"), 2)
    assert_filled(sites.job.variates("site-100"), 2)
    assert_filled(sites.job.weights(), (-0.2 - 20) / 2)


@pytest.mark.parametrize("momenta", [(0, 0, 0), (0.9, 0.9, 0.9), (0, 0, 0.9), (0, 0.9, 0)])
def test_gradients_are_weighted_by_learning_rate_whenever_momentum_starts(federate, momenta):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters())
    with sites.torch_round(model, optimizer):
        for lr, gradient, momentum in zip((0, 0.1, 0.3), (100.0, 1.0, 5.0), momenta, strict=True):
            optimizer.param_groups[0].update(lr=lr, momentum=momentum)
            descend(model, optimizer, gradient)
    assert_filled(sites.job.variates("a"), (0.1 * 1 + 0.3 * 5) / 0.4)


@pytest.mark.parametrize(
    ("kind", "options", "variate"),
    [
        (optim.SGD, {}, 2 + 0.5 * 4),
        (optim.SGD, {"momentum": 0.9}, 2 + 0.5 * 4),
        (optim.Adam, {}, 2 + 0.5 * 4),
        (optim.RAdam, {"decoupled_weight_decay": True}, 2),
        (optim.AdamW, {}, 2),
    ],
)
def test_only_coupled_weight_decay_is_part_of_the_gradient(federate, kind, options, variate):
    model = Slope()
    torch.nn.init.constant_(model.w, 4)
    sites = federate(model)
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.5, **options)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0)
    assert_filled(sites.job.variates("a"), variate)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_round_whose_learning_rates_sum_to_zero_keeps_the_variate(federate, kind, steps):
    model = Slope()
    sites = federate(model)
    sites.set_variate("a", 5.0)
    optimizer = kind(model.parameters(), lr=0)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0, steps)
    assert_filled(sites.job.variates("a"), 5)


@pytest.mark.parametrize(("kind", "resting"), [(optim.SGD, 5), (optim.Adam, 2)])
def test_a_group_at_rest_keeps_its_variate_or_gets_its_plain_mean(federate, kind, resting):
    model = Slope("vw")
    sites = federate(model)
    sites.set_variate("a", 5.0)
    optimizer = kind([{"params": [model.v], "lr": 0}, {"params": [model.w]}], lr=0.1)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 1.0)
        descend(model, optimizer, 3.0)
    np.testing.assert_allclose(sites.job.variates("a")["v"], resting)
    np.testing.assert_allclose(sites.job.variates("a")["w"], 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_get_an_exact_variate_from_steps_too_small_to_move_them(federate, dtype):
    model = Slope(dtype=dtype)
    torch.nn.init.constant_(model.w, 64)
    sites = federate(model)
    optimizer = optim.SGD(model.parameters(), lr=1e-3)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0, steps=300)
    assert f"torch.{sites.job.weights()['w'].dtype}" == str(dtype)
    assert_filled(sites.job.weights(), 64)
    assert_filled(sites.job.variates("a"), 2, 1e-4)


def test_plain_sgd_and_fedavg_upload_no_variate(federate):
    model = torch.nn.Linear(1000, 1, bias=False)

    def copies_uploaded(**options):
        optimizer = optim.SGD(model.parameters(), **options)
        with sites.torch_round(model, optimizer):
            descend(model, optimizer, torch.ones(1000))
        return round(sites.summary.bytes_up / 4000)

    sites = federate(model)
    assert (copies_uploaded(), copies_uploaded(momentum=0.9)) == (1, 2)
    sites = federate(model, algorithm="fedavg")
    assert copies_uploaded(momentum=0.9) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clamping_the_weights_of_plain_sgd_leaves_the_variate_right(federate, dtype):
    model = Slope("vw", dtype)
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer):
        for _ in range(3):
            descend(model, optimizer, 2.0)
            model.w.data[-1].clamp_(min=-0.1)
    np.testing.assert_allclose(sites.job.weights()["w"], [-0.9, -0.9, -0.1], rtol=1e-6)
    assert_filled(sites.job.variates("a"), 2, 1e-6)


@pytest.mark.parametrize("last", [True, False])
def test_a_second_optimizer_gets_a_warning_and_leaves_the_variate_right(federate, last):
    model = Slope("vw")
    sites = federate(model).make_correction_one()
    given, second = optim.SGD(model.parameters(), lr=0.1), optim.Adam([model.w])
    warned = pytest.warns(UserWarning, match="^'w' also changed outside the steps")
    with warned as caught, sites.torch_round(model, given):
        for optimizer in (given, second) if last else (second, given):
            model.zero_grad()
            descend(model, optimizer, 2.0)
    assert caught[0].filename.endswith("federation.py")
    assert_filled(sites.job.variates("a"), 2)


def test_rounding_alone_never_costs_plain_sgd_a_variate(federate):
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.LayerNorm(300))
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01)
    with sites.torch_round(model, optimizer):
        for x in torch.randn(50, 300):
            optimizer.zero_grad()
            model(x)[0].square().backward()
            optimizer.step()
    assert sites.summary.bytes_up == sum(p.nbytes for p in model.parameters())


def test_plain_sgd_takes_scalar_empty_and_channels_last_parameters(federate):
    model = Slope("")
    model.scalar = torch.nn.Parameter(torch.zeros(()))
    model.empty = torch.nn.Parameter(torch.zeros(0, 3))
    kernel = torch.zeros(128, 64, 3, 3).to(memory_format=torch.channels_last)
    model.kernel = torch.nn.Parameter(kernel)
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0)
    assert sites.summary.bytes_up == kernel.nbytes + 4
    assert_filled(sites.job.variates("a"), 2, 1e-5)
