"""Training on a GPU gives what it gives there without a job. TEST_DEVICE names another device."""

import ast
import copy
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.torch
from fedscaffold import Client, InvalidRequest
from tests.support.repository import ROOT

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


def test_a_loop_that_moves_the_model_inside_the_block_restarts(federate, device):
    first, (x, y) = network(), rows(device)

    def started():
        model = copy.deepcopy(first)
        return model, torch.optim.Adam(model.parameters())

    def train(model, optimizer):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.to(device)(x), y).backward()
        optimizer.step()

    sites, alone = federate(first), started()
    for site in started(), started():
        train(*alone)
        with sites.torch_round(*site, state_dir="state"):
            pass  # as when GradScaler skips every step
        with sites.torch_round(*site, state_dir="state"):
            train(*site)
    assert_close(sites.job.weights(), alone[0])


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


def test_float16_under_each_trainer_equals_the_trainer_alone(federate, device):
    from tests.sdk.trainers import sites as kinds

    if device.type != "cuda":
        pytest.skip("the trainers scale the loss only on CUDA")
    for kind, settings in (
        (kinds.LightningSite, {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}),
        (kinds.TransformersSite, {"use_cpu": False, "fp16": True}),
    ):
        alone, site = (kind(steps=n, schedule="constant", trainer=settings) for n in (15, 5))
        first = copy.deepcopy(alone.model).cpu().state_dict()
        alone.alone()
        sites = federate(site.model, manual=False, rounds=3, min_clients=1)
        site.join(sites["a"])
        assert_close(sites.job.weights(), alone.model, 1e-3)
        assert all(p.cpu().ne(first[name]).any() for name, p in alone.model.named_parameters())


@pytest.mark.parametrize("kind", ["8 bits", "4 bits", "4 bits, nested"])
def test_qlora_on_another_base_gets_the_jobs_and_trains_as_it_would_alone(federate, device, kind):
    import fedscaffold.transformers
    from tests.sdk.trainers import test_adapters as lora

    def trainer(folder, steps):
        model = lora.adapted(folder, lora.QUANTIZED[kind], device=device.type)
        return lora.trainer_of(model, steps, use_cpu=device.type == "cpu")

    (alone := trainer(folder := lora.save_base(), 4)).train()
    sites = federate(trainer(folder, 2).model, manual=False, rounds=2, min_clients=1)
    fedscaffold.transformers.train(sites["a"], site := trainer(lora.save_base(1), 2))
    torch.testing.assert_close(lora.outputs(site.model), lora.outputs(alone.model))


def test_a_frozen_base_stays_on_the_device(federate, device):
    if device.type != "cuda":
        pytest.skip("it reads CUDA's record of copies")
    tied = nn.Linear(1024, 1024).requires_grad_(False)
    model = nn.Sequential(tied, tied, nn.Linear(1024, 1))
    sites, optimizer = federate(model.to(device)), torch.optim.SGD(model[2].parameters(), lr=0.1)

    def largest_copy():
        with torch.profiler.profile() as profile, sites.torch_round(model, optimizer):
            model(torch.ones(1024, device=device)).backward()
            optimizer.step()
        profile.export_chrome_trace("trace.json")
        events = json.loads(Path("trace.json").read_text())["traceEvents"]
        return max(e["args"]["bytes"] for e in events if re.match("Memcpy (HtoD|DtoH)", e["name"]))

    assert largest_copy() == model[0].weight.nbytes
    assert largest_copy() < model[0].weight.nbytes / 50


def draws_of_simulations(device):
    """Each site's draws in two runs whose evaluations draw more or less, and then the caller's."""
    from fedscaffold_service.simulation import simulate

    def draws(in_evaluation):
        drawn = {}

        def site(client, _):
            for round in client.rounds():
                drawn[client.name, round.number] = torch.rand(1, device=device).item()
                round.submit(round.weights, lr_sum=1)

        def evaluate(_):
            return {"noise": sum(torch.rand(1, device=device).item() for _ in range(in_evaluation))}

        options = {"evaluate": evaluate, "rounds": 3, "seeds": 1, "baselines": []}
        simulate({"w": np.zeros(1)}, site, [[0]] * 3, {"a": {"algorithm": "fedavg"}}, **options)
        return drawn

    torch.manual_seed(0)
    return draws(0), draws(5), torch.rand(1, device=device).item()


def test_a_simulated_sites_draws_are_its_own(device):
    # In a new process, so that CUDA starts only in the first run's first round.
    code = f"import {__name__} as t; print(t.draws_of_simulations({device.type!r}))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    first, second, callers = ast.literal_eval(printed.splitlines()[-1])
    assert first == second
    assert len(set(first.values())) == 9
    assert callers == torch.rand(1, device=device).item()


def test_rows_on_the_device_are_split_by_their_labels(device):
    from fedscaffold_service.simulation import split_by_label

    x, y = rows(device)
    shares = split_by_label((x, y), y, 2)
    assert sorted(labels.unique().tolist() for _, labels in shares) == [[0], [1]]
    assert all(torch.equal(inputs[:, 0] > 0, labels == 1) for inputs, labels in shares)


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


@pytest.mark.parametrize("is_default", [False, True])
def test_a_refit_finds_scikit_learns_layer(service, coordinator, job_name, device, is_default):
    from sklearn.linear_model import LogisticRegression

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), torch.randn(240, 4)
    y = (x[:, :3] + torch.randn(240, 3)).argmax(1)
    fedscaffold.torch.create_refit_job(coordinator, job_name, model, sites=[*"abc"])

    def site(name, share):
        own = copy.deepcopy(model).to(device)
        default = torch.device(device if is_default else "cpu")
        with Client(service.address, job=job_name, name=name) as client, default:
            fedscaffold.torch.refit(client, own, [(x[share].to(device), y[share].to(device))])
        return own

    with ThreadPoolExecutor(3) as threads:
        first, *_ = threads.map(site, "abc", torch.arange(240).chunk(3))
    features = model[0](x).detach().double()
    expected = LogisticRegression(tol=1e-10).fit(features, y).predict_proba(features)
    np.testing.assert_allclose(first(x.to(device)).softmax(1).detach().cpu(), expected, atol=2e-3)
