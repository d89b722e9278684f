"""What a site does outside a round: failing, describing its columns, and only scoring."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedscaffold import Client, Evaluation, InvalidOption, InvalidRequest, Policy, WrongState
from fedscaffold._site.client import parts_of
from tests.support.federation import filled
from tests.support.waiting import eventually


def scoring(loss):
    return lambda weights: Evaluation(loss=loss + weights["w"][0], examples=20)


def test_the_config_is_there_before_any_round(federate):
    sites = federate(config={"columns": ["age"]})
    assert (sites["a"].config, sites["a"].job) == ({"columns": ["age"]}, sites.job.name)


def test_a_config_that_is_nested_too_deep_is_refused(federate):
    def nested(depth):
        return {"a": nested(depth - 1)} if depth else 1

    job = federate(config=nested(64)).job
    for depth in (65, 600):
        with pytest.raises(InvalidOption, match="nested more than 64 deep"):
            job.configure(config=nested(depth))


def test_a_site_that_cannot_read_its_data_shows_as_failed_until_it_is_back(federate):
    sites = federate(manual=False, sums={"n": ()}, sites=["a", "b", "c"])
    for name in "ab":
        sites[name].submit_sums({"n": 1}, examples=1)
    with pytest.raises(OSError, match="Smith"), sites["c"] as client:  # noqa: PT012
        client.report_failure("data")
        raise OSError("Smith")
    status = sites.job.status()
    assert (status.detail, status.waiting_for) == ("'c' failed: it cannot read its data", ("c",))
    member = status.members["c"]
    assert (member.failure, member.stopped, member.present) == ("data", True, False)
    status = sites.join("c").job.status()
    assert (status.detail, status.members["c"].stopped) == ("waiting for the sums of 'c'", False)


def test_an_error_outside_a_round_is_reported_without_its_words(federate):
    sites = federate()
    with pytest.raises(KeyError), sites["a"]:
        raise KeyError("Smith")
    status = sites.job.status()
    assert status.members["a"].failure == "command"
    assert "Smith" not in repr(status)


def test_findings_use_only_the_jobs_own_words(federate):
    sites = federate(config={"study": {"columns": ["age", "chol"]}})
    sites["a"].report_findings({"chol": "constant", "age": "another scale"}, summary={"n": 30})
    for wrong in ({"Smith": "empty"}, {"age": "Smith"}, ["age"]):
        with pytest.raises(InvalidRequest):
            sites["a"].report_findings(wrong)
    sites.join("few", examples=3, policy=Policy(min_rows=10))
    sites["few"].report_findings({"age": "empty"}, summary={"n": 3})
    sites["a"].leave()
    status = sites.job.status()
    assert status.members["a"].findings == {"age": "another scale", "chol": "constant"}
    assert "at 'a', column 'age' is on another scale" in status.detail
    assert status.members["few"].findings == {}
    assert sites.job.site_summaries() == {"a": {"n": 30}}


@pytest.mark.parametrize("fixed_members", [False, True])
def test_a_site_with_test_rows_only_has_no_weight_and_is_awaited_at_the_end(
    federate, fixed_members
):
    options = {"sums": {"n": ()}, "rounds": 1, "fixed_members": fixed_members}
    sites = federate(manual=False, sites=[*"abc", "test"], **options)
    sites["test"].evaluate_only()
    sites.die("test")
    for name in "abc":
        sites[name].submit_sums({"n": 1}, examples=1)
    assert sites.job.totals().members == ("a", "b", "c")
    with pytest.raises(WrongState, match="cannot now only evaluate"):
        sites["a"].evaluate_only()
    sites.answer(*"abc", step=2.0)
    assert [sites.fetch(name) for name in "abc"] == [None] * 3
    np.testing.assert_array_equal(sites.job.variates()["w"], -2)
    assert sites.job.status().waiting_for == ("test",)

    sites.join("test", evaluates_only=True)
    assert sites["test"].totals().sums["n"] == 3
    assert list(sites["test"].rounds(evaluate=scoring(5))) == []
    assert sites.job.wait(30).detail == "finished at model 1"
    assert sites.job.evaluations()[-1].members["test"].loss == 7


def test_a_site_gives_up_its_seat_when_it_turns_out_to_have_test_rows_only(federate):
    sites = federate(manual=False, sites=[*"abc"], rounds=1).join(*"abc")
    sites["c"].evaluate_only()
    sites.answer("a", "b")
    assert sites.fetch("a") is None
    assert sites.job.history()[0].counted == ["a", "b"]


def test_a_job_without_rounds_adds_up_sums_without_a_model(service, coordinator, job_name):
    job = coordinator.create_job(job_name, {}, sums={"age": ()}, rounds=0, sites=[*"abc"])
    for name, age in zip("abc", (30, 50, 70), strict=True):
        assert job.status().state == "waiting"
        with Client(service.address, job=job_name, name=name) as client:
            client.submit_sums({"age": age}, examples=1)
    job.wait(30)
    assert (job.totals().sums["age"], job.weights()) == (150, {})
    for needs_one in (
        lambda: job.configure(rounds=1),
        lambda: job.fork("other", rounds=1),
        lambda: coordinator.create_job("other", {}, rounds=0),
    ):
        with pytest.raises(InvalidRequest, match="no tensor to train"):
            needs_one()


@pytest.mark.parametrize("who", [{"sites": [*"abc"]}, {"min_clients": 3}])
def test_a_job_without_rounds_is_scored_by_each_site_whenever_it_comes(federate, who):
    sites = federate(filled(1), manual=False, rounds=0, presence_timeout=1e-3, **who)
    random = np.random.default_rng(0)
    labels = random.integers(2, size=(3, 200))
    scores = 1 / (1 + np.exp(random.normal(np.arange(3)[:, None] - labels)))
    for name, *rows in zip("abc", labels, scores, strict=True):
        assert sites.job.status().state == "evaluating"
        result = Evaluation.from_scores(*rows)
        sites.job.configure(presence_timeout=60)
        assert list(sites[name].rounds(evaluate=lambda _, result=result: result)) == []
        sites.die(name)
        sites.job.configure(presence_timeout=1e-3)
    sites.job.wait(30)
    (scored,) = sites.job.evaluations()
    expected = roc_auc_score(labels.ravel(), scores.ravel())
    assert scored.metrics["pooled_auc"] == pytest.approx(expected, abs=0.002)
    assert (scored.model, scored.metric_sites["pooled_auc"]) == (0, 3)


@pytest.mark.slow
def test_a_masked_score_waits_for_a_site_that_was_killed_after_scoring(federate, tmp_path):
    sites = federate(manual=False, rounds=0, sites=[*"abc"], secure_aggregation=True)
    result = Evaluation(loss=1, examples=20, sums={"n": 2})

    def score(name):
        client = sites.join(name, state_dir=tmp_path / name)[name]
        return threads.submit(lambda: list(client.rounds(evaluate=lambda _: result)))

    with ThreadPoolExecutor() as threads, closing(sites):
        stopped = score("a")
        eventually(lambda: "a" not in sites.job.status().waiting_for)
        parts_of(sites["a"]).calls.connection.close()  # as a kill would, it tells nobody
        stopped.exception()
        score("b"), score("c")
        eventually(lambda: sites.job.status().waiting_for == ())
        score("a")
        assert sites.job.totals(0, timeout=30).sums["n"] == 6


def test_a_members_bytes_count_its_sums_and_its_last_downloads(federate):
    sites = federate(manual=False, sums={"s": 5}, min_sum_sites=1, min_clients=1, rounds=1)
    sites["a"].submit_sums({"s": np.ones(5)}, examples=1)
    sites["a"].totals()
    sites.answer("a")
    list(sites["a"].rounds(evaluate=scoring(0)))
    sites["a"].weights()
    member, sums, model = sites.job.wait(30).members["a"], 5 * 8, 3 * 8
    # The round's weights and correction, the model to score, and the model to keep.
    assert (member.bytes_down, member.bytes_up) == (sums + 4 * model, sums + model)
