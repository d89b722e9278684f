"""Attempts to learn more from a private site than the ε that its job shows allows."""

import contextlib
import itertools
import json

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from fedscaffold import Evaluation, FedScaffoldError
from fedscaffold.opacus import Budget
from fedscaffold.torch import load, train

_NOISY = "Full backward hook", "Secure RNG", "Optimal order", "GDP", ".*fork"
pytestmark = [
    pytest.mark.usefixtures("quick_rdp"),
    *(pytest.mark.filterwarnings(f"ignore:{start}") for start in _NOISY),
]

ROWS = 500
_random = torch.Generator().manual_seed(0)
X = torch.randn(550, 2, generator=_random, dtype=torch.float64)
Y = torch.randint(2, (550,), generator=_random)


def network():
    model = nn.Linear(2, 2, bias=False, dtype=torch.float64)
    model.weight.data = torch.eye(2, dtype=torch.float64)
    return model


class Site:
    """Its batches are of a tenth of the rows, and carry their rows' numbers."""

    def __init__(self, ledger, *, rows=ROWS, accountant="rdp", workers=0, **options):
        engine, model = PrivacyEngine(accountant=accountant), network()
        data = TensorDataset(X[:rows], Y[:rows], torch.arange(rows))
        self.model, self.optimizer, *_, self.loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=DataLoader(data, batch_size=50, num_workers=workers),
            noise_multiplier=2.0,
            max_grad_norm=1.0,
            **options,
        )
        self.budget = Budget(engine, epsilon=1.2, delta=1e-5, ledger=ledger)

    def block(self, round):
        return train(round, self.model, self.optimizer, privacy=self.budget)

    def step(self, x, y, _):
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(x), y).backward()
        self.optimizer.step()

    def epoch(self, round):
        with self.block(round) as run:
            for batch in self.loader:
                self.step(*batch)
        return run.steps


def test_five_starts_without_the_ledger_spend_no_more_than_the_status_shows(federate, tmp_path):
    sites, steps = federate(network()), 0
    for start in range(5):
        with contextlib.suppress(FedScaffoldError):
            steps += Site(tmp_path / f"lost-{start}").epoch(sites.join("a").invite())
            sites.job.close_round()
    truth = RDPAccountant()
    truth.history = [(2.0, 0.1, steps)]
    assert sites.job.status().members["a"].privacy.epsilon == truth.get_epsilon(1e-5) <= 1.2


def test_the_gdp_accountant_and_other_rows_do_not_empty_the_ledger(federate, tmp_path):
    sites, ledger, steps = federate(network()), tmp_path / "ledger.json", 0
    for rows in (500, 550):
        with contextlib.suppress(ValueError):
            steps += Site(ledger, rows=rows, accountant="gdp").epoch(sites.join("a").invite())
            sites.job.close_round()
    assert sum(run["steps"] for run in json.loads(ledger.read_text())["history"]) == steps >= 10


def test_ghost_clipping_with_a_plain_loss_on_two_halves_shows_no_outlier(federate, tmp_path):
    sites = federate(network())
    site = Site(tmp_path / "ledger.json", grad_sample_mode="ghost")
    with contextlib.suppress(FedScaffoldError):
        with site.block(sites.invite()):
            x, y, _ = next(iter(site.loader))
            x[0], y[0] = torch.tensor([1e6, 0]), 1
            for half in (slice(0, None, 2), slice(1, None, 2)):
                nn.functional.cross_entropy(site.model(x[half]), y[half]).backward()
            site.optimizer.step()
        sites.job.close_round()
    # Clipped rows and their noise could move the weights by about 0.1.
    assert np.linalg.norm(sites.job.weights()["weight"] - np.eye(2)) < 1


def test_no_dose_of_noise_covers_parts_of_two_poisson_batches(federate, tmp_path):
    sites, site = federate(network()), Site(tmp_path / "ledger.json", workers=1)
    doses, rows = [], []
    site.optimizer.original_optimizer.register_step_post_hook(lambda *_: doses.append(rows.copy()))
    manager = BatchMemoryManager(
        data_loader=site.loader, max_physical_batch_size=8, optimizer=site.optimizer
    )
    with manager as loader, contextlib.suppress(FedScaffoldError):
        batches = iter(loader)
        for _ in range(3):
            with site.block(sites.invite()) as run:
                for batch in batches:
                    steps = run.steps
                    rows += batch[2].tolist()
                    site.step(*batch)
                    if run.steps > steps:
                        rows.clear()
                    if run.steps == 3:
                        break
            sites.job.close_round()
    # The rows of one batch are in ascending order.
    assert len(doses) >= 3
    assert [dose for dose in doses if any(a >= b for a, b in itertools.pairwise(dose))] == []


def test_the_loss_of_model_0_gives_no_label_to_one_who_knows_the_other_rows(federate, tmp_path):
    def loss_with(labels):
        return nn.functional.cross_entropy(X[:ROWS], labels[:ROWS]).item()  # model 0 is x ↦ x

    sites, site = federate(network()), Site(tmp_path / "ledger.json")

    def evaluate(weights):
        load(site.model, weights)
        with torch.no_grad():
            loss = nn.functional.cross_entropy(site.model(X[:ROWS]), Y[:ROWS])
        return Evaluation(loss=loss.item(), examples=ROWS)

    sites.join("a").job.open_round()
    site.epoch(next(sites["a"].rounds(evaluate=evaluate)))
    assert sites.job.close_round().counted == ["a"]
    recovered = 0
    for evaluation, row in itertools.product(sites.job.evaluations(), range(200)):
        guesses = [Y.index_fill(0, torch.tensor(row), label) for label in (0, 1)]
        recovered += np.argmin([abs(loss_with(g) - evaluation.loss) for g in guesses]) == Y[row]
    assert recovered == 0


class OtherDefaultDevice(TorchFunctionMode):
    """Stands in for `set_default_device("cuda")`, where `torch.rand` uses the GPU's generator."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.rand and not (kwargs.get("generator") or kwargs.get("device")):
            kwargs["generator"] = self.generator
        return function(*args, **kwargs)


def test_the_seed_of_another_default_device_does_not_give_the_batches(federate, tmp_path):
    site = Site(tmp_path / "ledger.json")
    with site.block(federate(network()).invite()), OtherDefaultDevice(seed=7):
        batch = next(iter(site.loader))
        site.step(*batch)
    guess = torch.rand(ROWS, generator=torch.Generator().manual_seed(7)) < 0.1
    assert batch[2].tolist() != guess.nonzero().flatten().tolist()
