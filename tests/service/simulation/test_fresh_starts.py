"""No run inherits anything from an earlier one, whatever the user's functions change."""

import subprocess
import sys
from collections import Counter, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.utils import Bunch
from torch import nn
from torch.utils.data import TensorDataset

import fedscaffold.torch
from fedscaffold import InvalidRequest
from fedscaffold_service.simulation import simulate
from fedscaffold_service.simulation._fresh_start import own_copy

pytestmark = pytest.mark.slow

Pair = namedtuple("Pair", "x y")
Record = make_dataclass("Record", ["x"], frozen=True)


def add_one(client, data):
    for round in client.rounds():
        round.submit({name: w + 1 for name, w in round.weights.items()}, lr_sum=1)


def two_rounds(model, site, sites, evaluate):
    settings = {"a": {"algorithm": "fedavg"}, "b": {"algorithm": "fedavg"}}
    more = {"evaluate": evaluate, "rounds": 2, "seeds": 2, "progress": False}
    return simulate(model, site, sites, settings, **more).runs


@pytest.mark.parametrize("given", ["module", "function", "shared body", "class", "arrays"])
def test_weights_loaded_into_the_users_model_do_not_reach_the_next_run(given):
    body = nn.Linear(1, 1)
    nn.init.zeros_(body.bias)

    class Network(nn.Sequential):
        def __init__(self):
            super().__init__(body, nn.Linear(1, 1))

    module = Network()
    model = {
        "module": module,
        "function": lambda: module,
        "shared body": lambda: Network(),
        "class": Network,
        "arrays": {name: tensor.numpy() for name, tensor in module.state_dict().items()},
    }[given]

    def evaluate(weights):
        fedscaffold.torch.load(module, weights)
        return {"bias": body.bias.item()}

    runs = two_rounds(model, add_one, [np.ones(1)] * 2, evaluate)
    assert [[each["bias"] for each in run.curve.values()] for run in runs] == [[0, 1, 2]] * 8


def test_a_model_that_was_made_for_inference_is_restored_too():
    with torch.inference_mode():
        nn.init.zeros_((model := nn.Linear(1, 1)).bias)
    runs = two_rounds(model, add_one, [np.ones(1)], lambda weights: {"bias": weights["bias"][0]})
    assert [run.results["last"]["bias"] for run in runs] == [2] * 8


def test_a_lazy_model_gets_the_advice_that_a_real_job_gives():
    with pytest.raises(InvalidRequest, match="run a lazy module once"):
        two_rounds(nn.LazyLinear(1), add_one, [np.ones(1)], lambda weights: {"w": 0})


def halve(values):
    values /= 2
    return np.asarray(values).mean()


@pytest.mark.parametrize(
    ("share", "values_of"),
    [
        (np.ones(2), lambda share: share),
        ((np.zeros(2), torch.ones(2)), lambda share: share[1]),
        ([np.ones(2), np.ones(2)], lambda share: share[0]),
        (pd.DataFrame({"x": [1.0, 1.0]}), lambda share: share),
        (TensorDataset(torch.ones(2)), lambda share: share.tensors[0]),
        (Pair(np.ones(2), np.ones(2)), lambda share: share.x),
        (Record(np.ones(2)), lambda share: share.x),
        (Bunch(x=np.ones(2)), lambda share: share.x),
        (sparse.csr_matrix(np.ones((1, 2))), lambda share: share.data),
        ({"x": np.ones(2)}, lambda share: share["x"]),
    ],
)
def test_data_that_a_site_scales_in_place_is_scaled_once(share, values_of):
    seen = []

    def site(client, data):
        seen.append(halve(values_of(data)))
        add_one(client, data)

    more = {"evaluate": lambda weights: {"w": 0}, "rounds": 1, "progress": False, "baselines": ()}
    simulate({"w": np.zeros(1)}, site, [share], {"a": {}, "b": {}}, seeds=2, **more)
    assert seen == [0.5] * 4


def test_a_counter_among_a_sites_data_keeps_its_counts():
    assert own_copy({"labels": Counter("aab")}) == {"labels": {"a": 2, "b": 1}}


def test_a_site_draws_the_normals_that_it_would_in_a_process_of_its_own():
    drawn = []

    def site(client, data):
        np.random.seed(1)
        drawn.append(own := [])
        for round in client.rounds():
            own.append(np.random.randn())  # the second is the spare of a pair
            round.submit(round.weights, lr_sum=1)

    np.random.seed(2)
    callers = [np.random.randn()]
    two_rounds({"w": np.zeros(1)}, site, [np.ones(1)] * 2, lambda weights: {"w": 0})
    assert drawn == [list(np.random.RandomState(1).randn(2))] * 14
    assert [*callers, np.random.randn()] == list(np.random.RandomState(2).randn(2))


LATE_IMPORT = """
import numpy as np
from fedscaffold_service.simulation import simulate

def site(client, data):
    import torch
    for round in client.rounds():
        round.submit({"w": np.full(1, torch.rand(1).item())}, lr_sum=1)

usual = {"evaluate": lambda weights: {"w": weights["w"][0]}, "rounds": 1, "baselines": ()}
a, b = simulate({"w": np.zeros(1)}, site, [0], {"a": {}, "b": {}}, seeds=1, **usual).runs
assert a.results == b.results
"""


def test_a_pytorch_that_a_site_imports_is_seeded_too():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)
