"""Each released format's state directory opens, and its jobs go on."""

import json
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from fedscaffold import Client, Coordinator, errors
from fedscaffold_service import LocalService
from fedscaffold_service.store.schema import FORMAT_VERSION
from tests.system.compatibility import stored_jobs
from tests.system.compatibility.stored_jobs import (
    MEMBERS,
    PENDING,
    RATE,
    SHAPES,
    direction,
    initial,
)

ARCHIVES = sorted(Path(__file__).parent.glob("state-v*.tar.xz"))
MEAN_NUMBER = np.average(range(len(MEMBERS)), weights=[m["examples"] for m in MEMBERS.values()])


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def opened(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    with LocalService(tmp_path) as service, Coordinator(service.address) as coordinator:
        yield coordinator, service.address, tmp_path / "token"


def assert_near(actual, expected, name):
    """One int8 level in one member's update is the most that rounding can cost a wide tensor."""
    tolerance = 0.15 if np.dtype(SHAPES[name][1]).itemsize == 2 else 0.06
    np.testing.assert_allclose(actual.astype(float), expected, atol=tolerance, err_msg=name)


def test_this_format_has_a_recording():
    assert f"state-v{FORMAT_VERSION}.tar.xz" in [path.name for path in ARCHIVES], (
        "run scripts/record-release"
    )


def test_an_open_round_closes_with_every_stored_update(opened):
    coordinator, address, token = opened
    job = coordinator.job("open")
    status = job.status()
    assert (status.round, status.submitted, status.waiting_for) == (2, 6, (PENDING,))
    assert (status.best_model, status.options.config) == (1, {"epochs": 2})
    assert status.members["evicted"].state == "evicted"
    assert status.members["variate"].privacy.epsilon == 2
    with pytest.raises(errors.PermissionDenied, match=PENDING):
        Client(address, job="open", name="another", token=token)

    with Client(address, job="open", name=PENDING, token=token) as client:
        assert stored_jobs.train(client).status == "accepted"
        assert client.fetch_round(60) is None

    assert [summary.counted for summary in job.history()] == [sorted(MEMBERS)] * 2
    assert job.history()[1].metrics == {"loss": 0.5}
    weights, c = job.weights(), job.variates()
    variates = [job.variates(member) for member in MEMBERS]
    for name, (_, dtype) in SHAPES.items():
        assert weights[name].dtype == dtype
        moved = RATE * (2 * MEAN_NUMBER + 1 + 2) * direction(name)
        assert_near(weights[name], initial(name).astype(float) - moved, name)
        assert_near(c[name], (MEAN_NUMBER + 2) * direction(name), name)
        for number, c_i in enumerate(variates):
            assert_near(c_i[name], (number + 2) * direction(name), name)
    np.testing.assert_array_equal(weights["mean"], MEAN_NUMBER + 2)
    np.testing.assert_array_equal(weights["base"], stored_jobs.FROZEN)
    np.testing.assert_array_equal(weights["alias"], weights["wide"])
    np.testing.assert_array_equal(job.weights(0)["second"], initial("second"))
    assert (weights["count"], list(weights["seen"])) == (2**53 + 2, [True, False])


def test_a_finished_job_keeps_its_results_and_takes_more_rounds(opened):
    coordinator, address, _ = opened
    job = coordinator.job("finished")
    assert [(each.model, each.loss) for each in job.evaluations()] == [(0, 0), (1, 7)]
    job.configure(rounds=2)
    with Client(address, job="finished", name="a") as client:
        for round in client.rounds():
            round.submit({"w": round.weights["w"] + 1})
    np.testing.assert_array_equal(job.weights()["w"], 8)


@pytest.mark.parametrize("archive", ARCHIVES[:2], ids=lambda path: path.name)
def test_an_older_history_keeps_every_result_of_every_site(archive, tmp_path):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "state.sqlite")) as database:
        query = "SELECT history.record FROM history JOIN jobs ON job = instance WHERE name = 'open'"
        stored = [json.loads(text) for (text,) in database.execute(f"{query} ORDER BY key")]
    with LocalService(tmp_path) as service, Coordinator(service.address) as coordinator:
        history = coordinator.job("open").history(discarded=True)
    for attempt, summary in zip(stored, history, strict=True):
        for each in attempt["participants"]:
            each.pop("enrolment", None)
            each |= each.pop("report", {})
            assert each.items() <= asdict(summary.participants[each["name"]]).items()
    assert history[-1].participants["variate"].privacy.epsilon == 2
