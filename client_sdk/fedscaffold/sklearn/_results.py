"""A study's coefficients as a table for a paper, with their standard errors if they have any."""

import html
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.pipeline import Pipeline

from fedscaffold._contract.checks import listed, quoted, real_number, spreadsheet_text
from fedscaffold._contract.files import replacing
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold.errors import InvalidRequest
from fedscaffold.sklearn._objective import Objective
from fedscaffold.sklearn._rows import INCOMPLETE
from fedscaffold.sklearn._solvers import curved_directions, has_settled

_RATIOS = {LogisticRegression: "odds_ratio", PoissonRegressor: "rate_ratio"}
_INTERCEPT = "(intercept)"


class Table(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints the sentences in its `attrs["notes"]` below itself."""

    @property
    def _constructor(self) -> type:
        return Table

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.attrs.get("notes", ())])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in self.attrs.get("notes", ()))
        return "".join([super()._repr_html_() or self.to_html(), *notes])


def coefficients(pipeline: Pipeline, *, ratios: bool = False, level: float = 0.95) -> pd.DataFrame:
    """Each term's coefficient in its column's own units, for a pipeline from `fitted` or `train`.

    An unpenalised model also has `standard_error`, `lower`, `upper` and `p_value`. `attrs` has the
    numbers of `rows` fitted, `imputed` and `dropped`, and `notes`, which print below the table.

    With more than two classes, each is measured against the first, in rows by class and term. A
    table of coefficients alone has a column for each class instead.

    Args:
        ratios: Gives `odds_ratio` or `rate_ratio` with its limits, in place of the coefficient.
        level: Of the confidence intervals.
    """
    if not isinstance(pipeline, Pipeline):
        raise InvalidRequest(f"give the Pipeline from fitted(job), not a {type(pipeline).__name__}")
    encoder, scaler, estimator = (step for _, step in pipeline.steps)
    if not 0 < real_number(level, "level") < 1:
        raise InvalidRequest(f"level must be between 0 and 1, such as 0.95, not {quoted(level)}")
    if ratios and type(estimator) not in _RATIOS:
        raise InvalidRequest(f"{type(estimator).__name__} gives differences, and no ratios")
    record = getattr(estimator, "study_", {})
    if not np.array_equal(record.get("coef", ()), estimator.coef_):  # it has been fitted again
        record = {"terms": [_INTERCEPT, *encoder.get_feature_names_out()], "attrs": {}}
    slopes = np.atleast_2d(estimator.coef_) / scaler.scale_
    values = np.column_stack([estimator.intercept_ - slopes @ scaler.mean_, slopes])
    is_shown, errors = [term is not None for term in record["terms"]], record.get("errors")
    values, index = values[:, is_shown], pd.Index(record["terms"], name="term")[is_shown]
    if len(values) > 1 and errors is None and not ratios:
        table = Table(values.T, index, estimator.classes_)
    else:
        if len(values) > 1:
            values = values[1:] - values[0]
            classes = estimator.classes_[1:]
            index = pd.MultiIndex.from_product([classes, index], names=["class", "term"])
        table = Table({"coefficient": values.ravel()}, index)
    if errors is not None:
        table["standard_error"] = errors = errors[:, is_shown].ravel()
        law = stats.norm if record["degrees"] is None else stats.t(record["degrees"])
        margin = law.isf((1 - level) / 2) * errors
        table["lower"], table["upper"] = table.coefficient - margin, table.coefficient + margin
        table["p_value"] = 2 * law.sf((table.coefficient / errors).abs())
    if ratios:
        logarithms = table.columns.intersection(["coefficient", "lower", "upper"])
        with np.errstate(over="ignore"):
            table[logarithms] = np.exp(table[logarithms])
        table = table.drop(columns="standard_error", errors="ignore")
        table = table.rename(columns={"coefficient": _RATIOS[type(estimator)]})
    table.attrs = record["attrs"]
    return table


def save_coefficients(
    pipeline: Pipeline, path: str | os.PathLike[str], *, ratios: bool = False, level: float = 0.95
) -> None:
    """Writes `coefficients` as CSV, in which no name can act as a spreadsheet's formula."""

    def as_text(name: Any) -> Any:
        return spreadsheet_text(name) if isinstance(name, str) else name

    table = coefficients(pipeline, ratios=ratios, level=level)
    with replacing(Path(path), keep="mode") as draft:
        table.rename(index=as_text, columns=as_text).to_csv(draft)


def record_of(
    objective: Objective, totals: Totals, weights: Tensors, *, has_converged: bool
) -> dict[str, Any]:
    """What `coefficients` needs beside the estimator, in values that need no fedscaffold."""
    study, attrs = objective.study, row_counts(objective, totals)
    terms: list[str | None] = [*study.terms]
    for name, value in study.reference.items():
        place, others = study.category_terms[name], [*study.categories[name]]
        others.remove(value)
        missing = f"{name}_(missing)" if objective.mean[place][-1] else None
        terms[place] = [*(f"{name}_{each}" for each in others), missing]
    record: dict[str, Any] = {"terms": [_INTERCEPT, *terms], "attrs": attrs}
    if study.is_penalised:
        unpenalised = "C=math.inf" if study.classes else "alpha=0"
        why = f"a penalty biases the coefficients; for intervals, fit with {unpenalised}"
    elif study.class_weights:
        why = "class_weight changes the likelihood"
    elif study.gradients_only:
        why = "the model has too many coefficients for its Hessian to be sent"
    elif not has_converged:
        why = "the job has not converged"
    elif not has_settled(weights):
        why = "the job ended a round too soon; give it more rounds, at the default tolerance"
    else:
        record["errors"], record["degrees"] = _standard_errors(objective, weights)
        is_lost = np.isnan(record["errors"][0])
        if names := [n for n, lost in zip(record["terms"], is_lost, strict=True) if n and lost]:
            advice = "; give each column of categories a reference" * (
                study.categories.keys() != study.reference.keys()
            )
            attrs["notes"].append(
                f"The rows do not determine {listed(names)}, which are constant or follow from "
                f"other terms{advice}."
            )
        return record
    attrs["notes"].append(f"There are no standard errors, since {why}.")
    return record


def row_counts(objective: Objective, totals: Totals) -> dict[str, Any]:
    """A table's `attrs`. A stored study has not counted its incomplete rows."""
    rows, drops = totals.examples, objective.study.drops_missing
    if INCOMPLETE not in totals.sums:
        return {"rows": rows, "notes": []}
    count = round(float(totals.sums[INCOMPLETE]))
    note = f"Of {rows:,} rows, {count:,} had a missing value imputed."
    if drops:
        note = f"Of {rows + count:,} rows, {count:,} with a missing value were dropped."
    counts = {"rows": rows, "imputed": 0 if drops else count, "dropped": count if drops else 0}
    return counts | {"notes": [note] if count else []}


def _standard_errors(objective: Objective, weights: Tensors) -> tuple[Array, int | None]:
    """In the columns' own units, with the intercept first, and their degrees of freedom.

    There is a row for each class but the first. It is NaN where the rows do not determine a term.
    """
    outputs, size = objective.study.shape
    first = size * (outputs > 1)  # holding the first class at zero leaves the differences from it
    curvatures, directions = curved_directions(weights["hessian"][first:, first:])
    # Each term as a weighted sum of the standardised coefficients. A constant one is held at zero.
    terms: Array = np.roll(np.eye(size), 1, 0)
    terms[0, :-1] = -objective.mean / objective.scale * (objective.variance > 0)
    terms = np.kron(np.eye(len(directions) // size), terms)
    along = terms @ directions
    beyond = np.linalg.norm(terms - along @ directions.T, axis=1)
    is_determined = beyond < 1e-6 + 1e-11 * np.linalg.norm(terms, axis=1)
    factor, degrees = objective.family.dispersion(
        float(weights["loss"]), objective.examples, len(curvatures)
    )
    variances = np.where(is_determined, (along**2 / curvatures).sum(1) * factor, np.nan)
    return np.sqrt(variances).reshape(-1, size) / np.append(1, objective.scale), degrees
