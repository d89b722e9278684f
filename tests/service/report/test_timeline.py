import pytest

from fedscaffold import Evaluation, JobFailed
from fedscaffold_service.report import timeline
from fedscaffold_service.report.job_pages import job_page, jobs_compared
from fedscaffold_service.report.timeline import Timeline
from fedscaffold_service.store.results import Results
from tests.support.pages import Html
from tests.support.study import evaluate, rolled_back, run_round

ROUNDS = 8


@pytest.fixture
def study(federate):
    made = federate()
    for number in range(ROUNDS):
        run_round(made, {"a": number / 10})
    return made


def latest(followed, metric="auc"):
    (result,) = followed.latest(metric)
    return result.model, result.value


def test_the_service_is_asked_only_for_what_is_new(study, monkeypatch):
    followed = Timeline.read(study.job)
    run_round(study, {"a": 0.95})
    models, sequences = [], []
    of_models, history_page = Results.of_models, Results.history_page
    monkeypatch.setattr(
        Results, "of_models", lambda s, m, *a: models.extend(m) or of_models(s, m, *a)
    )
    monkeypatch.setattr(
        Results, "history_page", lambda s, n: sequences.append(n) or history_page(s, n)
    )
    followed.update(seconds=60)
    assert (models, sequences) == ([8], [8, 9])
    assert latest(followed) == (8, 0.95)
    changes = followed.changes
    followed.update(seconds=60)
    assert followed.changes == changes


def test_reading_in_pieces_shows_the_latest_first_and_ends_with_the_same_page(study, monkeypatch):
    monkeypatch.setattr(timeline, "_RESULTS_PER_READ", 1)
    followed = Timeline(study.job)
    followed.update(seconds=0)
    assert latest(followed) == (7, 0.7)
    assert job_page(followed).incomplete
    for _ in range(ROUNDS):
        followed.update(seconds=0)
    assert job_page(followed) == job_page(Timeline.read(study.job))


def test_a_result_filed_under_an_old_model_is_found_at_the_next_look(study):
    followed = Timeline.read(study.job)
    changes = followed.changes
    study.job.record_metrics(1, {"f1": 0.5})
    followed.update(seconds=60)
    assert (latest(followed, "f1"), followed.changes > changes) == ((1, 0.5), True)


@pytest.mark.slow
def test_a_large_job_is_sampled_yet_keeps_every_round_its_totals_and_its_best_model(
    federate, monkeypatch
):
    study = federate(keep_best=("auc", "max"))
    for model in range(12):
        auc = 0.9 if model == 1 else 0.7
        run_round(study, {"a": auc, "b": auc}, failing={"b": "no GPU"} if model == 4 else {})
    for name, value in {
        "DETAILED_ROUNDS": 2,
        "FEWEST_SAMPLED": 1,
        "MOST_SAMPLED_RESULTS": 6,
    }.items():
        monkeypatch.setattr(timeline, f"_{name}", value)
    sampled, history = Timeline.read(study.job), study.job.history()
    assert sorted(sampled.evaluators) == [0, 1, 4, 8, 10, 11]
    assert sorted(sampled.drift.of_sites(["a"])["a"]) == [4, 8, 10, 11, 12]
    assert [(each.counted, each.members, each.bytes_moved) for each in sampled.attempts] == [
        (len(each.counted), 2, each.bytes_down + each.bytes_up) for each in history
    ]
    assert (sampled.counts["b"].missed, sampled.best().value) == ({"failed": 1}, 0.9)
    assert "about one in 4 of its older rounds" in job_page(sampled).sections["progress"]
    assert len(Timeline.read(study.job, "whole").evaluators) == 12


def test_following_in_pieces_gives_each_evaluation_once(study, monkeypatch):
    monkeypatch.setattr(timeline, "_READ_SECONDS", 0)
    study.job.finish()
    results = list(timeline.results_of(study.job))
    assert [each.model for each in results[::2]] == list(range(ROUNDS))
    assert [each.number for each in results[1::2]] == list(range(1, ROUNDS + 1))


def test_a_job_that_fails_gives_its_last_evaluation_first(federate):
    sites = federate(manual=False, min_clients=1, accept_failures=False, max_attempts=1)
    next(sites["a"].rounds(evaluate=lambda _: Evaluation(loss=7, examples=20))).fail("no GPU")
    results = timeline.results_of(sites.job)
    assert next(results).loss == 7
    with pytest.raises(JobFailed):
        next(results)


def test_a_rollback_to_an_undone_model_brings_its_rounds_back(federate):
    study = federate(keep_models=20)
    followed = Timeline(study.job)

    def undone_after(rounds, model):
        for _ in range(rounds):
            run_round(study, {"a": 0.5})
        study.job.rollback(model)
        followed.update(seconds=60)
        return followed.undone.spans

    assert undone_after(3, model=1) == [(2, 3)]  # which makes model 4
    assert undone_after(1, model=4) == [(2, 3), (5, 5)]
    assert undone_after(0, model=6) == [(2, 3), (5, 5)]
    assert undone_after(0, model=2) == [(3, 7)]


def test_a_comparison_leaves_out_undone_rounds(federate):
    page = jobs_compared([Timeline.read(rolled_back(federate).job)])
    row = Html(page.sections["comparison"]).rows[1]
    assert row[3] == "1 (rollbacks took 3)"
    assert row[5] == "0.8 (mean of sites, after round 1, 2 of 2 sites on 200 rows)"
    (line,) = page.drawings["curves-0"].lines
    assert (line.rounds, line.values) == ([0, 1], pytest.approx([0.75, 0.8]))


def test_a_comparison_gives_each_figure_its_own_round(federate):
    study = federate()
    for name in "abc":
        evaluate(study, name, 0, Evaluation.from_scores([0, 1], [0.2, 0.7]))
    for _ in range(3):
        run_round(study, dict.fromkeys("abc", 0.75))
    row = Html(jobs_compared([Timeline.read(study.job)]).sections["comparison"]).rows[1]
    assert row[5] == (
        "1 (sites pooled, for the initial model, 3 of 3 sites on 6 rows); "
        "0.75 (mean of sites, after round 2, 3 of 3 sites on 300 rows)"
    )
