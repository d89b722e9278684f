"""What `fedscaffold.sklearn` refuses, at the coordinator and on a site."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    PoissonRegressor,
    Ridge,
)

from fedscaffold import Client, InvalidRequest, WrongState
from fedscaffold.sklearn import create_job, fitted, train

TABLE = pd.DataFrame({"age": [50, 60], "sex": ["f", "m"]})


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (Lasso(), {}, "does not fit Lasso"),
        (LogisticRegressionCV(), {}, "does not fit LogisticRegressionCV"),
        (Ridge, {}, "the class Ridge"),
        (LogisticRegression(l1_ratio=1), {}, "l1_ratio=1"),
        (LogisticRegression(solver="liblinear"), {}, "solver='liblinear'"),
        (LogisticRegression(C=0), {}, "C must be above 0"),
        (LogisticRegression(class_weight={2: 1}), {}, "class_weight has 2"),
        (Ridge(fit_intercept=False), {}, "fit_intercept=False"),
        (Ridge(alpha=[1, 2]), {}, "alpha"),
        (LinearRegression(positive=True), {}, "positive=True"),
        (LinearRegression(tol=1e-12), {}, "tol=1e-12"),
        (Ridge(), {"classes": [0, 1]}, "takes no classes"),
        (Ridge(), {"features": "age"}, "features must be a list"),
        (Ridge(), {"features": ["a", "a"]}, "'a' more than once"),
        (Ridge(), {"features": [str(n) for n in range(2048)]}, "limit is 2047"),
        (Ridge(), {"missing": "mean"}, "missing must be 'impute' or 'drop'"),
        (Ridge(), {"reference": {"age": 1}}, "reference has 'age', and categories does not"),
        (Ridge(), {"categories": {"age": [1]}, "reference": {"age": "1"}}, "its categories are 1"),
        (Ridge(), {"categories": {"Age": [1]}}, "categories has 'Age'"),
        (Ridge(), {"categories": {"age": [1, np.nan]}}, "categories of 'age'"),
        (Ridge(), {"quorum": 2}, "chooses 'quorum' itself"),
        (Ridge(), {"fraction": 0.5}, "chooses 'fraction' itself"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_name(coordinator, estimator, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        create_job(coordinator, "refused", estimator, **{"features": ["age"]} | arguments)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"X": TABLE.rename(columns={"age": "Age "})}, "X has no column 'age'; it has 'Age '"),
        ({"X": pd.DataFrame({"age;sex;outcome": ["50;f;0"]})}, "; it has 'age;sex;outcome'"),
        ({"X": TABLE[["age", "sex", "age"]]}, "more than one column 'age'"),
        ({"X": TABLE.assign(age=["50", "?"])}, r"'age' of X must hold numbers.* holds '\?'$"),
        ({"X": TABLE.assign(age=[1, np.inf])}, "'age' of X holds infinity"),
        ({"X": TABLE.assign(age=pd.Timestamp(0))}, "'age' of X holds datetime64"),
        ({"X": TABLE.assign(sex=["f", "M"])}, "'sex' of X holds 'M', .* are 'f', 'm'"),
        ({"X": np.zeros((2, 3))}, "2 features; its shape is"),
        ({"X": TABLE[:0], "y": []}, "no rows"),
        ({"y": [0, 2]}, "y holds 2.0, and the job's classes are 0, 1"),
        ({"y": [0, None]}, "y is missing in 1 rows"),
        ({"y": [0]}, "each of the 2 rows"),
        ({"y": [1, -1], "estimator": PoissonRegressor()}, "negative"),
        ({"test": (TABLE[["age"]], [0, 1])}, "X_test has no column 'sex'"),
        ({"test": TABLE}, "must be a pair"),
    ],
)
def test_a_site_names_a_fault_in_its_table_before_it_sends_anything(
    service, coordinator, job_name, given, message
):
    arguments = {"X": TABLE, "y": [0, 1]} | given
    estimator = arguments.pop("estimator", LogisticRegression())
    columns = {"features": TABLE.columns, "categories": {"sex": ["f", "m"]}}
    job = create_job(coordinator, job_name, estimator, **columns, sites=[*"abc"])
    with Client(service.address, job=job_name, name="a") as client:
        with pytest.raises(InvalidRequest, match=message):
            train(client, **arguments)
        member = job.status().members["a"]
        assert (member.examples, member.failure) == (None, "data")  # sums would have set examples


def test_another_kind_of_job_is_refused(federate):
    sites = federate()
    for call in (lambda: fitted(sites.job), lambda: train(sites["a"], TABLE, [0, 1])):
        with pytest.raises(WrongState, match="was not created by"):
            call()
