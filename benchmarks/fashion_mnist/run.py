"""One run: ten sites take turns on one thread, through a real service."""

import itertools
import random
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from example import task
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from settings import DELTA, MOMENTUM, SITES, Setting, Split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.opacus
import fedscaffold.torch
from fedscaffold import Client, Coordinator, InvalidUpdate, Round

_EVALUATIONS = 10


class Site:
    def __init__(self, setting: Setting, data: TensorDataset, model: nn.Module) -> None:
        self.setting, self.data, self.model = setting, data, model
        self.optimizer = torch.optim.SGD(
            model.parameters(), lr=setting.lr, momentum=MOMENTUM, foreach=True
        )
        self.batches = _shuffled_batches(data, setting.batch)
        self.budget: fedscaffold.opacus.Budget | None = None

    def make_private(self, noise_multiplier: float, ledger: Path) -> None:
        engine = PrivacyEngine()
        self.model, self.optimizer, loader = engine.make_private(
            module=self.model,
            optimizer=self.optimizer,
            data_loader=DataLoader(self.data, batch_size=self.setting.batch),
            noise_multiplier=noise_multiplier,
            max_grad_norm=1.0,
        )
        self.batches = (self.data[rows] for _ in itertools.count() for rows in loader.batch_sampler)
        self.budget = fedscaffold.opacus.Budget(
            engine, epsilon=self.setting.epsilon, delta=DELTA, ledger=ledger
        )

    def take_steps(self, count: int, correction: list[torch.Tensor] | None = None) -> None:
        for images, labels in itertools.islice(self.batches, count):
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(images), labels).backward()
            if correction is not None:
                torch._foreach_add_([p.grad for p in self.model.parameters()], correction)
            self.optimizer.step()

    def train(self, round: Round) -> None:
        setting = self.setting
        if setting.method == "textbook":
            fedscaffold.torch.load(self.model, round.weights)
            self.take_steps(setting.steps, [torch.from_numpy(c) for c in round.correction.values()])
            round.submit(self.model.state_dict(), lr_sum=setting.steps * setting.lr)
            return
        with fedscaffold.torch.train(round, self.model, self.optimizer, privacy=self.budget):
            self.take_steps(setting.steps)


def _shuffled_batches(data: TensorDataset, size: int) -> Iterator[tuple[torch.Tensor, ...]]:
    while True:
        for rows in torch.randperm(len(data)).split(size):
            yield data[rows]


def run(
    setting: Setting,
    seed: int,
    data: tuple[TensorDataset, TensorDataset],
    address: str,
    compression: str | None,
) -> dict:
    """The test accuracy by round. A run whose weights overflow ends there, as `diverged`."""
    train, test = data
    torch.manual_seed(seed)
    model = _network(setting)
    accuracy: dict[int, float] = {}
    result: dict = {"accuracy": accuracy}

    def is_due(number: int) -> bool:
        return (setting.rounds - number) % max(setting.rounds // _EVALUATIONS, 1) == 0

    if setting.method == "pooled":  # as many steps as all the sites take together
        site = Site(setting, train, model)
        for number in range(1, setting.rounds + 1):
            site.take_steps(SITES * setting.steps)
            if is_due(number):
                accuracy[number] = round(task.loss_and_accuracy(model, test)[1], 4)
        return result

    shares = split_over_sites(train.tensors[1], setting.split)
    sites = [Site(setting, TensorDataset(*train[rows]), _network(setting)) for rows in shares]
    sampler = random.Random(seed)
    with Coordinator(address) as coordinator, ExitStack() as stack:
        if setting.epsilon is not None:
            _make_private(sites, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        algorithm = "fedavg" if setting.method == "fedavg" else "scaffold"
        job = fedscaffold.torch.create_job(
            coordinator, uuid.uuid4().hex, model, manual=True, algorithm=algorithm
        )
        stack.callback(job.delete)
        clients = [
            stack.enter_context(
                Client(address, job=job.name, name=f"site-{i}", compression=compression)
            )
            for i in range(SITES)
        ]
        for number in range(1, setting.rounds + 1):
            invited = sorted(sampler.sample(range(SITES), setting.sites_per_round))
            job.open_round([clients[i].name for i in invited])
            try:
                for i in invited:
                    sites[i].train(clients[i].fetch_round())
            except InvalidUpdate as refusal:
                result["diverged"] = f"round {number}: {refusal}"
                number -= 1
            else:
                result["bytes_up"] = job.close_round().bytes_up
            if is_due(number) or "diverged" in result:
                fedscaffold.torch.load(model, job.weights())
                accuracy[number] = round(task.loss_and_accuracy(model, test)[1], 4)
            if "diverged" in result:
                break
        if setting.epsilon is not None:
            result["epsilon"] = max(m.privacy.epsilon for m in job.status().members.values())
    return result


def split_over_sites(labels: torch.Tensor, split: Split) -> list[torch.Tensor]:
    """Equal shares. With two labels, each label goes to two sites, in a ring of random order."""
    if split == "iid":
        return list(torch.randperm(len(labels)).chunk(SITES))
    by_label = [(labels == label).nonzero().flatten() for label in torch.randperm(10)]
    if split == "one-label":
        return by_label
    return [torch.cat([by_label[i][::2], by_label[i - 1][1::2]]) for i in range(SITES)]


def _network(setting: Setting) -> nn.Module:
    if setting.network == "small":
        return task.network()
    if setting.network == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    activation = nn.Tanh if setting.network == "tanh-lenet" else nn.ReLU
    lenet = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), activation()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), activation(), nn.Flatten()),
        *(nn.Linear(256, 120), activation(), nn.Linear(120, 84), activation(), nn.Linear(84, 10)),
    )
    return lenet.to(memory_format=torch.channels_last)


def _make_private(sites: list[Site], ledgers: Path) -> None:
    setting = sites[0].setting
    noise_multiplier = get_noise_multiplier(
        target_epsilon=setting.epsilon,
        target_delta=DELTA,
        sample_rate=1 / len(DataLoader(sites[0].data, batch_size=setting.batch)),
        steps=setting.rounds * setting.steps,
        accountant="prv",
    )
    for index, site in enumerate(sites):
        site.make_private(noise_multiplier, ledgers / f"{index}.json")
