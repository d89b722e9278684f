"""Whom an automatic job asks, and when it closes or discards a round."""

import math

import pytest

from fedscaffold_service.rules import closing, quorum
from fedscaffold_service.rules.waiting import waiting_for
from tests.service.rules.scenario import Scenario


def test_the_first_round_waits_for_min_clients_and_later_ones_for_a_quorum():
    job = Scenario("ab", min_clients=3, quorum=2)
    assert job.detail == "waiting for members before round 1: 2 of the 3 needed present"
    job.join("c")
    job.submit("a", "b")
    job.lose("c")
    job.close()
    assert (job.record.round.number, job.pending) == (2, "ab")


@pytest.mark.parametrize(
    ("members", "options", "needed"),
    [
        (5, {}, 5),
        (5, {"min_clients": 2}, 5),
        (5, {"quorum": 2}, 2),
        (1, {"round_timeout": 9}, 1),
        (2, {"round_timeout": 9}, 2),
        (3, {"round_timeout": 9}, 3),
        (9, {"round_timeout": 9, "min_clients": None}, 5),
        (9, {"round_timeout": 9, "min_clients": 2}, 3),
        (100, {"fraction": 0.58}, 30),
    ],
)
def test_a_round_needs_everyone_or_else_a_majority_of_three_at_least(members, options, needed):
    job = Scenario([str(n) for n in range(members)], **options)
    assert quorum.updates_needed(job.state) == needed


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"fraction": 0.29}, 29),  # 0.29 * 100 is 28.999… in floating point
        ({"fraction": 0.555}, 55),
        ({"fraction": 0.001}, 3),
        ({"fraction": 0.03, "quorum": 4}, 4),
        ({"fraction": 0.03, "warm_start": True}, 100),
    ],
)
def test_a_round_asks_its_share_or_else_its_quorum(options, count):
    assert len(Scenario([str(n) for n in range(100)], **options).state.seats) == count


def samples(members, rounds, **options):
    job = Scenario(members, **options)
    return ["".join(each.member for each in job.run_round().counted) for _ in range(rounds)]


def test_the_seed_fixes_the_sample_and_each_round_has_its_own():
    first = samples("abcdefgh", 5, fraction=0.25, seed=1)
    assert len(set(first)) > 1
    assert first == samples("hgfedcba", 5, fraction=0.25, seed=1)
    assert first != samples("abcdefgh", 5, fraction=0.25, seed=2)


def test_every_member_is_sampled_equally_often():
    drawn = "".join(samples("abcdefgh", 400, fraction=0.25, quorum=2))
    deviation = math.sqrt(400 * 0.25 * 0.75)
    assert [drawn.count(name) for name in "abcdefgh"] == pytest.approx([100] * 8, abs=4 * deviation)


def test_a_round_with_its_quorum_still_waits_for_those_who_are_present():
    job = Scenario("abc", quorum=2)
    job.submit("a", "b")
    job.wait(1e6)
    assert not closing.is_due(job.state)
    assert job.detail == "round 1 is waiting for 'c'"
    job.lose("c")
    assert job.detail == "closing round 1"
    job.close()
    assert job.outcomes == {"a": "counted", "b": "counted", "c": "absent"}


def test_an_outage_pauses_the_round_and_keeps_its_updates():
    job = Scenario("abc", quorum=2)
    job.submit("a")
    job.lose("b", "c")
    assert "has 1 of the 2 updates" in job.detail
    assert waiting_for(job.state).members == ("b", "c")
    job.join("d")
    assert [each.member for each in job.run_round().counted] == ["a", "d"]


def test_a_timeout_closes_a_round_that_has_its_quorum():
    job = Scenario("abc", quorum=2, round_timeout=10)
    job.submit("a", "b")
    job.wait(9.5)
    assert (closing.is_due(job.state), job.next_run) == (False, 10)
    job.wait(0.5)
    job.close()
    assert job.outcomes["c"] == "late"


def test_a_timeout_short_of_a_quorum_asks_others_and_still_takes_late_updates():
    job = Scenario("abcde", fraction=0.1, quorum=2, round_timeout=10)
    late = job.pending
    job.submit(late[0])
    job.wait(10)
    assert (len(job.pending), job.next_run) == (2, 20)
    job.submit(late[1])
    assert "".join(each.member for each in job.close().counted) == late


def test_another_member_stands_in_before_a_failed_one_is_asked_again():
    job = Scenario("ab", fraction=0.1)
    first = job.pending
    job.fail(first, "out of memory")
    second = job.pending
    job.run_round()
    assert job.outcomes == {first: "failed", second: "counted"}
    assert {each.reason for each in job.summary.participants} == {"out of memory", ""}


def test_a_failed_member_that_the_quorum_needs_is_asked_again_after_ever_longer_pauses():
    job, pauses = Scenario("ab", presence_timeout=1e6), []
    job.submit("a")
    for _ in range(9):
        job.fail("b")
        assert job.detail.endswith("failed: 'b'")
        pauses.append(job.next_run - job.now)
        job.wait(pauses[-1])
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    job.run_round()
    assert (job.summary.attempt, job.outcomes) == (1, {"a": "counted", "b": "counted"})


def test_a_sealed_round_that_loses_its_quorum_opens_again():
    job = Scenario("abc", quorum=2, round_timeout=10)
    job.submit("a", "b")
    job.wait(10)
    assert job.ticket("c") is None
    job.evict("b")
    assert [each.member for each in job.run_round().counted] == ["a", "c"]


@pytest.mark.parametrize(
    ("mishap", "why"),
    [
        (lambda job: job.fail("b", "no GPU"), "member 'b' failed (no GPU)"),
        (lambda job: job.lose("b"), "member 'b' went absent (silent for 60 s)"),
        (lambda job: job.wait(500), "member 'b' was later than round_timeout"),
    ],
)
def test_without_accept_failures_any_mishap_discards_the_round(mishap, why):
    job = Scenario("ab", quorum=1, accept_failures=False, round_timeout=500)
    job.submit("a")
    mishap(job)
    assert (job.summary.discarded, job.outcomes["a"]) == (why, "dropped")
    job.wait(0.125)
    assert job.detail == "pausing before attempt 2 at round 1"
    job.wait(0.125)
    assert (job.record.round.number, job.record.round.attempt) == (1, 2)


def test_the_job_fails_after_max_attempts_in_a_row_and_configuring_resumes_it():
    job = Scenario("ab", accept_failures=False, max_attempts=2)
    job.fail("b"), job.wait(30)
    job.run_round()
    job.fail("b"), job.wait(30)
    assert job.record.phase == "running"
    job.fail("b", "no GPU"), job.wait(30)
    assert (job.record.phase, job.record.round) == ("failed", None)
    assert "round 2 was discarded 2 times" in job.detail
    assert job.detail.endswith("member 'b' failed (no GPU)")
    job.configure()
    job.fail("b"), job.wait(30)
    job.run_round()
    assert (job.summary.number, job.summary.attempt) == (2, 4)


def test_no_round_opens_until_a_departure_has_left_the_servers_variate():
    job = Scenario("abc", quorum=2, retire_after_rounds=1)
    job.run_round()
    job.fail("c")
    job.run_round()
    assert job.detail == "recomputing the server's variate after a change in the members"
    job.close()
    assert job.record.round.variate.variate_sum == "recomputed"
