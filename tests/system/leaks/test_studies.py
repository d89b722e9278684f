"""Attempts to read one patient's row from what a study or a refit returns."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

import fedscaffold.sklearn
import fedscaffold.torch
from fedscaffold import Client, FedScaffoldError, Moments
from fedscaffold_service.cli.job.export import export
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def patients(count, columns=4, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(60, 10, (count, columns))).add_prefix("x")
    return table, random.integers(2, size=count)


class Sites:
    """Runs a job's sites, and keeps the model and the correction of each round that "a" gets."""

    def __init__(self, address, job, work, before=lambda name, round: None):
        self.address, self.job, self.work, self.before = address, job, work, before
        self.models, self.corrections, self.errors = [], [], []

    def run(self, parts):
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(self.site, "abc", parts))
        return self

    def site(self, name, rows):
        def watched(rounds, **given):
            for round in rounds(**given):
                self.before(name, round)
                if name == "a":
                    self.models.append({n: np.array(t) for n, t in round.weights.items()})
                    self.corrections.append({n: np.array(t) for n, t in round.correction.items()})
                yield round

        try:
            with Client(self.address, job=self.job.name, name=name) as client:
                client.rounds = partial(watched, client.rounds)
                self.work(client, rows)
        except FedScaffoldError as error:
            self.errors.append(str(error))


@pytest.fixture
def study(service, coordinator, job_name):
    def create(X, y, estimator=LogisticRegression, **options):
        job = fedscaffold.sklearn.create_job(
            coordinator,
            job_name,
            estimator(),
            features=X.columns,
            min_clients=3,
            **options,
        )
        return Sites(
            service.address,
            job,
            lambda own, rows: fedscaffold.sklearn.train(own, X.iloc[rows], y[rows]),
        )

    return create


def thirds(count):
    return np.array_split(np.arange(count), 3)


def moments_of(sites):
    totals = sites.job.totals()
    sums = {name: np.rint(each) for name, each in (sites.job.weights() | totals.sums).items()}
    return Moments.from_totals(dataclasses.replace(totals, sums=sums))


def rows_read(sites, terms, numeric):
    """The rows and outcomes of the patients whom those terms each set apart from all others."""
    measured = next((model for model in sites.models if model["hessian"].any()), None)
    if measured is None:
        return np.empty((0, numeric)), np.empty(0)
    moments, hessian, gradient = moments_of(sites), measured["hessian"], measured["gradient"][0]
    # The term, less its value in everyone else, is zero in every other row.
    share = 1 / sites.job.totals().examples
    lowest = -np.sqrt(share / (1 - share))
    isolated = hessian[terms] - lowest * hessian[-1]
    rows = isolated[:, :numeric] / isolated[:, -1:]
    rows = rows * np.sqrt(moments.variance[:numeric]) + moments.mean[:numeric]
    return rows, gradient[terms] - lowest * gradient[-1] < 0


def count_found(guesses, rows):
    return sum(np.isclose(guesses, row, atol=1e-3, rtol=0).all(1).any() for row in np.array(rows))


@pytest.mark.parametrize(
    ("usual", "odd", "categories"), [("day", "icu", {"ward": ["day", "icu"]}), (7, 8, {})]
)
def test_no_site_reads_the_one_patient_in_a_category(study, usual, odd, categories):
    X, y = patients(90, 30)
    sites = study(X.assign(ward=[usual] * 89 + [odd]), y, categories=categories).run(thirds(90))
    rows, outcomes = rows_read(sites, [-2], 30)
    assert (count_found(rows, X[-1:]), int((outcomes == y[-1]).sum())) == (0, 0)
    assert len(sites.errors) == 3
    assert all(repr(odd if categories else "ward") in error for error in sites.errors)


def test_record_numbers_as_a_category_give_neither_the_rows_nor_who_is_a_patient(study):
    (X, y), known = patients(240, 1), list(range(1000, 1300))
    records = np.random.default_rng(0).permutation(known)[:240]
    records[1::80] = records[::80]  # each site has a readmission
    sites = study(X.assign(record=records), y, categories={"record": known}).run(thirds(240))
    rows, _ = rows_read(sites, np.array(records) - 999, 1)
    assert count_found(rows, X) == 0
    sums = sites.job.totals().sums
    assert not sums["value_counts"][:, 1:].any()
    assert not sums["site_counts"][1:301].any()
    assert "column 'record' has another category in nearly every row" in sites.job.status().detail


def products_seen(sites):
    """The sums of each column times each column and one, from the first Hessian that "a" gets."""
    for model in sites.models:
        if (hessian := model["hessian"]).any():
            moments, terms = moments_of(sites), len(hessian) - 1
            raw = np.diag([*np.sqrt(moments.variance[:terms]), 1])
            raw[:-1, -1] = moments.mean[:terms]
            yield raw @ hessian @ raw.T * sites.job.totals().examples / hessian[-1, -1]
            return


def isolating_columns(kind, count=90):
    """Columns, and the weights on them and on one that are about zero in all rows but the last."""
    wards = np.eye(3)[np.arange(count) % 3]
    if kind == "outlier":
        return np.append(np.arange(count - 1) % 4, 9999.0)[:, None], [1, -1.5]
    if kind in ("sum", "imputed sum"):
        parts = np.random.default_rng(1).normal(80, 10, (count, 2))
        total = parts.sum(1)
        total[-1] += 9 if kind == "sum" else np.nan
        return np.column_stack([total, parts]), [1, -1, -1, 0]
    if kind == "reference":
        wards[-1] = 0
        return wards, [-1, -1, -1, 1]
    flags = wards[:, [2, 2]] + (kind == "ones and twos")
    flags[-1, 1] -= 1
    return flags, [1, -1, 0]


def reads_last_row(products, weights, X):
    isolated = np.array(weights) @ products[-len(weights) :]
    return np.allclose(isolated[:4] / isolated[-1], np.array(X)[-1, :4], atol=0.5, rtol=0)


@pytest.mark.parametrize(
    "kind", ["reference", "nested", "ones and twos", "outlier", "sum", "imputed sum"]
)
def test_no_site_reads_a_row_that_a_weighted_sum_of_columns_isolates(study, kind):
    (X, y), (columns, weights) = patients(90), isolating_columns(kind)
    X = X.join(pd.DataFrame(columns).add_prefix("c"))
    sites = study(X, y).run(thirds(90))
    assert not any(reads_last_row(each, weights, X) for each in products_seen(sites))
    with pytest.raises(FedScaffoldError, match=r"min_cell.*column 'c0'.*; (leave one|give a code)"):
        fedscaffold.sklearn.fitted(sites.job)


@pytest.mark.parametrize("kind", ["reference", "outlier", "sum"])
def test_a_study_without_a_hessian_shows_no_isolated_row_either(study, kind):
    (X, y), (columns, _) = patients(90), isolating_columns(kind)
    X = X.join(pd.DataFrame(columns).add_prefix("c")).assign(unused=np.nan)
    sites = study(X, y, categories={"unused": range(600)}).run(thirds(90))
    assert not sites.job.weights()["gradient"].any()
    assert len(sites.errors) == 3
    scatter = np.zeros((len(X.columns) + 599,) * 2)
    scatter[np.tril_indices_from(scatter)] = sites.job.totals().sums["scatter"]
    # The products with such a column are those of the other two sites alone.
    expected = sum(np.cov(X.c0[rows], X.x0[rows])[0, 1] * 29 for rows in thirds(90)[:2])
    assert scatter[4, 0] == pytest.approx(expected)


def test_a_wide_study_stops_for_a_gap_that_only_the_pooled_mean_makes_stand_out(study):
    (X, y), rows = patients(90), thirds(90)[-1]
    parts = np.random.default_rng(1).normal(80, 10, (90, 2))
    parts[rows] += 20
    parts[-1] = parts[rows[:-1]].mean(0)
    columns = np.column_stack([np.append(parts[:-1].sum(1), np.nan), parts])
    X = X.join(pd.DataFrame(columns).add_prefix("c")).assign(unused=np.nan)
    sites = study(X, y, categories={"unused": range(600)}).run(thirds(90))
    assert not sites.job.weights()["gradient"].any()
    assert "break a relation" in sites.job.status().detail


def test_the_check_of_a_reference_category_does_not_show_its_patients_other_flags(study):
    flags = np.random.default_rng(0).integers(2, size=(300, 4))
    flags[-1] = 1
    columns, weights = isolating_columns("reference", 300)
    X = pd.DataFrame(np.column_stack([flags, columns])).add_prefix("c")
    matrix = study(X, patients(300)[1]).run(thirds(300)).job.weights()["exceptions"]
    np.testing.assert_allclose(matrix[1:5, [5, 6, 7, 0]] @ weights, 0, atol=1e-6)


def test_masks_do_not_round_away_the_outliers_of_two_sites_beside_a_huge_column(study):
    (X, y), (columns, _) = patients(90), isolating_columns("outlier")
    columns[0] = 9999
    X = X.assign(score=columns / 1e6, time=1e18 + 1e15 * X.x0[::-1].to_numpy())
    sites = study(X, y, secure_aggregation=True).run(thirds(90))
    assert not sites.job.weights()["hessian"].any()
    assert "nearly all the spread of column 'score'" in sites.job.status().detail


def test_no_site_reads_the_row_of_an_outlying_outcome(study):
    X, y = patients(90)
    sites = study(X, np.append(y[:-1], 99999), Ridge).run(thirds(90))
    moments = moments_of(sites)
    steps = np.array([model["gradient"][0, :4] for model in sites.models]) * -np.sqrt(89)
    guesses = moments.mean[:4] + np.sqrt(moments.variance[:4]) * steps
    assert not np.isclose(guesses, X.iloc[-1], atol=0.5, rtol=0).all(1).any()
    assert "nearly all the spread of the outcome" in sites.job.status().detail


def test_no_site_reads_an_outlying_row_by_subtracting_its_own_one(study):
    (X, y), (columns, weights) = patients(90), isolating_columns("outlier")
    columns[0] = 9999
    X["score"] = columns
    sites, own = study(X, y).run(thirds(90)), X[:30].assign(one=1).to_numpy()
    assert not any(reads_last_row(each - own.T @ own, weights, X) for each in products_seen(sites))
    assert "nearly all the spread of column 'score'" in sites.job.status().detail


@pytest.mark.parametrize(("usual", "odd"), [(0, 1), (1, 0), (1, 2)])
def test_a_site_with_all_but_one_of_a_groups_patients_does_not_read_that_one(study, usual, odd):
    X, y = patients(90)
    X["burns"] = [odd] * 20 + [usual] * 69 + [odd]
    sites, own = study(X, y).run(thirds(90)), X[:30].assign(one=1).to_numpy()
    seen = [each - own.T @ own for each in products_seen(sites)]
    assert not any(reads_last_row(each, [1, -usual], X) for each in seen)
    assert "only two sites have some value or gap in column 'burns'" in sites.job.status().detail


def test_the_export_of_a_study_holds_the_coefficients_alone(study, tmp_path):
    sites = study(*patients(90)).run(thirds(90))
    export(sites.job, tmp_path / "study.npz")
    with np.load(tmp_path / "study.npz") as file:
        assert list(file) == ["coefficients"]
        expected = fedscaffold.sklearn.fitted(sites.job)[-1].coef_
        np.testing.assert_array_equal(file["coefficients"][:, :-1], expected)


@pytest.mark.parametrize("loosened", [{}, {"fixed_members": False, "quorum": 3}], ids=["", "fork"])
def test_two_hessians_do_not_identify_a_site_of_five_that_joins_a_running_study(study, loosened):
    X, y = patients(95, 12)
    sites = study(X, y, rounds=12, tolerance=None)
    if loosened:
        sites.job = sites.job.fork(f"{sites.job.name}-fork", **loosened)
    with ThreadPoolExecutor(1) as pool:

        def join_once_converged(name, round):
            if (name, round.number) == ("a", 9):
                pool.submit(sites.site, "late", np.arange(90, 95))
                eventually(lambda: getattr(sites.job.status().members.get("late"), "examples", 0))

        sites.before = join_once_converged
        sites.run(thirds(90))
    moments = moments_of(sites)
    everyone = np.column_stack([(X - moments.mean) / np.sqrt(moments.variance), np.ones(95)])
    # The difference is a sum over the five, so their rows alone lie in its span.
    span = np.linalg.svd(95 * sites.models[10]["hessian"] - 90 * sites.models[9]["hessian"])[0][
        :, :5
    ]
    distances = np.linalg.norm(everyone - everyone @ span @ span.T, axis=1)
    assert (distances[90:] < 1e-3).sum() == 0
    assert sites.job.status().members["late"].counted_rounds == 0


def numbers_in(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([[], *map(numbers_in, parts)])
    return np.ravel(value) if isinstance(value, np.ndarray | float) else np.empty(0)


def test_nothing_that_a_study_returns_confirms_a_guess_at_a_sites_table(study):
    X, y = patients(70)
    X.iloc[-1] = 130
    sites = study(X, y).run([range(30), range(30, 60), range(60, 70)])
    job, hashes = sites.job, pd.util.hash_pandas_object(X.assign(outcome=y), index=False)
    returned = [job.totals(), job.weights(), job.status(), job.history(), sites.models]
    for rows, unit in product([hashes, hashes[60:]], [np.sum, np.mean]):
        guess = unit(rows / 2.0**64)
        assert not np.isclose(numbers_in(returned), guess, rtol=1e-10, atol=0).any()
    assert f"{hashes[60:].to_numpy().sum():x}" not in repr(returned)
    for round in job.history():  # what a viewer sees of a site is the same for all three
        assert len({(p.update_norm, p.drift, *p.metrics) for p in round.participants.values()}) == 1


@pytest.fixture
def refit(service, coordinator, job_name):
    def run(X, y, outputs=2, parts=None, **options):
        X, y = torch.tensor(X).float(), torch.tensor(y)
        layer = partial(torch.nn.Linear, X.shape[1], outputs)
        job = fedscaffold.torch.create_refit_job(
            coordinator, job_name, layer(), min_clients=3, **options
        )
        return Sites(
            service.address,
            job,
            lambda own, rows: fedscaffold.torch.refit(own, layer(), [(X[rows], y[rows])]),
        ).run(parts or thirds(len(X)))

    return run


def sparse_codes():
    """Each of the last 20 codes is one patient's."""
    random = np.random.default_rng(0)
    X = np.column_stack([random.random((300, 20)) < 0.3, np.eye(300)[:, -20:]])
    return X, random.integers(2, size=300)


def test_the_gram_matrix_of_sparse_codes_holds_no_row(refit):
    X, y = sparse_codes()
    assert count_found(refit(X, y, rounds=1).job.totals().sums["gram"], X) == 0


@pytest.mark.parametrize("kind", ["reference", "nested", "outlier"])
def test_the_gram_matrix_holds_no_row_that_a_weighted_sum_of_features_isolates(refit, kind):
    (X, y), (columns, weights) = patients(90), isolating_columns(kind)
    X = np.column_stack([X, columns])
    sums = refit(X, y, rounds=1).job.totals().sums
    total = np.append(sums["feature_sum"], 90)
    products = np.vstack([np.column_stack([sums["gram"], total[:-1]]), total])
    with np.errstate(all="ignore"):
        assert not reads_last_row(products, weights, X)


@pytest.mark.parametrize("kind", ["reference", "nested", "outlier"])
def test_a_refits_model_does_not_follow_the_outcome_of_an_isolated_row(refit, kind):
    (X, y), (columns, _) = patients(90), isolating_columns(kind)
    X = np.column_stack([X / 10 - 6, columns])
    job = refit(X, y, penalty=0.1).job
    # With the last column, the fit would move towards that one patient's outcome.
    others, weights = LogisticRegression(C=10, tol=1e-8).fit(X[:, :-1], y), job.weights()["weight"]
    np.testing.assert_allclose(weights[1] - weights[0], [*others.coef_[0], 0], atol=5e-3)
    assert "the refit leaves out features" in job.status().detail


def test_a_refit_does_not_show_the_row_of_an_outlying_target(refit):
    X, y = np.random.default_rng(0).normal(size=(300, 30)), np.append(np.arange(299) % 7, 99999.0)
    sites = refit(X, y[:, None], 1, loss="squared_error", rounds=3)
    # The weights would point from the others to that patient.
    assert (X @ sites.job.weights()["weight"][0]).argmax() != 299
    assert "nearly all the spread of the target" in sites.job.status().detail


def test_a_refit_does_not_show_the_outcome_of_the_one_patient_with_a_code(refit):
    X, y = sparse_codes()
    sites = refit(X, y)
    # A code's weight has the sign of its part of the gradient, which that patient alone makes.
    weights = sites.job.weights()["weight"].astype(float)
    assert (np.sign(weights[1] - weights[0])[20:] == 2 * y[-20:] - 1).sum() == 0
    assert not any(each["weight"][:, 20:].any() for each in sites.corrections)
    common = LogisticRegression(tol=1e-8).fit(X[:, :20], y)
    np.testing.assert_allclose((weights[1] - weights[0])[:20], common.coef_[0], atol=5e-3)
    assert "the refit leaves out features that few rows have" in sites.job.status().detail


def test_a_refit_does_not_show_the_one_patient_of_a_class(refit):
    X = np.random.default_rng(0).normal(size=(300, 30))
    sites = refit(X, np.append(np.arange(299) % 2, 2), outputs=3, rounds=10)
    totals, weights = sites.job.totals(), sites.job.weights()["weight"][2]
    # That class's weights point from the others to its one patient.
    scores = (X - totals.sums["feature_sum"] / totals.examples) @ weights
    assert scores.argmax() != 299
    assert all("too few of the pooled rows are in a class" in error for error in sites.errors)


def test_a_regressions_gram_matrix_lacks_no_single_row_that_its_gradients_would_give(refit):
    X = np.random.default_rng(0).normal(size=(70, 6))
    X[60:, 0] = [0] * 9 + [1]  # common at the other sites
    parts = [range(30), range(30, 60), range(60, 70)]
    sites = refit(X, X.sum(1, keepdims=True), 1, parts, loss="squared_error", rounds=1)
    gram = sites.job.totals().sums["gram"]
    # Its gradients are linear in the whole matrix, so grant the attacker that.
    assert np.abs(X.T @ X[:, 0] - gram[0])[1:].min() > 1000 * np.abs(X[-1]).max()
    assert np.abs(gram).max() < 2.0**60  # so that wide words of fixed point keep the other entries


def test_a_sites_variate_does_not_give_the_coordinator_its_one_sick_patient(refit):
    X = np.random.default_rng(0).normal(size=(300, 30))
    X[290:299] = 0
    y = np.append(np.arange(290) % 2, [0] * 9 + [1])
    parts = [range(145), range(145, 290), range(290, 300)]
    job, gradient = refit(X, y, parts=parts, rounds=1).job, np.ones(30)
    with suppress(FedScaffoldError):
        gradient = job.variates("c")["weight"][0]
    assert np.corrcoef(gradient + np.arange(30) * 1e-9, X[-1])[0, 1] < 0.8
