import pytest

from fedscaffold_service.report import timeline
from fedscaffold_service.report.job_pages import job_page, jobs_compared
from fedscaffold_service.report.metrics import Source
from fedscaffold_service.report.timeline import Timeline
from fedscaffold_service.store.results import Results
from tests.support.study import rolled_back, run_round

ROUNDS = 8


@pytest.fixture
def study(federate):
    made = federate()
    for number in range(ROUNDS):
        run_round(made, {"a": number / 10})
    return made


def test_the_service_is_asked_only_for_what_is_new(study, monkeypatch):
    followed = Timeline.whole(study.job)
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
    assert (models, sequences) == ([6, 7, 8], [8, 9])
    assert followed.evaluation["auc"].latest_overall() == {Source.MEAN: (8, 0.95)}
    changes = followed.changes
    followed.update(seconds=60)
    assert followed.changes == changes


def test_reading_in_pieces_shows_the_latest_first_and_ends_with_the_same_page(study):
    followed = Timeline(study.job)
    followed.update(seconds=0)
    assert followed.evaluation["auc"].latest_overall() == {Source.MEAN: (7, 0.7)}
    assert job_page(followed).incomplete
    for _ in range(ROUNDS):
        followed.update(seconds=0)
    assert job_page(followed) == job_page(Timeline.whole(study.job))


def test_a_result_filed_under_an_old_model_is_found_on_a_revisit(study, monkeypatch):
    monkeypatch.setattr(timeline, "_REST_PER_READ", 0)
    followed = Timeline.whole(study.job)
    study.job.record_metrics(1, {"f1": 0.5})
    followed.revisit_evaluations()
    followed.update(seconds=60)
    assert followed.evaluation["f1"].overall() == {Source.RECORDED: {1: 0.5}}


def test_following_in_pieces_gives_each_evaluation_once(study, monkeypatch):
    monkeypatch.setattr(timeline, "_READ_SECONDS", 0)
    study.job.finish()
    results = list(timeline.results_of(study.job))
    assert [each.model for each in results[::2]] == list(range(ROUNDS))
    assert [each.number for each in results[1::2]] == list(range(1, ROUNDS + 1))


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
    page = jobs_compared([Timeline.whole(rolled_back(federate).job)])
    assert "0.8 (mean of sites)" in page.sections["comparison"]
    (line,) = page.drawings["curves-0"].lines
    assert (line.rounds, line.values) == ([0, 1], pytest.approx([0.75, 0.8]))
