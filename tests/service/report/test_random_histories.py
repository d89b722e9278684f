"""The page of a seeded random job, against what `job history` prints."""

import csv
import io
import random
import re
from collections import Counter

import pytest

from fedscaffold import Evaluation
from fedscaffold_service.report.job_pages import job_page
from fedscaffold_service.report.timeline import Timeline
from tests.support.federation import returning
from tests.support.pages import Html
from tests.support.study import evaluate

NAMES = [f"site-{letter}" for letter in "abcde"]


def play(study, chance, followed):
    """Sampling, failures, silence, departures, aborted attempts and rollbacks."""
    job, staying = study.job, list(NAMES)
    for _ in range(14):
        model, event = job.status().model, chance.random()
        if event < 0.15 and model:
            job.rollback(chance.randrange(model))
            continue
        if event < 0.3 and len(staying) > 3:
            gone = staying.pop(chance.randrange(len(staying)))
            study[gone].leave() if chance.random() < 0.5 else job.evict(gone)
        asked = chance.sample(staying, chance.randint(2, len(staying)))
        job.open_round(asked)
        for index, name in enumerate(asked):
            metrics = {"auc": chance.uniform(0.5, 1)}
            result = Evaluation(loss=1, examples=chance.randint(10, 99), metrics=metrics)
            evaluate(study, name, model, result)
            if not index or (fate := chance.random()) < 0.6:
                returning(chance.random())(study.fetch(name))
            elif fate < 0.8:
                study.fetch(name).fail("no GPU")
        job.abort_round() if chance.random() < 0.2 else job.close_round()
        followed.update(seconds=60)
    job.finish()
    followed.update(seconds=60)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_page_agrees_with_the_history(cli, federate, seed):
    study = federate(keep_models=99).join(*NAMES)
    followed = Timeline(study.job)
    play(study, random.Random(seed), followed)
    page = job_page(followed)
    assert page == job_page(Timeline.read(study.job))

    def history(*flags):
        text = cli("job", "history", study.job.name, "--csv", "--discarded", *flags)
        return list(csv.DictReader(io.StringIO(text)))

    rounds, members = history(), history("--members")
    attempts = [row for row in rounds if row["attempt"]]
    listed = Html(page.sections["rounds"]).rows[:0:-1]
    for row, (number, took_part, missing, *_) in zip(attempts, listed, strict=True):
        assert number.split()[0] == row["round"]
        if row.get("rolled_back_to"):
            continue
        own = [m for m in members if (m["round"], m["attempt"]) == (row["round"], row["attempt"])]
        counted = {m["member"] for m in own if m["outcome"] == "counted"}
        others = {m["member"] for m in own} - counted
        assert set(re.findall(r"site-\w", took_part)) == counted
        assert set(re.findall(r"site-\w", missing)) == others
        assert sum(map(int, re.findall(r"(\d) other", missing))) == len(NAMES) - len(own)
        assert took_part.startswith("Not used" if row["discarded"] else f"{len(counted)} of 5")

    closed = [row for row in attempts if not row["discarded"]]
    line, model = [0], int(closed[-1]["round"])  # the models that the last one descends from
    while model:
        line.append(model)
        model = int(closed[model - 1].get("rolled_back_to") or model - 1)
    trained = sum(row["counted"] != "0" and int(row["round"]) in line for row in closed)
    facts = Html(page.sections["progress"]).text
    assert re.search(r"Rounds done (\d+)", facts)[1] == str(trained)
    tested = [row for row in rounds if row["eval/auc"]]
    last = [row for row in tested if int(row["round"]) in line][-1]
    shown = re.search(r"AUC, mean of sites (\S+) (.*?), (\d) of 5 sites on (\d+) rows", facts)
    assert float(shown[1]) == pytest.approx(float(last["eval/auc"]), abs=5e-4)
    assert shown[2] == f"after round {last['round']}" or last["round"] == "0"
    assert (shown[3], shown[4]) == (last["eval_sites"], last["eval_rows"])

    drawn = {}
    for each in page.drawings["evaluation-0"].lines:
        label = "mean" if each.role == "main" else each.label
        drawn |= {(label, n): value for n, value in zip(each.rounds, each.values, strict=True)}
    assert drawn == {
        (row.get("member", "mean"), int(row["round"])): float(row["eval/auc"])
        for row in (*rounds, *members)
        if row["eval/auc"]
    }

    outcomes = Counter((row["member"], row["outcome"]) for row in members)
    header, *sites = Html(page.sections["sites"]).rows
    assert sorted(row[0] for row in sites) == NAMES
    for row in sites:
        cell = row[header.index("Rounds taken part in")]
        assert cell.startswith(f"{outcomes[row[0], 'counted']} of ")
        assert sum(map(int, re.findall(r"error: (\d+)", cell))) == outcomes[row[0], "failed"]
