"""The function that scikit-learn would minimise on the pooled rows, as a mean over those rows.

The columns are standardised, and a regression's outcome too, so that one tolerance suits any units.
Their moments travel as buffers in the first round, once the counts have passed.
"""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold.sklearn._families import family_of
from fedscaffold.sklearn._newton import Derivatives
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import Study

MOMENT_ROWS = "moments.rows"
"""The pooled rows that the moments cover. A fork starts with those of another job."""
_ROUNDING = 4 * np.finfo(np.float64).eps


def moment_buffers(weights: Tensors) -> Tensors:
    """They are whole numbers, so rounding undoes the error of the service's mean."""
    names = weights.keys() & {*Moments.shapes(1), MOMENT_ROWS}
    return {name: np.asarray(np.rint(weights[name])) for name in names}


def is_scaled(totals: Totals, weights: Tensors) -> bool:
    return bool(np.rint(weights.get(MOMENT_ROWS, totals.examples)) == totals.examples)


class Objective:
    def __init__(self, study: Study, totals: Totals, moments: Moments) -> None:
        self.study, self.examples, self.moments = study, totals.examples, moments
        terms, mean = len(study.terms), np.nan_to_num(moments.mean)
        # A missing value becomes the mean, which adds a row and no spread.
        variance = np.nan_to_num(moments.variance) * moments.count / totals.examples
        scale = np.where(variance > (_ROUNDING * mean) ** 2, np.sqrt(variance), 1)
        self.mean, self.variance, self.scale = mean[:terms], variance[:terms], scale[:terms]
        self.units = mean, scale
        """Of every measured column."""
        self.family = family_of(study)(study, totals, mean[-1], scale[-1])
        self.penalty = np.zeros(study.shape)
        """The objective adds `penalty · w² / 2` for each coefficient `w`."""
        self.penalty[:, :-1] = self.family.strength

    @classmethod
    def of(cls, study: Study, totals: Totals, weights: Tensors) -> Self | None:
        """None until round 1 has closed. A stored study has its moments in its totals."""
        if not is_scaled(totals, weights):
            return None
        sums = totals.sums | moment_buffers(weights)
        return cls(study, totals, Moments.from_totals(replace(totals, sums=sums)))

    def standardised(self, rows: Rows) -> Rows:
        """The rows in standard units, with a last column of ones, for the intercept."""
        values = np.ones((len(rows.values), len(self.mean) + 1))
        np.subtract(rows.values, self.mean, out=values[:, :-1])
        values[:, :-1] /= self.scale
        values[np.isnan(values)] = 0
        return Rows(values, self.family.standardised(rows.outcomes))

    def derivatives_of(self, rows: Rows) -> Derivatives:
        return partial(self._derivatives, self.standardised(rows))

    def _derivatives(self, rows: Rows, coefficients: Array) -> tuple[float, Array, Array]:
        """The mean loss of standardised rows, its gradient and its Hessian, without the penalty."""
        x, y = rows.values, rows.outcomes
        share = np.full((len(x), 1), 1 / len(x)) * self.family.row_weights(y)
        losses, slopes, curvature = self.family.derivatives(x @ coefficients.T, y)
        hessian = np.empty((*coefficients.shape, *coefficients.shape))
        for j in range(len(coefficients)):
            for k in range(j + 1):
                hessian[j, :, k] = hessian[k, :, j] = x.T @ (x * (share * curvature(j, k)[:, None]))
        size = coefficients.size
        return float(losses @ share[:, 0]), (share * slopes).T @ x, hessian.reshape(size, size)

    def evaluation(self, coefficients: Array, rows: Rows) -> Evaluation:
        return self.family.evaluation(rows.values @ coefficients.T, rows.outcomes)
