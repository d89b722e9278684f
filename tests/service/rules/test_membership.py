import pytest

from fedscaffold import InvalidRequest, LimitExceeded, MemberEvicted, MemberNotFound
from fedscaffold._contract.records import PrivacySpent
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules import membership
from fedscaffold_service.rules.records import ServerVariate
from tests.service.rules.scenario import Scenario


def test_a_join_changes_only_the_weights_of_c_and_not_the_open_rounds():
    job = Scenario("ab")
    job.run_round()
    job.join("c")
    assert membership.server_variate(job.state) == ServerVariate("total1", None, 1, 3)
    assert job.record.round.variate == ServerVariate("total1", None, 0, 2)


def test_only_the_departure_of_a_member_with_a_variate_makes_the_total_stale():
    job = Scenario("ab")
    job.run_round()
    job.join("c")
    job.evict("c")
    assert not job.record.variate_sum_is_stale
    job.evict("b")
    assert job.record.variate_sum_is_stale
    assert (membership.total_weight(job.state), membership.own_variate_weight(job.state)) == (1, 1)


def test_a_member_rejoins_without_its_variate_and_with_the_privacy_that_it_spent():
    job, spent = Scenario("ab"), PrivacySpent(epsilon=2, delta=1e-5)
    job.run_round(privacy=spent)
    job.evict("b")
    with pytest.raises(MemberEvicted, match="'b' was evicted"):
        membership.check_not_evicted(job.state, "b")
    job.join("b")
    member = membership.enrolled_member(job.state, "b")
    assert (member.enrollment, member.variate, member.privacy) == (2, None, spent)


def test_a_weighted_job_needs_a_weight_that_stays_put_until_the_member_departs():
    job = Scenario(weighting="examples")
    job.join("a", examples=5)
    job.join("a")
    with pytest.raises(InvalidRequest, match="must give its number of examples"):
        job.join("b")
    with pytest.raises(InvalidRequest, match="enrolled with 5 examples, not 6"):
        job.join("a", examples=6)
    assert (list(job.state.members), membership.total_weight(job.state)) == (["a"], 5)
    job.evict("a")
    job.join("a", examples=6)
    assert membership.total_weight(job.state) == 6


def test_a_token_enrolls_nobody_and_outlasts_a_retirement_but_not_an_eviction():
    job = Scenario()
    membership.give_access(job.state, "a", Limits(), token_hash="hash")
    assert membership.total_weight(job.state) == 0
    with pytest.raises(MemberNotFound, match="is invited, not enrolled"):
        membership.enrolled_member(job.state, "a")
    job.join("a")
    membership.depart(job.state, "a", "retired", "it left")
    assert job.state.members["a"].token_hash == "hash"
    job.evict("a")
    assert job.state.members["a"].token_hash is None
    with pytest.raises(MemberEvicted):
        membership.give_access(job.state, "a", Limits(), token_hash="another")


def test_the_limit_on_members_stops_only_newcomers():
    state, limits = Scenario("ab").state, Limits(max_members=2)
    membership.enroll(state, "a", None, limits, 0)
    with pytest.raises(LimitExceeded, match="would be 3; the service's --max-members is 2"):
        membership.enroll(state, "c", None, limits, 0)
