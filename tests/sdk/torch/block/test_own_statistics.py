"""A site ends with its own normalisation statistics where they serve it better than the job's."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, optim

from fedscaffold import CorruptData, Evaluation
from fedscaffold._contract.own_statistics import OWN_LOSS, remedy, shared_are_much_worse
from fedscaffold.torch import load, train

SCANNERS = {"a": (1, 0), "b": (0.5, 0.6), "c": (2, -0.5)}


@pytest.mark.parametrize(
    ("loss", "own", "expected"),
    [(0.6, 0.1, True), (0.12, 0.1, False), (0.1, 0.6, False), (3e-4, 1e-4, False), (0, -1, True)],
)
def test_shared_statistics_are_much_worse_only_past_a_clear_gap(loss, own, expected):
    assert shared_are_much_worse(loss, {OWN_LOSS: own}) is expected
    assert not shared_are_much_worse(loss, {"dice": own})


def test_the_remedy_is_a_remark_that_names_the_sites():
    remark = remedy(["north", "south"])
    assert "'north', 'south'" in remark
    assert remark[0].islower()
    assert not remark.endswith(".")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down, self.up = (
            nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
            for inputs in (1, 4, 8)
        )
        self.head = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        fine = self.first(x)
        coarse = nn.functional.interpolate(self.down(nn.functional.max_pool2d(fine, 2)), 12)
        return self.head(self.up(torch.cat([fine, coarse], 1)))


def scans(count, gain, offset):
    """Noisy discs, and their masks."""
    grid = torch.stack(torch.meshgrid([torch.arange(12.0)] * 2, indexing="ij"))
    centres = 3 + 5 * torch.rand(count, 2, 1, 1)
    masks = ((grid - centres).norm(dim=1, keepdim=True) < 3.5).float()
    return gain * (0.4 * masks + 0.1 * torch.randn_like(masks)) + offset, masks


@torch.no_grad()
def scores(model, images, masks):
    logits = model.eval()(images)
    marked = (logits > 0).float()
    dice = 2 * (marked * masks).sum() / (marked.sum() + masks.sum())
    loss = nn.functional.binary_cross_entropy_with_logits(logits, masks)
    return Evaluation(loss=loss.item(), examples=len(masks), metrics={"dice": dice.item()})


@pytest.mark.slow
@pytest.mark.parametrize("evaluates", [True, False])
def test_sites_with_different_scanners_each_end_with_a_good_unet(federate, tmp_path, evaluates):
    start = UNet()
    sites = federate(start, manual=False, rounds=20, sites=list(SCANNERS)).join(*SCANNERS)
    training, held_out = ({n: scans(32, *s) for n, s in SCANNERS.items()} for _ in range(2))

    def site(name):
        model = copy.deepcopy(start)
        optimizer = optim.Adam(model.parameters(), lr=0.01)

        def evaluate(weights):
            load(model, weights)
            return scores(model, *held_out[name])

        for round in sites[name].rounds(evaluate=evaluate if evaluates else None):
            with train(round, model, optimizer, state_dir=tmp_path / name):
                for images, masks in zip(*(each.split(8) for each in training[name]), strict=True):
                    optimizer.zero_grad()
                    logits = model.train()(images)
                    nn.functional.binary_cross_entropy_with_logits(logits, masks).backward()
                    optimizer.step()
        load(model, sites[name].weights())
        return scores(model, *held_out[name])

    with ThreadPoolExecutor(3) as threads:
        ended = dict(zip(SCANNERS, threads.map(site, SCANNERS), strict=True))
    load(start, sites.job.weights())
    exported = {name: scores(start, *held_out[name]) for name in SCANNERS}
    assert min(each.metrics["dice"] for each in ended.values()) >= 0.9
    assert exported["b"].metrics["dice"] < 0.7
    if evaluates:
        shown = sites.job.evaluations()[-1].members
        for name, result in shown.items():
            assert result.loss == pytest.approx(exported[name].loss)
            assert result.metrics["dice"] == pytest.approx(exported[name].metrics["dice"])
        assert shown["b"].metrics["own_statistics/dice"] == ended["b"].metrics["dice"]
        assert shared_are_much_worse(shown["b"].loss, shown["b"].metrics)
    # The two remedies, for a process that did not train.
    torch.optim.swa_utils.update_bn([training["b"][0]], start)
    assert scores(start, *held_out["b"]).metrics["dice"] >= 0.9
    load(later := UNet(), sites.job.weights(), state_dir=tmp_path / "b")
    assert scores(later, *held_out["b"]) == ended["b"]


@pytest.mark.parametrize("layers", [1, 2])
def test_sites_with_different_classes_and_no_evaluation_end_as_good_as_the_job(federate, layers):
    hidden = (
        nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU())
        for inputs in (8, 16)[:layers]
    )
    model, centres = nn.Sequential(*hidden, nn.Linear(16, 3)), torch.randn(3, 8)
    sites, optimizer = federate(model), optim.SGD(model.parameters(), lr=0.3)

    def rows(count, commonest):
        labels = torch.where(torch.rand(count) < 0.8, commonest, torch.randint(3, (count,)))
        return centres[labels] + torch.randn(count, 8), labels

    def accuracy(weights, inputs, labels):
        load(model, weights)
        return (model.eval()(inputs).argmax(1) == labels).float().mean()

    sites.join(*"abc")
    for _ in range(6):
        sites.job.open_round(list("abc"))
        for commonest, name in enumerate("abc"):
            with train(sites.fetch(name), model, optimizer):
                for inputs, labels in (rows(64, commonest) for _ in range(6)):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model.train()(inputs), labels).backward()
                    optimizer.step()
        sites.job.close_round()
    for commonest, name in enumerate("abc"):
        held_out = rows(500, commonest)
        shared = accuracy(sites.job.weights(), *held_out)
        assert accuracy(sites[name].weights(), *held_out) >= shared > 0.7


ROWS = torch.arange(24.0, dtype=torch.float64).view(4, 2, 3).square().sin()


def norm(kind=nn.BatchNorm1d, **options):
    """Its statistics are those of its inputs, whatever the weights."""
    layer = kind(2, affine=True, track_running_stats=True, dtype=torch.float64, **options)
    return nn.Sequential(layer)


def one_round(round, model, rows, **options):
    """Three batches, in one step."""
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    with train(round, model, optimizer, **options):
        for _ in range(3):
            model(rows).square().mean().backward()
        optimizer.step()


def run_rounds(sites, models, count, **options):
    """Site "b" has rows that are 10 higher."""
    for _ in range(count):
        sites["a"], sites["b"], sites.job.open_round(["a", "b"])
        one_round(sites.fetch("a"), models[0], ROWS, **options)
        one_round(sites.fetch("b"), models[1], ROWS + 10)
        sites.job.close_round()


def measured_alone(model, rows, batches):
    for _ in range(batches):
        model(rows)
    return model.state_dict()


def assert_same_statistics(ours, expected):
    for name in "0.running_mean", "0.running_var":
        np.testing.assert_allclose(ours[name], expected[name], atol=1e-12)


@pytest.mark.parametrize(
    "layer", [{}, {"momentum": 0.3}, {"momentum": None}, {"kind": nn.InstanceNorm1d}]
)
def test_own_statistics_are_those_measured_alone_and_the_job_keeps_their_mean(federate, layer):
    sites = federate(norm(**layer))
    run_rounds(sites, [norm(**layer), norm(**layer)], 3)
    a, b = (measured_alone(norm(**layer), rows, 9) for rows in (ROWS, ROWS + 10))
    assert_same_statistics(sites["a"].weights(), a)
    assert_same_statistics(sites["b"].weights(), b)
    mean = {name: (a[name] + b[name]) / 2 for name in a}
    assert_same_statistics(sites.job.weights(), mean)
    assert_same_statistics(sites["a"].weights(3), mean)


@pytest.mark.parametrize(("layers", "winner"), [(1, "shared"), (2, "own")])
def test_with_no_scores_a_mild_shift_counts_only_if_the_first_layer_removes_it(
    federate, layers, winner
):
    def network():
        return nn.Sequential(*(norm()[0] for _ in range(layers)))

    sites = federate(network(), manual=False, rounds=1, min_clients=2).join("a", "b")
    one_round(sites.fetch("a"), network(), ROWS)
    one_round(sites.fetch("b"), network(), ROWS + 1)
    given = []
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sites.fetch, "b")
        assert list(sites["a"].rounds(evaluate=given.append)) == []
    both = {"own": measured_alone(network(), ROWS, 3), "shared": sites.job.weights()}
    for ended in given[-1], sites["a"].weights():
        assert_same_statistics(ended, both[winner])


def test_a_layer_that_is_frozen_ends_with_the_statistics_that_it_trained_with(federate):
    sites, models = federate(norm()), [norm(), norm()]
    run_rounds(sites, models, 2)
    before = sites.job.weights()
    run_rounds(sites, [model.eval() for model in models], 1)
    assert_same_statistics(sites["a"].weights(), before)


def test_own_statistics_outlast_a_restart_with_a_state_dir(federate, tmp_path):
    sites = federate(norm())
    for _ in range(3):
        run_rounds(sites.join("a"), [norm(), norm()], 1, state_dir=tmp_path)
    load(model := norm(), sites.job.weights(), state_dir=tmp_path)
    assert_same_statistics(model.state_dict(), measured_alone(norm(), ROWS, 9))
    (tmp_path / "statistics.npz").write_bytes(b"PK")
    with pytest.raises(CorruptData, match="delete it"):
        load(model, sites.job.weights(), state_dir=tmp_path)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("best_mean", "winner"), [(0, "own"), (5, "shared")])
def test_the_evaluation_chooses_and_always_reports_the_jobs_model(
    federate, tmp_path, restarts, best_mean, winner
):
    sites = federate(norm(), manual=False, rounds=1, min_clients=2).join("a", "b")
    model = norm()

    def loss_of(weights):
        return float(abs(weights["0.running_mean"][0] - best_mean))

    def evaluate(weights):
        load(model, weights, state_dir=tmp_path)
        return Evaluation(loss=loss_of(model.state_dict()), examples=4)

    one_round(next(sites["a"].rounds(evaluate=evaluate)), model, ROWS, state_dir=tmp_path)
    one_round(sites.fetch("b"), norm(), ROWS + 10)
    if restarts:
        model = norm()
        sites.join("a")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sites.fetch, "b")
        assert list(sites["a"].rounds(evaluate=evaluate)) == []
    both = {"own": measured_alone(norm(), ROWS, 3), "shared": sites.job.weights()}
    shown = sites.job.evaluations()[-1].members["a"]
    assert shown.loss == pytest.approx(loss_of(both["shared"]))
    assert shown.metrics == {OWN_LOSS: pytest.approx(loss_of(both["own"]))}
    load(later := norm(), sites.job.weights(), state_dir=tmp_path)
    for ended in model.state_dict(), sites["a"].weights(), later.state_dict():
        assert_same_statistics(ended, both[winner])
