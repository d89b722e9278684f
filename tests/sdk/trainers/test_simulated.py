"""A `Trainer` seeds the generators itself, which must not undo the simulator's seeds."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

import fedscaffold.transformers
from fedscaffold_service.simulation import simulate

pytestmark = pytest.mark.slow


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def test_each_seed_gives_its_own_order_of_the_rows_and_repeats_it():
    rows = [{"x": x[None], "labels": x[None] ** 2} for x in torch.linspace(0, 1, 16)]

    def site(client, data):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = TrainingArguments(max_steps=2, per_device_train_batch_size=2, optim="sgd", **quiet)
        fedscaffold.transformers.train(client, Trainer(Line(), args, train_dataset=data))

    runs = simulate(
        Line(),
        site,
        [rows, rows],
        {"it": {}},
        evaluate=lambda weights: {"bias": weights["bias"].item()},
        seeds=[0, 1, 0],
        rounds=1,
        baselines=(),
        progress=False,
    ).runs
    first, other, again = (run.results["last"]["bias"] for run in runs)
    assert first == again != other
