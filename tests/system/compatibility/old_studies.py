"""Wrote `format-2/studies.tar.xz`, with the packages of commit 3e7d239 on the PYTHONPATH."""

import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import fedscaffold.torch
from fedscaffold import Client, Coordinator
from fedscaffold.sklearn import create_job, train
from fedscaffold_service import LocalService
from tests.system.compatibility.old_defaults import RECORDED

ROWS = np.arange(90)
X = pd.DataFrame(
    {
        "age": 30.0 + ROWS * 37 % 41,
        "ward": np.where(ROWS % 4, "day", "icu"),
        "room": np.where(ROWS, "shared", "single"),
    }
)
Y = (X.age + ROWS * 7 % 30 > 65).to_numpy(int)
CATEGORIES = {"ward": ["day", "icu"], "room": ["shared", "single"]}


def run_sites(address, job, rounds):
    """`rounds` has each site's number of rounds, or None for all."""

    def site(name):
        own = slice("abcd".index(name) % 3, None, 3)
        with Client(address, job=job, name=name) as client:
            client.rounds = lambda all=client.rounds, **given: islice(all(**given), rounds[name])
            return train(client, X[own], Y[own])

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(site, rounds))


def begin(address, coordinator):
    def create(name, estimator, column="ward", **options):
        columns = {"features": ["age", column], "categories": {column: CATEGORIES[column]}}
        return create_job(coordinator, name, estimator, **columns, **options)

    create("finished", PoissonRegressor())
    run_sites(address, "finished", dict.fromkeys("abc"))
    for name, column in ("open", "ward"), ("rare", "room"):
        create(name, LogisticRegression(), column)
        run_sites(address, name, {"a": 3, "b": 2, "c": 2})
    lost = create("lost a site", LogisticRegression(), quorum=2)
    run_sites(address, lost.name, dict.fromkeys("abc", 1))
    lost.evict("c")
    run_sites(address, lost.name, dict.fromkeys("ab"))
    create("waiting", LogisticRegression())
    fedscaffold.torch.create_refit_job(coordinator, "refit", torch.nn.Linear(1, 2), min_clients=3)


if __name__ == "__main__":
    assert not hasattr(fedscaffold, "Policy"), "only the code of format 2 can write this file"
    with tempfile.TemporaryDirectory() as directory:
        state = Path(directory)
        with LocalService(state) as service, Coordinator(service.address) as coordinator:
            begin(service.address, coordinator)
        with tarfile.open(RECORDED / "studies.tar.xz", "w:xz") as tar:
            for path in (state / "blobs", *state.glob("state.sqlite*")):
                tar.add(path, path.name)
