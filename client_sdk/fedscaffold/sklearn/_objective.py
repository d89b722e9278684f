"""The function that scikit-learn would minimise on the pooled rows, as a mean over those rows.

The columns are standardised, and a regression's outcome too, so that one tolerance suits any units.
"""

import numpy as np
from scipy.special import logsumexp, softmax, xlogy

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold.sklearn._cells import CLASS_COUNTS
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import Study

# A step that goes this far is taken back, so its loss need only be huge and finite.
_LARGEST_EXPONENT = 200.0
_ROUNDING = 4 * np.finfo(np.float64).eps


class Objective:
    def __init__(self, study: Study, totals: Totals, moments: Moments) -> None:
        self.study, self.examples, self.moments = study, totals.examples, moments
        terms, mean = len(study.terms), np.nan_to_num(moments.mean)
        # A missing value becomes the mean, which adds a row and no spread.
        variance = np.nan_to_num(moments.variance) * moments.count / totals.examples
        scale = np.where(variance > (_ROUNDING * mean) ** 2, np.sqrt(variance), 1)
        self.mean, self.variance, self.scale = mean[:terms], variance[:terms], scale[:terms]
        self._centre, self._unit = 0.0, 1.0
        if study.classes:
            counts = totals.sums[CLASS_COUNTS]
            weights = _class_weights(study, counts)
            self._class_weights = weights * totals.examples / (weights @ counts)
            strength = 1 / ((study.inverse_penalty or np.inf) * (weights @ counts))
        elif study.estimator == "PoissonRegressor":
            self._unit, strength = mean[-1], study.alpha / mean[-1]
        else:
            self._centre, self._unit, strength = mean[-1], scale[-1], study.alpha / totals.examples
        self.penalty = np.zeros(study.shape)
        """The objective adds `penalty · w² / 2` for each coefficient `w`."""
        self.penalty[:, :-1] = strength

    def standardised(self, rows: Rows) -> Rows:
        """With a last column of ones, for the intercept."""
        values = np.ones((len(rows.values), len(self.mean) + 1))
        np.subtract(rows.values, self.mean, out=values[:, :-1])
        values[:, :-1] /= self.scale
        values[np.isnan(values)] = 0
        if self.study.classes:
            return Rows(values, rows.outcomes)
        return Rows(values, (rows.outcomes - self._centre) / self._unit)

    def in_outcome_units(self, coefficients: Array) -> Array:
        if self.study.estimator == "PoissonRegressor":
            result, shift = coefficients.copy(), np.log(self._unit)
        else:
            result, shift = coefficients * self._unit, self._centre
        result[:, -1] += shift
        return result

    def derivatives(self, coefficients: Array, rows: Rows) -> tuple[float, Array, Array]:
        """The mean loss of standardised rows, its gradient and its Hessian, without the penalty."""
        x, y = rows.values, rows.outcomes
        z, share = x @ coefficients.T, np.full((len(x), 1), 1 / len(x))
        if self.study.classes:
            share *= self._class_weights[y, None]
            outputs = z.shape[1]
            # With two classes, the first one's logit is fixed at zero.
            logits = np.column_stack([np.zeros(len(z)), z]) if outputs == 1 else z
            is_own = y[:, None] == np.arange(logits.shape[1])
            losses = logsumexp(logits, 1) - logits[is_own]
            chances = softmax(logits, 1)[:, -outputs:]
            slopes = chances - is_own[:, -outputs:]
            curvatures = chances * (1 - chances)
        elif self.study.estimator == "PoissonRegressor":
            z = np.minimum(z, _LARGEST_EXPONENT)
            curvatures = np.exp(z)
            losses, slopes = curvatures[:, 0] - y * z[:, 0], curvatures - y[:, None]
        else:
            slopes, curvatures = z - y[:, None], np.ones_like(z)
            losses = slopes[:, 0] ** 2 / 2
        hessian = np.empty((*coefficients.shape, *coefficients.shape))
        for j in range(len(coefficients)):
            for k in range(j + 1):
                along = curvatures[:, j] if j == k else -chances[:, j] * chances[:, k]
                hessian[j, :, k] = hessian[k, :, j] = x.T @ (x * (share * along[:, None]))
        size = coefficients.size
        return float(losses @ share[:, 0]), (share * slopes).T @ x, hessian.reshape(size, size)

    def evaluation(self, coefficients: Array, rows: Rows) -> Evaluation:
        z = rows.values @ coefficients.T
        if self.study.classes:
            return Evaluation.from_scores(rows.outcomes, z, logits=True)
        y, predicted = rows.outcomes, z[:, 0]
        if self.study.estimator == "PoissonRegressor":
            exponent = np.minimum(predicted, _LARGEST_EXPONENT)
            predicted = np.exp(exponent)
            losses = 2 * self._unit * (xlogy(y, y) - y * exponent - y + predicted)
        else:
            losses = (self._unit * (y - predicted)) ** 2
        metrics = {"mean_absolute_error": self._unit * np.abs(y - predicted).mean()}
        return Evaluation(loss=losses.mean(), examples=len(y), metrics=metrics)


def _class_weights(study: Study, counts: Array) -> Array:
    if study.class_weights == "balanced":
        return np.asarray(counts.sum() / (len(counts) * counts))
    return np.array(study.class_weights or np.ones(len(counts)))
