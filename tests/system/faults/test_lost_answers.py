"""A change commits and its answer is lost. Someone else acts, and then the SDK retries."""

from contextlib import contextmanager

import numpy as np
import pytest

from fedscaffold import Client, Coordinator, Evaluation, errors
from tests.support.federation import filled, returning
from tests.system.faults.relay import Relay


@pytest.fixture(scope="module")
def relay(service):
    with Relay(service.address) as running:
        yield running


@pytest.fixture
def losing(relay):
    """Gives a list, which afterwards holds what `meanwhile` returned."""

    @contextmanager
    def lose(method, meanwhile):
        relay.lost.clear()
        relay.lose(method, meanwhile)
        yield (results := [])
        ((lost, result),) = relay.lost
        assert lost == method
        results.append(result)

    return lose


@pytest.fixture
def sites(federate):
    """They and `sites.job` reach the service directly."""
    return federate().join("a", "b")


@pytest.fixture
def unlucky(relay):
    with Coordinator(relay.address, retry_timeout=10) as coordinator:
        yield coordinator


@pytest.fixture
def job(unlucky, sites):
    """The same job, through the relay."""
    return unlucky.job(sites.job.name)


@pytest.fixture
def client(relay, sites):
    with Client(relay.address, job=sites.job.name, name="far", retry_timeout=10) as joined:
        yield joined


def train(sites, *values):
    for value in values:
        sites.run_round({"a": returning(value)})


def state_of(sites, name):
    return sites.job.status().members[name].state


def test_a_rollback_does_not_undo_a_later_one(sites, job, losing):
    job.configure(keep_models=5)
    train(sites, 10, 20, 30)
    with losing("RollBackJob", lambda: sites.job.rollback(3)) as later:
        assert job.rollback(1) == 4
    assert later == [5]
    assert [each.rolled_back_to for each in job.history()] == [None, None, None, 1, 3]
    assert job.weights()["w"].tolist() == [30] * 3


def test_a_rollback_is_answered_though_its_model_has_gone(sites, job, losing):
    train(sites, 10, 20)
    with losing("RollBackJob", lambda: train(sites, 40, 50)):
        assert job.rollback(1) == 3
    assert (job.status().model, 1 in job.status().kept_models) == (5, False)


def test_a_configuration_does_not_undo_a_later_one(sites, job, losing):
    with losing("ConfigureJob", lambda: sites.job.configure(rounds=20)):
        job.configure(rounds=10)
    assert job.status().options.rounds == 20


def test_a_job_that_was_resumed_is_not_finished_again(sites, job, losing):
    with losing("FinishJob", lambda: sites.job.configure(rounds=20)):
        job.finish()
    assert job.status().state == "waiting"


@pytest.mark.parametrize(("method", "call"), [("EnrollMember", "enroll"), ("AddSite", "add_site")])
def test_a_member_that_was_evicted_stays_out(sites, job, losing, method, call):
    with losing(method, lambda: sites.job.evict("new")):
        getattr(job, call)("new")
    assert state_of(sites, "new") == "evicted"


def test_a_member_that_was_let_back_in_is_not_evicted_again(sites, job, losing):
    with losing("EvictMember", lambda: sites.job.enroll("a")):
        job.evict("a")
    assert state_of(sites, "a") == "enrolled"


def test_a_revocation_does_not_end_a_later_token(sites, job, losing):
    first = job.issue_token("a")
    with losing("RevokeToken", lambda: sites.job.issue_token("a")) as later:
        job.revoke_token("a")
    sites.join("a", token=later[0])
    with pytest.raises(errors.Unauthenticated):
        sites.join("a", token=first)


def test_the_token_that_reaches_the_caller_is_the_only_one_that_works(sites, job, losing):
    with losing("IssueToken", lambda: sites.job.issue_token("a")) as other:
        token = job.issue_token("a")
    sites.join("a", token=token)
    with pytest.raises(errors.Unauthenticated):
        sites.join("a", token=other[0])


def test_metrics_do_not_replace_later_ones(sites, job, losing):
    with losing("RecordMetrics", lambda: sites.job.record_metrics(0, {"auc": 0.75})):
        job.record_metrics(0, {"auc": 0.5})
    assert job.evaluations()[0].metrics == {"auc": 0.75}


def test_a_round_that_was_aborted_is_not_opened_again(sites, job, losing):
    with losing("OpenRound", sites.job.abort_round):
        assert job.open_round() == 1
    assert job.status().round is None


def test_a_close_does_not_close_the_next_round(sites, job, losing):
    returning(10)(sites.invite())
    with losing("CloseRound", lambda: returning(20)(sites.invite())):
        assert job.close_round().number == 1
    assert (job.status().model, job.status().submitted) == (1, 1)


def test_an_abort_does_not_abort_the_next_attempt(sites, job, losing):
    job.open_round()
    with losing("AbortRound", sites.job.open_round):
        job.abort_round()
    assert (job.status().round, job.status().attempt) == (1, 2)


def test_a_fork_starts_from_the_model_that_was_latest_at_first(sites, job, losing, job_name):
    train(sites, 10)
    with losing("ForkJob", lambda: train(sites, 20, 30)):
        fork = job.fork(job_name)
    assert fork.weights()["w"].tolist() == [10] * 3


def test_a_new_job_keeps_what_was_done_to_it(coordinator, unlucky, losing, job_name):
    with losing("CreateJob", lambda: coordinator.job(job_name).configure(rounds=20)):
        made = unlucky.create_job(job_name, filled(0), rounds=10)
    assert made.status().options.rounds == 20


def test_a_deletion_spares_a_new_job_of_that_name(coordinator, job, losing):
    with losing("DeleteJob", lambda: coordinator.create_job(job.name, filled(7))):
        job.delete()
    assert coordinator.job(job.name).weights()["w"].tolist() == [7] * 3


def test_an_enrollment_does_not_displace_a_newer_process(sites, relay, losing):
    with losing("Enroll", lambda: sites.join("far")), pytest.raises(errors.MemberDisplaced):
        Client(relay.address, job=sites.job.name, name="far", retry_timeout=10).close()
    assert sites.invite("far").number == 1


def test_a_member_that_was_enrolled_again_does_not_leave_again(sites, client, losing):
    with losing("Leave", lambda: sites.job.enroll("far")):
        client.leave()
    assert state_of(sites, "far") == "enrolled"


def test_an_update_does_not_count_in_the_next_round_too(sites, client, losing):
    sites.job.open_round()
    with losing("SubmitUpdate", lambda: (sites.job.close_round(), sites.job.open_round())):
        assert returning(10)(client.fetch_round()).status == "duplicate"
    assert [each.counted for each in sites.job.history()] == [["far"]]
    assert sites.job.status().submitted == 0


def test_a_failure_does_not_count_in_the_next_attempt_too(sites, client, losing):
    sites.job.open_round()
    with losing("ReportFailure", lambda: (sites.job.abort_round(), sites.job.open_round())):
        client.fetch_round().fail("out of memory")
    assert returning(10)(client.fetch_round(timeout=0)).status == "accepted"


def test_an_evaluation_counts_once(sites, client, losing):
    def evaluate(site, loss):
        next(site.rounds(evaluate=lambda weights: Evaluation(loss=loss, examples=10)))

    sites.job.open_round()
    with losing("SubmitEvaluation", lambda: evaluate(sites["a"], 3.0)):
        evaluate(client, 1.0)
    (result,) = sites.job.evaluations()
    assert (result.loss, result.examples) == (2.0, 20)


def test_sums_count_once(federate, relay, losing):
    sites = federate(sums={"s": (1,)}, sites=["a", "b", "far"])

    def others_give():
        for name in "ab":
            sites[name].submit_sums({"s": np.ones(1)}, examples=10)

    with Client(relay.address, job=sites.job.name, name="far") as client:
        with losing("SubmitSums", others_give):
            assert client.submit_sums({"s": np.full(1, 5.0)}, examples=7).status == "duplicate"
        totals = client.totals(timeout=30)
    assert (totals.sums["s"].tolist(), totals.examples) == ([7], 27)
