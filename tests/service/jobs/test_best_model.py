import pytest

from fedscaffold import Evaluation, ModelNotFound
from fedscaffold_service.store.results import Results
from tests.support.federation import returning


def test_a_round_reads_only_new_results_however_many_models_are_kept(federate, monkeypatch):
    read, of_models = [], Results.of_models
    monkeypatch.setattr(
        Results, "of_models", lambda s, m, *a: read.extend(m) or of_models(s, m, *a)
    )
    federation = federate(keep_models=100_000, keep_best=("auc", "max"))
    for model in range(8):
        federation.job.record_metrics(model, {"auc": -abs(model - 3)})
        federation.run_round({"a": returning(1)})
    assert (federation.job.status().best_model, read) == (3, list(range(8)))


def test_the_best_follows_corrected_results_and_a_new_metric(federate):
    federation = federate(keep_best=("auc", "max"))
    job = federation.job
    federation.run_round({"a": returning(1)})
    for model, metrics, best in [
        (0, {"auc": 0.5, "loss": 2}, 0),
        (1, {"auc": 0.9, "loss": 1}, 1),
        (1, {"auc": 0.1}, 0),
    ]:
        job.record_metrics(model, metrics)
        assert job.status().best_model == best
    job.configure(keep_best=("loss", "min"))
    assert job.status().best_model == 1


def score(sites, **losses):
    """Each named site evaluates the latest model, and then trains from it."""
    sites.job.open_round(losses)
    for name, loss in losses.items():
        result = loss and Evaluation(loss=loss, examples=10)
        returning(1)(next(sites[name].rounds(evaluate=lambda _, result=result: result)))
    sites.job.close_round()


def test_a_model_that_the_hardest_site_did_not_score_is_not_the_best(federate):
    sites = federate(keep_best=("loss", "min"), keep_models=1).join("easy", "hard")
    score(sites, easy=3, hard=90)
    score(sites, easy=1, hard=None)
    score(sites, easy=2, hard=50)
    score(sites, easy=2, hard=60)
    assert sites.job.status().best_model == 2


def test_after_a_departure_the_models_are_compared_on_the_sites_that_stay(federate):
    sites = federate(keep_best=("loss", "min"), keep_models=1).join("easy", "hard")
    score(sites, easy=2, hard=90)
    sites["hard"].leave()
    score(sites, easy=3)
    assert sites.job.status().best_model == 0
    score(sites, easy=1)
    assert sites.job.status().best_model == 2


def test_a_site_that_leaves_at_the_end_does_not_change_the_best(federate):
    sites = federate(keep_best=("loss", "min"), rounds=2).join("easy", "hard")
    score(sites, easy=1, hard=90)
    score(sites, easy=2, hard=10)
    sites["hard"].leave()
    assert sites.job.status().best_model == 1


def test_the_first_score_that_comes_too_late_for_keep_best_raises_and_is_recorded(federate):
    sites = federate(keep_best=("loss", "min"))
    for _ in range(4):
        sites.run_round({"a": returning(1)})
    sites.job.record_metrics(0, {"auc": 0.5})
    with pytest.raises(ModelNotFound, match=r"too late for keep_best.*keep_models above 4"):
        sites.job.record_metrics(0, {"loss": 1})
    assert sites.job.evaluations()[0].loss == 1


def test_a_job_that_samples_its_sites_says_how_to_keep_the_best(federate, caplog):
    federate(keep_best=("loss", "min"), fraction=0.5)
    assert "give that to job.record_metrics" in caplog.text


def test_a_site_that_no_longer_evaluates_does_not_hold_the_best_at_model_0(federate):
    sites = federate(keep_best=("loss", "min"), keep_models=1).join("a", "b")
    score(sites, a=9, b=9)
    for loss in (2, 3):
        sites.job.open_round()
        returning(1)(sites.fetch("b"))
        returning(1)(
            next(sites["a"].rounds(evaluate=lambda _, x=loss: Evaluation(loss=x, examples=1)))
        )
        sites.job.close_round()
    assert sites.job.status().best_model == 1
