"""Clients that keep their own variate reach the optimum only while the service has it too."""

import numpy as np
import pytest

from tests.flower.in_process import Connection, disconnect, manager_of, numbers, packed, run
from tests.flower.quadratics import SITES, KeepingSite, optimum


@pytest.fixture
def sites():
    return [KeepingSite(site) for site in SITES]


def assert_in_step(strategy, sites):
    """Each client's own variate is a member's, and c is their mean."""
    job, own = strategy.job, sorted(site.c_i[0] for site in sites)
    members = [name for name, m in job.status().members.items() if m.state == "enrolled"]
    assert sorted(job.variates(name)["0"][0] for name in members) == pytest.approx(own, abs=1e-12)
    assert job.variates()["0"] == pytest.approx(np.mean(own), abs=1e-12)
    assert np.ptp(own) > 1


@pytest.mark.slow
def test_half_sampled_clients_reach_the_optimum(scaffold, sites):
    strategy = scaffold(fraction_fit=0.5, fraction_evaluate=0)
    run(strategy, manager_of(sites), 45)
    assert strategy.server_model_weights[0] == pytest.approx(optimum(), abs=1e-3)
    assert_in_step(strategy, sites)


def test_a_client_that_evaluates_first_adopts_its_own_variate_and_not_c(scaffold, sites):
    strategy = scaffold(fraction_fit=0.5)
    run(strategy, manager_of(sites), 1)
    assert sum(not site.c_i.any() for site in sites) == 2
    assert_in_step(strategy, sites)


def test_a_client_gets_c_once_it_has_answered(scaffold, sites):
    strategy, manager = scaffold(fraction_evaluate=0), manager_of(sites)
    run(strategy, manager, 1)
    asked = strategy.configure_fit(2, None, manager)
    expected = np.mean([site.c_i[0] for site in sites])
    assert [numbers(ins.parameters)[1] for _, ins in asked] == pytest.approx([expected] * 4)


@pytest.mark.parametrize("fraction_evaluate", [0, 1])
def test_a_restarted_client_gets_its_variate_back(scaffold, sites, fraction_evaluate):
    strategy, manager = scaffold(fraction_evaluate=fraction_evaluate), manager_of(sites)
    run(strategy, manager, 2)
    disconnect(manager, sites[0])
    before, sites[0] = sites[0].c_i, KeepingSite(SITES[0])
    sites[0].fails_in = {3}
    manager.register(Connection(sites[0]))
    run(strategy, manager, 2)
    assert sites[0].received[0][1] == pytest.approx(before)
    assert_in_step(strategy, sites)


def test_a_discarded_round_does_not_part_the_clients_from_the_service(scaffold, sites):
    strategy = scaffold(accept_failures=False, fraction_evaluate=0)
    sites[0].fails_in = {1, 3, 4}
    run(strategy, manager_of(sites), 6)
    assert strategy.job.status().model == 3
    assert_in_step(strategy, sites)
    unhurt = scaffold(job=f"{strategy.job.name}-unhurt", fraction_evaluate=0)
    run(unhurt, manager_of(map(KeepingSite, SITES)), 3)
    assert strategy.server_model_weights[0] == pytest.approx(unhurt.server_model_weights[0])


def test_an_update_that_the_service_refuses_is_made_up_for(scaffold, sites):
    strategy, manager = scaffold(fraction_evaluate=0), manager_of(sites)
    strategy.job.configure(max_update_norm=4)
    run(strategy, manager, 1)
    assert len(strategy.job.history()[0].counted) == 3
    strategy.job.configure(max_update_norm=None)
    run(strategy, manager, 1)
    assert_in_step(strategy, sites)


class RestingSite(KeepingSite):
    rests, marks = False, True

    def train(self, parameters, config):
        if not self.rests:
            return super().train(parameters, config)
        x, _ = self.unpack(parameters)
        return [x, np.zeros(3)], 1, {"fedscaffold.untrained.0": 1} if self.marks else {}


@pytest.mark.parametrize("marks", [True, False])
def test_a_client_that_took_no_step_comes_back_in_step(scaffold, sites, marks):
    strategy, sites[2] = scaffold(fraction_evaluate=0), RestingSite(SITES[2])
    manager, sites[2].marks = manager_of(sites), marks
    for sites[2].rests in (False, True, True, False):
        run(strategy, manager, 1)
    assert [len(summary.counted) for summary in strategy.job.history()] == [4] * 4
    assert_in_step(strategy, sites)


@pytest.mark.slow
def test_a_client_that_leaves_a_tensor_untrained_stops_pulling_on_it(scaffold, sites):
    strategy, resting = scaffold(fraction_evaluate=0), RestingSite(SITES[3])
    manager = manager_of([*sites[:3], resting])
    run(strategy, manager, 2)
    resting.rests = True
    run(strategy, manager, 20)
    assert strategy.server_model_weights[0] == pytest.approx(optimum(SITES[:3]), abs=1e-3)


def test_a_client_that_fails_until_it_is_retired_comes_back_in_step(scaffold, sites):
    strategy = scaffold(retire_after_rounds=2, fraction_evaluate=0)
    sites[2].fails_in = {2, 3, 4}
    run(strategy, manager_of(sites), 5)
    assert_in_step(strategy, sites)


def test_a_client_whose_member_was_reset_is_kept_out_until_it_restarts(scaffold, sites, caplog):
    strategy = scaffold(fraction_evaluate=0)
    manager = manager_of([Connection(sites[0], "a"), *sites[1:]])
    run(strategy, manager, 1)
    strategy.job.evict("flower-a")
    strategy.job.enroll("flower-a")
    run(strategy, manager, 1)
    assert len(sites[0].received) == 1
    assert "restart it" in caplog.text
    disconnect(manager, sites[0])
    sites[0] = KeepingSite(SITES[0])
    manager.register(Connection(sites[0]))
    run(strategy, manager, 1)
    assert_in_step(strategy, sites)


def test_a_warm_start_asks_everyone_and_sets_only_the_variates(scaffold, sites):
    asked = []
    strategy = scaffold(
        initial_parameters=packed(1),
        warm_start=True,
        fraction_fit=0.5,
        on_fit_config_fn=lambda number: asked.append(number) or {"current_server_round": number},
    )
    run(strategy, manager_of(sites), 3)
    assert asked == [0, 1, 2]
    assert [(r.number, len(r.counted)) for r in strategy.job.history()] == [(0, 4), (1, 2), (2, 2)]
    assert sum(arrays[0][0] == 1 for site in sites for arrays in site.received) == 4 + 2
    assert numbers(strategy.job.weights(0).values()) == [1]
    assert_in_step(strategy, sites)
