"""What a close computes from, what it commits, and whom it retires."""

from fedscaffold_service.aggregation import clear
from tests.service.rules.scenario import Scenario


def without(job, name, **options):
    """A round in which that member fails. Returns its plan."""
    job.fail(name)
    return job.run_round(**options)


def test_a_close_counts_in_the_order_of_names_and_moves_everything_together():
    job = Scenario("ab", keep_models=1)
    job.run_round()
    job.submit("b", "a")
    job.state.mark_stored()
    plan = job.close()
    assert [(each.variate, each.update.variate) for each in plan.counted] == [
        ("a1", "a2"),
        ("b1", "b2"),
    ]
    assert [job.state.members[name].variate for name in "ab"] == ["a2", "b2"]
    named, freed = job.state.blob_changes()
    assert (named, freed) == ({"x2", "total2"}, {"x1", "total1", "a1", "b1"})


def test_a_departure_during_the_arithmetic_voids_it_and_a_join_does_not():
    job = Scenario("abc", quorum=2)
    job.submit("a", "b", "c")
    plan = clear.plan(job.state)
    job.evict("c")
    assert clear.plan(job.state) != plan
    plan = clear.plan(job.state)
    job.join("d")
    assert clear.plan(job.state) == plan
    job.commit(plan)
    assert job.outcomes == {"a": "counted", "b": "counted", "c": "dropped"}


def test_the_total_is_summed_afresh_only_if_every_holder_was_counted_or_one_departed():
    job = Scenario("abc", quorum=1)
    assert job.run_round().addends == (("a", 1, "a1"), ("b", 1, "b1"), ("c", 1, "c1"))
    assert without(job, "c").addends is None
    job.evict("b")
    assert without(job, "c").addends == (("a", 1, "a3"), ("c", 1, "c1"))


def test_the_total_is_summed_afresh_once_its_largest_term_has_shrunk_by_far():
    job = Scenario("ab", quorum=1)
    job.run_round()
    afresh = [without(job, "b", magnitude=m).addends is not None for m in (1e9, 1e6, 1e4, 1e-9)]
    assert afresh == [False, False, True, False]


def test_a_warm_start_sets_the_variates_and_makes_no_model():
    job = Scenario("a", warm_start=True)
    job.run_round()
    assert job.state.members["a"].variate == "a0"
    assert (list(job.state.models), job.record.round.number) == ([0], 1)


def test_the_latest_models_are_kept_and_the_best():
    job = Scenario("a", keep_models=2)
    for _ in range(5):
        job.submit("a")
        job.close(best=1)
    assert sorted(job.state.models) == [1, 4, 5]


def test_only_misses_in_a_row_retire_a_member():
    job, seen = Scenario("ab", quorum=1, retire_after_rounds=2), []
    for fails in (True, False, True, True):
        without(job, "b") if fails else job.run_round()
        seen.append((job.state.members["b"].standing, job.state.members["b"].missed_rounds))
    assert seen == [("enrolled", 1), ("enrolled", 0), ("enrolled", 1), ("retired", 0)]


def test_a_member_that_is_not_sampled_misses_nothing():
    job = Scenario("abcdefgh", fraction=0.125, retire_after_rounds=1)
    for _ in range(5):
        job.run_round()
    assert job.present == "abcdefgh"


def test_an_absent_member_misses_just_the_rounds_that_would_have_asked_it():
    options = {"fraction": 0.1, "quorum": 2, "retire_after_rounds": 100}
    whole, short = Scenario("abcdef", **options), Scenario("abcdef", **options)
    short.lose("f")
    asked = 0
    for _ in range(30):
        asked += "f" in whole.pending
        whole.run_round(), short.run_round()
    assert 0 < asked < 30
    assert short.state.members["f"].missed_rounds == asked
