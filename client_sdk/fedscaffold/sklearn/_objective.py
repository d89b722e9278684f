"""The function that scikit-learn would minimise on the pooled rows, as a mean over those rows.

The columns are standardised, and a regression's outcome too, so that one tolerance suits any units.
Their moments travel as buffers in the first round, once the counts have passed.
"""

import math
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
from xxhash import xxh3_128_intdigest

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold.sklearn._families import family_of
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import SCATTER, Study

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
    """For weights that `is_scaled` accepts. A stored study has its moments in its totals."""

    def __init__(self, study: Study, totals: Totals, weights: Tensors) -> None:
        moments = Moments.from_totals(replace(totals, sums=totals.sums | moment_buffers(weights)))
        self.study, self.examples, self.moments = study, totals.examples, moments
        self._totals = totals
        terms, mean = len(study.terms), np.nan_to_num(moments.mean)
        # A missing value becomes the mean, which adds a row and no spread.
        variance = np.nan_to_num(moments.variance) * moments.count / totals.examples
        variance *= variance > (_ROUNDING * mean) ** 2
        self.units = mean, np.sqrt(variance + (variance == 0))
        """The mean and scale of every measured column."""
        self.mean, self.variance = self._against_references(mean[:terms]), variance[:terms]
        for place in map(study.category_terms.get, study.reference):
            self.mean[place] = shares = np.rint(self.mean[place] * self.examples) / self.examples
            self.variance[place] = shares * (1 - shares)
        self.scale = np.sqrt(self.variance + (self.variance == 0))
        self.family = family_of(study)(study, totals, mean[-1], self.units[1][-1])
        self.penalty = np.zeros(study.shape)
        """The objective adds `penalty · w² / 2` for each coefficient `w`."""
        self.penalty[:, :-1] = self.family.strength

    def standardised(self, rows: Rows) -> Rows:
        """The rows in standard units, with a last column of ones, for the intercept."""
        values = np.ones((len(rows.values), len(self.mean) + 1), order="F")
        np.subtract(self._against_references(rows.values), self.mean, out=values[:, :-1])
        values[:, :-1] /= self.scale
        values[np.isnan(values)] = 0
        return Rows(values, self.family.standardised(rows.outcomes))

    def derivatives(self, coefficients: Array, rows: Rows) -> Tensors:
        """The mean loss of standardised rows and its gradient, without the penalty."""
        x, y, share = rows.values, rows.outcomes, self._shares(rows)
        losses, slopes, _ = self.family.derivatives((coefficients @ x.T).T, y)
        return {"loss": np.array(losses @ share[:, 0]), "gradient": (share * slopes).T @ x}

    def hessian(self, coefficients: Array, rows: Rows, blur: float) -> Array:
        """That loss's Hessian, with each row's outputs moved at random by up to `blur`.

        The entry of two flags may hold a single row, whose exact outputs under a few models would
        give all its columns. Every row gets new noise for each model: rounding would leave two
        close models' Hessians equal but for single rows. The seed is as secret as the table.
        """
        x, share = rows.values, self._shares(rows)
        seed = [xxh3_128_intdigest(each.ravel("K").data) for each in (x, coefficients)]
        noise = np.random.default_rng(seed).uniform(-blur, blur, (len(coefficients), len(x)))
        curvature = self.family.derivatives((coefficients @ x.T + noise).T, rows.outcomes)[2]
        blocks = np.empty((*coefficients.shape, *coefficients.shape))
        for j, k in combinations_with_replacement(range(len(coefficients)), 2):
            blocks[j, :, k] = blocks[k, :, j] = x.T @ (x * (share * curvature(j, k)[:, None]))
        return blocks.reshape(coefficients.size, -1)

    def correlations(self) -> Array:
        """The lower triangle of a guess at those of the terms, which the sites' own means lack.

        It leaves out the columns that have a reference, whose terms are not the measured ones.
        """
        size = len(self.mean)
        scale = self.units[1] * math.sqrt(self.examples)
        for name in self.study.reference:
            scale[self.study.category_terms[name]] = np.inf
        result = np.zeros((size, size))
        result[np.tri(size, dtype=bool)] = self._totals.sums[SCATTER]
        result /= np.outer(scale, scale)
        np.fill_diagonal(result, 1)
        return result

    def evaluation(self, coefficients: Array, rows: Rows) -> Evaluation:
        return self.family.evaluation(rows.values @ coefficients.T, rows.outcomes)

    def _shares(self, rows: Rows) -> Array:
        count = len(rows.values)
        return np.full((count, 1), self.family.row_weights(rows.outcomes) / count)

    def _against_references(self, values: Array) -> Array:
        """Each reference's term is left out, and a last one is for the rows with no category."""
        values = values.copy() if self.study.reference else values
        for name, reference in self.study.reference.items():
            block = values[..., self.study.category_terms[name]]
            others = np.delete(block, self.study.categories[name].index(reference), -1)
            block[..., -1] = 1 - block.sum(-1)
            block[..., :-1] = others
        return values
