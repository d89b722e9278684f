"""What belongs to the site, and the settings that sites must agree on."""

import numpy as np
import pytest
import torch
from torch import nn, optim

from fedscaffold import InvalidRequest
from fedscaffold.torch import load


class FocalLoss(nn.Module):
    def __init__(self, weight, as_parameter=False):
        super().__init__()
        if as_parameter:
            self.gain = nn.Parameter(weight, requires_grad=False)
        else:
            self.register_buffer("gain", weight)

    def forward(self, logits, y):
        return nn.functional.binary_cross_entropy_with_logits(logits, y, pos_weight=self.gain)


class WeightedCrossEntropy(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("gain", weight)

    forward = FocalLoss.forward


class Classifier(nn.Module):
    def __init__(self, kind, weight):
        super().__init__()
        torch.manual_seed(0)
        self.layer, weight = nn.Linear(2, 1), weight and torch.tensor([weight])
        if kind.isidentifier():  # the name of a buffer of the model
            self.register_buffer(kind, weight)
            self.objective = lambda *xy: nn.BCEWithLogitsLoss(pos_weight=getattr(self, kind))(*xy)
        elif kind == "a loss named for its formula":
            self.objective = WeightedCrossEntropy(weight)
        elif kind == "PyTorch's loss":
            self.objective = nn.BCEWithLogitsLoss(pos_weight=weight)
        else:
            self.objective = FocalLoss(weight, as_parameter=kind == "a loss's frozen parameter")

    def fit(self, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            self.objective(self.layer(torch.eye(2)), torch.tensor([[1.0], [0.0]])).backward()
            optimizer.step()


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.5)


def assert_trains_as(sites, site, alone):
    load(site, sites.job.weights())
    with sites.torch_round(site, optimizer := sgd(site)):
        site.fit(optimizer)
    alone.fit(sgd(alone))
    load(site, sites["a"].weights())
    torch.testing.assert_close(site.state_dict(), alone.state_dict())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "coordinators", "own"),
    [
        ("PyTorch's loss", 1.0, 5.4),
        ("PyTorch's loss", None, 5.4),
        ("PyTorch's loss", 1.0, None),
        ("pos_weight", 1.0, 5.4),
        ("ce_weight", 1.0, 5.4),
        ("label_weights", 1.0, 5.4),
        ("loss_weights", 1.0, 5.4),
        ("a loss named for its formula", 1.0, 5.4),
        ("a loss's buffer", 1.0, 5.4),
        ("a loss's frozen parameter", 1.0, 5.4),
    ],
)
def test_a_site_keeps_its_class_weights_and_sends_none(federate, kind, coordinators, own):
    sites = federate(created := Classifier(kind, coordinators))
    assert_trains_as(sites, Classifier(kind, own), Classifier(kind, own))
    weights = {name: torch.tensor(array) for name, array in sites.job.weights().items()}
    created.load_state_dict(weights)  # the job's model is complete
    assert [t.item() for n, t in weights.items() if "layer" not in n] == [1.0] * bool(coordinators)


def test_class_weights_that_the_job_lists_as_buffers_are_the_jobs(federate):
    sites = federate(Classifier("PyTorch's loss", 2.0), buffers=["objective.*"])
    assert_trains_as(sites, Classifier("PyTorch's loss", 5.4), Classifier("PyTorch's loss", 2.0))


def test_class_weights_that_the_job_lists_as_local_are_saved(federate, tmp_path):
    site, restarted = Classifier("PyTorch's loss", 5.4), Classifier("PyTorch's loss", 2.0)
    sites = federate(restarted, local=["objective.*"])
    with sites.torch_round(site, sgd(site), state_dir=tmp_path):
        pass
    load(restarted, sites.job.weights(), state_dir=tmp_path)
    assert restarted.objective.pos_weight == 5.4


@pytest.mark.slow
def test_a_metrics_state_stays_on_the_site(federate):
    import torchmetrics

    def model():
        metrics = {"least": torchmetrics.MinMetric(), "all": torchmetrics.CatMetric()}
        for metric in metrics.values():
            metric.persistent(True)
        return nn.ModuleDict({"layer": nn.Linear(2, 1), **metrics})

    sites, site = federate(model()), model()
    for value in 3.0, 4.0:
        with sites.torch_round(site, sgd(site)):
            site.least.update(value)
            site.all.update(value)
    load(site, sites.job.weights())
    assert (site.least.compute(), site.all.compute().tolist()) == (3, [3, 4])
    assert np.isinf(sites.job.weights()["least.min_value"])


def network(activation=nn.ReLU, eps=1e-5, dilation=1, dropout=0.1):
    layers = nn.Conv1d(2, 2, 1, dilation=dilation), nn.GroupNorm(1, 2, eps), activation()
    return nn.Sequential(*layers, nn.Dropout(dropout))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"activation": nn.GELU}, "'2.activation' is 'GELU', not 'ReLU'"),
        ({"eps": 1e-3}, "'1.eps' is '0.001', not '1e-05'"),
        ({"dilation": 2}, "'0.dilation' is '2', not '1'"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_site_whose_model_has_another_setting_is_refused(federate, wrap, change, reason):
    site = wrap(network(**change))
    with (
        pytest.raises(InvalidRequest, match=reason),
        federate(network()).torch_round(site, sgd(site)),
    ):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("jobs", "own", "reason"),
    [
        (nn.MaxPool1d(2), nn.AvgPool1d(2), "'1.pooling' is 'AvgPool1d', not 'MaxPool1d'"),
        (nn.MaxPool1d(2, 2), nn.MaxPool1d(3, 2), "'1.kernel_size' is '3', not '2'"),
        (nn.ZeroPad1d(1), nn.ReflectionPad1d(1), "'1.padder' is 'ReflectionPad1d'"),
        (nn.Upsample(4), nn.Upsample(4, mode="linear"), "'1.mode' is 'linear"),
    ],
)
def test_a_site_that_pools_pads_or_upsamples_in_another_way_is_refused(federate, jobs, own, reason):
    created, site = (nn.Sequential(nn.Conv1d(2, 2, 1), layer) for layer in (jobs, own))
    with (
        pytest.raises(InvalidRequest, match=reason),
        federate(created).torch_round(site, sgd(site)),
    ):
        pytest.fail("the block ran")


def test_dropout_and_a_local_layers_settings_are_each_sites_own_choice(federate):
    site, created = network(dropout=0.5, dilation=2, activation=nn.GELU), network()
    site.eps, created.eps, site.peft_config = 1e-6, 1e-8, object()  # for their optimizers, say
    with federate(created, local=["0.*", "2.activation"]).torch_round(site, sgd(site)) as run:
        pass
    assert run.receipt.status == "accepted"


def test_a_model_that_is_frozen_for_inference_gets_every_parameter():
    model = Classifier("a loss's frozen parameter", 1.0).requires_grad_(False)
    load(model, {name: np.full(t.shape, 3.0) for name, t in model.state_dict().items()})
    assert model.objective.gain == 3
