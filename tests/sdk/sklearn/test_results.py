"""What a study reports, against statsmodels and pandas on the pooled rows."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedscaffold import Client, InvalidRequest, Policy, WrongState
from fedscaffold.sklearn import coefficients, create_job, describe, fitted, save_coefficients, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CUTS, SITE = (150, 300), np.arange(450) // 150
WARDS = {"cuts": CUTS, "categories": {"ward": ["day", "icu", "surgical"]}}
AGAINST_ICU = WARDS | {"reference": {"ward": "icu"}}
INFERENCE = ["coefficient", "standard_error", "lower", "upper", "p_value"]


def patients(seed=0):
    """The table, and each row's risk."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": random.normal(58 + 3 * SITE, 10),
            "ward": random.choice(["day", "icu", "surgical"], 450),
            "male": random.integers(2, size=450) * 1.0,
            "crp": random.lognormal(2, 0.8, 450),
        }
    )
    return X, ((X.age - 60) / 20 + X.male - (X.ward == "day") / 2).to_numpy()


def ill(risk):
    return (risk > np.random.default_rng(1).logistic(size=450)).astype(int)


def design(X):
    wards = {f"ward_{each}": (X.ward == each) * 1.0 for each in ("day", "surgical")}
    return X.drop(columns="ward").assign(**wards).pipe(sm.add_constant)


def assert_is_statsmodels(table, result, alpha=0.05):
    limits = np.array(result.conf_int(alpha)).reshape(-1, 2)
    flat = (np.array(each).T.ravel() for each in (result.params, result.bse, result.pvalues))
    coefficient, error, p = flat
    assert list(table.columns) == INFERENCE
    assert_allclose(table, np.column_stack([coefficient, error, limits, p]), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("masks", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["logistic", "multinomial", "linear", "poisson"])
def test_an_unpenalised_model_has_statsmodels_intervals(study, kind, masks):
    (X, risk), random, logistic = patients(), np.random.default_rng(1), LogisticRegression(C=np.inf)
    estimator, model, y = {
        "logistic": (logistic, sm.Logit, ill(risk)),
        "multinomial": (logistic, sm.MNLogit, np.digitize(random.logistic(risk), [-0.5, 1])),
        "linear": (LinearRegression(), sm.OLS, 1e4 + 300 * random.normal(risk)),
        "poisson": (PoissonRegressor(alpha=0), sm.Poisson, random.poisson(7 * np.exp(risk / 9))),
    }[kind]
    classes = np.unique(y) if estimator is logistic else None
    pipeline = fitted(
        study(estimator, X, y, classes=classes, secure_aggregation=masks, **AGAINST_ICU)
    )
    result = model(y, design(X)).fit(**{} if kind == "linear" else {"tol": 1e-12, "disp": False})
    assert_is_statsmodels(table := coefficients(pipeline), result)
    assert list(table.index.unique("term")) == ["(intercept)", *design(X).columns[1:]]
    assert_is_statsmodels(coefficients(study.pipelines[0], level=0.9), result, 0.1)
    assert b"fedscaffold" not in pickle.dumps(pipeline)
    if kind == "linear":
        assert_allclose(pipeline.predict(X), result.fittedvalues)
        with pytest.raises(InvalidRequest, match="no ratios"):
            coefficients(pipeline, ratios=True)
    else:
        ratios = coefficients(pipeline, ratios=True)
        assert ratios.columns[0] == ("rate_ratio" if kind == "poisson" else "odds_ratio")
        assert_allclose(ratios.iloc[:, :3], np.exp(table[["coefficient", "lower", "upper"]]))


def test_a_job_that_ends_before_its_fine_hessian_says_how_to_get_standard_errors(study):
    X, risk = patients()
    job = study(LogisticRegression(C=math.inf), X, ill(risk), rounds=7, **AGAINST_ICU)
    table = coefficients(fitted(job))
    assert "standard_error" not in table
    assert "give it more rounds, at the default tolerance" in str(table)


def with_gaps(X, y):
    rows = np.arange(450)
    X = X.assign(age=X.age.mask(rows % 10 == 0), ward=X.ward.mask(rows % 15 == 0))
    return X, np.where(rows % 50 == 1, np.nan, y)


def test_complete_cases_are_fitted_and_the_others_counted(study, tmp_path):
    X, risk = patients()
    X, y = with_gaps(X, ill(risk))
    job = study(LogisticRegression(C=math.inf), X, y, missing="drop", **AGAINST_ICU)
    whole, table = X.notna().all(axis=1) & ~np.isnan(y), coefficients(fitted(job))
    assert_is_statsmodels(table, sm.Logit(y[whole], design(X[whole])).fit(tol=1e-12, disp=False))
    assert (table.attrs["rows"], table.attrs["dropped"], table.attrs["imputed"]) == (381, 69, 0)
    assert "Of 450 rows, 69 with a missing value were dropped." in str(table.round(2))
    assert job.evaluations()[-1].examples == 381
    save_coefficients(fitted(job), tmp_path / "table.csv", ratios=True)
    assert_allclose(pd.read_csv(tmp_path / "table.csv").odds_ratio, np.exp(table.coefficient))


def test_a_missing_category_is_not_taken_for_the_reference(study):
    X, risk = patients()
    X, y = with_gaps(X, risk)[0], ill(risk)
    pipeline = fitted(study(LogisticRegression(C=math.inf), X, y, **AGAINST_ICU))
    columns = design(X.fillna({"age": X.age.mean()})).assign(lacks=X.ward.isna() * 1.0)
    result = sm.Logit(y, columns).fit(tol=1e-12, disp=False)
    assert_is_statsmodels(table := coefficients(pipeline), result)
    assert (table.index[-1], table.attrs["imputed"]) == ("ward_(missing)", 60)
    assert_allclose(pipeline.predict_proba(X)[:, 1], result.predict())


def test_terms_that_the_rows_do_not_determine_get_no_interval(study):
    X, risk = patients()
    table = coefficients(fitted(study(LinearRegression(), X.assign(one=7), ill(risk), **WARDS)))
    result = sm.OLS(ill(risk), design(X)).fit()
    assert_allclose(table.standard_error.dropna(), result.bse[["age", "male", "crp"]])
    assert "give each column of categories a reference" in str(table)


@pytest.mark.parametrize(
    ("estimator", "why"),
    [
        (LogisticRegression(), "a penalty biases the coefficients; for intervals, fit with C="),
        (LogisticRegression(C=np.inf, class_weight="balanced"), "class_weight"),
    ],
)
def test_a_model_without_standard_errors_says_why(study, estimator, why):
    X, risk = patients()
    table = coefficients(fitted(study(estimator, X, ill(risk), **AGAINST_ICU)))
    assert list(table.columns) == ["coefficient"]
    assert why in str(table)
    pooled = make_pipeline(StandardScaler(), estimator.set_params(solver="newton-cg", tol=1e-12))
    pooled.fit(design(X).iloc[:, 1:], ill(risk))
    assert_allclose(table.coefficient[1:], pooled[1].coef_[0] / pooled[0].scale_, rtol=1e-6)


def test_a_pipeline_that_is_fitted_again_loses_its_intervals(study):
    X, risk = patients()
    pipeline = fitted(study(LinearRegression(), X, ill(risk), **AGAINST_ICU))
    assert list(coefficients(pipeline.fit(X[:99], risk[:99])).columns) == ["coefficient"]


def baseline(X, y):
    figures = {("(rows)", "n"): len(X), ("(outcome)", "1: %"): 100 * y.mean()}
    figures |= {
        ("ward", "icu: n"): (X.ward == "icu").sum(),
        ("ward", "missing"): X.ward.isna().sum(),
    }
    figures |= {("age", "mean"): X.age.mean(), ("age", "sd"): X.age.std()}
    return pd.Series(figures | {("age", "missing"): X.age.isna().sum()})


def test_describe_gives_the_pooled_rows_and_no_sites_own_unless_asked(study):
    X, risk = patients()
    X, y = with_gaps(X, risk)[0], ill(risk)
    table = describe(job := study(LogisticRegression(), X, y, **AGAINST_ICU))
    assert list(table.columns) == ["(all)"]
    assert_allclose(table["(all)"][baseline(X, y).index], baseline(X, y))
    assert not any(job.site_summaries().values())


@pytest.mark.slow
def test_a_column_with_a_small_group_at_one_site_is_described_at_none(study):
    X, risk = patients()
    X, y = with_gaps(X, risk)[0], ill(risk)
    X.loc[3:149, "male"], X.loc[:2, "male"] = 1, 0
    table = describe(
        study(LogisticRegression(), X, y, describe_sites=True, secure_aggregation=True, **WARDS)
    )
    for site in range(3):
        expected = baseline(X[site == SITE], y[site == SITE])
        assert_allclose(table[f"site {site}"][expected.index], expected)
    assert table.loc["male"].notna().sum().tolist() == [3, 0, 0, 0]
    assert "No site shows 'male'," in str(table)


def test_no_site_is_described_if_that_would_describe_one_that_refuses(study):
    X, risk = patients()
    policies = [Policy(), Policy(min_sites=3), Policy()]
    job = study(Ridge(), X, risk, describe_sites=True, policy=policies, **WARDS)
    assert describe(job).drop(columns="(all)").isna().all(axis=None)


@pytest.mark.parametrize(
    ("column", "change", "kind"),
    [
        ("male", lambda x: x + 1, "coded otherwise"),
        ("male", lambda x: 2 * x - 1, "coded otherwise"),
        ("male", lambda x: x.mask(x.index % 9 == 0, 9), "coded otherwise"),
        ("male", lambda x: 0 * x, "constant"),
        ("age", lambda x: 0 * x, "constant"),
        ("age", lambda x: x.mask(x.index % 4 == 0, 0), "coded otherwise"),
        ("age", lambda x: 12 * x, "another scale"),
        ("age", lambda x: 2025 - x, "another scale"),
        ("crp", lambda x: x / 10, "another scale"),
        ("crp", lambda x: x * 10, "another scale"),
        ("crp", lambda x: x * np.nan, "empty"),
        ("ward", lambda x: x.where(x == ""), "empty"),
        ("ward", lambda x: x.replace("icu", "day"), "coded otherwise"),
        ("age", lambda x: x + 9, None),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_the_one_site_whose_column_differs_is_named(study, caplog, column, change, kind):
    X, risk = patients()
    X[column] = X[column].where(SITE != 1, change(X[column]))
    status = (job := study(Ridge(), X, risk, rounds=2, **WARDS)).status()
    note = f"Column {column!r} differs at 'site 1' from the other sites: {kind}."
    assert (note in str(coefficients(fitted(job)))) == bool(kind)
    found = {name: member.findings for name, member in status.members.items() if member.findings}
    assert found == ({"site 1": {column: kind}} if kind else {})
    assert (f"column {column!r} differs at 'site 1'" in caplog.text) == bool(kind)


@pytest.mark.parametrize("masks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_site_with_test_rows_only_scores_the_others_model(service, coordinator, job_name, masks):
    X, risk = patients()
    X, y, site_of = X.drop(columns="ward"), ill(risk), np.arange(450) % 4
    job = create_job(
        coordinator,
        job_name,
        LogisticRegression(),
        features=X,
        sites=[*"abcd"],
        secure_aggregation=masks,
    )

    def site(number):
        own = X[site_of == number], y[site_of == number]
        with Client(service.address, job=job_name, name="abcd"[number]) as client:
            return train(client, *own) if number else train(client, test=own)

    with ThreadPoolExecutor(4) as pool:
        tested, *_ = pool.map(site, range(4))
    pooled = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cg", tol=1e-12))
    chances = pooled.fit(X[site_of > 0], y[site_of > 0]).predict_proba(X[site_of == 0])
    assert_allclose(tested.predict_proba(X[site_of == 0]), chances, atol=1e-8)
    last = job.evaluations()[-1]
    assert (last.model, [*last.members]) == (job.status().model, ["a"])
    assert last.loss == pytest.approx(log_loss(y[site_of == 0], chances))


@pytest.mark.slow
def test_fitted_names_a_site_that_cannot_read_its_table(service, coordinator, job_name):
    job = create_job(
        coordinator, job_name, Ridge(), features=["age"], missing="drop", sites=[*"abc"]
    )
    with (
        pytest.raises(InvalidRequest, match="no rows without a missing value; column 'age' has"),
        Client(service.address, job=job_name, name="a") as client,
    ):
        train(client, pd.DataFrame({"age": [np.nan]}), [1])
    with pytest.raises(WrongState, match="waits for 'a', which cannot read its table"):
        fitted(job, timeout=30)
