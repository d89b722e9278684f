"""Each way of training gives with masks what it gives in the clear."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedscaffold_service.cli.demo.digits import CLASSES, Digits
from fedscaffold_service.simulation import simulate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

BOTH = {"clear": {}, "masked": {"secure_aggregation": True}}


def test_the_demos_problem_reaches_the_same_distance():
    digits = Digits.load()
    optimum = digits.optimum()

    def site(client, data):
        for round in client.rounds():
            w = round.weights["w"]
            for _ in range(20):
                w -= 0.1 * (data.gradient(w) + round.correction["w"])
            round.submit({"w": w}, lr_sum=2.0)

    def evaluate(weights):
        return {"distance": np.linalg.norm(weights["w"] - optimum) / np.linalg.norm(optimum)}

    start, options = {"w": np.zeros((CLASSES, 65))}, {"seeds": 1, "baselines": (), "rounds": 30}
    runs = simulate(start, site, digits.split(), BOTH, evaluate=evaluate, **options).runs
    clear, masked = (run.results["last"]["distance"] for run in runs)
    assert masked == pytest.approx(clear, rel=1e-9)
    assert clear < 0.5


def plain_loop(client, model, rows, folder, make_optimizer):
    import torch

    from fedscaffold.torch import train

    optimizer = make_optimizer(torch.optim, model.parameters())
    for round in client.rounds():
        with train(round, model, optimizer):
            for inputs, labels in torch.utils.data.DataLoader(rows, 20):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()


def sgd(*given):
    plain_loop(*given, lambda optim, parameters: optim.SGD(parameters, 0.1))


def momentum(*given):
    plain_loop(*given, lambda optim, parameters: optim.SGD(parameters, 0.05, 0.5))


def adam(*given):
    plain_loop(*given, lambda optim, parameters: optim.Adam(parameters, 0.02))


def opacus(client, model, rows, folder):
    import torch
    from opacus import PrivacyEngine

    from fedscaffold.opacus import Budget
    from fedscaffold.torch import train

    model, optimizer, loader = (engine := PrivacyEngine(accountant="rdp")).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.3),
        data_loader=torch.utils.data.DataLoader(rows, 50),
        noise_multiplier=0.7,
        max_grad_norm=1.0,
    )
    budget = Budget(engine, epsilon=1000, delta=1e-5, ledger=folder / "ledger.json")
    for round in client.rounds():
        with train(round, model, optimizer, privacy=budget):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()


def lightning(client, model, rows, folder):
    import lightning
    import torch

    from fedscaffold.lightning import fit

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.last = model.first, model.last

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(
                self.last(self.first(batch[0]).tanh()), batch[1]
            )

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder, **quiet)
    fit(client, trainer, Module(), torch.utils.data.DataLoader(rows, 20))


def transformers(client, model, rows, folder):
    from transformers import Trainer, TrainingArguments

    from fedscaffold.transformers import train

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(str(folder), max_steps=5, learning_rate=0.05, **quiet)
    train(client, Trainer(model, arguments, train_dataset=[{"x": x, "labels": y} for x, y in rows]))


@pytest.mark.parametrize(
    ("site", "tolerance"),
    [
        (sgd, 1e-5),
        (lightning, 1e-5),
        (momentum, 0.02),
        (adam, 0.03),
        (transformers, 0.03),
        (opacus, 0.1),
    ],
)
def test_a_network_ends_with_the_same_loss(site, tolerance, tmp_path, quick_rdp):
    """To rounding under plain SGD. Other optimizers' variates follow a little later."""
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)

        def forward(self, x, labels=None):
            scores = self.last(self.first(x).tanh())
            return (
                scores
                if labels is None
                else {"loss": torch.nn.functional.cross_entropy(scores, labels)}
            )

    x = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    x = x[x[:, 0].argsort()]
    labels, folders = (x[:, 0] + x[:, 1] > 0).long(), iter(range(6))
    shares = [
        torch.utils.data.TensorDataset(*pair)
        for pair in zip(x.split(100), labels.split(100), strict=True)
    ]

    def evaluate(weights):
        (model := Network()).load_state_dict({n: torch.tensor(a) for n, a in weights.items()})
        return {"loss": model(x, labels)["loss"].item()}

    def run(client, rows):
        site(client, Network(), rows, tmp_path / str(next(folders)))

    runs = simulate(
        Network, run, shares, BOTH, evaluate=evaluate, seeds=1, baselines=(), rounds=8
    ).runs
    assert [each.outcome for each in runs] == ["finished"] * 2
    clear, masked = (each.results["last"]["loss"] for each in runs)
    assert_allclose(masked, clear, atol=tolerance, rtol=0)
    assert masked < 0.4
