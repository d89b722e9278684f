import csv
import io

import pytest

from fedscaffold import Evaluation
from tests.support.federation import returning, submit_anyway
from tests.support.study import evaluate

FORMULA = '=HYPERLINK("x")'


@pytest.fixture
def trained(job, site):
    """An aborted attempt, a round with a failure, and a round of both sites."""
    good, bad = site("good"), site(FORMULA)
    job.open_round()
    job.abort_round()
    job.open_round()
    good.fetch_round().submit({"w": [-3.0]}, lr_sum=1, metrics={"loss": 1 / 3, "=1+1": -2})
    bad.fetch_round().fail("@SUM(A1);+cmd \x1b[2J")
    job.close_round()
    job.open_round()
    for client, loss in [(good, 1), (bad, 3)]:
        submit_anyway(client.fetch_round(), {"w": [-3.0]}, lr_sum=1, metrics={"loss": loss})
    job.close_round()
    job.record_metrics(0, {"auc": 0.5})
    job.record_metrics(2, {"auc": 0.75})
    return job


def rows(cli, job, *flags):
    return list(csv.DictReader(io.StringIO(cli("job", "history", job.name, "--csv", *flags))))


def test_csv_has_a_row_for_each_model_at_full_precision(cli, trained):
    columns = ("round", "invited", "counted", "train/loss", "eval/auc")
    assert [[row[column] for column in columns] for row in rows(cli, trained)] == [
        ["0", "", "", "", "0.5"],
        ["1", "2", "1", repr(1 / 3), ""],
        ["2", "2", "2", "2.0", "0.75"],
    ]


def test_members_rows_give_each_ones_norm_and_drift(cli, trained):
    (row,) = (r for r in rows(cli, trained, "--members") if r["member"] + r["round"] == "good1")
    # c_i = (0 + 3) / 1 and c = 3 / 2.
    assert (row["outcome"], row["update_norm"], row["drift"]) == ("counted", "3.0", "1.5")


def test_discarded_attempts_show_only_when_asked(cli, trained):
    attempts = [(r["attempt"], bool(r["discarded"])) for r in rows(cli, trained, "--discarded")]
    assert attempts[1:3] == [("1", True), ("2", False)]
    assert not any(row["discarded"] for row in rows(cli, trained))


def test_sites_text_is_no_formula_and_numbers_stay_numbers(cli, trained):
    first = {row["outcome"]: row for row in rows(cli, trained, "--members") if row["round"] == "1"}
    assert first["failed"]["member"] == f"'{FORMULA}"
    assert first["failed"]["reason"] == "'@SUM(A1);'+cmd \\x1b[2J"
    assert first["counted"]["train/=1+1"] == "-2.0"


def test_the_table_says_who_was_not_counted_and_why(cli, trained):
    lines = cli("job", "history", trained.name).splitlines()
    assert lines[2].endswith(f"{FORMULA} failed (@SUM(A1);+cmd \\x1b[2J)")


def test_json_has_the_rounds_and_the_evaluations(cli, trained):
    history = cli.json("job", "history", trained.name)
    assert [each["counted"] for each in history["rounds"]] == [["good"], [FORMULA, "good"]]
    assert [(each["model"], each["metrics"]) for each in history["evaluations"]] == [
        (0, {"auc": 0.5}),
        (2, {"auc": 0.75}),
    ]


def test_an_empty_history_is_not_an_error(cli, job):
    assert cli("job", "history", job.name) == "No finished rounds yet.\n"
    assert rows(cli, job) == []


def test_each_result_gives_its_sites_and_rows_and_one_that_has_fewer_says_so(cli, federate):
    study = federate()
    evaluate(study, "a", 0, Evaluation(loss=1, examples=30, metrics={"auc": 0.5}))
    evaluate(study, "b", 0, Evaluation(loss=1, examples=12))
    study.run_round({"a": returning(1)})
    study.job.finish()
    columns = ("eval_sites", "eval_rows", "eval_sites/auc", "eval_rows/auc")
    assert [rows(cli, study.job)[0][column] for column in columns] == ["2", "42", "1", "30"]
    watched = cli("job", "watch", study.job.name)
    assert "2 of 2 sites on 42 rows  mean of sites: loss=1 auc=0.5 (1 of 2 sites on 30" in watched
    assert "has finished at model 1; of its 1 round, it counted 'b' in 0." in watched
    assert "it counted 'b' in 0." in cli("job", "export", study.job.name, "model.npz")
