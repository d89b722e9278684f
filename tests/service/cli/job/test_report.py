import os
import sys
from pathlib import Path

import pytest

from fedscaffold import Evaluation, PrivacySpent
from fedscaffold_service.report import page
from tests.support.federation import returning
from tests.support.pages import Html, curves_of
from tests.support.study import ARABIC, AUCS, MARKUP, MEAN_AUC, evaluate, rolled_back, run_round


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


def test_the_site_that_a_mean_hides_is_pointed_out(report, federate):
    study = federate(rounds=10)
    run_round(study, AUCS)
    html = report(study.job)
    assert (
        "1 site to look at Lakeside: AUC is 0.55, little or no better than chance, "
        "while a typical site has 0.88." in html.text
    )
    assert "Rounds done 1 of 10" in html.text
    assert html.rows[1][:2] == ["Lakeside", "0.55 ⚠"]
    assert curves_of(html.drawings["evaluation-0"]) == {
        "mean of sites": {0: pytest.approx(MEAN_AUC)},
        **{name: {0: auc} for name, auc in AUCS.items()},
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
    assert {"1 of 2", "ε = 1.5, δ = 1e-05"} <= set(row_of(html, MARKUP))
    assert "Waiting for St Mary." in html.text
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
    assert "to look at" not in html.text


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
    assert "pooled 0.667 after round 0, from 3 sites and 6 rows AUC, mean of sites 1 " in html.text
    curves = curves_of(html.drawings["evaluation-0"])
    assert (curves["all sites pooled"], curves["mean of sites"]) == ({0: 6 / 9}, {0: 1})
    study.job.record_metrics(1, {"pooled_auc": 0.25})
    study.job.finish()
    lines = cli("job", "watch", study.job.name)
    assert "all sites pooled: auc=0.6667  mean of sites: loss=" in lines
    assert "model 1  recorded by the coordinator: pooled_auc=0.25" in lines


def test_undone_rounds_are_marked_and_are_not_the_latest_result(report, federate):
    html = report(rolled_back(federate).job)
    assert "That undid rounds 2 to 3." in html.text
    assert "AUC, mean of sites 0.8 after round 1, from 2 sites" in html.text
    assert "to look at" not in html.text
    assert [row[0] for row in html.rows[-4:]] == ["4", "3 (undone)", "2 (undone)", "1"]
    assert row_of(html, "4")[1] == "Rolled back to the model of round 1"
    assert html.drawings["evaluation-0"]["undone"] == [[2, 3]]
    assert curves_of(html.drawings["evaluation-0"])["b"] == {0: 0.7, 1: 0.8, 2: 0.3}
    assert curves_of(html.drawings["effort-0"])["took part"] == {1: 2, 2: 2, 3: 2}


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
