"""What a site with a Budget sends besides its noised update, and that other sites send it all."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fedscaffold import Client, Evaluation, PolicyRefusal
from fedscaffold.torch import create_refit_job, load, refit, train
from tests.sdk.opacus.private_site import DATA, PrivateSite, network

SUMS = {"total": np.ones(1)}


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger.json"


@pytest.fixture
def name(job_name):
    """A thread remembers the names that it has trained under a Budget."""
    return f"site-of-{job_name}"


def evaluate(weights):
    load(network(), weights)
    return Evaluation(loss=1, examples=16, sums=SUMS)


def run_site(client, site=None, budget=lambda: None):
    model = network() if site is None else site.model
    optimizer = torch.optim.SGD(model.parameters()) if site is None else site.optimizer
    for round in client.rounds(evaluate=evaluate):
        with train(round, model, optimizer, privacy=budget()) as run:
            if site is not None:
                site.epoch()
            run.report(examples=16, metrics={"loss": 1})


def one_round(federate, sites=1):
    return federate(network(), manual=False, rounds=1, min_clients=sites, min_sum_sites=1)


def evaluated(job):
    return [sorted(evaluation.members) for evaluation in job.evaluations()]


def rules_of(job, name):
    return {text.split()[2] for text in job.status().members[name].refusals if "budget: " in text}


@pytest.mark.parametrize("made", ["first", "in the loop"])
@pytest.mark.parametrize(
    ("unprotected", "withheld"),
    [
        ([], {"evaluations", "metrics"}),
        (["metrics", "sums"], {"evaluations"}),
        (["evaluations"], {"metrics", "sums"}),
        (["evaluations", "metrics", "sums"], set()),
    ],
)
def test_only_the_listed_kinds_leave(federate, ledger, name, made, unprotected, withheld):
    sites, site = one_round(federate), PrivateSite()
    first = site.budget(ledger, unprotected=unprotected) if made == "first" else None
    run_site(sites[name], site, lambda: first or site.budget(ledger, unprotected=unprotected))
    job = sites.job
    assert evaluated(job) == ([] if "evaluations" in withheld else [[name]] * 2)
    assert job.history()[0].metrics == ({} if "metrics" in withheld else {"loss": 1})
    assert rules_of(job, name) == withheld
    if not withheld:
        assert job.totals(0).sums["total"] == 1


@pytest.mark.parametrize("sign", ["an engine", "a load"])
def test_model_0_waits_for_a_budget_that_the_loop_makes(federate, ledger, name, sign):
    sites, site = one_round(federate), PrivateSite() if sign == "an engine" else None
    scoring = evaluate if sign == "a load" else lambda _: Evaluation(loss=1, examples=16)
    for round in sites[name].rounds(evaluate=scoring):
        site = site or PrivateSite()
        with train(round, site.model, site.optimizer, privacy=site.budget(ledger)):
            site.epoch()
    assert (evaluated(sites.job), rules_of(sites.job, name)) == ([], {"evaluations"})


@pytest.mark.parametrize("budgets_thread", ["main", "the site's"])
def test_a_site_without_a_budget_sends_all_beside_one_with(federate, ledger, name, budgets_thread):
    sites, site = one_round(federate, 2).join(name, "plain"), PrivateSite()
    made = site.budget(ledger) if budgets_thread == "main" else None
    with ThreadPoolExecutor() as threads:
        private = threads.submit(run_site, sites[name], site, lambda: made or site.budget(ledger))
        threads.submit(run_site, sites["plain"]).result(60)
        private.result(60)
    assert evaluated(sites.job) == [["plain"]] * 2
    assert sites.job.history()[0].participants["plain"].metrics == {"loss": 1}
    assert rules_of(sites.job, "plain") == set()


def test_a_restart_that_gets_only_the_final_model_sends_no_evaluation(federate, ledger, name):
    sites, site = one_round(federate), PrivateSite()
    round = next(sites[name].rounds(evaluate=evaluate))
    with train(round, site.model, site.optimizer, privacy=site.budget(ledger)):
        site.epoch()
    # Another thread has no trace of the Budget, as another process has none.
    with ThreadPoolExecutor() as threads:
        threads.submit(run_site, sites.join(name)[name]).result(60)
    assert (evaluated(sites.job), rules_of(sites.job, name)) == ([], {"evaluations"})


@pytest.mark.parametrize("ending", ["raises", "fails"])
def test_a_site_that_cannot_make_its_budget_sends_no_evaluation(federate, name, ending):
    sites = one_round(federate)

    def program():
        with Client(sites.address, job=sites.job.name, name=name) as client:
            round = next(client.rounds(evaluate=evaluate))
            if ending == "raises":
                raise OSError
            round.fail("no ledger")
        raise OSError

    with pytest.raises(OSError, match=r"^$"):
        program()
    assert evaluated(sites.job) == []


def test_a_plain_site_that_stops_before_it_trains_sends_its_evaluation(federate, name):
    sites = one_round(federate)
    with sites[name] as client:
        next(client.rounds(evaluate=evaluate))
    assert evaluated(sites.job) == [[name]]


def summing(federate):
    return federate(sums={"total": (1,)}, min_clients=1, min_sum_sites=1)


def test_sums_before_any_round_leave_only_if_listed(federate, ledger, name):
    sites, site = summing(federate), PrivateSite()
    budget = site.budget(ledger)
    with pytest.raises(PolicyRefusal, match=r"unprotected=\['sums'\]"):
        sites[name].submit_sums(SUMS, examples=16)
    assert rules_of(sites.job, name) == {"sums"}
    budget = site.budget(ledger, unprotected=["sums"])
    assert sites.join(name)[name].submit_sums(SUMS, examples=16).status == "accepted"
    assert budget.spent.epsilon == 0


def test_a_site_that_has_dropped_its_budget_gives_a_later_job_no_sums(federate, ledger, name):
    site = PrivateSite()
    site.round(federate(network()), site.budget(ledger), member=name)
    del site
    later = summing(federate)
    with pytest.raises(PolicyRefusal, match="its sums have no noise"):
        later[name].submit_sums(SUMS, examples=16)
    assert later["other"].submit_sums(SUMS, examples=16).status == "accepted"


def test_a_refit_of_a_plain_copy_of_the_private_model_is_refused(
    federate, coordinator, job_name, ledger, name
):
    sites, site = federate(network()), PrivateSite()
    site.round(sites, site.budget(ledger), member=name)
    model = torch.nn.Sequential(network())
    create_refit_job(coordinator, job_name, model, sites=[name, "b", "c"])
    client = Client(sites.address, job=job_name, name=name)
    with client, pytest.raises(PolicyRefusal, match="its sums have no noise"):
        refit(client, model, [DATA[:]])


def test_the_budget_of_another_thread_stops_no_sums(federate, ledger, name):
    budgets = []
    thread = threading.Thread(target=lambda: budgets.append(PrivateSite().budget(ledger)))
    thread.start()
    thread.join()
    assert summing(federate)[name].submit_sums(SUMS, examples=16).status == "accepted"
    assert len(budgets) == 1


def test_a_block_without_the_budget_is_refused_after_one_with(federate, ledger, name):
    sites, site = federate(network()), PrivateSite()
    site.round(sites, site.budget(ledger), member=name)
    with pytest.raises(PolicyRefusal, match="a round without its Budget"):
        site.round(sites, None, member=name)
