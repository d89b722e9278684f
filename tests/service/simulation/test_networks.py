"""What the simulator chooses and shows for a PyTorch model."""

from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn

import fedscaffold.torch
from fedscaffold import Evaluation
from fedscaffold_service.simulation import simulate

USUAL = {"seeds": 2, "baselines": (), "progress": False}
X = torch.linspace(-1, 1, 40)[:, None]


def network():
    return nn.Sequential(nn.Linear(1, 8), nn.Linear(8, 2))


def idle(client, data):
    for round in client.rounds():
        round.submit(round.weights, lr_sum=1)


def test_only_the_last_layer_is_corrected_and_the_table_says_so_once(caplog):
    settings = {"usual": {}, "all": {"corrected": ["*"]}, "none": {"algorithm": "fedavg"}}
    found = simulate(network, idle, [X, X], settings, rounds=1, **USUAL)
    moved = {run.setting: run.bytes_moved for run in found.runs}
    assert [moved[name] - moved["none"] for name in ("usual", "all")] == [2 * 4 * 18, 2 * 4 * 34]
    assert repr(found).count("corrects only") == 1
    assert "usual: it corrects only '1.*'" in repr(found)
    assert not caplog.text


def test_a_setting_with_local_statistics_is_scored_by_the_sites_own_models():
    def normed():
        return nn.Sequential(nn.BatchNorm1d(1, momentum=1, affine=False), nn.Linear(1, 1))

    def site(client, inputs):
        model, targets = normed(), X / X.std()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

        def evaluate(weights):
            fedscaffold.torch.load(model.eval(), weights, local=["0.*"])
            return Evaluation(loss=(model(inputs) - targets).square().mean().item(), examples=40)

        with TemporaryDirectory() as folder:
            for round in client.rounds(evaluate=evaluate):
                with fedscaffold.torch.train(round, model.train(), optimizer, state_dir=folder):
                    optimizer.zero_grad()
                    (model(inputs) - targets).square().mean().backward()
                    optimizer.step()

    scanners = [X, 0.5 * X + 3, 2 * X - 5]
    found = simulate(normed, site, scanners, {"it": {"local": ["0.*"]}}, rounds=2, **USUAL)
    assert [run.results["last"]["sites/loss"] for run in found.runs] == pytest.approx(
        [0, 0], abs=1e-3
    )


@pytest.mark.slow
def test_the_refit_has_every_site_whatever_the_first_job_asked_for():
    labels = (X[:, 0] > 0).long()
    sites = [(X[part], labels[part]) for part in torch.arange(40).chunk(4)]

    def refit(client, data):
        def evaluate(weights):
            fedscaffold.torch.load(model := network(), weights)
            return Evaluation.from_scores(data[1], model(data[0]).detach(), logits=True)

        fedscaffold.torch.refit(client, network(), [data], evaluate=evaluate)

    settings = {"dropped": {}, "sampled": {"fraction": 0.8, "algorithm": "fedavg"}}
    more = USUAL | {"seeds": 1, "rounds": 1, "drop_rate": 0.1, "refit": refit}
    dropped, sampled = simulate(network, idle, sites, settings, **more).runs
    assert dropped.results["refitted"]["sites/accuracy"] == 1
    assert dropped.results["refitted"] == sampled.results["refitted"]
    assert dropped.refit_bytes_moved > 0
