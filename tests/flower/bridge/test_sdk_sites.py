"""Flower clients and SDK sites in one job."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from fedscaffold import Client, Evaluation
from tests.flower.in_process import fit_result, manager_of, numbers, run
from tests.flower.quadratics import LR, SITES, STEPS, KeepingSite, StatelessSite, descend, optimum


def train(client, site):
    configs = []
    for round in client.rounds(evaluate=lambda weights: Evaluation(loss=1, examples=1)):
        configs.append(round.config)
        y = descend(site, round.weights["0"], round.correction["0"])
        round.submit({"0": y}, lr_sum=STEPS * LR)
    return configs


@pytest.fixture
def sdk_site(service):
    @contextmanager
    def start(strategy, name, work, *arguments):
        client = Client(service.address, job=strategy.job.name, name=name)
        with ThreadPoolExecutor(1) as thread, client:
            yield thread.submit(work, client, *arguments)

    return start


@pytest.mark.parametrize(
    ("kind", "variates_on"), [(KeepingSite, "clients"), (StatelessSite, "service")]
)
@pytest.mark.slow
def test_they_reach_their_common_optimum(scaffold, sdk_site, kind, variates_on):
    strategy = scaffold(
        variates_on=variates_on,
        on_fit_config_fn=lambda number: {"current_server_round": number, "raw": b"\0"},
    )
    with sdk_site(strategy, "a", train, SITES[0]) as a, sdk_site(strategy, "b", train, SITES[1]):
        run(strategy, manager_of(map(kind, SITES[2:])), 15)
        strategy.job.finish()
        assert a.result() == [{"current_server_round": number} for number in range(1, 16)]
    assert {len(summary.counted) for summary in strategy.job.history()} == {4}
    assert len(strategy.job.evaluations()[1].members) == 4
    assert strategy.server_model_weights[0] == pytest.approx(optimum(), abs=1e-4)


def test_an_sdk_site_weighs_its_examples_beside_flower_clients(scaffold, sdk_site):
    def step(client):
        client.fetch_round().submit({"0": np.full(3, 5.0)}, lr_sum=1, examples=30)

    strategy = scaffold(weighting="examples", min_available_clients=1)
    with sdk_site(strategy, "a", step):
        ((client, _),) = strategy.configure_fit(1, None, manager_of([KeepingSite(SITES[0])]))
        result = fit_result(1, -1, examples=10, connection=client)
        assert numbers(strategy.aggregate_fit(1, [result], [])[0]) == [4, -4]


def test_sdk_sites_are_sampled_by_fraction_fit_too(scaffold, sdk_site):
    strategy = scaffold(fraction_fit=0.5, fraction_evaluate=0)
    with sdk_site(strategy, "a", train, SITES[0]), sdk_site(strategy, "b", train, SITES[1]):
        run(strategy, manager_of(map(KeepingSite, SITES)), 3)
    for summary in strategy.job.history():
        assert sorted(name.startswith("flower") for name in summary.counted) == [False, True, True]


@pytest.mark.parametrize(("accept_failures", "model"), [(True, 1), (False, 0)])
def test_an_sdk_sites_failure_counts_like_a_flower_clients(
    scaffold, sdk_site, accept_failures, model
):
    strategy = scaffold(accept_failures=accept_failures)
    with sdk_site(strategy, "a", lambda client: client.fetch_round().fail("no disk")):
        run(strategy, manager_of(map(KeepingSite, SITES)), 1)
    assert strategy.job.status().model == model
    assert strategy.job.history(discarded=True)[0].participants["a"].reason == "no disk"


def test_the_jobs_round_timeout_ends_the_wait_for_a_stuck_sdk_site(scaffold, sdk_site):
    strategy, unstuck = scaffold(), threading.Event()
    strategy.job.configure(round_timeout=0.2)
    with sdk_site(strategy, "a", lambda client: unstuck.wait()):
        try:
            run(strategy, manager_of(map(KeepingSite, SITES)), 1)
        finally:
            unstuck.set()
    assert strategy.job.history()[0].participants["a"].outcome == "late"


def test_an_sdk_site_that_has_gone_is_retired_and_never_taken_over(scaffold, service):
    strategy = scaffold(retire_after_rounds=2, fraction_evaluate=0)
    strategy.job.configure(presence_timeout=0.2)
    Client(service.address, job=strategy.job.name, name="a").close()
    run(strategy, manager_of(map(KeepingSite, SITES)), 2)
    assert "a" not in strategy.job.history()[0].counted
    assert strategy.job.status().members["a"].state == "retired"
