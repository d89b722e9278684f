import errno
import itertools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis import rdp
from opacus.schedulers import ExponentialNoise

import fedscaffold.torch
from fedscaffold import Client, CorruptData, InvalidRequest, PolicyRefusal, PrivacySpent, WrongState
from fedscaffold.opacus import Budget, _ledger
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


def test_the_update_gives_the_size_of_the_data_and_not_of_the_secret_batches(federate, ledger):
    sites, site = federate(network()), PrivateSite()
    for unprotected in ([], ["metrics"]):
        budget = site.budget(ledger, unprotected=unprotected)
        with sites.torch_round(site.model, site.optimizer, privacy=budget) as run:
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
def test_a_site_killed_inside_the_block_has_its_steps_on_disk(federate, ledger):
    sites = federate(network())
    sites.job.enroll("a")
    sites.job.open_round()
    program = """
import os, sys, fedscaffold.torch
from tests.sdk.opacus.private_site import PrivateSite
site, client = PrivateSite(), fedscaffold.Client(sys.argv[1], job=sys.argv[2], name="a")
budget = site.budget(sys.argv[3])
with fedscaffold.torch.train(client.fetch_round(), site.model, site.optimizer, privacy=budget):
    site.epoch()
    os.kill(os.getpid(), 9)
"""
    command = [sys.executable, "-c", program, sites.address, sites.job.name, ledger]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    sites.job.abort_round()
    site = PrivateSite()
    site.round(sites, site.budget(ledger))
    assert sites.job.status().members["a"].privacy.epsilon == by_hand((2, 8))


def test_a_step_that_a_full_disk_cannot_record_is_not_taken(federate, ledger, monkeypatch):
    sites, site = federate(network()), PrivateSite()
    budget, weight = site.budget(ledger), site.model._module.weight

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def train_until_the_disk_is_full():
        site.epoch()
        monkeypatch.setattr(Path, "write_bytes", full)
        before = weight.tolist()
        with pytest.raises(OSError, match="No space"):
            site.epoch()
        assert weight.tolist() == before

    block = train(sites.invite(), site.model, site.optimizer, privacy=budget)
    with pytest.raises(OSError, match=r"No space.*ledger\.json"), block:
        train_until_the_disk_is_full()
    assert (sites.job.status().submitted, steps_in(ledger)) == (0, 4)


@pytest.mark.parametrize("where", ["accountant", "before the write", "after the write"])
def test_an_interrupt_inside_a_step_loses_none(federate, ledger, monkeypatch, where):
    sites, site = federate(network()), PrivateSite()
    budget, write = site.budget(ledger), _ledger.write

    def interrupt(*arguments, **_):
        monkeypatch.undo()
        if where == "accountant":
            site.engine.accountant.history.clear()  # as its own step does, for a moment
        elif where == "after the write":
            write(*arguments)
        raise KeyboardInterrupt

    def train_until_interrupted():
        site.epoch()
        target = (RDPAccountant, "step") if where == "accountant" else (_ledger, "write")
        monkeypatch.setattr(*target, interrupt)
        site.epoch()

    block = train(sites.invite(), site.model, site.optimizer, privacy=budget)
    with pytest.raises(KeyboardInterrupt), block:
        train_until_interrupted()
    assert steps_in(ledger) == 4 + (where == "after the write")


def test_an_older_checkpoint_of_the_accountant_does_not_shrink_the_ledger(federate, ledger):
    sites, site = federate(network()), PrivateSite()
    budget, checkpoint = site.budget(ledger), site.engine.accountant.state_dict()
    with sites.torch_round(site.model, site.optimizer, privacy=budget):
        site.epoch()
        site.engine.accountant.load_state_dict(checkpoint)
        site.epoch()
    assert (steps_in(ledger), budget.spent.epsilon) == (8, by_hand((2, 8)))


def test_a_ledger_that_another_site_began_anew_keeps_the_steps_of_both(federate, ledger):
    first, second = PrivateSite(), PrivateSite(noise_multiplier=3.0)
    first.round(federate(network()), first.budget(ledger))
    ledger.unlink()
    second.round(federate(network()), second.budget(ledger))
    first.round(federate(network()), first.budget(ledger))
    assert PrivateSite().budget(ledger).spent.epsilon == by_hand((3, 4), (2, 8))


@pytest.mark.parametrize("then", ["restart", "leave", "fork", "new engine"])
def test_a_ledger_with_less_than_the_job_knows_is_refused(federate, ledger, tmp_path, then):
    sites, site = federate(network()), PrivateSite()
    site.round(sites, site.budget(ledger))
    backup = shutil.copy(ledger, tmp_path / "backup.json")
    site.round(sites, site.budget(ledger))
    if then == "leave":
        sites["a"].leave()
    if then == "fork":
        sites.job = sites.job.fork(f"{sites.job.name}-fork")
    if then != "new engine":
        sites.join("a")
    site = PrivateSite()
    # At this δ, half the steps have a larger ε than the job knows.
    with pytest.raises(PolicyRefusal, match="its ledger has less"):
        site.round(sites, site.budget(backup, delta=1e-14))
    assert "budget: its ledger has less" in sites.job.status().members["a"].refusals[0]
    sites.job.abort_round()
    site = PrivateSite()
    site.round(sites.join("a"), site.budget(ledger, delta=1e-2))
    assert steps_in(ledger) == 12


def test_the_job_knows_what_an_update_spent_that_it_never_counted(federate, ledger):
    sites, site = federate(network()), PrivateSite()
    with train(sites.invite(), site.model, site.optimizer, privacy=site.budget(ledger)) as run:
        site.epoch()
        sites.job.abort_round()
    assert run.receipt.status == "stale"
    assert sites.job.status().members["a"].privacy.epsilon == by_hand((2, 4))
    ledger.unlink()
    site = PrivateSite()
    with pytest.raises(PolicyRefusal, match="its ledger has less"):
        site.round(sites.join("a"), site.budget(ledger))


def test_the_status_keeps_the_most_that_a_member_has_reported(federate):
    sites = federate()
    for epsilon in (2, 1):
        round = sites.invite()
        round.submit(round.weights, lr_sum=0, privacy=PrivacySpent(epsilon=epsilon, delta=DELTA))
        sites.job.close_round()
    assert sites.job.status().members["a"].privacy.epsilon == 2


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
def test_an_accountant_that_can_underestimate_is_not_asked(ledger):
    shutil.copy(VERSION_1, ledger)
    spent = PrivateSite(accountant="gdp").budget(ledger).spent
    assert spent.epsilon == by_hand((3, 4), (2, 8), accountant="prv")


@pytest.mark.parametrize(
    "wrong",
    [
        {"epsilon": 0},
        {"epsilon": math.nan},
        {"epsilon": "8"},
        {"delta": 1},
        {"ledger": "."},
        {"unprotected": ["loss"]},
        {"unprotected": "sums"},
    ],
)
def test_a_budget_out_of_range_is_refused(ledger, wrong):
    with pytest.raises(InvalidRequest, match=next(iter(wrong))):
        Budget(PrivacyEngine(), **({"epsilon": 8, "delta": DELTA, "ledger": ledger} | wrong))


def spend_with_falling_noise(federate, ledger, epsilon, steps):
    sites, site = federate(network()), PrivateSite()
    budget, scheduler = site.budget(ledger, epsilon), ExponentialNoise(site.optimizer, gamma=0.995)
    with sites.torch_round(site.model, site.optimizer, privacy=budget) as run:
        for batch in itertools.islice(itertools.chain(*[site.loader] * steps), steps):
            site.epoch([batch])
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
