"""The final evaluation, and configuring a job that has ended."""

import pytest

from fedscaffold import InvalidOption, JobFailed
from fedscaffold_service.rules import closing, ending
from tests.service.rules.scenario import Scenario


@pytest.fixture
def job():
    trained = Scenario("ab", rounds=1, presence_timeout=60)
    trained.run_round()
    return trained


def evaluate(job, name):
    ending.settle_final_evaluation(job.state, name, job.now)
    job.advance()


def test_a_job_finishes_when_every_present_member_has_evaluated_once(job):
    evaluate(job, "a")
    assert job.detail == "waiting for 'b' to evaluate the final model"
    assert not ending.begin_final_evaluation(job.state, "a")
    evaluate(job, "b")
    assert job.detail == "finished at model 1"


def test_an_idle_member_is_waited_for_until_a_timeout_after_the_last_evaluation(job):
    job.wait(50)
    evaluate(job, "a")
    job.wait(59)
    assert (job.record.phase, job.next_run) == ("evaluating", 110)
    job.wait(1)
    assert job.record.phase == "finished"


def test_a_member_that_has_begun_is_waited_for_as_long_as_it_is_present(job):
    assert ending.begin_final_evaluation(job.state, "b")
    job.wait(1e6)
    assert job.record.phase == "evaluating"
    job.lose("b")
    assert job.record.phase == "finished"


def test_more_rounds_start_a_finished_job_again_once_its_sites_are_back(job):
    evaluate(job, "a"), evaluate(job, "b")
    job.configure(keep_models=9)
    assert job.record.phase == "finished"
    job.configure(rounds=2)
    assert "0 of the 2 needed present; absent: 'a', 'b'" in job.detail
    job.join("a", "b")
    assert job.record.round.number == 2


def test_fewer_rounds_than_have_run_discard_the_open_one():
    job = Scenario("ab")
    job.run_round()
    job.submit("a")
    job.configure(rounds=1)
    assert (job.record.phase, job.record.model) == ("evaluating", 1)
    assert job.outcomes == {"a": "dropped", "b": "dropped"}


def test_a_failed_job_keeps_its_sealed_round_and_closes_it_only_when_resumed():
    job = Scenario("a")
    job.submit("a")
    ending.fail_in_transfer(job.state, "a", "x0", "blob x0 is corrupt")
    with pytest.raises(JobFailed, match="blob x0 is corrupt; member 'a' needed it"):
        ending.check_not_failed(job.state)
    assert not closing.is_due(job.state)
    job.configure()
    assert job.close().round.number == 1


def test_a_change_with_a_fixed_option_in_it_changes_nothing(job):
    with pytest.raises(InvalidOption, match="seed is fixed"):
        job.configure(rounds=5, seed=1)
    assert job.state.options.rounds == 1
