"""One run on the simulator: the networks, the splits and what a site does."""

import itertools
import math
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from example import task
from settings import REFITTED, SITES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.torch
from fedscaffold import Client
from fedscaffold_service import simulation

_DELTA = 1e-5


def run(name: str, setting: dict, seed: int, train: TensorDataset, test: TensorDataset):
    config, split = setting["config"], name.partition("/")[0]
    scored = network(config["network"])

    def evaluate(weights: dict) -> dict:
        fedscaffold.torch.load(scored, weights)
        return {"accuracy": task.loss_and_accuracy(scored, test)[1]}

    (result,) = simulation.simulate(
        partial(network, config["network"]),
        partial(train_site, config, setting["rounds"]),
        shares(train, split, seed),
        {"run": setting},
        evaluate=evaluate,
        seeds=[seed],
        baselines=(),
        refit=partial(refit_site, config) if name in REFITTED else None,
        evaluate_every=5,
        progress=False,
    ).runs
    return result


def shares(data: TensorDataset, split: str, seed: int) -> list[TensorDataset]:
    labels = data.tensors[1]
    if split in ("iid", "none"):
        return simulation.split_evenly(data, SITES if split == "iid" else 1, seed=seed)
    if split == "dirichlet":
        return simulation.split_by_dirichlet(data, labels, SITES, alpha=0.1, seed=seed)
    per_site = {"one-label": 1, "two-labels": 2}[split]
    return simulation.split_by_label(data, labels, SITES, per_site=per_site, seed=seed)


def network(name: str) -> nn.Module:
    if name == "small":
        return task.network()
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    normed = name == "normed"
    by_group = partial(nn.GroupNorm, 2) if normed else nn.Identity
    by_layer = nn.LayerNorm if normed else nn.Identity
    body = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), by_group(6), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), by_group(16), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, 120), by_layer(120), nn.ReLU()),
        *(nn.Linear(120, 84), by_layer(84), nn.ReLU()),
    )
    lenet = nn.Sequential(OrderedDict(body=body, head=nn.Linear(84, 10)))
    return lenet.to(memory_format=torch.channels_last)


def train_site(config: dict, rounds: int, client: Client, data: TensorDataset) -> None:
    torch.set_flush_denormal(True)  # of this thread; decaying momenta would slow it down
    model = network(config["network"])
    if config["optimizer"] == "adam":
        optimizer = torch.optim.Adam(model.parameters(), config["lr"], fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9, fused=True)
    loss = nn.CrossEntropyLoss(label_smoothing=config.get("label_smoothing", 0))
    with tempfile.TemporaryDirectory() as directory:
        batches, budget = _shuffled_batches(data, config["batch"]), None
        if "epsilon" in config:
            ledger = Path(directory, "ledger.json")
            model, optimizer, batches, budget = _private(
                config, rounds, model, optimizer, data, ledger
            )
        for round in client.rounds():
            if config.get("cosine"):
                decay = (1 + math.cos(math.pi * (round.number - 1) / round.total)) / 2
                optimizer.param_groups[0]["lr"] = config["lr"] * decay
            with fedscaffold.torch.train(round, model, optimizer, privacy=budget):
                for images, labels in itertools.islice(batches, config["steps"]):
                    optimizer.zero_grad()
                    loss(model(images), labels).backward()
                    optimizer.step()


def refit_site(config: dict, client: Client, data: TensorDataset) -> None:
    batches = zip(*(tensor.split(250) for tensor in data.tensors), strict=True)
    fedscaffold.torch.refit(client, network(config["network"]), batches)


def _shuffled_batches(data: TensorDataset, size: int) -> Iterator[tuple[torch.Tensor, ...]]:
    while True:
        for rows in torch.randperm(len(data)).split(size):
            yield data[rows]


def _private(config, rounds, model, optimizer, data, ledger):
    from opacus import PrivacyEngine
    from opacus.accountants.utils import get_noise_multiplier

    from fedscaffold.opacus import Budget

    engine, loader = PrivacyEngine(), DataLoader(data, batch_size=config["batch"])
    noise = get_noise_multiplier(
        target_epsilon=config["epsilon"],
        target_delta=_DELTA,
        sample_rate=1 / len(loader),
        steps=rounds * config["steps"],
        accountant="prv",
    )
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=1,
    )
    batches = (data[rows] for _ in itertools.count() for rows in loader.batch_sampler)
    budget = Budget(engine, epsilon=config["epsilon"], delta=_DELTA, ledger=ledger)
    return model, optimizer, batches, budget
