"""Automatic jobs on the real service and its timers. tests/service/rules has the finer cases."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedscaffold import JobFailed, MemberEvicted, WrongState
from fedscaffold_service.jobs import journal
from tests.support.federation import descending, filled
from tests.support.waiting import eventually

# Long enough for a live site's heartbeats to get through on a busy machine.
PRESENCE = 1.5


@pytest.fixture
def automatic(federate):
    def make(members, **options):
        return federate(**{"manual": False, "min_clients": len(members)} | options).join(*members)

    return make


def summary_of(job, number):
    return next(summary for summary in job.watch() if summary.number == number)


def outcomes(summary):
    return {name: each.outcome for name, each in summary.participants.items()}


def invited_to(job, number):
    return eventually(lambda: (status := job.status()).round == number and status.waiting_for)


def test_a_job_waits_for_min_clients_and_says_so(automatic, caplog, monkeypatch):
    monkeypatch.setattr(journal, "_FIRST_REMINDER", 0.05)
    caplog.set_level(logging.INFO, "fedscaffold.service")
    sites = automatic("a", min_clients=2)
    sites.job.enroll("b")
    with pytest.raises(TimeoutError):
        sites["a"].fetch_round(timeout=0.05)
    status = sites.job.status()
    assert (status.state, status.waiting_for) == ("waiting", ("b",))
    assert "1 of the 2 needed present" in status.detail
    eventually(lambda: status.detail in caplog.text)
    sites.join("b").answer("a")
    assert sites.job.status().detail == "round 1 is waiting for 'b'"


def test_a_round_closes_without_a_site_that_died(automatic):
    sites = automatic("abc", quorum=2, presence_timeout=PRESENCE)
    sites.fetch("c")
    sites.die("c")
    sites.answer("a", "b")
    assert outcomes(summary_of(sites.job, 1)) == {"a": "counted", "b": "counted", "c": "absent"}
    assert invited_to(sites.job, 2) == ("a", "b")


@pytest.mark.parametrize("by", ["heartbeats", "an open call"])
def test_a_quiet_site_stays_present(automatic, by):
    sites = automatic("ab", min_clients=3, presence_timeout=PRESENCE)
    sites.die("b")
    if by == "an open call":
        sites["a"]._heartbeat.stop()
        with pytest.raises(TimeoutError):
            sites["a"].fetch_round(timeout=1.5 * PRESENCE)
    members = eventually(lambda: not (m := sites.job.status().members)["b"].present and m)
    assert members["a"].present


def test_a_timeout_closes_a_round_that_has_its_quorum(automatic):
    sites = automatic("abc", quorum=2, round_timeout=0.2)
    slow = sites.fetch("c")
    sites.answer("a", "b")
    assert outcomes(summary_of(sites.job, 1))["c"] == "late"
    assert slow.submit(filled(100), lr_sum=1).status == "stale"
    assert_array_equal(sites.job.weights()["w"], 1)


def test_a_failed_site_is_invited_again_when_the_quorum_needs_it(automatic):
    sites = automatic("abc", quorum=3)
    sites.answer("a", "b")
    sites.fetch("c").fail("a hiccup")
    sites.answer("c")
    summary = summary_of(sites.job, 1)
    assert (summary.attempt, summary.counted) == (1, ["a", "b", "c"])


def test_without_accept_failures_a_job_fails_names_the_site_and_can_resume(automatic):
    sites = automatic("ab", accept_failures=False, max_attempts=3, rounds=1)
    for _ in range(3):
        sites.answer("a", step=100)
        sites.fetch("b").fail("no GPU")
    for waiting in (sites.job.wait, sites["a"].fetch_round, lambda: list(sites.job.watch())):
        with pytest.raises(JobFailed, match=r"3 times.*member 'b' failed \(no GPU\)"):
            waiting()
    sites.job.configure()
    sites.answer("a", "b")
    assert summary_of(sites.job, 1).attempt == 4
    assert_array_equal(sites.job.weights()["w"], 1)
    assert [bool(s.discarded) for s in sites.job.history(discarded=True)] == [True] * 3 + [False]


@pytest.mark.slow
def test_a_site_that_never_comes_back_is_retired_and_the_rest_reach_their_optimum(automatic):
    sites = automatic("abc", quorum=2, presence_timeout=PRESENCE, retire_after_rounds=3, rounds=40)
    shapes = {"a": (1, 2), "b": (3, -2), "c": (2, 50)}
    trainers = {n: descending(lambda w, k=k, m=m: k * (w - m), 5) for n, (k, m) in shapes.items()}
    trainers["c"](sites.fetch("c"))
    sites.die("c")
    for _ in range(40):
        for name in "ab":
            trainers[name](sites.fetch(name))
    summary_of(sites.job, 40)
    assert_allclose(sites.job.weights()["w"], (1 * 2 + 3 * -2) / (1 + 3), atol=1e-6)
    assert sites.job.status().members["c"].state == "retired"


def test_only_misses_in_a_row_retire_a_member_and_it_rejoins_afresh(automatic):
    sites = automatic("ab", quorum=1, retire_after_rounds=2)
    states = []
    for number, fails in enumerate([True, False, True, True], start=1):
        sites.fetch("b").fail("busy") if fails else sites.answer("b")
        sites.answer("a")
        summary_of(sites.job, number)
        member = sites.job.status().members["b"]
        states.append((member.state, member.missed_rounds, member.variate_age))
    assert states == [
        ("enrolled", 1, None),
        ("enrolled", 0, 0),
        ("enrolled", 1, 1),
        ("retired", 0, None),
    ]
    with pytest.raises(TimeoutError):
        invited_to(sites.job, 5), sites["b"].fetch_round(timeout=0)
    assert_array_equal(sites.job.variates("b")["w"], 0)


def test_an_evicted_member_stays_out_until_it_is_enrolled_again(automatic):
    sites = automatic("abc", quorum=2)
    round = sites.fetch("c")
    sites.job.evict("c")
    for call in (lambda: round.submit(filled(9), lr_sum=1), lambda: sites.join("c")):
        with pytest.raises(MemberEvicted, match="'c' was evicted"):
            call()
    sites.answer("a", "b")
    assert outcomes(summary_of(sites.job, 1))["c"] == "dropped"
    sites.job.enroll("c")
    assert sites.join("c").job.status().members["c"].present


def test_a_correction_from_before_a_rejoining_is_stale(automatic):
    sites = automatic("ab")
    before = sites.fetch("b")
    sites["b"].leave()
    sites.job.enroll("b")
    assert before.submit(filled(9), lr_sum=1).status == "stale"
    sites.join("b").answer("a", "b")
    summary_of(sites.job, 1)
    assert_array_equal(sites.job.weights()["w"], 1)


def test_the_open_round_keeps_its_rate_and_config(automatic):
    sites = automatic("a", config={"lr": 1, "tags": ["é"]})
    sites.job.configure(server_learning_rate=10, config={"lr": 2})
    assert sites.fetch("a").config == {"lr": 1, "tags": ["é"]}
    sites.join("a").answer("a")
    round = sites.fetch("a")
    assert (round.config, round.weights["w"][0]) == ({"lr": 2}, 1)
    round.submit(filled(2), lr_sum=1)
    assert_array_equal(sites.fetch("a").weights["w"], np.full(3, 11))


def test_an_automatic_job_refuses_manual_control(automatic):
    job = automatic("ab").job
    for call in (job.open_round, job.close_round, job.abort_round):
        with pytest.raises(WrongState, match="not manual"):
            call()
