import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from opacus import PrivacyEngine
from opacus.accountants.analysis import rdp
from opacus.schedulers import ExponentialNoise

import fedscaffold.torch
from fedscaffold import Client, CorruptData, InvalidRequest, PrivacySpent, WrongState
from fedscaffold.opacus import Budget
from fedscaffold.torch import train
from tests.sdk.opacus.private_site import DATA, DELTA, PrivateSite, by_hand, network
from tests.support.repository import ROOT


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger.json"


def steps_in(ledger):
    return sum(run["steps"] for run in json.loads(ledger.read_text())["history"])


def test_epsilon_in_the_status_and_history_is_the_accountants(federate, ledger):
    sites = federate(network())
    site = PrivateSite(accountant="prv")
    budget = site.budget(ledger)
    assert budget.spent.epsilon == 0
    site.round(sites, budget)
    site.optimizer.noise_multiplier = 3.0
    site.round(sites, budget)
    expected = [
        PrivacySpent(epsilon=by_hand(*runs, accountant="prv"), delta=DELTA)
        for runs in ([(2, 4)], [(2, 4), (3, 4)])
    ]
    assert [summary.participants["a"].privacy for summary in sites.job.history()] == expected
    assert sites.job.status().members["a"].privacy == budget.spent == expected[-1]


def test_the_update_gives_the_size_of_the_engines_data_unless_told_another(federate, ledger):
    sites, site = federate(network()), PrivateSite()
    site.round(sites, site.budget(ledger))
    with sites.torch_round(site.model, site.optimizer, privacy=site.budget(ledger)) as run:
        run.report(examples=20)
    assert [each.participants["a"].examples for each in sites.job.history()] == [len(DATA), 20]


def test_a_restart_after_five_of_ten_rounds_spends_the_same(federate, ledger):
    sites = federate(network())
    for _ in range(2):
        site = PrivateSite()
        for _ in range(5):
            site.round(sites, site.budget(ledger, math.inf))
    assert sites.job.status().members["a"].privacy.epsilon == by_hand((2, 40))
    assert site.engine.get_epsilon(DELTA) == by_hand((2, 40))


def test_warm_lost_repeated_and_failed_rounds_count(federate, ledger):
    sites = federate(network(), warm_start=True)
    site = PrivateSite()
    budget = site.budget(ledger)
    site.round(sites, budget)
    for status in ("stale", "accepted"):
        with train(sites.invite(), site.model, site.optimizer, privacy=budget) as run:
            site.epoch()
            if status == "stale":
                sites.job.abort_round()
        assert run.receipt.status == status
    sites.job.abort_round()

    def crash():
        site.epoch()
        raise KeyboardInterrupt

    block = train(sites.invite(), site.model, site.optimizer, privacy=budget)
    with pytest.raises(KeyboardInterrupt), block:
        crash()
    assert PrivateSite().budget(ledger).spent.epsilon == by_hand((2, 16))


@pytest.mark.slow
def test_a_site_killed_as_its_update_arrives_has_the_steps_on_disk(federate, ledger):
    sites = federate(network())
    sites.job.enroll("a")
    sites.job.open_round()
    program = """
import os, sys, fedscaffold.torch
from tests.sdk.opacus.private_site import PrivateSite
submit = fedscaffold.Round.submit
fedscaffold.Round.submit = lambda *a, **k: (submit(*a, **k), os.kill(os.getpid(), 9))
site, client = PrivateSite(), fedscaffold.Client(sys.argv[1], job=sys.argv[2], name="a")
budget = site.budget(sys.argv[3])
with fedscaffold.torch.train(client.fetch_round(), site.model, site.optimizer, privacy=budget):
    site.epoch()
"""
    command = [sys.executable, "-c", program, sites.address, sites.job.name, ledger]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    assert sites.job.close_round().counted == ["a"]
    site = PrivateSite()
    site.round(sites, site.budget(ledger))
    assert sites.job.status().members["a"].privacy.epsilon == by_hand((2, 8))


def test_nothing_is_sent_if_the_ledger_cannot_be_written(federate, ledger):
    sites = federate(network())
    site = PrivateSite()
    budget = site.budget(ledger)

    def train_while_the_path_is_taken():
        site.epoch()
        ledger.mkdir()

    block = train(sites.invite(), site.model, site.optimizer, privacy=budget)
    with pytest.raises(IsADirectoryError), block:
        train_while_the_path_is_taken()
    assert sites.job.status().submitted == 0
    ledger.rmdir()
    sites.job.abort_round()
    site.round(sites, budget)
    assert steps_in(ledger) == 8


@pytest.mark.parametrize(("affordable", "taken"), [(6, [4, 2, 0]), (8, [4, 4, 0]), (0, [0])])
def test_a_site_spends_its_last_step_has_it_counted_and_then_leaves(
    service, coordinator, job_name, ledger, affordable, taken
):
    job = fedscaffold.torch.create_job(coordinator, job_name, network(), min_clients=1, rounds=9)
    site, runs = PrivateSite(), []
    budget = site.budget(ledger, by_hand((2, affordable + 1)) - 1e-6)
    with Client(service.address, job=job_name, name="a") as client:
        for round in client.rounds():
            with train(round, site.model, site.optimizer, privacy=budget) as run:
                runs.append(run)
                try:
                    site.epoch()
                except Exception:
                    pytest.fail("a loop that skips bad batches would go on")
    assert [run.steps for run in runs] == taken
    assert [run.budget_spent for run in runs] == [steps < 4 for steps in taken]
    assert [summary.counted for summary in job.history()] == [["a"]] * (len(taken) - 1)
    assert job.status().members["a"].state == "retired"
    assert steps_in(ledger) == affordable
    assert budget.spent.epsilon == (by_hand((2, affordable)) if affordable else 0)


def test_a_last_update_waits_in_the_open_round_for_the_others(federate, ledger):
    sites = federate(network())
    site = PrivateSite()
    run = site.round(sites, site.budget(ledger, by_hand((2, 2))))
    assert (run.steps, run.budget_spent, sites.summary.counted) == (2, True, ["a"])
    assert sites.job.weights()["weight"].tolist() == next(site.model.parameters()).tolist()


@pytest.mark.slow
def test_less_noise_is_not_covered_by_an_earlier_look_ahead(federate, ledger):
    sites = federate(network())
    site = PrivateSite()
    budget = site.budget(ledger, by_hand((2, 4), (0.8, 1)))
    assert site.round(sites, budget).steps == 4
    site.optimizer.noise_multiplier = 0.8
    assert site.round(sites, budget).steps == 1


def test_steps_outside_a_block_and_by_another_engine_count(federate, ledger):
    sites = federate(network())
    first, second = PrivateSite(), PrivateSite()
    first.epoch()
    budgets = first.budget(ledger), second.budget(ledger)
    for _ in range(2):
        first.round(sites, budgets[0])
        second.round(sites, budgets[1])
    assert steps_in(ledger) == 20


def test_a_ledger_deleted_under_a_running_site_is_written_again(federate, ledger):
    sites = federate(network())
    site = PrivateSite()
    site.round(sites, site.budget(ledger))
    ledger.unlink()
    site.round(sites, site.budget(ledger))
    assert steps_in(ledger) == 8


def test_two_blocks_cannot_use_one_ledger_at_once(federate, ledger):
    sites = federate(network())
    first, second, round = PrivateSite(), PrivateSite(), sites.invite()
    with train(round, first.model, first.optimizer, privacy=first.budget(ledger)):
        block = train(round, second.model, second.optimizer, privacy=second.budget(ledger))
        with pytest.raises(WrongState, match="another train block is using"), block:
            pass


VERSION_1 = Path(__file__).with_name("ledger-v1.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_ledger_of_format_version_1_opens_and_continues(federate, ledger, encoding):
    ledger.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    sites = federate(network())
    site = PrivateSite()
    site.round(sites, site.budget(ledger))
    assert sites.job.status().members["a"].privacy.epsilon == by_hand((3, 4), (2, 8 + 4))
    assert steps_in(ledger) == 16


@pytest.mark.parametrize(
    ("damage", "error", "reason"),
    [
        (lambda text: "", CorruptData, "restore it"),
        (lambda text: text[:-30], CorruptData, "restore it"),
        (lambda text: "[]", CorruptData, "restore it"),
        (lambda text: text.replace('"steps": 8', '"steps": -8'), CorruptData, "steps"),
        (lambda text: text.replace("0.25", "NaN"), CorruptData, "sample_rate"),
        (lambda text: text.replace('"version": 1', '"version": 2'), InvalidRequest, "version 2"),
    ],
)
def test_a_damaged_or_newer_ledger_is_never_taken_for_empty(ledger, damage, error, reason):
    ledger.write_text(damage(VERSION_1.read_text()))
    with pytest.raises(error, match=reason):
        PrivateSite().budget(ledger)


@pytest.mark.filterwarnings("ignore:GDP")
def test_an_accountant_that_would_forget_earlier_steps_is_refused(ledger):
    shutil.copy(VERSION_1, ledger)
    with pytest.raises(InvalidRequest, match="gdp"):
        _ = PrivateSite(accountant="gdp").budget(ledger).spent


@pytest.mark.parametrize(
    "wrong",
    [{"epsilon": 0}, {"epsilon": math.nan}, {"epsilon": "8"}, {"delta": 1}, {"ledger": "."}],
)
def test_a_budget_out_of_range_is_refused(ledger, wrong):
    with pytest.raises(InvalidRequest, match=next(iter(wrong))):
        Budget(PrivacyEngine(), **({"epsilon": 8, "delta": DELTA, "ledger": ledger} | wrong))


def spend_with_falling_noise(federate, ledger, epsilon, steps):
    sites, site = federate(network()), PrivateSite()
    budget, scheduler = site.budget(ledger, epsilon), ExponentialNoise(site.optimizer, gamma=0.995)
    with sites.torch_round(site.model, site.optimizer, privacy=budget) as run:
        for _ in range(steps):
            site.epoch([DATA[:4]])
            scheduler.step()
    return run


@pytest.fixture
def runs_accounted(monkeypatch):
    """The work of an ε grows with its runs. A closed form stands in for the slow sum of each."""
    runs = []

    def gaussian(*, q, noise_multiplier, steps, orders):
        runs.append(steps)
        return steps * q * np.array(orders) / (2 * noise_multiplier**2)

    monkeypatch.setattr(rdp, "compute_rdp", gaussian)
    return runs


def test_noise_that_changes_at_each_step_costs_linear_time(federate, ledger, runs_accounted):
    assert spend_with_falling_noise(federate, ledger, 1000, steps=160).steps == 160
    assert len(runs_accounted) < 2 * 160  # the reported ε alone takes 160


@pytest.mark.parametrize("epsilon", [3, 9, 20])
def test_falling_noise_stops_at_the_last_step_that_fits(federate, ledger, runs_accounted, epsilon):
    run = spend_with_falling_noise(federate, ledger, epsilon, steps=160)
    history = [(2 * 0.995**step, 1) for step in range(run.steps + 1)]
    assert run.budget_spent
    assert by_hand(*history[:-1]) <= epsilon < by_hand(*history)
