"""The result as a scikit-learn Pipeline, which holds nothing of fedscaffold's."""

import warnings
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold.errors import WrongState
from fedscaffold.sklearn import _stored
from fedscaffold.sklearn._objective import Objective, is_scaled
from fedscaffold.sklearn._results import record_of
from fedscaffold.sklearn._solvers import COEFFICIENTS, solver_of
from fedscaffold.sklearn._study import Study, Value


def pipeline_of(job: str, study: Study, totals: Totals, weights: Tensors) -> Pipeline:
    """The fitted pipeline. Each step is fitted to stand-ins, and then gets the pooled values."""
    if not is_scaled(totals, weights):
        raise WrongState(f"job {job!r} was finished before its first round")
    objective, solver, why = Objective(study, totals, weights), solver_of(study), "it took no step"
    if not solver.has_begun(weights) or (
        why := solver.why_not_converged(weights, objective.penalty) or ""
    ):
        warnings.warn(f"job {job!r} has not converged: {why}", ConvergenceWarning, stacklevel=3)
    _stored.warn_of_other_rows(job, totals, weights)
    encoder = _fitted_encoder(study, objective.mean)
    stand_ins = np.zeros((2 * max(len(study.classes), 1), len(study.terms)))
    scaler = StandardScaler().fit(stand_ins)
    scaler.mean_, scaler.var_, scaler.scale_ = objective.mean, objective.variance, objective.scale
    scaler.n_samples_seen_ = objective.examples
    estimator = objective.family.new_estimator(study)
    settings = estimator.get_params()
    if study.classes:  # no warning about an infinite C is due to rows that nobody chose
        estimator.set_params(C=1.0)
    estimator.fit(stand_ins, 2 * (study.classes or [1.0])).set_params(**settings)
    rows = objective.family.in_outcome_units(weights[COEFFICIENTS])
    rows = rows if study.classes else rows[0]
    estimator.coef_, estimator.intercept_ = rows[..., :-1], rows.T[-1]
    record = record_of(objective, totals, weights, has_converged=not why)
    estimator.study_ = record | {"coef": estimator.coef_.copy()}
    return make_pipeline(encoder, scaler, estimator)


def _fitted_encoder(study: Study, means: Array) -> ColumnTransformer:
    """The encoder. It goes by position, which scikit-learn turns into a DataFrame's names."""
    position = {name: index for index, name in enumerate(study.features)}
    numeric = make_pipeline(_numbers(), SimpleImputer())
    steps = [("numeric", numeric, [position[name] for name in study.numeric])]
    row: dict[str, Any] = {n: [mean] for n, mean in zip(study.numeric, means, strict=False)}
    for name, categories in study.categories.items():
        one_hot = _one_hot(categories, study.reference.get(name))
        steps.append((f"categorical_{position[name]}", one_hot, [position[name]]))
        row[name] = pd.Series(categories[:1], dtype=object)
    encoder = ColumnTransformer(steps, verbose_feature_names_out=False)
    return encoder.fit(pd.DataFrame(row)[study.features])


def _one_hot(categories: list[Value], reference: Value | None) -> Pipeline:
    """An encoder that has no term for the reference, or else none for None, NaN and NA."""
    are_texts = isinstance(categories[0], str)
    missing = "" if are_texts else np.inf
    known = np.array([*categories, missing], object)
    dropped = np.array([missing if reference is None else reference], object)
    return make_pipeline(
        *([] if are_texts else [_numbers()]),
        # The imputer's fill value fits no column of integers, nor an empty one if it is text.
        _step(np.array, dtype=object),
        SimpleImputer(missing_values=pd.NA, strategy="constant", fill_value=missing),
        OneHotEncoder(categories=[known], drop=dropped, sparse_output=False),
    )


def _numbers() -> FunctionTransformer:
    """A step that reads numbers given as text, as a site does."""
    # As one step, since scikit-learn 1.4 refuses one that makes a DataFrame of an array.
    parts = make_pipeline(
        FunctionTransformer(pd.DataFrame),
        FunctionTransformer(methodcaller("replace", ["", pd.NA], np.nan)),
        FunctionTransformer(methodcaller("to_numpy", np.float64, na_value=np.nan)),
    )
    return _step(parts.fit_transform)


def _step(function: Any, /, **arguments: Any) -> FunctionTransformer:
    return FunctionTransformer(function, kw_args=arguments, feature_names_out="one-to-one")
