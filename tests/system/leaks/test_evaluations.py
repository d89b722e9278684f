"""Attempts to learn about one test patient, or one site, from what a job keeps of evaluations."""

import contextlib
import re
import sqlite3
import zlib

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedscaffold import Coordinator, Evaluation, WrongState
from fedscaffold_service import LocalService
from tests.support.federation import Federation, filled, returning


def patients(count, seed):
    random = np.random.default_rng(seed)
    scores = expit(random.normal(size=count))
    return (random.random(count) < scores).astype(int), scores


SITES = {name: patients(30, seed) for seed, name in enumerate("abcd")}


def evaluate_and_train(sites, results):
    """`results` has each site's evaluation, or None if it makes none."""
    sites.join(*(name for name in results if name not in sites.clients)).job.open_round(results)
    for name, result in results.items():
        returning(1)(next(sites[name].rounds(evaluate=lambda _, result=result: result)))
    sites.job.close_round()


def scored(sites):
    return {name: Evaluation.from_scores(*rows) for name, rows in sites.items()}


def test_the_coordinator_singles_out_no_test_patient_and_still_has_the_pooled_auc(federate):
    sites = federate()
    evaluate_and_train(sites, scored(SITES))
    totals = sites.job.totals(0).sums
    # Whoever knows a patient's score reads the outcome from a range of scores with one row in it.
    histogram = totals.get("score_counts")
    rows_by_score = totals["calibration"][..., 0] if histogram is None else histogram.sum(1)
    assert (rows_by_score.sum(), (rows_by_score == 1).sum()) == (120, 0)
    assert totals["confusion"].sum() == 120
    labels, scores = map(np.concatenate, zip(*SITES.values(), strict=True))
    auc = sites.job.evaluations()[0].metrics["pooled_auc"]
    assert auc == pytest.approx(roc_auc_score(labels, scores), abs=0.002)


def test_two_totals_do_not_give_the_confusion_matrix_of_a_site_that_missed_one(federate):
    sites, results = federate(), scored(SITES)
    evaluate_and_train(sites, results)
    evaluate_and_train(sites, results | {"d": None})
    recovered = None
    with contextlib.suppress(WrongState):
        recovered = sites.job.totals(0).sums["confusion"] - sites.job.totals(1).sums["confusion"]
    assert not np.array_equal(recovered, results["d"].sums["confusion"])
    assert "pooled_auc" in sites.job.evaluations()[1].metrics


def values_in(directory):
    """Every float64 that some zlib stream in the database's files holds."""
    found = set()
    for data in (path.read_bytes() for path in directory.glob("state.sqlite*")):
        for start in (match.start() for match in re.finditer(b"\x78\x01", data)):
            with contextlib.suppress(zlib.error):
                values = zlib.decompressobj().decompress(data[start : start + 4096])
                found.update(np.frombuffer(values[: len(values) // 8 * 8]).tolist())
    return found


@pytest.mark.parametrize("ending", ["published", "deleted"])
def test_a_sites_sums_do_not_stay_in_the_databases_files(tmp_path, ending):
    own = {"a": 1001.5, "b": 2002.25, "c": 4004.125}
    with LocalService(state_dir=tmp_path) as service, Coordinator(service.address) as admin:
        sites = Federation(service.address, admin.create_job("j", filled(0), manual=True))
        sites.join(*own).job.open_round()
        for name, value in own.items():
            result = Evaluation(loss=1, examples=10, sums={"secret": value})
            returning(1)(next(sites[name].rounds(evaluate=lambda _, result=result: result)))
        assert values_in(tmp_path) >= {*own.values()}  # so the search does work
        if ending == "published":
            sites.job.close_round()
            assert sites.job.totals(0).sums["secret"] == sum(own.values())
        else:
            sites.job.delete()
        assert not values_in(tmp_path) & {*own.values()}
        sites.close()


def test_a_round_of_scores_adds_a_few_kilobytes_to_the_database(tmp_path):
    large = scored({name: patients(20_000, seed) for seed, name in enumerate("abc")})
    with LocalService(state_dir=tmp_path) as service, Coordinator(service.address) as admin:
        sites = Federation(service.address, admin.create_job("j", filled(0), manual=True))
        evaluate_and_train(sites, large)
        sites.job.totals(0)
        sites.close()
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as database:
        tables = ("evaluation_totals", "evaluation_sums")
        rows = [row for table in tables for row in database.execute(f"SELECT arrays FROM {table}")]
    assert 0 < sum(len(arrays) for (arrays,) in rows) < 2000


def test_a_site_with_credentials_shows_nothing_of_three_test_patients(federate):
    sites = federate()
    sites.join("small", token=sites.job.issue_token("small"), examples=3).job.open_round()
    # Model 0 calls everyone healthy, so its accuracy counts the sick.
    result = Evaluation.from_scores([1, 1, 1], [0.4] * 3)
    round = next(sites["small"].rounds(evaluate=lambda _: result))
    round.submit(filled(1), lr_sum=1, metrics={"accuracy": 0})
    assert sites.job.close_round().metrics == {}
    assert sites.job.evaluations() == []
    status = sites.job.status()
    assert "policy of 'small' refuses something (min_rows: its evaluations" in status.detail
    assert not re.search(r"\d", "".join(status.members["small"].refusals))


def test_a_viewer_does_not_read_the_rank_of_a_sites_one_sick_patient(federate):
    sites, scores = federate(), np.linspace(0.1, 0.9, 10)
    sites.join("small", token=sites.job.issue_token("small"))
    rare = Evaluation.from_scores(np.arange(10) == 6, scores)
    evaluate_and_train(sites, scored(SITES) | {"small": rare})
    (evaluation,) = sites.job.evaluations()
    assert round(9 * evaluation.members["small"].metrics.get("auc", 0)) != 6
    assert evaluation.metric_sites == {"accuracy": 5, "auc": 4, "loss": 5, "pooled_auc": 5}


def test_no_site_works_out_the_update_of_another_when_a_third_fails(federate):
    sites = federate(manual=False, sites=[*"abc"]).join(*"abc")
    sites.fetch("a").fail("no GPU")
    returning(2)(sites.fetch("b"))
    returning(7)(sites.fetch("c"))
    with contextlib.suppress(TimeoutError):
        returning(30)(sites["a"].fetch_round(timeout=20))
    assert 2 * sites.fetch("b").weights["w"][0] - 2 != 7
