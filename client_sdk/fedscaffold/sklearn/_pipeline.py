"""The result as a scikit-learn Pipeline, which holds nothing of fedscaffold's, and as a table."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from fedscaffold._contract.checks import spreadsheet_text
from fedscaffold._contract.files import replacing
from fedscaffold._contract.manifest import Array
from fedscaffold.errors import InvalidRequest
from fedscaffold.sklearn._objective import Objective
from fedscaffold.sklearn._study import Study, Value


def pipeline_of(objective: Objective, weights: Array) -> Pipeline:
    """The fitted pipeline. Each step is fitted to stand-ins, and then gets the pooled values."""
    study = objective.study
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
    rows = objective.family.in_outcome_units(weights)
    rows = rows if study.classes else rows[0]
    estimator.coef_, estimator.intercept_ = rows[..., :-1], rows.T[-1]
    return make_pipeline(encoder, scaler, estimator)


def coefficients(pipeline: Pipeline) -> pd.DataFrame:
    """Each term's coefficient in its column's own units, for a pipeline from `fitted` or `train`.

    With more than two classes, there is a column for each.
    """
    if not isinstance(pipeline, Pipeline):
        raise InvalidRequest(f"give the Pipeline from fitted(job), not a {type(pipeline).__name__}")
    encoder, scaler, estimator = (step for _, step in pipeline.steps)
    slopes = np.atleast_2d(estimator.coef_) / scaler.scale_
    return pd.DataFrame(
        np.column_stack([estimator.intercept_ - slopes @ scaler.mean_, slopes]).T,
        index=pd.Index(["(intercept)", *encoder.get_feature_names_out()], name="term"),
        columns=estimator.classes_ if len(slopes) > 1 else ["coefficient"],
    )


def save_coefficients(pipeline: Pipeline, path: str | os.PathLike[str]) -> None:
    """Writes `coefficients` as CSV, in which no name can act as a spreadsheet's formula."""

    def as_text(name: Any) -> Any:
        return spreadsheet_text(name) if isinstance(name, str) else name

    table = coefficients(pipeline).rename(index=as_text, columns=as_text)
    with replacing(Path(path), keep="mode") as draft:
        table.to_csv(draft)


def _fitted_encoder(study: Study, means: Array) -> ColumnTransformer:
    """The encoder. It goes by position, which scikit-learn turns into a DataFrame's names."""
    position = {name: index for index, name in enumerate(study.features)}
    steps = [("numeric", SimpleImputer(), [position[name] for name in study.numeric])]
    row: dict[str, Any] = {n: [mean] for n, mean in zip(study.numeric, means, strict=False)}
    for name, categories in study.categories.items():
        steps.append((f"categorical_{position[name]}", _one_hot(categories), [position[name]]))
        row[name] = pd.Series(categories[:1], dtype=object)
    encoder = ColumnTransformer(steps, verbose_feature_names_out=False)
    return encoder.fit(pd.DataFrame(row)[study.features])


def _one_hot(categories: list[Value]) -> Pipeline:
    """An encoder that puts None, NaN and NA in no category, and refuses an unknown value."""
    missing = "" if isinstance(categories[0], str) else -np.inf
    known = np.array([missing, *categories], object)
    return make_pipeline(
        # The imputer's fill value fits no column of integers, nor an empty one if it is text.
        FunctionTransformer(np.array, kw_args={"dtype": object}, feature_names_out="one-to-one"),
        SimpleImputer(missing_values=pd.NA, strategy="constant", fill_value=missing),
        OneHotEncoder(categories=[known], drop="first", sparse_output=False),
    )
