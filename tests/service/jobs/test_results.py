"""History, evaluation, kept models and the end of a job."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedscaffold import Evaluation, InvalidUpdate, ModelNotFound, PrivacySpent
from tests.support.federation import filled, returning
from tests.support.waiting import eventually


def train_in_threads(sites, evaluators):
    def train(client, evaluate):
        for round in client.rounds(evaluate=evaluate):
            round.submit({"w": round.weights["w"] + 1}, lr_sum=1)

    threads = [threading.Thread(target=train, args=(sites[n], e)) for n, e in evaluators.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sites.job.wait(60)


def test_the_history_says_who_did_what(federate):
    sites, began = federate(filled(0, shape=4), weighting="uniform"), time.time()
    sites.join("a", "b", "failing", "silent")
    sites.job.open_round()
    spent = PrivacySpent(epsilon=1.5, delta=1e-5)
    sites.fetch("a").submit(filled(3, shape=4), lr_sum=1, examples=1, metrics={"loss": 8, "auc": 1})
    sites.fetch("b").submit(
        filled(-1, shape=4),
        variate=filled(7, shape=4),
        examples=3,
        metrics={"loss": 4},
        privacy=spent,
    )
    sites.fetch("failing").fail("disk\x1b[31m full")
    summary = sites.job.close_round()
    assert sites.job.history() == [summary]
    assert summary.metrics == {"auc": 1, "loss": 5}
    assert began <= summary.opened_at <= summary.closed_at <= time.time()
    a, b, failing, silent = summary.participants.values()
    # c is (−3 + 7 + 0 + 0) / 4, and a norm over four equal elements doubles their value.
    assert (a.update_norm, a.drift, a.bytes_down, a.bytes_up) == (6, 8, 64, 32)
    assert (b.update_norm, b.drift, b.bytes_up, b.privacy) == (2, 12, 64, spent)
    assert (failing.outcome, failing.reason) == ("failed", r"disk\x1b[31m full")
    assert (silent.outcome, silent.bytes_down, silent.seconds) == ("late", 0, None)
    assert sites.job.status().members["b"].privacy == spent


@pytest.mark.slow
def test_a_round_too_large_for_one_message_comes_whole(federate):
    sites, metrics = federate(), {f"{n:0250}": n for n in range(31)}
    names = [f"site-{n:03}" for n in range(150)]
    sites.run_round({n: lambda r: r.submit(filled(1), lr_sum=1, metrics=metrics) for n in names})
    (summary,) = sites.job.history()
    assert summary.counted == names
    assert summary.participants[names[-1]].metrics == metrics


@pytest.mark.parametrize(("weighted", "offset"), [(True, 7.5), (False, 5)])
def test_every_model_is_evaluated_once_by_each_site(federate, weighted, offset):
    def evaluator(added, examples):
        return lambda w: Evaluation(loss=w["w"][0] + added, examples=examples, metrics={"m": added})

    sites = federate(manual=False, min_clients=3, rounds=3, weighted_eval_losses=weighted)
    status = train_in_threads(
        sites, {"a": evaluator(0, 1), "b": evaluator(10, 3), "declines": None}
    )
    assert (status.state, status.model) == ("finished", 3)
    assert [(e.model, e.loss, e.metrics, e.examples) for e in sites.job.evaluations()] == [
        (model, model + offset, {"m": offset}, 4) for model in range(4)
    ]


def test_a_restarted_sites_second_evaluation_changes_nothing(federate):
    sites = federate(manual=False, min_clients=1)
    for loss in (1, 2):
        next(sites.join("a")["a"].rounds(evaluate=lambda _, x=loss: Evaluation(loss=x, examples=1)))
    assert [evaluation.loss for evaluation in sites.job.evaluations()] == [1]


@pytest.mark.slow
def test_a_slow_final_evaluation_is_waited_for_and_an_idle_site_is_not(federate):
    sites = federate(manual=False, rounds=1, presence_timeout=1.5).join("slow", "idle")
    for name in ("slow", "idle"):  # the job waits only for sites that evaluate
        round = next(sites[name].rounds(evaluate=lambda _: Evaluation(loss=1, examples=1)))
        round.submit(round.weights, variate=round.correction)
    states = []

    def evaluate(weights):
        time.sleep(2)
        states.append(sites.job.status().state)
        return Evaluation(loss=1, examples=1)

    assert train_in_threads(sites, {"slow": evaluate}).state == "finished"
    assert states == ["evaluating"]


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 1)])
def test_the_best_model_is_kept_beside_the_latest(federate, mode, best):
    scores = [0.5, 0.1, 0.9, 0.9, 0.3, 0.4, 0.2]
    sites = federate(manual=False, min_clients=1, rounds=6, keep_models=2, keep_best=("auc", mode))

    def evaluate(weights):
        return Evaluation(loss=0, examples=1, metrics={"auc": scores[round(weights["w"][0])]})

    status = train_in_threads(sites, {"a": evaluate})
    assert (status.kept_models, status.best_model) == ((best, 5, 6), best)
    for reader in (sites.job, sites["a"]):
        assert [reader.weights(model)["w"][0] for model in ("best", 5, None)] == [best, 5, 6]
    for model, message in [(4, "no longer keeps model 4"), (7, "no model 7 yet")]:
        with pytest.raises(ModelNotFound, match=message):
            sites.job.weights(model)


def test_the_coordinators_own_metrics_choose_the_best_model(federate):
    sites = federate(keep_models=1, keep_best=("loss", "min"))
    with pytest.raises(ModelNotFound, match="no best model yet"):
        sites.job.weights("best")
    for model, loss in enumerate([3, 1, 2, 4], start=1):
        sites.run_round({"a": returning(model)})
        sites.job.record_metrics(model, {"loss": loss})
        sites.job.record_metrics(model, {"auc": np.float32(0.5)})
    assert_array_equal(sites.job.weights("best")["w"], 2)
    assert [(e.loss, e.metrics) for e in sites.job.evaluations()][1] == (1, {"auc": 0.5})


def test_finishing_by_hand_drops_the_open_round_and_more_rounds_resume(federate):
    sites = federate(manual=False).join("a", "b")
    sites.answer("a", "b", "a")
    with pytest.raises(TimeoutError):
        sites.job.wait(0.05)
    sites.job.finish()
    assert (sites.job.wait(0).model, sites.fetch("b")) == (1, None)
    sites.job.configure(rounds=2)
    assert train_in_threads(sites.join("a", "b"), {"a": None, "b": None}).model == 2
    assert [summary.number for summary in sites.job.watch()] == [1, 2]
    assert_array_equal(sites.job.weights()["w"], 2)


def test_fewer_rounds_than_have_run_end_the_job(federate):
    sites = federate(manual=False, min_clients=1)
    sites.answer("a", "a")
    eventually(lambda: sites.job.status().model == 2)
    sites.job.configure(rounds=1)
    assert (sites.fetch("a"), sites.job.wait(60).model) == (None, 2)


def test_the_record_says_how_many_rows_each_mean_covers(federate):
    sites, results = federate(), {"a": (900, np.nan), "b": (100, 0.9)}
    sites.join(*results).job.open_round()
    for name, (examples, auc) in results.items():
        metrics = {"auc": auc, "accuracy": 1}
        result = Evaluation(loss=0, examples=examples, metrics=metrics)
        round = next(sites[name].rounds(evaluate=lambda _, result=result: result))
        round.submit(round.weights, lr_sum=1, examples=examples, metrics=metrics)
    for record in (sites.job.close_round(), sites.job.evaluations()[0]):
        assert record.metrics["auc"] == 0.9
        assert (record.metric_examples["auc"], record.metric_examples["accuracy"]) == (100, 1000)


def test_the_end_does_not_wait_for_sites_that_never_evaluate(federate):
    sites = federate(manual=False, rounds=1, presence_timeout=3600).join(*"ab")
    sites.answer(*"ab")
    assert sites.job.wait(60).state == "finished"


def test_the_status_leads_with_the_reason_why_updates_were_refused(federate):
    sites = federate(manual=False).join(*"ab")
    for name in "ab":
        round = sites.fetch(name)
        with pytest.raises(InvalidUpdate):
            round.submit({"w": np.full(3, np.nan)}, lr_sum=1)
    round.fail("giving up")
    cause = "the update of 'a', 'b' was refused: tensor 'w' holds NaN or infinity"
    assert sites.job.status().detail.startswith(cause)
    sites.answer(*"ab")
    assert "refused" not in sites.job.status().detail


def test_five_sites_with_500_metrics_each_get_all_their_means(federate):
    sites = federate()
    for name in "abcde":
        result = Evaluation(loss=0, examples=1, metrics={f"{name}{n}": n for n in range(500)})
        sites[name]._calls.submit_evaluation(name, 0, result)
    assert len(sites.job.evaluations()[0].metrics) == 2500
