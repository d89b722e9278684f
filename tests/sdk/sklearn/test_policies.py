"""Which studies a site's `min_cell` and `columns` stop, and who is told what."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedscaffold import Client, JobFailed, Policy, PolicyRefusal
from fedscaffold.sklearn import create_job, fitted, train

pytestmark = pytest.mark.slow

ROWS = np.arange(60)
AGES, OUTCOMES = np.random.default_rng(0).normal(size=(2, 60))
NAN = np.nan


def column(usual, *others):
    """`others` go to the sites in turn, since each has every third row."""
    return [*others, *np.resize(usual, 60 - len(others))]


@pytest.fixture
def study(service, coordinator, job_name):
    """The job, and what `train` raised at each site, if anything."""

    def run(x, y=OUTCOMES, estimator=None, cells=(5, 5, 5), site_of=ROWS % 3, **options):
        X = pd.DataFrame({"age": AGES, "x": x})
        job = create_job(
            coordinator,
            job_name,
            estimator or Ridge(),
            features=X.columns,
            sites=[*"abc"],
            **options,
        )

        def site(number):
            policy, own = Policy(min_cell=cells[number]), site_of == number
            with Client(service.address, job=job_name, name="abc"[number], policy=policy) as client:
                train(client, X[own], np.array(y)[own])

        with ThreadPoolExecutor(3) as pool:
            return job, [each.exception() for each in [pool.submit(site, n) for n in range(3)]]

    return run


WARDS = {"categories": {"x": ["day", "icu", "unused"]}}


@pytest.mark.parametrize(
    ("x", "options", "why", "remedy"),
    [
        (column("day", *["icu"] * 4), WARDS, "in a category of column 'x'", "merge 'icu' with"),
        ([None, *column(["day", "icu"])[1:]], WARDS, "lack column 'x'", "fill in"),
        (column(0, 3, 4, 5, 6), {}, "differ from the rest in column 'x'", "do without"),
        (column(7, 8), {}, "differ from the rest in column 'x'", "do without"),
        (column(1, 0, 0), {}, "differ from the rest in column 'x'", "do without"),
        (column(NAN, 1, 2, 3, 4), {}, "have column 'x'", "do without"),
        (column(7, NAN), {}, "lack column 'x'", "fill in"),
        (column([1, 2], NAN), {}, "lack column 'x'", "fill in"),
        (
            column([0, 1], 2),
            {"y": ROWS // 30, "estimator": LogisticRegression()},
            "have a third value in column 'x'",
            "two usual values",
        ),
        (ROWS, {"y": column(0, 9.5)}, "differ from the rest in the outcome", "do without"),
        (ROWS, {"y": column(0, 1), "estimator": LogisticRegression()}, "in a class", "merge 1 "),
    ],
)
def test_a_small_group_stops_the_study_before_any_moment(study, x, options, why, remedy):
    job, errors = study(x, **options)
    assert all(isinstance(error, PolicyRefusal) and remedy in str(error) for error in errors)
    with pytest.raises(JobFailed, match=f"min_cell.*{why}.*{remedy}"):
        fitted(job)
    status = job.status()
    assert status.model == 0
    assert not re.search(r"\d|icu", status.detail.replace(job.name, ""))
    assert not any((each % 1).any() for each in job.totals().sums.values())
    assert not job.weights()["moments.sums"].any()


@pytest.mark.parametrize("x", [column(0, 7), column(AGES, 9999)], ids=["code", "outlier"])
def test_the_first_sums_hold_no_value_of_a_single_row(study, x):
    sums = study(x)[0].totals().sums
    assert not sums["codes"].any()
    assert sums["spreads"][2, 1] < 10  # the others' variances are near 1


@pytest.mark.parametrize(("wrong", "stops"), [(0, False), (1, True), (12, False)])
def test_few_rows_that_break_a_relation_of_measurements_stop_the_study(study, wrong, stops):
    job, errors = study(12 * AGES + 3 + 9 * (wrong > ROWS))
    assert [error is not None for error in errors] == [stops] * 3
    assert job.weights()["hessian"].any() != stops
    assert ("column 'age', column 'x'; leave one" in job.status().detail) == stops


def test_a_small_site_that_differs_from_constant_ones_stops_the_study(study):
    job, errors = study(column(70, 80), site_of=np.where(ROWS, ROWS % 2, 2))
    assert "column 'x' is constant at each site" in str(errors[2])
    assert not job.weights()["hessian"].any()


@pytest.mark.parametrize(
    ("x", "cells"),
    [
        (column(0, 1, 2, 3, 4, 5), (5, 5, 5)),
        (column(7, 8, 8, 8, 8, 8), (5, 5, 5)),
        (column(ROWS + 1, 0, NAN), (5, 5, 5)),
        (np.where(ROWS % 3, 0, 1) + np.isin(ROWS, [1, 2]), (5, 5, 5)),
        (np.where(ROWS % 3, 0, 1), (1, 20, 5)),
        (column(7, 8), (1, 1, 1)),
        (np.random.default_rng(0).lognormal(2, 1.3, 60), (5, 5, 5)),
    ],
    ids=[
        "five",
        "five eights",
        "one zero, one gap",
        "rare at two sites",
        "mixed",
        "allowed",
        "skew",
    ],
)
def test_a_study_with_no_small_group_gives_the_pooled_model(study, x, cells):
    job, errors = study(x, cells=cells)
    assert errors == [None] * 3
    X = pd.DataFrame({"age": AGES, "x": x})
    pooled = make_pipeline(StandardScaler(), Ridge()).fit(X.fillna(X.mean()), OUTCOMES)
    np.testing.assert_allclose(fitted(job)[-1].coef_, pooled[-1].coef_, atol=1e-9)


def test_a_site_of_three_takes_part_with_a_column_that_is_the_same_everywhere(study):
    job, errors = study(column(0.1), site_of=np.where(ROWS < 3, 2, ROWS % 2))
    assert errors == [None] * 3
    assert fitted(job)[-1].coef_[1] == pytest.approx(0, abs=1e-9)


def test_the_strictest_site_decides(study):
    job, errors = study(column("day", *["icu"] * 9), cells=(1, 10, 5), **WARDS)
    assert [type(error) for error in errors] == [JobFailed, PolicyRefusal, JobFailed]
    with pytest.raises(JobFailed, match=r"policy of 'b'.*merge 'icu' with"):
        fitted(job)
    assert job.status().model == 0


@pytest.mark.parametrize(
    ("X", "members"),
    [
        (pd.DataFrame({"age": AGES, "hiv": ROWS}), {"sites": [*"abc"]}),
        (np.ones((60, 2)), {"min_clients": 3}),
    ],
)
def test_a_site_refuses_another_column_and_fitted_says_so(
    service, coordinator, job_name, X, members
):
    job = create_job(coordinator, job_name, Ridge(), features=["age", "hiv"], **members)
    with (
        Client(service.address, job=job_name, name="a", policy=Policy(columns=["age"])) as client,
        pytest.raises(PolicyRefusal, match=r"\(columns\).*asks for 'hiv'$"),
    ):
        train(client, X, OUTCOMES)
    assert job.status().members["a"].examples is None  # counts would have set it
    with pytest.raises(PolicyRefusal, match=r"waits for 'a'.*columns.*'hiv'"):
        fitted(job)


@pytest.mark.parametrize("estimator", [LogisticRegression(), PoissonRegressor(alpha=0.01)])
def test_the_hessians_hide_the_one_patient_with_two_flags(coordinator, service, estimator):
    random, name = np.random.default_rng(0), f"flags-{type(estimator).__name__}"
    X = pd.DataFrame(random.normal(size=(300, 3)), columns=["age", "crp", "weight"])
    X["smokes"], X["pregnant"] = 1.0 * (X.index < 100), 1.0 * ((X.index >= 99) & (X.index < 150))
    y = 1 * (X.sum(axis=1) > random.logistic(size=300))
    job = create_job(coordinator, name, estimator, features=X, min_clients=3, keep_models=50)

    def site(number):
        with Client(service.address, job=name, name="abc"[number]) as client:
            train(client, X[number::3], y[number::3])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(site, range(3)))
    mean, scale = X.mean().to_numpy(), X.std(ddof=0).to_numpy()
    patient = np.append((X.iloc[99] - mean) / scale, 1)
    smokes, pregnant = np.column_stack([np.diag(scale), mean])[3:]
    models = [job.weights(number) for number in range(4, job.status().model + 1)]
    points = np.array([each["coefficients"][0] for each in models])
    # The flags' product picks out the patient's curvature, which follows from their score.
    curvatures = np.array([300 * smokes @ each["hessian"] @ pregnant for each in models])
    scores = np.log(curvatures)
    if isinstance(estimator, LogisticRegression):
        scores = np.sign(points @ patient) * 2 * np.arccosh(np.maximum(0.5 / curvatures**0.5, 1))
    np.testing.assert_allclose(scores, points @ patient, atol=0.25)
    guess = np.linalg.lstsq(points[:, :3], scores - points[:, 3:] @ patient[3:])[0]
    assert np.abs(guess - patient[:3]).max() > 0.5
