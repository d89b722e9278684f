from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import pytest

from fedscaffold import Evaluation, InvalidRequest, ModelNotFound, WrongState
from fedscaffold._tooling import connection_of, reference_of
from fedscaffold.v1 import coordinator_pb2 as pb
from fedscaffold_service.jobs import branching
from tests.support.federation import filled, returning
from tests.support.waiting import eventually


def trained(federation, *values):
    """Model n has the nth value."""
    for value in values:
        federation.run_round({"a": returning(value), "b": returning(value)})
    return federation.job


def test_the_next_model_is_a_copy_and_every_variate_is_the_initial_one(federate):
    federation = federate(initial_variates=filled(5))
    job = trained(federation, 1, 1000)
    open_round = federation.invite("a")
    assert job.rollback(1) == 3
    assert open_round.submit(filled(7), lr_sum=1).status == "stale"
    assert [job.variates(name)["w"][0] for name in (None, "a", "b")] == [5, 5, 5]
    assert [
        (s.number, s.rolled_back_to, bool(s.discarded)) for s in job.history(discarded=True)
    ] == [
        (1, None, False),
        (2, None, False),
        (3, None, True),
        (3, 1, False),
    ]
    round = federation.invite("a")
    assert (round.number, round.weights["w"][0], round.correction["w"][0]) == (4, 1, 0)
    round.submit(filled(-1), lr_sum=1)
    job.close_round()
    assert [job.variates(name)["w"][0] for name in (None, "a", "b")] == [3.5, 2, 5]
    assert (job.status().kept_models, job.weights(3)["w"][0]) == ((2, 3, 4), 1)


def test_momentum_and_the_average_start_afresh(federate):
    federation = federate(server_momentum=0.5, averaging=0.5)
    job = trained(federation, 2, 1000)
    job.rollback(1)
    assert job.weights("average")["w"][0] == 2
    trained(federation, 6)
    assert (job.weights()["w"][0], job.weights("average")["w"][0]) == (6, 4)


def test_the_copy_keeps_the_precision_that_a_16_bit_download_hides(federate):
    """Each step is 3/8 of the distance between bfloat16 values, so it takes two to show."""
    federation = federate(filled(1, ml_dtypes.bfloat16), server_learning_rate=0.375)
    job = trained(federation, 1 + 2**-7)
    job.rollback(1)
    assert job.weights()["w"][0] == 1
    assert trained(federation, 1 + 2**-7).weights()["w"][0] == 1 + 2**-7


def test_an_undone_model_cannot_be_the_best(federate):
    federation = federate(keep_best=("auc", "max"))
    job = trained(federation, 1, 2, 3)
    for model in (1, 2, 3):
        job.record_metrics(model, {"auc": model})
    assert job.status().best_model == 3
    job.rollback(1)
    job.record_metrics(2, {"auc": 9})
    trained(federation, 5, 6, 7)
    assert (job.status().best_model, job.status().kept_models) == (1, (1, 5, 6, 7))
    assert job.weights(job.rollback("best"))["w"][0] == 1


def test_a_model_that_is_not_kept_is_refused_with_those_that_are(federate):
    job = trained(federate(keep_models=2), 1, 2, 3)
    for action in (job.rollback, lambda model: job.fork("never", model)):
        with pytest.raises(ModelNotFound, match=r"no longer keeps model 1; it keeps 2-3$"):
            action(1)
        with pytest.raises(ModelNotFound, match="no model 4 yet"):
            action(4)
    for wrong in (None, "average", -1, 1.5, True):
        with pytest.raises(InvalidRequest):
            job.rollback(wrong)
    assert job.status().model == 3


def test_the_list_of_kept_models_reaches_back_to_the_best(federate):
    federation = federate(keep_models=6, keep_best=("auc", "max"))
    trained(federation, 1).record_metrics(1, {"auc": 1})
    with pytest.raises(ModelNotFound, match=r"it keeps 1, 3-8$"):
        trained(federation, *range(2, 9)).rollback(2)


def test_a_repeated_request_acts_once(federate, coordinator):
    job = trained(federate(), 1)
    request = pb.RollBackJobRequest(job=reference_of(job), model=0, request_id="same")
    stub = connection_of(coordinator).coordinator
    with ThreadPoolExecutor(4) as pool:
        assert {reply.model for reply in pool.map(stub.RollBackJob, [request] * 4)} == {2}
    assert job.status().model == 2


def test_a_round_that_closes_during_the_copy_is_undone_too(federate, monkeypatch):
    federation, copy = federate(keep_models=1), branching._copy
    job = trained(federation, 1)

    def overtaken(*arguments):
        trained(federation, 1000)
        return copy(*arguments)

    monkeypatch.setattr(branching, "_copy", overtaken)
    assert job.rollback(1) == 3
    assert (job.weights()["w"][0], job.variates()["w"][0]) == (1, 0)


def test_a_warm_start_cannot_be_rolled_over(federate):
    with pytest.raises(WrongState, match="warm start"):
        federate(warm_start=True).job.rollback(0)


def test_sites_carry_on_in_an_automatic_job_and_a_failed_one_resumes(federate):
    federation = federate(manual=False, rounds=4, accept_failures=False, max_attempts=1)
    federation.join("a", "b").answer("a", "b", step=1000)
    federation.fetch("a").fail("diverged")
    job = federation.job
    eventually(lambda: job.status().state == "failed")
    assert job.rollback(0) == 2
    federation.answer("a", "b", "a", "b")
    assert [federation.fetch(name) for name in "ab"] == [None, None]
    assert (job.wait(60).model, job.weights()["w"][0]) == (4, 2)


def test_the_final_evaluation_turns_to_the_copy_and_a_finished_job_stays_so(federate):
    federation = federate(manual=False, rounds=1, presence_timeout=3600)
    federation.join("a", "b").answer("a", "b")
    job = federation.job
    assert federation.fetch("a") is None
    job.rollback(0)
    rounds = federation["b"].rounds(evaluate=lambda w: Evaluation(loss=w["w"][0], examples=1))
    assert (list(rounds), job.wait(60).model) == ([], 2)
    assert [(each.model, each.loss) for each in job.evaluations()] == [(2, 0)]
    job.rollback(1)
    assert (job.status().state, job.weights()["w"][0]) == ("finished", 1)


@pytest.mark.parametrize("target", [lambda job: 1, lambda job: job.status().model])
def test_rollbacks_in_a_row_keep_no_more_than_keep_models(federate, target):
    sites = federate(keep_models=2)
    sites.run_round({"a": returning(7)})
    for _ in range(6):
        sites.job.rollback(target(sites.job))
        assert len(sites.job.status().kept_models) == 2
    assert sites.job.weights()["w"].tolist() == [7] * 3
