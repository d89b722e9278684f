import pytest

from fedscaffold_service.rules import presence
from tests.service.rules.scenario import Scenario


@pytest.mark.parametrize("last_heard", [0, 1, 3.75, 4, 59])
def test_a_member_goes_absent_soon_after_presence_timeout_and_never_before(last_heard):
    job = Scenario("ab", presence_timeout=60)
    job.wait(last_heard)
    job.wait(59.9, silent="b")
    assert job.present == "ab"
    assert job.next_run <= last_heard + 64
    job.wait(4.1, silent="b")
    assert job.present == "a"


def test_a_member_that_comes_back_is_waited_for_again():
    job = Scenario("ab")
    job.lose("b")
    assert job.pending == "a"
    job.state.woken.clear()
    job.join("b")
    assert (job.pending, job.state.woken) == ("ab", {"b"})


def test_a_member_that_comes_back_to_a_sealed_round_is_too_late():
    job = Scenario("ab", quorum=1)
    job.submit("a")
    job.lose("b")
    job.join("b")
    job.close()
    assert (job.outcomes["b"], job.pending) == ("absent", "ab")


def test_a_heartbeat_needs_no_write():
    job = Scenario("ab")
    job.state.mark_stored()
    job.wait(30)
    assert not job.state.must_store
    job.lose("b")
    assert job.state.must_store


def test_time_in_which_the_service_was_down_counts_against_nobody():
    job = Scenario("ab", quorum=1, round_timeout=30)
    job.submit("a")
    job.state.mark_stored()
    job.now = 1000
    presence.renew_clocks(job.state, job.now)
    job.wait(29, silent="ab")
    assert (job.present, job.next_run, job.state.must_store) == ("ab", 1030, False)


def test_a_pause_is_given_back_to_the_second():
    job = Scenario("ab", quorum=1, round_timeout=30, presence_timeout=64)
    job.submit("a")
    job.state.mark_stored()
    job.now = 100
    presence.extend_clocks(job.state, 90, job.now)
    job.wait(19, silent="ab")
    assert (job.present, job.next_run, job.state.must_store) == ("ab", 120, False)
    job.wait(38, silent="b")
    assert job.present == "ab"
    job.wait(1, silent="b")
    assert job.present == "a"


def test_a_shorter_timeout_waits_for_a_heartbeat_at_the_old_pace():
    job = Scenario("a", presence_timeout=60)
    job.configure(presence_timeout=1)
    job.wait(15.9, silent="a")
    assert job.present == "a"
    job.wait(0.2, silent="a")
    assert job.present == ""


@pytest.mark.parametrize(("timeout", "pause"), [(2, 0.5), (60, 15), (3600, 20)])
def test_sites_beat_four_times_in_a_timeout_and_at_least_every_20_seconds(timeout, pause):
    assert presence.heartbeat_seconds(Scenario(presence_timeout=timeout).state) == pause
