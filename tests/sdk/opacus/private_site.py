"""A linear model under real Opacus, with a loop as its tutorials write one."""

import copy

import torch
from opacus import PrivacyEngine
from opacus.accountants import create_accountant
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedscaffold.opacus import Budget
from tests.sdk.torch.slope import DEVICE

DELTA = 1e-5
_random = torch.Generator().manual_seed(0)
DATA = TensorDataset(
    torch.randn(16, 2, generator=_random).double(), torch.randint(2, (16,), generator=_random)
)


def network():
    model = nn.Linear(2, 2, dtype=torch.float64, device=DEVICE)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


class PrivateSite:
    """Four steps make an epoch."""

    def __init__(self, model=None, *, accountant="rdp", momentum=0, data=DATA, **options):
        self.engine = PrivacyEngine(accountant=accountant)
        model = network() if model is None else copy.deepcopy(model)
        self.criterion = nn.CrossEntropyLoss()
        self.model, self.optimizer, *ghost, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum),
            criterion=self.criterion,
            data_loader=DataLoader(data, batch_size=len(data) // 4),
            **({"noise_multiplier": 2.0, "max_grad_norm": 1.0} | options),
        )
        (self.criterion,) = ghost or [self.criterion]

    def budget(self, ledger, epsilon=100, **options):
        return Budget(self.engine, epsilon=epsilon, ledger=ledger, **{"delta": DELTA} | options)

    def epoch(self, batches=None):
        for x, y in self.loader if batches is None else batches:
            self.criterion(self.model(x.to(DEVICE)), y.to(DEVICE)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def round(self, sites, budget, batches=None, member="a"):
        with sites.torch_round(self.model, self.optimizer, member, privacy=budget) as run:
            self.epoch(batches)
        return run


def by_hand(*runs, accountant="rdp"):
    """ε after each (noise multiplier, steps), at a sample rate of a quarter."""
    counter = create_accountant(accountant)
    for noise, steps in runs:
        for _ in range(steps):
            counter.step(noise_multiplier=noise, sample_rate=0.25)
    return counter.get_epsilon(DELTA)
