import random

import pytest

from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.ranking import Criterion, KeptModels, Ranking
from tests.service.rules.scenario import Scenario


def scored(model, **metrics):
    return ModelResults(model, {}, metrics)


def ranking_by(metric, mode):
    return Ranking(Criterion(metric, mode, weighted=True, departed=frozenset()))


def after_rounds(count, **options):
    job = Scenario("a", **options)
    for _ in range(count):
        job.run_round()
    return job


@pytest.mark.parametrize(
    ("keep_best", "best"), [(("auc", "max"), 1), (("auc", "min"), 3), (("f1", "max"), None)]
)
def test_the_best_model_is_the_earliest_with_the_best_score(keep_best, best):
    ranking = ranking_by(*keep_best)
    ranking.update([scored(3, auc=0.1), scored(2, auc=0.9), scored(1, auc=0.9), scored(0)])
    assert ranking.best(KeptModels(after_rounds(3, keep_models=9).state)) == best


def test_a_model_that_is_newer_than_the_question_waits_its_turn():
    job, ranking = after_rounds(1), ranking_by("auc", "max")
    earlier = KeptModels(job.state)
    job.run_round()
    ranking.update([scored(1, auc=0.5), scored(2, auc=0.9)])
    assert (ranking.best(earlier), ranking.best(KeptModels(job.state))) == (1, 2)


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_search_of_every_kept_model(seed):
    chance, job = random.Random(seed), Scenario("a")
    ranking, scores = ranking_by("loss", "min"), {}
    for _ in range(200):
        job.configure(keep_models=chance.choice([1, 4, 30, 30, 30]))
        for model in chance.choices(range(job.record.model + 1)[-8:], k=3):
            scores[model] = chance.randrange(20)
            ranking.update([scored(model, loss=scores[model])])
        kept = KeptModels(job.state)
        assert kept.models == sorted(job.state.models)
        expected = min(((scores[n], n) for n in kept.models if n in scores), default=(0, None))[1]
        assert ranking.best(kept) == expected
        job.submit("a")
        job.close(best=expected)
