"""What a job says of its waits, its problems and the members that a round lacked."""

import pytest

from fedscaffold_service.rules import ending, membership, policies
from fedscaffold_service.rules.waiting import since, waiting_for
from tests.service.rules.scenario import Scenario


def waiting(job):
    return waiting_for(job.state, job.now)


def test_a_site_that_hangs_stalls_the_job_once_it_takes_far_longer_than_the_last_round():
    job = Scenario("abc")
    job.wait(100)
    assert not waiting(job).stalled  # nobody knows yet how long a round takes
    job.run_round()
    job.submit("a", "b")
    job.wait(299)
    assert (waiting(job).stalled, waiting(job).remedy) == (False, "")
    job.wait(2)
    assert (waiting(job).stalled, waiting(job).members, since(job.record)) == (True, ("c",), 100)
    assert "member evict" in waiting(job).remedy


def test_a_site_that_is_away_stalls_the_job_at_once():
    job = Scenario("abc", presence_timeout=1)
    job.submit("a", "b")
    job.lose("c")
    found = waiting(job)
    assert (found.stalled, found.members) == (True, ("c",))
    way_out = "`fedscaffold member evict` lets the job go on without one"
    assert found.detail == f"{found.activity}; {way_out}"
    assert found.remedy == f"ask there whether the program is running; {way_out}"


@pytest.mark.parametrize(("sites", "way_out"), [("abc", "add another"), ("abcd", "member evict")])
def test_eviction_is_not_offered_where_masks_would_then_lack_a_site(sites, way_out):
    job = Scenario(sites, secure_aggregation=True)
    job.submit(*sites[1:])
    job.lose("a")
    assert way_out in waiting(job).remedy


def test_a_site_that_fails_gets_its_own_advice_at_once():
    job = Scenario("abc")
    job.submit("a", "b")
    job.fail("c", "RuntimeError")
    assert waiting(job).problems == ("member 'c' failed: RuntimeError",)
    assert waiting(job).remedy.startswith("mend that, ")


def test_a_policy_that_refuses_the_job_stalls_it_at_once_and_is_the_cause():
    job = Scenario("abc")
    job.submit("a", "b")
    policies.record_refusal(job.state, "c", "min_sites: too few", stops=True)
    job.fail("c", "PolicyRefusal")
    found = waiting(job)
    assert (found.stalled, found.problems) == (True, ("the policy of 'c' refuses the job",))
    assert found.remedy.startswith("mend that, ")


def test_a_round_accounts_for_each_member_that_it_could_not_ask():
    job = Scenario("abcde", quorum=1, retire_after_rounds=2)
    membership.depart(job.state, "b", "retired", membership.LEFT)
    job.evict("c")
    job.lose("d")
    seen = []
    for _ in range(3):
        job.run_round()
        seen.append(job.summary.unavailable)
    assert seen[1:] == [
        {"b": "left", "c": "evicted", "d": "absent"},
        {"b": "left", "c": "evicted", "d": "retired"},
    ]
    assert job.summary.member_count == 5
    assert [job.state.members[name].last_round for name in "ad"] == [3, None]
    job.join("b")
    assert not job.state.members["b"].left
    ending.finish(job.state, job.now)
    assert waiting(job).problems == ("it finished without 'c', 'd'",)
    assert "bring it back" in waiting(job).remedy
