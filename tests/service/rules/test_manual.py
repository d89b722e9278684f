from fedscaffold_service.rules import manual
from tests.service.rules.scenario import Scenario


def open_round(job, names=()):
    return manual.open_round(job.state, names, {}, job.now)


def test_a_manual_job_opens_and_seals_nothing_by_itself_and_waits_for_the_absent():
    job = Scenario("ab", manual=True, round_timeout=1)
    assert job.detail == "waiting for the coordinator to open round 1"
    open_round(job)
    job.lose("b")
    job.submit("a", "b")
    assert job.detail == "waiting for the coordinator to close round 1"


def test_a_repeated_abort_or_close_spares_the_next_attempt():
    job = Scenario("a", manual=True)
    open_round(job)
    manual.abort_round(job.state, 1, 1, job.now)
    open_round(job)
    job.submit("a")
    manual.abort_round(job.state, 1, 1, job.now)
    assert not manual.seal_round(job.state, 1, 1)
    assert manual.seal_round(job.state, 1, 2)
    assert job.close().round.attempt == 2


def test_a_round_does_not_open_on_a_stale_total():
    job = Scenario("ab", manual=True)
    open_round(job)
    job.submit("a", "b")
    manual.seal_round(job.state, 1, 1)
    job.close()
    job.evict("b")
    assert open_round(job) is None
    job.close()
    assert open_round(job).variate.variate_sum == "recomputed"
