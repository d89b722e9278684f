"""Softmax regression on digits sorted by label, against the pooled optimum from scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import optim

from fedscaffold.torch import train

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "SGD": lambda parameters, scale: optim.SGD(parameters, lr=0.1 * scale),
    "momentum": lambda parameters, scale: optim.SGD(parameters, lr=0.01 * scale, momentum=0.9),
    "Adam": lambda parameters, scale: optim.Adam(parameters, lr=0.001 * scale),
}


def distance_to_optimum(federate, kind, *, shares, l2, steps, rounds, scale=1, **options):
    x, y = load_digits(return_X_y=True)
    rows = np.argsort(y, kind="stable")[:1790]
    x, y = x[rows] / 16, y[rows]
    pooled = LogisticRegression(C=1 / (l2 * len(x)), fit_intercept=False, solver="newton-cg")
    optimum = pooled.set_params(tol=1e-12).fit(x, y).coef_
    model = torch.nn.Linear(64, 10, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    sites = federate(model, **options)
    members = [
        (sites[f"site-{i}"], OPTIMIZERS[kind](model.parameters(), scale), *share)
        for i, share in enumerate(
            zip(np.split(x, shares), np.split(np.eye(10)[y], shares), strict=True)
        )
    ]
    w = model.weight.detach().numpy()
    for _ in range(rounds):
        sites.job.open_round()
        for client, optimizer, inputs, targets in members:
            with train(client.fetch_round(), model, optimizer):
                for _ in range(steps):
                    scores = np.exp(inputs @ w.T)
                    errors = scores / scores.sum(1, keepdims=True) - targets
                    model.weight.grad = torch.from_numpy(errors.T @ inputs / len(inputs) + l2 * w)
                    optimizer.step()
        sites.job.close_round()
    return np.linalg.norm(sites.job.weights()["weight"] - optimum) / np.linalg.norm(optimum)


SMALL = {"shares": 2, "l2": 0.1, "steps": 20, "rounds": 50, "scale": 2}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_two_skewed_sites_reach_the_pooled_optimum(federate, kind):
    assert distance_to_optimum(federate, kind, **SMALL) < 1e-3


def test_fedavg_does_not(federate):
    assert distance_to_optimum(federate, "momentum", **SMALL, algorithm="fedavg") > 0.05


@pytest.mark.timeout(900)
def test_ten_sites_with_one_label_each_reach_the_pooled_optimum(federate):
    distance = distance_to_optimum(
        federate, "momentum", shares=10, l2=0.01, steps=20, rounds=120, server_momentum=0.7
    )
    print(f"{distance:.2e}")
    assert distance < 5e-5


@pytest.mark.parametrize("given_to", ["the client", "report"])
def test_unequal_sites_that_give_their_examples_reach_the_pooled_optimum(federate, given_to):
    rows = {"a": torch.randn(90, 3), "b": torch.randn(10, 3) + 1}
    targets = {"a": rows["a"].sum(1, keepdim=True), "b": -rows["b"][:, :1]}
    model = torch.nn.Linear(3, 1, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    sites = federate(model, manual=False, sites=list(rows), rounds=30)
    for name, x in rows.items():
        sites.join(name, examples=len(x) if given_to == "the client" else None)
    for name, x in list(rows.items()) * 30:
        with train(sites.fetch(name), model, optimizer) as run:
            for _ in range(3):
                optimizer.zero_grad()
                (model(x) - targets[name]).square().mean().backward()
                optimizer.step()
            run.report(examples=len(x) if given_to == "report" else None)
    sites.job.wait(timeout=30)
    optimum = np.linalg.lstsq(*(np.vstack(list(each.values())) for each in (rows, targets)))[0]
    np.testing.assert_allclose(sites.job.weights()["weight"], optimum.T, atol=1e-3)
