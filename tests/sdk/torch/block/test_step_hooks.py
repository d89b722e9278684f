import numpy as np
import pytest
import torch
from torch import nn, optim

from fedscaffold import InvalidRequest, WrongState
from fedscaffold.torch import train
from tests.sdk.torch.slope import DEVICE, Slope, assert_filled, descend


def closure_for(model, optimizer, gradient):
    def closure():
        optimizer.zero_grad()
        loss = model(gradient)
        loss.backward()
        return loss + 7

    return closure


STEPS = {
    "plain": lambda model, optimizer: descend(model, optimizer, 0.0),
    "closure": lambda model, optimizer: optimizer.step(closure_for(model, optimizer, 0.0)),
    "keyword": lambda model, optimizer: optimizer.step(closure=closure_for(model, optimizer, 0.0)),
    "closure of None": lambda model, optimizer: optimizer.step(None),
    "no gradient": lambda model, optimizer: optimizer.step(),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_without_a_slope_follows_the_correction(federate, step):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer) as run:
        STEPS[step](model, optimizer)
    assert_filled(sites.job.weights(), -0.1)
    assert_filled(sites.job.variates("a"), 0)
    assert (run.steps, run.receipt.status) == (1, "accepted")


def test_a_closure_is_recorded_and_its_loss_returned(federate):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.Adam(model.parameters())
    with sites.torch_round(model, optimizer):
        assert optimizer.step(closure_for(model, optimizer, 2.0)) == 7
    assert_filled(sites.job.variates("a"), 2)


def test_a_missing_gradient_is_missing_again_after_the_step(federate):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer):
        optimizer.step()
        assert model.w.grad is None
        optimizer.step()
    assert_filled(sites.job.weights(), -0.2)


def test_accumulated_gradients_get_one_correction_and_none_from_before_the_round(federate):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    model(100.0).backward()
    with sites.torch_round(model, optimizer):
        for _ in range(4):
            model(0.5).backward()
        optimizer.step()
    assert_filled(sites.job.weights(), -0.1 * (2 + 1))


def test_maximizing_is_minimizing_the_negative(federate):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5, maximize=True)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, -2.0)
    assert_filled(sites.job.weights(), -0.3)
    assert_filled(sites.job.variates("a"), 2)


def test_clipping_bounds_the_corrected_step_and_not_the_variate(federate):
    model = Slope()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer, max_grad_norm=0.5):
        descend(model, optimizer, 20.0)
    assert_filled(sites.job.weights(), -0.1 * 0.5 / np.sqrt(3), 1e-8)
    assert_filled(sites.job.variates("a"), 20)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_changes_nothing_and_its_skipped_steps_do_not_count(
    federate, fused, momentum, unscale_first
):
    model = Slope(dtype=torch.float32)
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=momentum, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    with sites.torch_round(model, optimizer) as run:
        for gradient in (2.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(model(gradient)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert run.steps == 2
    assert_filled(sites.job.weights(), -0.3 * (2 + momentum), 1e-6)
    assert_filled(sites.job.variates("a"), 2, 1e-5)


def test_autocast_gives_the_gradient_to_its_own_precision(federate):
    model = nn.Linear(2, 1, bias=False, device=DEVICE)
    sites = federate(model).make_correction_one()
    optimizer = optim.AdamW(model.parameters())
    with sites.torch_round(model, optimizer), torch.autocast(DEVICE.type, torch.bfloat16):
        descend(model, optimizer, torch.full((2,), 2.0, device=DEVICE), steps=3)
    assert_filled(sites.job.variates("a"), 2, 1e-6)


@pytest.mark.slow
def test_a_compiled_model_and_step_are_corrected(federate):
    model = torch.compile(Slope(), backend="aot_eager")
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")

    def two_steps():
        for _ in range(2):
            optimizer.zero_grad()
            model(2.0).backward()
            step()

    two_steps()  # compiled before there is a hook
    optimizer.state.clear()
    with sites.torch_round(model, optimizer):
        two_steps()
    assert list(sites.job.weights()) == ["w"]
    assert_filled(sites.job.weights(), -0.3 * 2.5)
    assert_filled(sites.job.variates("a"), 2)


def test_a_sparse_gradient_gets_the_dense_correction(federate):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True).to(DEVICE)
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, torch.tensor(1, device=DEVICE))
    assert sites.job.weights()["weight"].tolist() == [[-0.5], [-1.0], [-0.5]]


def test_a_subclass_that_calls_its_parents_step_is_corrected_once(federate):
    class Logged(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = Slope()
    sites = federate(model).make_correction_one()
    optim.SGD(model.parameters())  # from now on, the parent's step fires hooks too
    optimizer = Logged(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0)
        optimizer.step(closure_for(model, optimizer, 2.0))
    assert_filled(sites.job.weights(), -0.6)
    assert_filled(sites.job.variates("a"), 2)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda m: optim.LBFGS(m.parameters()), "line search"),
        (lambda m: optim.SparseAdam(m.parameters()), "dense"),
        (lambda m: optim.SGD([m.v]), "trains 'w', which the optimizer does not hold"),
        (lambda m: [optim.SGD([m.v, m.w]), optim.SGD([m.w])], "two optimizers hold 'w'"),
        (lambda m: [], "at least one"),
        (lambda m: {"both": optim.SGD(m.parameters())}, "or a list of them, not a dict"),
    ],
)
def test_an_optimizer_that_cannot_be_right_is_refused(federate, make, reason):
    model = Slope("vw")
    sites = federate(model)
    with pytest.raises(InvalidRequest, match=reason), train(sites.invite(), model, make(model)):
        pytest.fail("the block ran")


@pytest.mark.parametrize(("calls", "reason"), [(0, "never called"), (2, "more than once")])
def test_a_closure_must_be_evaluated_exactly_once(federate, calls, reason):
    class Searching(optim.SGD):
        def step(self, closure):
            for _ in range(calls):
                closure()

    model = Slope()
    sites = federate(model)
    optimizer = Searching(model.parameters())
    with pytest.raises(InvalidRequest, match=reason), sites.torch_round(model, optimizer):
        optimizer.step(closure_for(model, optimizer, 1.0))


def test_an_interrupted_step_is_not_submitted(federate):
    model = Slope()
    sites = federate(model)
    optimizer = optim.SGD(model.parameters())

    def loop():
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        descend(model, optimizer, 1.0)

    with pytest.raises(WrongState, match="caught"), sites.torch_round(model, optimizer):
        loop()
    assert sites.job.status().submitted == 0


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("algorithm", "slope"), [("scaffold", 3), ("fedavg", 2)])
def test_a_proximal_term_pulls_the_step_and_not_the_variate(federate, algorithm, slope, sign):
    model = Slope()
    nn.init.constant_(model.w, 7)
    sites = federate(model, algorithm=algorithm).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1, maximize=sign < 0)
    with sites.torch_round(model, optimizer, proximal=4):
        descend(model, optimizer, sign * 2.0, steps=5)
    assert_filled(sites.job.weights(), 7 - slope / 4 * (1 - (1 - 0.1 * 4) ** 5))
    if algorithm == "scaffold":
        assert_filled(sites.job.variates("a"), 2)


@pytest.mark.parametrize("mu", [-1, float("nan"), float("inf"), "1", None])
def test_a_proximal_term_must_be_a_finite_number_from_zero(federate, mu):
    model = Slope()
    with pytest.raises(InvalidRequest, match="proximal"):
        train(federate(model).invite(), model, optim.SGD(model.parameters()), proximal=mu)
