"""Training on a GPU gives what it gives there without a job. TEST_DEVICE names another device."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.torch
from fedscaffold import Client, InvalidRequest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = torch.device(os.environ.get("TEST_DEVICE", "cuda"))
    if chosen.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("this needs a GPU, and a build of PyTorch for CUDA")
    torch.manual_seed(0)
    return chosen


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.GroupNorm(2, 8), nn.Tanh(), nn.Linear(8, 2))


def rows(device):
    x = torch.randn(32, 4)
    return x.to(device), (x[:, 0] > 0).long().to(device)


def assert_close(weights, model, tolerance=1e-5):
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(weights[name], tensor.cpu(), atol=tolerance, err_msg=name)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_block_adds_the_correction_to_each_step(federate, device, precision, fused):
    site, (x, y) = network(), rows(device)
    site[0].requires_grad_(False)
    sites = federate(site, corrected=["*"]).make_correction_one()
    by_hand, gradients = copy.deepcopy(site).to(device), []

    def train(model, optimizer, correction):
        scaler = torch.amp.GradScaler(device.type, 128, enabled=precision == "float16")
        for _ in range(3):
            optimizer.zero_grad()
            dtype = getattr(torch, precision)
            with torch.autocast(device.type, dtype, enabled=precision != "float32"):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            if correction:
                scaler.unscale_(optimizer)
                gradients.append(model[3].bias.grad.cpu().clone())
                for parameter in model[1:].parameters():
                    parameter.grad += correction
            scaler.step(optimizer)
            scaler.update()

    def sgd(model):
        return torch.optim.SGD(model[1:].parameters(), lr=0.05, momentum=0.5, fused=fused)

    train(by_hand, sgd(by_hand), 1)
    with sites.torch_round(site.to(device), optimizer := sgd(site), state_dir="state"):
        train(site, optimizer, 0)
    assert_close(sites.job.weights(), by_hand)
    variate = sites.job.variates("a")["3.bias"]
    np.testing.assert_allclose(variate, torch.stack(gradients).mean(0), atol=1e-5)


def test_a_step_in_a_cuda_graph_is_refused(federate, device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    model, (x, _) = network().to(device), rows(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def capture():
        with federate(model).torch_round(model, optimizer):
            model(x).sum().backward()
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                optimizer.step()

    with pytest.raises(InvalidRequest, match="CUDA graph"):
        capture()


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("trainer", ["LightningSite", "TransformersSite"])
def test_a_trainer_that_restarts_equals_the_trainer_alone(federate, device, trainer, bfloat16):
    from tests.sdk.trainers import sites as kinds

    placing = {"accelerator": device.type, "devices": 1}
    if trainer == "TransformersSite":
        placing = {"use_cpu": device.type == "cpu"}

    def site(steps):
        settings = {"bfloat16": bfloat16, "dropout": 0.3, "trainer": placing}
        return getattr(kinds, trainer)(steps=steps, **settings)

    (alone := site(9)).alone()
    sites = federate(site(3).model, manual=True, rounds=3)
    for rounds in 1, 2:
        with kinds.ScriptedClient(sites, ["train"] * rounds) as client:
            site(3).join(client, state_dir="state")
    assert_close(sites.job.weights(), alone.model)
    job = federate(site(3).model, manual=False, rounds=1, min_clients=1)
    site(3).join(job["a"])
    assert [each.model for each in job.job.evaluations()] == [0, 1]


def test_opacus_clips_noises_and_counts(federate, device):
    from opacus import PrivacyEngine

    from fedscaffold.opacus import Budget

    model, engine = nn.Linear(4, 2000).to(device), PrivacyEngine(accountant="rdp")
    sites = federate(model)
    before = sites.job.weights()["weight"]
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        data_loader=DataLoader(TensorDataset(*rows("cpu")), batch_size=16),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
    )
    budget = Budget(engine, epsilon=50, delta=1e-5, ledger="ledger.json")
    with sites.torch_round(model, optimizer, privacy=budget):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
    step = sites.job.weights()["weight"] - before
    assert step.std() == pytest.approx(2.0 / 16 * 2**0.5, rel=0.05)
    assert sites.job.status().members["a"].privacy.epsilon == pytest.approx(
        engine.get_epsilon(1e-5)
    )


def test_a_refit_finds_scikit_learns_layer(service, coordinator, job_name, device):
    from sklearn.linear_model import LogisticRegression

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), torch.randn(240, 4)
    y = (x[:, :3] + torch.randn(240, 3)).argmax(1)
    fedscaffold.torch.create_refit_job(coordinator, job_name, model, sites=[*"abc"])

    def site(name, share):
        own = copy.deepcopy(model).to(device)
        with Client(service.address, job=job_name, name=name) as client:
            fedscaffold.torch.refit(client, own, [(x[share].to(device), y[share].to(device))])
        return own

    with ThreadPoolExecutor(3) as threads:
        first, *_ = threads.map(site, "abc", torch.arange(240).chunk(3))
    features = model[0](x).detach().double()
    expected = LogisticRegression(tol=1e-10).fit(features, y).predict_proba(features)
    np.testing.assert_allclose(first(x.to(device)).softmax(1).detach().cpu(), expected, atol=2e-3)
