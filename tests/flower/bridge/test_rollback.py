import numpy as np
import pytest

from fedscaffold import Job
from tests.flower.in_process import Connection, disconnect, manager_of, numbers, run
from tests.flower.quadratics import SITES, KeepingSite, StatelessSite
from tests.flower.strategy_api.test_kept_variates import assert_in_step


@pytest.mark.parametrize("in_mid_round", [False, True])
def test_stateless_clients_train_on_from_the_copy(scaffold, in_mid_round):
    strategy = scaffold(variates_on="service", fraction_evaluate=0)
    manager, job = manager_of([StatelessSite(site) for site in SITES]), strategy.job
    run(strategy, manager, 2)
    first, second = job.weights(0)["0"], job.weights(1)["0"]
    asked = strategy.configure_fit(3, None, manager) if in_mid_round else []
    job.rollback(0)
    if in_mid_round:
        results = [(client, client.fit(ins, None, None)) for client, ins in asked]
        assert strategy.aggregate_fit(3, results, []) == (None, {})
    asked = strategy.configure_fit(3, None, manager)
    assert [numbers(ins.parameters) for _, ins in asked] == [[first[0], 0]] * 4
    assert {ins.config["current_server_round"] for _, ins in asked} == {4}
    strategy.aggregate_fit(3, [(client, client.fit(ins, None, None)) for client, ins in asked], [])
    np.testing.assert_array_equal(job.weights(4)["0"], second)


def test_a_client_that_keeps_its_variate_must_restart_and_take_the_services(scaffold):
    sites = [KeepingSite(site) for site in SITES]
    strategy, manager = scaffold(fraction_evaluate=0), manager_of(sites)
    run(strategy, manager, 2)
    second = strategy.job.weights(1)["0"]
    strategy.job.rollback(0)
    assert strategy.configure_fit(3, None, manager) == []
    for index, site in enumerate(SITES):
        disconnect(manager, sites[index])
        sites[index] = KeepingSite(site)
        manager.register(Connection(sites[index]))
    run(strategy, manager, 1)
    np.testing.assert_allclose(strategy.job.weights()["0"], second)
    assert_in_step(strategy, sites)


def test_a_rollback_just_before_the_close_costs_the_round_and_not_the_run(scaffold, monkeypatch):
    strategy = scaffold(variates_on="service", fraction_evaluate=0)
    manager, job = manager_of([StatelessSite(site) for site in SITES]), strategy.job
    run(strategy, manager, 1)
    close = Job.close_round
    with monkeypatch.context() as patch:
        patch.setattr(Job, "close_round", lambda job: job.rollback(0) and close(job))
        asked = strategy.configure_fit(2, None, manager)
        results = [(client, client.fit(ins, None, None)) for client, ins in asked]
        assert strategy.aggregate_fit(2, results, []) == (None, {})
    run(strategy, manager, 1)
    np.testing.assert_array_equal(job.weights(3)["0"], job.weights(1)["0"])


@pytest.mark.parametrize("ask_names", [False, True])
def test_the_same_clients_train_a_fork(scaffold, job_name, ask_names):
    arguments = {"variates_on": "service", "fraction_evaluate": 0, "ask_names": ask_names}
    manager = manager_of([StatelessSite(site, name) for name, site in enumerate(SITES)])
    original = scaffold(**arguments)
    run(original, manager, 1)
    fork = original.job.fork(f"{job_name}-fork", model=0)
    run(scaffold(job=fork.name, **arguments), manager, 1)
    np.testing.assert_array_equal(fork.weights()["0"], original.job.weights()["0"])
