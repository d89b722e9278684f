"""The CPU time and traffic of large studies and a refit, beside scikit-learn on the pooled rows.

Run `OMP_NUM_THREADS=1 python -m benchmarks.studies [CASE...]`. Three sites and the service share
this process, so its CPU time includes them all.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import fedscaffold.sklearn
import fedscaffold.torch
from fedscaffold import Client, Coordinator, Job
from fedscaffold._contract.manifest import Array
from fedscaffold_service import LocalService

ROWS, SITES = 20_000, ("a", "b", "c")
CASES = {"classes": (200, 10), "binary": (1500, 2), "wide": (300, 10), "refit": (2048, 10)}


def table(features: int, classes: int) -> tuple[Array, Array]:
    """Each column is correlated by 0.7 with the one before, and the sites' means differ."""
    random = np.random.default_rng(0)
    X = random.normal(size=(features, ROWS))
    for number in range(1, features):
        X[number] = 0.7 * X[number - 1] + 0.51**0.5 * X[number]
    X = X.T + random.normal(0, 0.3, (len(SITES), features))[np.arange(ROWS) % len(SITES)]
    logits = X @ random.normal(0, features**-0.5, (features, classes))
    return X, (logits + random.gumbel(size=logits.shape)).argmax(1)


def federate(address: str, name: str, X: Array, y: Array) -> tuple[Job, Array]:
    """The job and its coefficients."""
    coordinator, classes = Coordinator(address), y.max() + 1
    if name == "refit":
        layer = torch.nn.Linear(X.shape[1], classes)
        job = fedscaffold.torch.create_refit_job(coordinator, name, layer, sites=SITES)
    else:
        columns = {"features": [*map(str, range(X.shape[1]))], "classes": range(classes)}
        job = fedscaffold.sklearn.create_job(
            coordinator, name, LogisticRegression(), sites=SITES, **columns
        )

    def site(number: int) -> Array:
        own = X[number :: len(SITES)], y[number :: len(SITES)]
        with Client(address, job=name, name=SITES[number]) as client:
            if name != "refit":
                return np.asarray(fedscaffold.sklearn.train(client, *own)[-1].coef_)
            layer = torch.nn.Linear(X.shape[1], classes)
            batches = zip(*(torch.from_numpy(each).split(512) for each in own), strict=True)
            fedscaffold.torch.refit(client, layer, batches)
            return layer.weight.detach().numpy()

    with ThreadPoolExecutor(len(SITES)) as pool:
        return job, next(iter([*pool.map(site, range(len(SITES)))]))


def bytes_moved(job: Job) -> int:
    """The rounds, the sums both ways, and the model that each site reads first and last."""
    once = sum(each.nbytes for each in (*job.totals().sums.values(), *job.weights().values()))
    return sum(each.bytes_down + each.bytes_up for each in job.history()) + 2 * len(SITES) * once


def main() -> None:
    for name in sys.argv[1:] or CASES:
        X, y = table(*CASES[name])
        X = X.astype(np.float32) if name == "refit" else X
        with LocalService() as service:
            start = time.process_time()
            job, found = federate(service.address, name, X, y)
            seconds = time.process_time() - start
            moved, rounds = bytes_moved(job), job.status().model
        print(f"{name}: {seconds:.1f} s, {rounds} rounds, {moved / 1e6:.0f} MB", flush=True)
        # Its default, and one that is as exact as a study.
        for tolerance in [1e-4] if name == "refit" else [1e-4, 1e-8]:
            start = time.process_time()
            rows = X.astype(float) if name == "refit" else StandardScaler().fit_transform(X)
            pooled = LogisticRegression(tol=tolerance, max_iter=10_000).fit(rows, y)
            own, gap = time.process_time() - start, np.abs(pooled.coef_ - found).max()
            print(f"  tol={tolerance:g}: {own:.1f} s, {gap:.0e} away; {seconds / own:.1f} times")


if __name__ == "__main__":
    main()
