import json
import subprocess
from threading import Thread

import ml_dtypes
import numpy as np
import pytest

from fedscaffold import Client
from tests.support.repository import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SITE = ROOT / "examples/node/site.js"
STEPS, RATE = 10, 0.05


def shard(number):
    """The sites differ in scale and in their own best fit, so FedAvg misses the pooled one."""
    random = np.random.default_rng(number)
    features = random.normal(size=(40, 4)) * (1 + number / 2)
    return features, features @ random.normal(size=4)


@pytest.fixture
def node(tmp_path):
    started = []

    def start(invitation, features, targets):
        files = tmp_path / "invitation.json", tmp_path / "data.json"
        files[0].write_text(json.dumps(invitation))
        files[1].write_text(json.dumps({"features": features.tolist(), "targets": list(targets)}))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(["node", SITE, *files], **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def python_site(features, targets, **access):
    with Client(**access, examples=len(targets), retry_timeout=60) as client:
        for round in client.rounds():
            w = round.weights["w"]
            for _ in range(STEPS):
                w -= RATE * (features.T @ (features @ w - targets) / 40 + round.correction["w"])
            round.submit(round.weights, lr_sum=STEPS * RATE)


@pytest.mark.parametrize("protected", [["--mutual-tls"]], indirect=True)
def test_it_trains_beside_python_sites_over_mutual_tls_and_through_a_crash(node, protected):
    shards = [shard(number) for number in range(3)]
    job = protected.coordinator.create_job(
        "fit",
        {"w": np.zeros(4)},
        rounds=80,
        config={"steps": STEPS, "learning_rate": RATE},
        secure_aggregation=False,
    )
    protected.command("member", "invite", "fit", "node", "--address", protected.address)
    tokens = {name: job.issue_token(name) for name in "ab"}
    site = node(json.loads((protected.directory / "fit-node.json").read_text()), *shards[0])
    access = {"address": protected.address, "job": "fit", "tls": protected.tls}
    for name, data in zip("ab", shards[1:], strict=True):
        own = access | {"name": name, "token": tokens[name]}
        Thread(target=python_site, args=data, kwargs=own, daemon=True).start()
    assert site.stdout.readline() == "round 1: RECEIPT_STATUS_ACCEPTED\n", site.stderr.read()
    protected.service.restart()
    job.wait(timeout=120)
    errors = site.communicate(timeout=60)[1]
    assert (site.returncode, "retrying" in errors) == (0, True), errors

    features, targets = map(np.concatenate, zip(*shards, strict=True))
    optimum = np.linalg.lstsq(features, targets)[0]
    np.testing.assert_allclose(job.weights()["w"], optimum, rtol=0, atol=1e-9)
    assert all(summary.counted == ["a", "b", "node"] for summary in job.history())
    own_loss = np.mean((shards[0][0] @ optimum - shards[0][1]) ** 2) / 2
    assert job.evaluations()[-1].members["node"].loss == pytest.approx(own_loss)


@pytest.mark.parametrize("algorithm", ["scaffold", "fedavg"])
def test_it_finds_its_tensor_among_others_that_span_chunks(
    node, service, coordinator, job_name, algorithm
):
    others = {
        "odd": np.array([True, False, True]),
        "large": np.arange(400_000, dtype=np.float32),
        "short": np.ones(3, ml_dtypes.bfloat16),
        "fixed": np.arange(5.0),
        "none": np.zeros((0, 2)),
    }
    job = coordinator.create_job(
        job_name,
        others | {"w": np.zeros(1, np.float32)},
        frozen=["fixed"],
        algorithm=algorithm,
        rounds=2,
        min_clients=1,
        config={"steps": 1, "learning_rate": 0.5},
    )
    site = node({"address": service.address, "job": job_name, "name": "n"}, np.ones((1, 1)), [8.0])
    assert (site.communicate(timeout=60)[1], site.returncode) == ("", 0)
    weights = job.weights()
    assert weights.pop("w") == 6
    assert {n: a.tobytes() for n, a in weights.items()} == {
        n: a.tobytes() for n, a in others.items()
    }


def test_it_stays_present_while_it_trains(node, service, coordinator, job_name):
    job = coordinator.create_job(
        job_name, {"w": np.zeros(4)}, min_clients=1, presence_timeout=2, config={"steps": 1e15}
    )
    node({"address": service.address, "job": job_name, "name": "node"}, *shard(0))
    eventually(lambda: job.status().invited)
    for name in ("silent", "silent later"):
        Client(service.address, job=job_name, name=name).close()
        eventually(lambda name=name: not job.status().members[name].present)
    assert job.status().members["node"].present


def test_it_stops_when_a_newer_process_takes_its_name(node, service, coordinator, job_name):
    job = coordinator.create_job(job_name, {"w": np.zeros(4)})
    invitation = {"address": service.address, "job": job_name, "name": "node"}
    older = node(invitation, *shard(0))
    eventually(lambda: job.status().enrolled)
    newer = node(invitation, *shard(0))
    assert "FAILED_PRECONDITION" in older.communicate(timeout=60)[1]
    assert (older.returncode, newer.poll()) == (1, None)


def test_it_reports_a_failure_and_stops_at_an_error(node, service, coordinator, job_name):
    job = coordinator.create_job(
        job_name, {"w": np.zeros(3)}, min_clients=1, accept_failures=False, max_attempts=1
    )
    site = node({"address": service.address, "job": job_name, "name": "node"}, *shard(0))
    assert "needs 3 values" in site.communicate(timeout=60)[1]
    assert site.returncode == 1
    assert "member 'node' failed (Error)" in job.status().detail

    site = node({"address": service.address, "job": "absent", "name": "node"}, *shard(0))
    assert "NOT_FOUND" in site.communicate(timeout=60)[1]
