import os
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedscaffold import Coordinator, Evaluation, InvalidUpdate, Policy, PrivacySpent
from fedscaffold_service.report import page
from fedscaffold_service.report.dashboard.viewer import PageChoice, Viewer
from fedscaffold_service.report.job_pages import job_page
from fedscaffold_service.report.timeline import Timeline
from tests.support.federation import returning
from tests.support.pages import Html, curves_of
from tests.support.study import ARABIC, AUCS, MARKUP, MEAN_AUC, evaluate, rolled_back, run_round
from tests.support.waiting import eventually


@pytest.fixture
def report(cli, monkeypatch):
    """Without Plotly's 5 MB, which the tests in a browser cover."""
    monkeypatch.setattr(page, "scripts", dict)

    def write(job):
        cli("job", "report", job.name, "report.html")
        return Html(Path("report.html").read_text("utf-8"))

    return write


def row_of(html, first_cell):
    return next(row for row in html.rows if row[0] == first_cell)


def test_the_site_that_a_mean_hides_is_pointed_out(report, cli, federate):
    study = federate(rounds=10)
    run_round(study, AUCS)
    assert "to look at" not in report(study.job).text  # the initial model says nothing of a site
    run_round(study, AUCS)
    html = report(study.job)
    assert "1 site to look at" in html.text
    assert "Rounds done 2 of 10" in html.text
    assert html.rows[1][:3] == ["Lakeside", "Connected", "0.55 ⚠"]
    study.job.finish()
    for text in (html.text, *(cli("job", each, study.job.name) for each in ("status", "watch"))):
        assert (
            "Lakeside: AUC is 0.55 after round 1 on 100 rows, little or no better than chance, "
            "while a typical site has 0.88." in text
        )
    assert curves_of(html.drawings["evaluation-0"]) == {
        "mean of sites": pytest.approx({0: MEAN_AUC, 1: MEAN_AUC}),
        **{name: {0: auc, 1: auc} for name, auc in AUCS.items()},
    }


def test_it_says_who_took_part_and_why_not_as_text(report, federate):
    study = federate()
    run_round(study, AUCS, privacy=PrivacySpent(epsilon=1.5, delta=1e-5))
    run_round(study, AUCS, failing={MARKUP: "<script>no GPU"}, silent=[ARABIC])
    study.job.open_round()
    study.job.abort_round()
    study.job.open_round(["St Mary"])
    html = report(study.job)
    assert row_of(html, "2")[1] == "2 of 4 sites Lakeside, St Mary"
    assert f"{MARKUP} had an error: <script>no GPU" in row_of(html, "2")[2]
    assert f"{ARABIC} did not answer in time" in row_of(html, "2")[2]
    assert row_of(html, "3")[1].startswith("Not used:")
    assert {"1 of 2 had an error: 1 time", "ε = 1.5, δ = 1e-05"} <= set(row_of(html, MARKUP))
    assert "Waiting for St Mary, for under a minute." in html.text
    assert ({"a", "img"} & set(html.tags), html.tags.count("script")) == (set(), 1)


def test_drift_and_traffic_are_each_sites_own(report, federate):
    study = federate()
    summary = run_round(study, {"a": 0.9, "b": 0.9})
    html = report(study.job)
    site = dict(zip(html.rows[0], row_of(html, "b"), strict=True))
    assert site["Drift"] == "0.866"  # c_b = -1 and c = -1/2, in three coordinates
    assert site["Sent"] == f"{summary.participants['b'].bytes_up} B"
    moved = summary.bytes_down + summary.bytes_up
    assert curves_of(html.drawings["effort-2"]) == {"B, all sites": {1: moved}}


def test_the_coordinators_own_result_is_not_called_a_mean(report, federate):
    study = federate()
    run_round(study, AUCS)
    study.job.record_metrics(0, {"auc": 0.25})
    assert "AUC, recorded by the coordinator 0.25" in report(study.job).text


def test_the_pooled_auc_stands_beside_the_mean_of_sites(report, cli, federate):
    study = federate(keep_best=("pooled_auc", "max"))
    for name, low in {"a": 0.1, "b": 0.4, "c": 0.7}.items():
        evaluate(study, name, 0, Evaluation.from_scores([0, 1], [low, low + 0.1]))
    study.run_round({"a": returning(1)})
    # Each site ranks its own pair rightly, but only 6 of the 9 pairs of the pooled rows are.
    html = report(study.job)
    assert (
        "pooled 0.667 for the initial model, 3 of 3 sites on 6 rows AUC, mean of sites 1 "
        in html.text
    )
    curves = curves_of(html.drawings["evaluation-0"])
    assert (curves["sites pooled"], curves["mean of sites"]) == ({0: 6 / 9}, {0: 1})
    study.job.record_metrics(1, {"pooled_auc": 0.25})
    study.job.finish()
    lines = cli("job", "watch", study.job.name)
    assert "sites pooled: auc=0.6667  mean of sites: loss=" in lines
    assert "model 1  recorded by the coordinator: pooled_auc=0.25" in lines


def test_undone_rounds_are_marked_and_are_not_the_latest_result(report, federate):
    html = report(rolled_back(federate).job)
    assert "That undid rounds 2 to 3." in html.text
    assert "AUC, mean of sites 0.8 after round 1, 2 of 2 sites" in html.text
    assert "to look at" not in html.text
    assert [row[0] for row in html.rows[-4:]] == ["4", "3 (undone)", "2 (undone)", "1"]
    assert row_of(html, "4")[1] == "Rolled back to the model of round 1"
    assert html.drawings["evaluation-0"]["undone"] == [[2, 3]]
    assert curves_of(html.drawings["evaluation-0"])["b"] == {0: 0.7, 1: 0.8, 2: 0.3}
    assert curves_of(html.drawings["effort-0"])["took part"] == {1: 2, 2: 2, 3: 2}


def test_a_site_that_stopped_early_is_not_judged_by_its_old_result(report, federate):
    study = federate()
    for auc in (0.5, 0.55):
        run_round(study, {"a": auc, "b": auc, "early": auc - 0.15})
    for auc in (0.7, 0.8, 0.9):
        run_round(study, {"a": auc, "b": auc})
    html = report(study.job)
    assert "to look at" not in html.text
    assert row_of(html, "early")[2:5] == ["(0.4)", "(0.6)", "1"]
    assert row_of(html, "5")[1:3] == ["2 of 3 sites a, b", "1 other site not asked"]


def test_a_figure_that_lost_its_weakest_site_says_so_and_is_another_line(report, federate):
    study, strong = federate(), dict.fromkeys("abcd", 0.875)
    for aucs in (strong | {"weak": 0.5}, strong | {"weak": 0.5}, strong, strong):
        run_round(study, aucs)
    html = report(study.job)
    assert "mean of sites 0.875 after round 3, 4 of 5 sites on 400 rows" in html.text
    curves = curves_of(html.drawings["evaluation-0"])
    assert curves["mean of sites"] == {0: 0.8, 1: 0.8}
    assert curves["mean of sites, 4 of 5 sites"] == {2: 0.875, 3: 0.875}


def test_a_model_that_sites_are_still_testing_is_not_the_result(report, federate):
    study = federate()
    for _ in range(2):
        run_round(study, {"a": 0.8, "b": 0.8})
    evaluate(study, "a", 2, Evaluation(loss=0.1, examples=100, metrics={"auc": 0.99}))
    assert "mean of sites 0.8 after round 1, 2 of 2 sites" in report(study.job).text


def test_members_that_died_left_or_never_came_are_in_every_round_and_at_the_end(
    report, cli, federate
):
    study = federate(manual=False, rounds=4, min_clients=3, quorum=1, retire_after_rounds=2)
    study.job.add_site("never")
    study.job.enroll("silent")
    study.join("a", "dies", "leaves").answer("a", "dies", "leaves")
    study.fetch("dies").fail("no GPU")
    study.answer("leaves", "a")
    study.fetch("leaves")
    study["leaves"].leave()
    study.fetch("dies").fail("no GPU")
    study.answer("a", "a")
    assert study.fetch("a") is None
    study.job.wait(60)
    html = report(study.job)
    assert "Finished, with a problem It finished without 'dies', 'leaves', 'never'," in html.text
    assert [row_of(html, n)[1][:12] for n in "1234"] == [f"{n} of 5 sites" for n in (3, 2, 1, 1)]
    assert row_of(html, "4")[2] == (
        "dies had been set aside for missing rounds leaves had left never had not joined "
        "silent had been set aside for missing rounds"
    )
    assert "silent was not connected" in row_of(html, "1")[2]
    now = {name: row_of(html, name)[1] for name in ("a", "leaves", "never")}
    assert now == {"a": "Done", "leaves": "Left", "never": "Never joined"}
    assert "leaves: " not in html.text
    for text in (html.text, *(cli("job", each, study.job.name) for each in ("status", "watch"))):
        assert "dies: It missed too many rounds" in text
        assert "It last took part in round 1." in text
        assert "No round has had an update from it." in text


def test_a_site_that_dies_before_the_final_test_is_not_done(report, federate):
    study = federate(manual=False, rounds=1, min_clients=2).join("a", "dies")
    result = Evaluation(loss=0.5, examples=20)
    rounds = [study[name].rounds(evaluate=lambda _: result) for name in ("a", "dies")]
    for each in rounds:
        returning(1)(next(each))
    worker = threading.Thread(target=list, args=[rounds[0]])
    worker.start()
    eventually(lambda: len(study.job.evaluations()) == 2)
    study.job.finish()
    worker.join()
    html = report(study.job)
    assert (row_of(html, "a")[1], row_of(html, "dies")[1]) == ("Done", "Missing")
    assert "dies: It did not test the final model." in html.text
    assert "Finished, with a problem Its result may not hold at dies." in html.text


def test_a_finished_job_with_a_weak_site_has_a_problem_wherever_its_state_is(
    report, cli, federate, service
):
    study = federate()
    name, lead = study.job.name, "Finished, with a problem Its result may not hold at Lakeside."
    with closing(Viewer(lambda: Coordinator(service.address))) as viewer:

        def state(**choice):
            while (shown := viewer.page(PageChoice(**choice))).incomplete:
                pass
            return row_of(Html("".join(shown.sections.values())), name)[1]

        for _ in range(2):
            run_round(study, AUCS)
        assert "Finished" not in state()
        study.job.finish()
        assert (state(), state(), state(compared=(name,))) == (lead, lead, lead[:24])
    for text in (report(study.job).text, " ".join(cli("job", "status", name).split())):
        assert lead in text
    assert "Finished, with a problem" in cli("job", "list").partition(name)[2].splitlines()[0]


def test_the_time_taken_includes_the_wait_after_the_last_round(federate):
    study = federate()
    opened = run_round(study, AUCS).opened_at
    study.job.finish()
    timeline = Timeline.read(study.job)
    timeline.status = replace(timeline.status, since=opened + 480)
    assert "Time taken 8.0 min" in Html("".join(job_page(timeline).sections.values())).text


def test_a_job_that_has_not_converged_leads_with_that(report, cli, federate):
    study = federate(rounds=1, tolerance=1e-6)
    study.run_round({"a": returning(1)})
    for text in (report(study.job).text, " ".join(cli("job", "status", study.job.name).split())):
        assert "Finished, with a problem The model has not converged" in text
        assert "job configure --rounds" in text


def test_a_job_that_converged_early_does_not_look_cut_short(report, federate):
    study = federate(rounds=200, tolerance=1e-6)
    for _ in range(2):
        study.run_round({"a": returning(0)})
    text = report(study.job).text
    expected = "Finished Finished at model 2. It has stopped moving. Rounds done 2 of at most 200"
    assert expected in text


def test_a_job_that_waits_for_any_sums_names_those_who_have_not_come(report, federate):
    study = federate(manual=False, sums={"n": ()}, min_clients=3).join("a")
    study["a"].submit_sums({"n": 1}, examples=1)
    study.job.add_site("b")
    assert "Waiting for b, for under a minute." in report(study.job).text


def test_a_job_whose_updates_are_refused_leads_with_that(report, federate):
    study = federate(max_update_norm=0.1).join("a", "b")
    study.job.open_round()
    for name in "ab":
        with pytest.raises(InvalidUpdate):
            returning(5)(study.fetch(name))
    assert "with a problem The update of 'a', 'b' was refused: " in report(study.job).text


def test_a_wait_says_how_long_and_for_whom(report, cli, coordinator, job_name, monkeypatch):
    job = coordinator.create_job(job_name, {"w": 0.0}, sites=["x", "y", "z"])
    later = time.time() + 8 * 60 + 5
    clock = SimpleNamespace(time=lambda: later)
    monkeypatch.setattr("fedscaffold_service.report.job_pages.time", clock)
    monkeypatch.setattr("fedscaffold_service.cli.job.status.time", clock)
    for text in (report(job).text, " ".join(cli("job", "status", job_name).split())):
        assert "Waiting for sites Waiting for x, y, z, for 8 min." in text
        assert "fedscaffold member evict" in text
        assert "onnected 0 of 3" in text


def test_a_failed_jobs_discarded_attempts_name_each_site(report, federate):
    study = federate(manual=False, min_clients=2, accept_failures=False, max_attempts=2)
    study.join("a", "b").answer("a", "b")
    for _ in range(2):
        study.fetch("b").fail("no GPU")
    html = report(study.job)
    assert "Failed Job " in html.text
    assert [row[2] for row in html.rows if row[0] == "2"] == [
        "a was dropped: the round was discarded b had an error: no GPU"
    ] * 2
    assert "1 of 1 had an error: 2 times" in row_of(html, "b")
    assert "1 of 1" in row_of(html, "a")


def test_the_best_model_has_its_score(report, cli, federate):
    study = federate(keep_best=("auc", "max"))
    for auc in (0.5, 0.9996, 0.8):
        run_round(study, {"a": auc})
    assert "Best model's AUC, mean of sites 0.9996 after round 1, 1 of 1" in report(study.job).text
    assert "Best model's AUC 0.9996 (mean of" in cli("job", "status", study.job.name)


def test_a_classifier_has_a_calibration_plot(report, federate):
    study = federate()
    for name in "abc":  # each has 20 rows at each risk, of which 2 and 12 are cases
        labels = [1] * 2 + [0] * 18 + [1] * 12 + [0] * 8
        evaluate(study, name, 0, Evaluation.from_scores(labels, [0.2] * 20 + [0.8] * 20))
    study.run_round({"a": returning(1)})
    html = report(study.job)
    (drawing,) = (each for each in html.drawings.values() if each["across"] != "round")
    points = curves_of(drawing)["the model"]
    assert list(points) == pytest.approx([0.2, 0.8], abs=0.005)
    assert list(points.values()) == pytest.approx([0.1, 0.6])
    assert "predicted risk, for the initial model, 3 of 3 sites on 120 rows." in html.text


def test_a_report_is_written_though_a_lost_site_has_the_totals_withheld(report, federate):
    study = federate()
    for model, sites in enumerate(("abcd", "abc")):
        for name in sites:
            evaluate(study, name, model, Evaluation.from_scores([0, 1] * 20, [0.2, 0.7] * 20))
        study.run_round({"a": returning(1)})
    text = report(study.job).text
    assert "sites pooled 1 after round 1, 3 of 4 sites" in text
    assert "Calibration" not in text


def test_what_a_policy_refused_is_shown_with_its_site(report, cli, federate):
    study = federate().join("small", policy=Policy(min_rows=10))
    study.job.open_round()
    round = next(study["small"].rounds(evaluate=lambda _: Evaluation(loss=1, examples=3)))
    returning(1)(round)
    for text in (report(study.job).text, cli("job", "status", study.job.name)):
        assert "small: Its policy refused something (min_rows: " in text


def test_odd_columns_and_a_failed_command_are_shown_with_their_sites(report, cli, federate):
    study = federate(config={"columns": ["age", "chol", "sex"]}).join("Zurich", "broken")
    study["Zurich"].report_findings({"chol": "constant", "age": "empty", "sex": "empty"})
    study["broken"].report_failure("command")
    html = report(study.job)
    for text in (html.text, " ".join(cli("job", "status", study.job.name).split())):
        assert "with a problem 'broken' failed: its program stopped with an error." in text
        assert "Zurich: Columns “age”, “sex” are empty there. Column “chol” is constant" in text
    assert row_of(html, "broken")[1] == "Failed"
    study.job.finish()
    assert "Finished, with a problem" in cli("job", "list").partition(study.job.name)[2][:99]


def test_a_job_that_only_scores_names_its_weak_site(report, cli, federate):
    study = federate(manual=False, rounds=0, sites=list(AUCS)).join(*AUCS)
    for name, auc in AUCS.items():
        result = Evaluation(loss=1 - auc, examples=100, metrics={"auc": auc})
        evaluate(study, name, 0, result)
    study.job.finish()
    html = report(study.job)
    for text in (html.text, *(cli("job", each, study.job.name) for each in ("status", "watch"))):
        assert "Lakeside: AUC is 0.55 for the initial model on 100 rows" in text
    assert row_of(html, "St Mary")[1] == "Done"


def test_masks_and_a_restart_of_the_variates_are_shown(report, cli, federate, tmp_path):
    assert "Masks are off" in report(federate(name="clear").job).text
    study = federate(manual=False, secure_aggregation=True, min_clients=4)
    for name in "abcd":
        study.join(name, state_dir=tmp_path / name)
    study.answer(*"abcd")
    eventually(lambda: study.job.status().model == 1)
    study.job.evict("d")
    study.answer(*"abc")
    eventually(lambda: study.job.status().model == 2)
    study.job.finish()
    why = study.job.history()[-1].variates_restarted
    html = report(study.job)
    assert "departed" in why
    for text in (html.text, cli("job", "watch", study.job.name)):
        assert f"variates started afresh: {why}" in text
    assert why in cli("job", "history", study.job.name)
    for text in (html.text, cli("job", "status", study.job.name)):
        assert "Masks are on" in text


def test_metrics_past_the_limit_are_named_and_the_known_ones_kept(report, federate):
    study = federate()
    run_round(study, {"a": 0.9}, metrics={f"a{n:02}": n for n in range(12)} | {"loss": 1})
    html = report(study.job)
    assert "Error (loss) in training" in html.text
    assert "more metrics than fit here: a11." in html.text


def test_a_job_that_has_not_started_has_a_report(report, coordinator, job_name):
    job = coordinator.create_job(job_name, {"w": 0.0}, config={"key": "a-secret"})
    assert "Waiting to start" in report(job).text
    assert "a-secret" not in Path("report.html").read_text("utf-8")


def test_a_missing_extra_is_named(cli, job, monkeypatch):
    page.scripts.cache_clear()
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert "'dashboard' extra" in cli.error("job", "report", job.name, "report.html")
    assert os.listdir() == []
