"""An update counts once, and only for the attempt and the enrolment that it was trained for."""

import pytest
from msgspec.structs import replace

from fedscaffold import InvalidUpdate
from fedscaffold_service.rules import rounds
from fedscaffold_service.rules.tickets import judge, judge_by_history, record_failure
from tests.service.rules.scenario import Scenario


def test_a_counted_update_is_a_duplicate_for_good_and_a_late_one_is_stale():
    job = Scenario("ab", quorum=1, round_timeout=10)
    a, b = job.ticket("a"), job.ticket("b")
    job.submit("a")
    assert (judge(job.state, "a", a), judge(job.state, "b", b)) == ("duplicate", "wanted")
    job.wait(10)
    assert (judge(job.state, "a", a), judge(job.state, "b", b)) == ("duplicate", "stale")
    job.close()
    assert (judge(job.state, "a", a), judge(job.state, "b", b)) == ("ended", "ended")
    assert [judge_by_history(each, job.summary) for each in (a, b)] == ["duplicate", "stale"]


def test_an_update_to_a_discarded_attempt_is_stale_though_its_round_is_open_again():
    job = Scenario("ab")
    ticket = job.ticket("a")
    job.submit("a")
    rounds.discard_round(job.state, "on purpose", job.now)
    job.advance()
    assert job.ticket("a") == replace(ticket, attempt=2)
    assert judge(job.state, "a", ticket) == "ended"
    assert judge_by_history(ticket, job.summary) == "stale"


def test_a_ticket_from_before_a_departure_is_stale_even_after_a_rejoining():
    job = Scenario("ab")
    before = job.ticket("b")
    job.evict("b")
    assert judge(job.state, "b", before) == "stale"
    job.join("b")
    after = job.ticket("b")
    assert (judge(job.state, "b", before), judge(job.state, "b", after)) == ("stale", "wanted")
    job.run_round()
    assert [judge_by_history(t, job.summary) for t in (before, after)] == ["stale", "duplicate"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instance": "deleted"}, "not from this instance"),
        ({"member": "b"}, "not for member 'a'"),
        ({"round": 2}, "no such ticket"),
        ({"attempt": 2}, "no such ticket"),
        ({"enrollment": 0}, "no such ticket"),
        ({"enrollment": 2}, "no such ticket"),
    ],
)
def test_a_ticket_that_was_never_issued_is_refused(change, reason):
    job = Scenario("ab")
    with pytest.raises(InvalidUpdate, match=reason):
        judge(job.state, "a", replace(job.ticket("a"), **change))


def test_the_history_knows_no_ticket_of_a_member_that_was_not_asked():
    job = Scenario("a")
    ticket = replace(job.ticket("a"), member="b")
    job.run_round()
    for attempt in (job.summary, None):
        with pytest.raises(InvalidUpdate, match="no such ticket"):
            judge_by_history(ticket, attempt)


def test_a_failure_counts_once_and_does_not_undo_an_update():
    job = Scenario("abc")
    given = [job.ticket(name) for name in "abb"]
    job.submit("a")
    for ticket in given:
        record_failure(job.state, ticket.member, ticket, "again", job.now)
    assert (job.state.seats["a"].status, job.state.seats["b"].failures) == ("submitted", 1)
