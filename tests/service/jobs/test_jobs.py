"""Creating, reopening, configuring and deleting jobs."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedscaffold import Client, InvalidOption, InvalidRequest, JobExists, JobNotFound
from tests.support.federation import filled, returning
from tests.support.waiting import eventually


def test_jobs_do_not_share_members_or_state(federate, coordinator):
    first, second = federate(), federate()
    first.run_round({"a": returning(1)})
    second.run_round({"a": returning(5)})
    first.job.evict("a")
    assert [sites.job.variates()["w"][0] for sites in (first, second)] == [0, -5]
    assert {first.job.name, second.job.name} <= {job.name for job in coordinator.jobs()}


def test_exist_ok_reopens_a_job_as_it_stands(federate, coordinator):
    sites = federate()
    sites.run_round({"a": returning(4)})
    with pytest.raises(JobExists, match="exists already"):
        coordinator.create_job(sites.job.name, filled(0), manual=True)
    job = coordinator.create_job(sites.job.name, filled(9), manual=True, exist_ok=True)
    assert_array_equal(job.weights()["w"], 4)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (filled(0, shape=4), {}, r"'w' has shape \(4,\), not \(3,\)"),
        (filled(0, np.float32), {}, "'w' has dtype float32"),
        (filled(0), {"buffers": ["w"]}, "'w' is buffer, not trainable"),
        (filled(0), {"algorithm": "fedavg"}, "algorithm is 'fedavg', not 'scaffold'"),
    ],
)
def test_exist_ok_refuses_another_job(coordinator, job_name, weights, options, message):
    coordinator.create_job(job_name, filled(0))
    with pytest.raises(JobExists, match=message):
        coordinator.create_job(job_name, weights, exist_ok=True, **options)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({}, {}, "no tensor to train"),
        ([np.ones(1)], {}, "must map names to arrays"),
        (filled(np.nan), {}, "'w' holds NaN"),
        ({"w": np.array(["a"])}, {}, "'w' has dtype <U1"),
        (filled(0, complex), {}, "'w' has dtype complex128"),
        (filled(0), {"frozen": ["v"]}, "frozen names 'v'"),
        (filled(0), {"buffers": "w"}, "must be a list"),
        (filled(0), {"tied": {"v": "u"}}, "tied points to 'u'"),
        (filled(0), {"initial_variates": filled(np.inf)}, "variate of tensor 'w'"),
        (filled(0), {"initial_variates": filled(0), "algorithm": "fedavg"}, "keeps none"),
        (filled(0), {"round": 3}, "did you mean rounds"),
        (filled(0), {"rounds": -1}, "rounds must be"),
        (filled(0), {"fraction": 1.5}, "fraction must be"),
        (filled(0), {"server_learning_rate": float("nan")}, "server_learning_rate must be"),
        (filled(0), {"keep_best": "auc"}, "keep_best must be"),
        (filled(0), {"manual": "no"}, "manual must be True or False"),
        (filled(0), {"config": {"f": len}}, "JSON values only"),
    ],
)
def test_a_bad_job_is_refused_and_not_made(coordinator, job_name, weights, options, message):
    with pytest.raises(InvalidRequest, match=message):
        coordinator.create_job(job_name, weights, **options)
    with pytest.raises(JobNotFound):
        coordinator.job(job_name)


def test_configure_changes_what_it_names_or_nothing(federate):
    job = federate(rounds=5, quorum=3, seed=2**64 - 1).job
    with pytest.raises(InvalidOption, match="weighting is fixed"):
        job.configure(rounds=9, weighting="examples")
    job.configure(quorum=None, keep_best=("auc", "max"))
    options = job.status().options
    assert (options.rounds, options.quorum, options.keep_best) == (5, None, ("auc", "max"))
    assert options.seed == 2**64 - 1


@pytest.mark.parametrize("name", ["../up", "Zürich 1", "a/b:c", "病院", "'; drop table jobs; --"])
def test_any_printable_name_is_only_a_name(service, coordinator, name):
    job = coordinator.create_job(name, {name: np.ones(1)})
    with Client(service.address, job=name, name=name):
        assert (list(job.status().members), list(job.weights())) == ([name], [name])
    job.delete()


def test_a_name_is_the_same_however_its_accents_were_typed(federate):
    assert list(federate().join("Z\u00fcrich", "Zu\u0308rich").job.status().members) == ["Zürich"]


def test_deleting_a_job_ends_its_calls_and_frees_its_name(federate, coordinator):
    sites, errors = federate(manual=False), []

    def wait():
        with pytest.raises(JobNotFound) as caught:
            sites["a"].fetch_round()
        errors.append(caught.value)

    threading.Thread(target=wait, daemon=True).start()
    eventually(lambda: sites.job.status().present)
    sites.job.delete()
    eventually(lambda: errors)
    again = coordinator.create_job(sites.job.name, filled(7), min_clients=1)
    for old_handle in (sites["a"].fetch_round, sites.job.finish):
        with pytest.raises(JobNotFound, match="another has its name"):
            old_handle()
    assert (again.status().members, again.history()) == ({}, [])
