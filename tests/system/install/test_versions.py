"""A small job at both ends of the versions that pyproject.toml allows."""

import re
import shutil
import subprocess
import tomllib
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.repository import ROOT
from tests.system.install.installation import Installation

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
NEWEST_PYTHON = "3.15"
# Each older PyTorch is a download of gigabytes, so the extras that need it are not among these.
EXTRAS = ["demo", "dashboard", "tensorboard", "mlflow", "sklearn", "cluster"]

# The sites step halfway to their own target, so each round halves the distance to 2.
SITES = """
from concurrent.futures import ThreadPoolExecutor
from fedscaffold import Client

def train(name, target):
    with Client.from_file(f"small-{name}.json") as client:
        for round in client.rounds():
            w = round.weights["w"]
            step = w - target + round.correction["w"]
            round.submit({"w": w - step / 2}, lr_sum=0.5, metrics={"loss": 1})

with ThreadPoolExecutor() as threads:
    list(threads.map(train, "abc", [1, 2, 3]))
"""

TABLE = """
import numpy as np, pandas as pd
from sklearn.linear_model import LinearRegression
import fedscaffold.sklearn
from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService

rows = pd.DataFrame({"dose": [0.0, 1, 2, 4] * 3, "ward": ["day", "icu"] * 6})
y = 3 * rows.dose + 5 * (rows.ward == "icu")
columns = {"features": ["dose", "ward"], "categories": {"ward": ["day", "icu"]}}
alone = {"min_clients": 1, "min_sum_sites": 1}
with LocalService() as service, Coordinator(service.address) as coordinator:
    fedscaffold.sklearn.create_job(coordinator, "t", LinearRegression(), **alone, **columns)
    with Client(service.address, job="t", name="a") as client:
        pipeline = fedscaffold.sklearn.train(client, rows, y)
np.testing.assert_allclose(pipeline.predict(rows), y, atol=1e-4)
table = fedscaffold.sklearn.coefficients(pipeline)
np.testing.assert_allclose(table.coefficient["dose"], 3, atol=1e-4)
"""


def lower_bounds():
    extras = (each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra])
    for requirement in (*PROJECT["dependencies"], *extras):
        bound = re.match(r"(\S+)>=([\d.]+)", requirement)
        assert bound, f"{requirement} has no lower bound"
        yield f"{bound[1]}=={bound[2]}"


@contextmanager
def after_a_small_job(installation):
    """With TLS, tokens and masks, from a file to a file, so that every dependency has its turn."""

    def fedscaffold(words, status=0):
        return installation.run("fedscaffold", *words.split(), status=status)

    installation.variables |= {
        "FEDSCAFFOLD_CREDENTIALS": "credentials",
        "FEDSCAFFOLD_METRICS_LISTEN": "127.0.0.1:0",
    }
    np.savez(installation.directory / "first.npz", w=np.zeros(2))
    fedscaffold("init")
    with installation.serving():
        assert "Missing argument 'JOB'" in fedscaffold("job status", status=2)
        assert "The initial model" in fedscaffold("job create --help")
        fedscaffold("job create small first.npz --rounds 3")
        for name in "abc":
            fedscaffold(f"member invite small {name}")
        installation.run("python", "-c", SITES)
        fedscaffold("job export small last.safetensors")
        assert "found no fault" in fedscaffold("check --state-dir state")
        yield fedscaffold
    last = load_file(installation.directory / "last.safetensors")["w"]
    np.testing.assert_allclose(last, [1.75, 1.75], rtol=1e-14)


def test_the_lower_bounds_hold(wheel, tmp_path):
    oldest = Installation(tmp_path)
    oldest.pip("install", "--no-compile", "--only-binary=:all:", wheel, *lower_bounds())
    with after_a_small_job(oldest) as fedscaffold:
        fedscaffold("job report small report.html")
        assert "small" in (tmp_path / "report.html").read_text("utf-8")
        fedscaffold("job watch small --tensorboard logs")
        assert b"round/counted" in next(tmp_path.glob("logs/*/events.*")).read_bytes()
        fedscaffold(f"job watch small --mlflow {(tmp_path / 'runs').as_uri()}")
        counted = next(tmp_path.glob("runs/*/*/metrics/round/counted")).read_text()
        assert [float(line.split()[1]) for line in counted.splitlines()] == [3, 3, 3]
        rows = re.findall(r"^(\w+) +\S+% +\S+ +(\S+)", fedscaffold("demo --rounds 8"), re.M)
        distances = dict(rows)
        assert float(distances["SCAFFOLD"]) < float(distances["FedAvg"])
    oldest.run("python", "-c", TABLE)
    modules = ("report.dashboard.web", "store.cluster.store", "workers.reducer")
    oldest.run("python", "-c", "; ".join(f"import fedscaffold_service.{m}" for m in modules))


def test_the_newest_python_runs_a_job_with_the_newest_packages(wheel, tmp_path):
    if not (python := shutil.which(f"python{NEWEST_PYTHON}")):
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        subprocess.check_call([*create, "--prefix", tmp_path / "python", f"python={NEWEST_PYTHON}"])
        python = tmp_path / "python/bin/python"
    newest = Installation(tmp_path, python)
    newest.pip("install", "--no-compile", "--only-binary=:all:", wheel)
    with after_a_small_job(newest):
        assert newest.run("python", "--version").startswith(f"Python {NEWEST_PYTHON}.")
