"""The sums that come with evaluations, and the pooled AUC."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from fedscaffold import Evaluation, InvalidRequest, ModelNotFound, WrongState
from fedscaffold.v1 import aggregation_pb2 as pb
from tests.support.federation import returning


def evaluate(sites, model, **values):
    for name, value in values.items():
        result = Evaluation(loss=1, examples=10, sums={"n": value, "row": [0, -value]})
        sites[name]._calls.submit_evaluation(name, model, result)


def next_model(sites):
    sites.run_round({"a": returning(1)})


def run_sites(sites, evaluators):
    def run(name):
        for round in sites[name].rounds(evaluate=evaluators[name]):
            round.submit({"w": round.weights["w"] + 1}, lr_sum=1)

    sites.join(*evaluators)
    with ThreadPoolExecutor(len(evaluators)) as pool:
        list(pool.map(run, evaluators))
    return sites.job.wait(60)


def test_a_total_is_published_once_when_the_next_model_exists(federate):
    sites = federate()
    evaluate(sites, 0, a=1, b=2, c=4)
    evaluate(sites, 0, a=100)
    with pytest.raises(TimeoutError, match="evaluating model 0"):
        sites.job.totals(0, timeout=0)
    evaluate(sites, 0, d=8)
    next_model(sites)
    evaluate(sites, 0, late=16)
    totals = sites.job.totals(0)
    assert {name: each.tolist() for name, each in totals.sums.items()} == {"n": 15, "row": [0, -15]}
    assert (totals.members, totals.examples) == (tuple("abcd"), 40)
    (evaluation,) = sites.job.evaluations()
    assert [each.sums for each in evaluation.members.values()] == [{}] * 5


def test_a_total_of_too_few_sites_is_never_shown(federate):
    sites = federate()
    evaluate(sites, 0, a=1, b=2)
    next_model(sites)
    evaluate(sites, 0, c=4)
    with pytest.raises(WrongState, match="cover 2 of the 3 members"):
        sites.job.totals(0)
    next_model(sites)
    with pytest.raises(ModelNotFound, match="came with sums"):
        sites.job.totals(1)


def test_a_total_that_differs_from_an_earlier_one_by_enough_sites_is_shown(federate):
    sites = federate(min_sum_sites=2)
    for model, names in enumerate(["ab", "abc", "abc", "abcd", "ab"]):
        evaluate(sites, model, **dict.fromkeys(names, 1))
        next_model(sites)
    assert [sites.job.totals(model).sums["n"] for model in (0, 3, 4)] == [2, 4, 2]
    for model in (1, 2):
        with pytest.raises(WrongState, match="differ from an earlier model's by 'c' alone"):
            sites.job.totals(model)


def test_a_site_cannot_read_the_totals_of_an_evaluation(federate):
    sites = federate()
    request = pb.FetchTotalsRequest(job={"name": sites.job.name}, member="a", model=0)
    with pytest.raises(grpc.RpcError, match="only the coordinator"):
        list(sites["a"]._calls.connection.aggregation.FetchTotals(request))


@pytest.mark.parametrize(
    ("sum", "message"),
    [
        ({"positions": [0], "values": [np.inf]}, "'row' holds NaN, infinity"),
        ({"positions": [2], "values": [1]}, "'row' needs a position for each value"),
        ({"positions": [1, 1], "values": [1, 1]}, "'row' needs a position for each value"),
        ({"positions": [0], "values": []}, "'row' needs a position for each value"),
        ({"spec": {"name": "row", "shape": [3]}}, r"'row' has shape \(3,\), not \(2,\)"),
        ({"spec": {"name": "row", "shape": [10**6]}}, "the limit is 300000"),
    ],
)
def test_a_malformed_sum_is_refused_by_name_with_its_evaluation(federate, sum, message):
    sites = federate()
    evaluate(sites, 0, a=1)
    sums = [{"spec": {"name": "n"}}, {"spec": {"name": "row", "shape": [2]}} | sum]
    job = {"name": sites.job.name}
    request = pb.SubmitEvaluationRequest(job=job, member="b", examples=1, sums=sums)
    with pytest.raises(grpc.RpcError, match=message):
        sites["b"]._calls.connection.aggregation.SubmitEvaluation(request)
    with pytest.raises(InvalidRequest, match="'n' holds NaN"):
        evaluate(sites, 0, b=np.nan)
    assert list(sites.job.evaluations()[0].members) == ["a"]


def test_the_largest_sums_fit_in_a_message(federate):
    sites, values = federate(min_sum_sites=1), np.arange(1.0, 300_001)
    sites["a"]._calls.submit_evaluation("a", 0, Evaluation(loss=0, examples=1, sums={"v": values}))
    next_model(sites)
    assert np.array_equal(sites.job.totals(0).sums["v"], values)


def test_keep_best_can_use_the_pooled_auc_where_the_mean_of_the_sites_misleads(federate):
    def scoring(labels, of_model_1, of_others):
        return lambda w: Evaluation.from_scores(labels, of_model_1 if w["w"][0] == 1 else of_others)

    evaluators = {
        "a": scoring([0, 1], [0.6, 0.4], [0.4, 0.6]),
        "b": scoring([0, 0], [0.1, 0.2], [0.8, 0.9]),
        "c": scoring([1, 1], [0.8, 0.9], [0.1, 0.2]),
    }
    options = {"keep_models": 1, "keep_best": ("pooled_auc", "max"), "averaging": 0.5}
    sites = federate(manual=False, min_clients=3, rounds=3, **options)
    status = run_sites(sites, evaluators)
    assert (status.best_model, status.kept_models) == (1, (1, 3))
    results = sites.job.evaluations()
    assert [each.metrics["auc"] for each in results] == [1, 0, 1, 1]
    assert [each.metrics["pooled_auc"] for each in results] == [1 / 9, 8 / 9, 1 / 9, 1 / 9]
    assert results[-1].metric_examples == {"accuracy": 6, "auc": 2, "loss": 6, "pooled_auc": 6}
    assert sites.job.evaluations(average=True)[0].metrics["pooled_auc"] == 1 / 9
    for model in (3, "average"):
        assert sites.job.totals(model).sums["confusion"].tolist() == [[1, 2], [2, 1]]


def test_the_last_total_of_a_job_that_was_finished_waits_for_its_sites(federate):
    sites = federate().join(*"abc")
    sites.job.finish()
    for name in "abc":
        with pytest.raises(TimeoutError):
            sites.job.totals(0, timeout=0)
        list(sites[name].rounds(evaluate=lambda _: Evaluation(loss=0, examples=1, sums={"n": 2})))
    assert sites.job.totals(0).sums["n"] == 6
