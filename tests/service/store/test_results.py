from concurrent.futures import ThreadPoolExecutor

import pytest

from fedscaffold import Evaluation
from fedscaffold.errors import JobNotFound
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.records import StoredCoverage, StoredRoundSummary
from fedscaffold_service.store.results import PackedSums
from tests.service.store.samples import add_job


def test_the_history_comes_in_order_page_by_page(store):
    job = add_job(store)
    attempts = [
        StoredRoundSummary(n, (n + 1) // 2, 2 - n % 2, 0.0, 1.0, None, {}, [])
        for n in range(1, 301)
    ]
    with job.rows.transaction() as state:
        state.change(sequence=300)
        state.new_history += reversed(attempts)
    first = job.results.history_page(0)
    assert 0 < len(first) < 300
    assert first + job.results.history_page(first[-1].sequence) == attempts
    assert job.results.history_page(300) == []
    assert (job.results.attempt(2, 1), job.results.attempt(2, 3)) == (attempts[2], None)


def test_of_evaluations_sent_at_once_exactly_one_stands(store):
    results = add_job(store).results
    sent = [Evaluation(loss=loss, examples=1) for loss in range(6)]
    with ThreadPoolExecutor(6) as pool:
        stood = list(pool.map(lambda each: results.add_evaluation(4, "a", each), sent))
    assert stood.count(True) == 1
    (found,) = results.of_models([3, 4])
    assert (found.model, found.sites) == (4, {"a": sent[stood.index(True)]})
    assert results.evaluated_models() == [4]


def test_metrics_recorded_at_once_are_all_kept(store):
    results = add_job(store).results
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: results.record_metrics(0, {name: 1.0}, Limits()), "abcdef"))
    assert results.of_models([0])[0].recorded == dict.fromkeys("abcdef", 1.0)


def test_a_model_and_its_average_have_their_own_results_under_one_number(store):
    results = add_job(store).results
    for model, loss, average in [(2, 1.0, False), (2, 2.0, True), (1, 3.0, True)]:
        assert results.add_evaluation(
            model, "a", Evaluation(loss=loss, examples=1), average=average
        )
    assert (results.evaluated_models(), results.evaluated_models(average=True)) == ([2], [1, 2])
    losses = [(r.model, r.sites["a"].loss) for r in results.of_models([1, 2], True)]
    assert losses == [(1, 3), (2, 2)]
    assert results.since(0) == (3, [2])


def test_a_total_is_published_once_and_only_if_its_members_are_unchanged(store):
    results = add_job(store).results

    def give(name):
        sums = PackedSums({"n": (1,)}, name.encode())
        results.add_evaluation(0, name, Evaluation(loss=0, examples=1), sums)
        return results.pending_sums(before_model=1)

    def publish(pending, total):
        results.publish(pending, lambda _: (StoredCoverage(pending.members, 1, {}), total))

    outdated, pending = give("b"), give("a")
    publish(outdated, b"outdated")
    with results.arrays_of(pending) as arrays:
        assert list(arrays) == [b"a", b"b"]
    publish(pending, b"first")
    with results.arrays_of(pending) as arrays:  # as a replica that planned the same sum finds
        assert list(arrays) == []
    publish(pending, b"second")
    assert results.total(0, average=False) == (StoredCoverage(["a", "b"], 1, {}), b"first")
    assert results.pending_sums(before_model=1) is None


def test_a_deleted_job_takes_no_evaluation(store):
    job = add_job(store)
    with job.rows.transaction() as state:
        state.deleted = True
    with pytest.raises(JobNotFound):
        job.results.add_evaluation(0, "a", Evaluation(loss=0, examples=1))
