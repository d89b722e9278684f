"""Whole studies on a real service, against scikit-learn on the pooled rows."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, metrics
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedscaffold import Client, InvalidRequest, JobExists, Policy, WrongState
from fedscaffold.sklearn import coefficients, create_job, fitted, save_coefficients, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EXACT = {"solver": "newton-cg", "tol": 1e-13, "max_iter": 1000}
ALONE = {"cuts": (), "min_sum_sites": 1, "policy": Policy(min_cell=1)}
CATEGORIES = {"ward": ["icu", "day", "never seen"], "stage": [1, 2, 3]}


def assert_is_pooled_model(pipeline, estimator, X, y):
    pooled = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), estimator)
    pooled.fit(X, y)
    assert type(pipeline[-1]) is type(estimator)
    assert pipeline[-1].coef_.shape == estimator.coef_.shape
    assert_allclose(pipeline[-1].coef_, estimator.coef_, atol=1e-5, rtol=0)
    assert_allclose(pipeline[-1].intercept_, estimator.intercept_, atol=1e-5, rtol=0)
    return pooled


def by_outcome(load):
    """So that the first sites have one class only."""
    X, y = load(return_X_y=True, as_frame=True)
    order = np.argsort(y.to_numpy(), kind="stable")
    return X.iloc[order], y.iloc[order]


def patients(rows=300):
    """The first 20 alone are in intensive care, and have no weight. Also the one-hot table."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "ward": ["icu"] * 20 + ["day"] * (rows - 25) + [None] * 5,
            "time": 1e9 + random.normal(size=rows),
            "stage": random.choice([1, 2, 3, np.nan], rows),
            "kg": np.where(np.arange(rows) < 20, np.nan, random.normal(70, 9, rows)),
            "constant": 0.1,
            "empty": np.nan,
        }
    )
    one_hot = {f"{n}_{v}": (X[n] == v) * 1.0 for n in CATEGORIES for v in sorted(CATEGORIES[n])}
    encoded = X.drop(columns=list(CATEGORIES)).assign(**one_hot)
    risk = (X.time - 1e9 + encoded.ward_icu + encoded.stage_3 - 1).to_numpy()
    return X, encoded, risk + random.logistic(size=rows)


@pytest.mark.parametrize(
    ("load", "estimator"),
    [
        (datasets.load_breast_cancer, LogisticRegression(C=100, **EXACT)),
        (datasets.load_wine, LogisticRegression(class_weight="balanced", **EXACT)),
        (datasets.load_diabetes, Ridge(alpha=30)),
        (datasets.load_diabetes, PoissonRegressor(alpha=2, solver="newton-cholesky", tol=1e-13)),
    ],
    ids=["nearly separable", "multinomial", "ridge", "poisson"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_result_is_the_pooled_model_with_the_pooled_rows_loss(study, load, estimator):
    X, y = by_outcome(load)
    is_classifier = isinstance(estimator, LogisticRegression)
    job = study(estimator, X, y, classes=np.unique(y) if is_classifier else None)
    pipeline = fitted(job)
    pooled = assert_is_pooled_model(pipeline, clone(estimator), X, y)
    assert_allclose(pipeline.predict(X), pooled.predict(X), rtol=1e-6)
    assert np.array_equal(study.pipelines[0][-1].coef_, pipeline[-1].coef_)
    assert "has stopped moving" in job.status().detail
    assert job.status().model <= 25
    final = job.evaluations()[-1]
    if is_classifier:
        chances = pooled.predict_proba(X)
        loss, scores = metrics.log_loss(y, chances), chances[:, 1] if y.max() == 1 else chances
        auc = metrics.roc_auc_score(y, scores, multi_class="ovr")
        assert final.metrics["pooled_auc"] == pytest.approx(auc, abs=1e-4)
    else:
        power = isinstance(estimator, PoissonRegressor) * 1
        loss = metrics.mean_tweedie_deviance(y, pooled.predict(X), power=power)
        error = metrics.mean_absolute_error(y, pooled.predict(X))
        assert final.metrics["mean_absolute_error"] == pytest.approx(error)
    assert final.loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("masks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_untidy_columns_in_any_order_give_a_pipeline_that_needs_no_fedscaffold(study, masks):
    X, encoded, risk = patients()
    y = np.where(risk > 0, "died", "lived")
    estimator = LogisticRegression(C=0.5, class_weight={"died": 3}, **EXACT)

    def untidy(X):
        return X[X.columns[::-1]].assign(name="x").astype({"ward": "category", "stage": "Int64"})

    columns = {"categories": CATEGORIES, "classes": ["lived", "died"]}
    job = study(estimator, X, y, given=untidy, secure_aggregation=masks, **columns)
    pipeline = fitted(job)
    pooled = assert_is_pooled_model(pipeline, estimator, encoded, y)
    expected = pooled.predict_proba(encoded)
    for raw in (X, untidy(X), X.convert_dtypes(), X.astype(object).where(X.notna(), None)):
        assert_allclose(pipeline.predict_proba(raw), expected, atol=1e-6)
    # Few rows leave pandas with other dtypes: here floats for the text, and plain integers.
    few = X.ward.isna() & X.stage.notna()
    raw = X[few].assign(ward=np.nan).astype({"stage": int})
    assert_allclose(pipeline.predict_proba(raw), expected[few], atol=1e-6)
    whole = X.stage.notna()
    refitted = clone(pipeline).set_params(
        columntransformer__numeric__simpleimputer__keep_empty_features=True
    )
    refitted.fit(X[whole].astype({"stage": int}), y[whole])
    alone = clone(pooled).fit(encoded[whole], y[whole])
    assert_allclose(refitted.predict_proba(X), alone.predict_proba(encoded), atol=1e-2)
    with pytest.raises(ValueError, match="ICU"):
        pipeline.predict(X.assign(ward="ICU"))
    assert b"fedscaffold" not in pickle.dumps(pipeline)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_collinear_columns_get_least_squares_smallest_solution_in_their_own_units(study, tmp_path):
    X, encoded, y = patients()
    X, encoded = (
        each.assign(time=X.time - 1e9).rename(columns={"kg": "=kg"}) for each in (X, encoded)
    )
    job = study(LinearRegression(), X, y + 1e6, given=lambda X: X.to_numpy(), categories=CATEGORIES)
    pipeline = fitted(job)
    pooled = assert_is_pooled_model(pipeline, LinearRegression(), encoded, y + 1e6)
    assert_allclose(pipeline.predict(X.to_numpy()), pooled.predict(encoded), atol=1e-6, rtol=0)
    table = coefficients(pipeline)["coefficient"]
    assert list(table.index) == ["(intercept)", *encoded.columns]
    by_hand = encoded.fillna(encoded.mean()).fillna(0) @ table.iloc[1:] + table.iloc[0]
    assert_allclose(by_hand, pooled.predict(encoded), atol=1e-6, rtol=0)
    save_coefficients(pipeline, tmp_path / "table.csv")
    saved = pd.read_csv(tmp_path / "table.csv", index_col="term")["coefficient"]
    assert saved["'=kg"] == pytest.approx(table["=kg"])


def test_the_pipeline_reads_numbers_as_text_as_train_does(study):
    lines = (f"{n * 7 % 30 if n % 9 else '?'},{n % 3 if n % 11 else '?'}" for n in range(120))
    X = pd.read_csv(io.StringIO("\n".join(["dose,stage", *lines]))).replace("?", np.nan)
    numbers, y = X.astype(float), np.sin(np.arange(120))
    pipeline = fitted(study(Ridge(), X, y, cuts=(40, 80), categories={"stage": [0, 1, 2]}))
    encoded = np.column_stack([numbers.dose, numbers.stage.to_numpy()[:, None] == [0, 1, 2]])
    expected = assert_is_pooled_model(pipeline, Ridge(), encoded, y).predict(encoded)
    boxed = numbers.convert_dtypes().astype(object)  # with pd.NA
    for raw in X, boxed, X.fillna(""), X.astype("category"), X.astype("string"), numbers:
        assert_allclose(pipeline.predict(raw), expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["correlated", "levels"])
def test_a_classifier_too_large_for_a_hessian_is_the_pooled_model(study, kind):
    random = np.random.default_rng(0)
    estimator = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    if kind == "correlated":
        X = pd.DataFrame(random.normal(size=(1500, 520)).cumsum(1)).add_prefix("x")
        encoded, options = X, {"secure_aggregation": True}
        y = (X.x20 / 4 + random.logistic(size=1500) > 0).astype(int)
    else:
        X = pd.DataFrame({"code": np.arange(1500) % 52})
        encoded, options = pd.get_dummies(X.code) * 1.0, {"categories": {"code": range(52)}}
        y = (X.code + random.poisson(3, 1500)) % 10
    job = study(estimator, X, y, cuts=(500, 1000), classes=np.unique(y), **options)
    assert_is_pooled_model(fitted(job), estimator, encoded, y)
    assert "hessian" not in job.weights()
    assert job.status().model < 200


@pytest.mark.slow
def test_a_step_that_overshoots_is_taken_back_under_masks(study):
    X, y = pd.DataFrame({"rare": np.arange(3000) % 500 == 0}), np.arange(3000) % 2
    y[X.rare] = 9000
    job = study(PoissonRegressor(alpha=0), X, y, cuts=(1000, 2000), secure_aggregation=True)
    rates = y[~X.rare].mean(), 9000 / y[~X.rare].mean()
    assert_allclose(coefficients(fitted(job))["coefficient"], np.log(rates), atol=1e-8)


def test_a_step_that_overshoots_is_taken_back(study):
    X = pd.DataFrame({"rare": [1.0] + [0.0] * 299})
    y = np.array([3000] + [0, 1, 0] * 99 + [0, 0])
    table = coefficients(fitted(study(PoissonRegressor(alpha=0), X, y, **ALONE)))
    assert_allclose(table["coefficient"], np.log([99 / 299, 3000 * 299 / 99]), atol=1e-8)


@pytest.mark.slow
def test_sites_of_20_and_200_000_rows(study):
    X, encoded, risk = patients(200_040)
    estimator = LogisticRegression(**EXACT)
    job = study(estimator, X, risk > 5, cuts=(20, 40), categories=CATEGORIES)
    assert_is_pooled_model(fitted(job), estimator, encoded, risk > 5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_job_that_ran_out_of_rounds_says_so(study):
    job = study(LogisticRegression(), *by_outcome(datasets.load_breast_cancer), rounds=3)
    assert "has not converged" in job.status().detail
    with pytest.warns(ConvergenceWarning, match="give it more rounds"):
        fitted(job)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_a_model_with_no_optimum_does_not_pass_as_converged(study):
    X, y = pd.DataFrame({"exposed": [1, 1, 0, 0, 0]}), [1, 1, 0, 1, 0]
    job = study(LogisticRegression(C=np.inf), X, y, **ALONE)
    with pytest.warns(ConvergenceWarning, match="separates the outcomes"):
        fitted(job)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_a_study_of_separable_outcomes_does_not_use_up_its_rounds(study):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"age": random.integers(30, 90, 900), "dose": random.normal(size=900)})
    job = study(LogisticRegression(C=np.inf), X, X.age > 60, cuts=(300, 600))
    assert job.status().model < 50
    with pytest.warns(ConvergenceWarning, match="separates the outcomes"):
        fitted(job)


def test_a_class_that_no_site_has_is_named(study, coordinator, job_name):
    with pytest.raises(InvalidRequest, match="no site has a training row of class 2"):
        study(LogisticRegression(), *by_outcome(datasets.load_breast_cancer), classes=[0, 1, 2])
    with pytest.raises(InvalidRequest, match="no site has a training row of class 2"):
        fitted(coordinator.job(job_name))


def test_a_site_that_tests_a_finished_study_changes_none_of_its_figures(study, service, job_name):
    X, y = by_outcome(datasets.load_breast_cancer)
    job = study(LogisticRegression(), X.iloc[:, :3], y)
    before = job.evaluations()[-1]
    with (
        Client(service.address, job=job_name, name="late") as client,
        pytest.warns(UserWarning, match="rows are not in the result"),
    ):
        train(client, X, 1 - y, test=(X, 1 - y))
    assert job.evaluations()[-1] == before
    assert before.metric_sites["accuracy"] == before.metric_sites["pooled_auc"] == 3


def test_a_fork_with_other_sites_scales_by_its_own_rows(study, service):
    X, y = by_outcome(datasets.load_diabetes)
    fork = study(Ridge(), X, y).fork("fork")

    def site(number, rows):
        with Client(service.address, job="fork", name=f"site {number}", compression="int8") as own:
            train(own, X[rows] * 3, y[rows])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(site, range(3), [slice(50), slice(50, 99), slice(99, None)]))
    assert_is_pooled_model(fitted(fork), Ridge(), X * 3, y)


def test_a_sites_compression_changes_no_bit_of_a_study(service, coordinator):
    X, y = by_outcome(datasets.load_diabetes)

    def coefficients_with(compression):
        name = f"compressed as {compression}"
        job = create_job(coordinator, name, Ridge(), features=list(X.columns), sites=[*"abc"])

        def site(member, rows):
            with Client(service.address, job=name, name=member, compression=compression) as own:
                train(own, X[rows], y[rows])

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(site, "abc", [slice(50), slice(50, 99), slice(99, None)]))
        return job.status().model, fitted(job)[-1].coef_.tobytes()

    assert coefficients_with("int8") == coefficients_with(None)


def test_a_study_does_not_guess_how_many_sites_it_has(service, coordinator, job_name):
    create_job(coordinator, job_name, Ridge(), features=["dose"])
    with pytest.raises(WrongState, match="must know whom to wait for"):
        Client(service.address, job=job_name, name="a")


def test_a_category_that_pandas_read_as_missing_is_pointed_out(study):
    X = pd.read_csv(io.StringIO("pain\nNone\nMild\nNone\nMild\n"))
    with pytest.warns(UserWarning, match="no 'None', which pandas reads as missing"):
        study(Ridge(), X, [1, 3, 2, 6], categories={"pain": ["None", "Mild"]}, **ALONE)


def test_exist_ok_accepts_only_the_same_study(coordinator, job_name):
    for _ in range(2):
        create_job(coordinator, job_name, Ridge(1), features=["a"], exist_ok=True)
    with pytest.raises(JobExists):
        create_job(coordinator, job_name, Ridge(2), features=["a"], exist_ok=True)
