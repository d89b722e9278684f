"""The families of regression that a study can fit, with one class for each.

`z` are a model's outputs before its link, in a column for each row of coefficients, and `y` are the
standardised outcomes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import xlogy
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Array
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold._site.summed_rows import VALUE_COUNTS, ValueCounts
from fedscaffold.errors import InvalidRequest
from fedscaffold.sklearn._study import CLASS_COUNTS, Study

RowDerivatives = tuple[Array, Array, Callable[[int, int], Array]]
"""Each row's loss, its slope along each output, and its curvature along a pair of outputs."""

# A step that goes this far is taken back, so its loss need only be huge and finite.
_LARGEST_EXPONENT = 200.0


class Family(ABC):
    """A loss and its penalty, for pooled outcomes that have this `mean` and `scale`."""

    strength: float
    """Of the penalty, beside the mean loss."""
    centre, unit = 0.0, 1.0

    @abstractmethod
    def __init__(self, study: Study, totals: Totals, mean: float, scale: float) -> None: ...

    @staticmethod
    @abstractmethod
    def new_estimator(study: Study) -> Any: ...

    @staticmethod  # noqa: B027
    def check_outcomes(outcomes: Array, what: str) -> None:
        """Refuses a site's outcomes that the family cannot fit."""

    @staticmethod  # noqa: B027
    def check_has_optimum(study: Study, totals: Totals) -> None:
        """Refuses pooled rows whose counts show that the coefficients would grow without end."""

    def standardised(self, outcomes: Array) -> Array:
        return (outcomes - self.centre) / self.unit

    def in_outcome_units(self, coefficients: Array) -> Array:
        result = coefficients * self.unit
        result[:, -1] += self.centre
        return result

    def row_weights(self, y: Array) -> Array | float:
        return 1.0

    def dispersion(self, loss: float, rows: int, rank: int) -> tuple[float, int | None]:
        """What turns the inverse Hessian into a covariance, and its degrees of freedom if any."""
        return 1 / (rows * self.unit), None

    @abstractmethod
    def derivatives(self, z: Array, y: Array) -> RowDerivatives: ...

    @abstractmethod
    def evaluation(self, z: Array, y: Array) -> Evaluation: ...

    def _with_absolute_error(self, losses: Array, errors: Array) -> Evaluation:
        metrics = {"mean_absolute_error": self.unit * np.abs(errors).mean()}
        return Evaluation(loss=losses.mean(), examples=len(losses), metrics=metrics)


class LeastSquares(Family):
    def __init__(self, study: Study, totals: Totals, mean: float, scale: float) -> None:
        self.centre, self.unit, self.strength = mean, scale, study.alpha / totals.examples

    @staticmethod
    def new_estimator(study: Study) -> Any:
        return LinearRegression()

    def dispersion(self, loss: float, rows: int, rank: int) -> tuple[float, int | None]:
        return 2 * loss * self.unit**2 / ((rows - rank) or math.nan), rows - rank

    def derivatives(self, z: Array, y: Array) -> RowDerivatives:
        slopes = z - y[:, None]
        return slopes[:, 0] ** 2 / 2, slopes, lambda j, k: np.ones(len(y))

    def evaluation(self, z: Array, y: Array) -> Evaluation:
        errors = y - z[:, 0]
        return self._with_absolute_error((self.unit * errors) ** 2, errors)


class PenalisedLeastSquares(LeastSquares):
    @staticmethod
    def new_estimator(study: Study) -> Any:
        return Ridge(alpha=study.alpha)


class Poisson(Family):
    def __init__(self, study: Study, totals: Totals, mean: float, scale: float) -> None:
        self.unit, self.strength = mean, study.alpha / mean

    @staticmethod
    def new_estimator(study: Study) -> Any:
        return PoissonRegressor(alpha=study.alpha)

    @staticmethod
    def check_outcomes(outcomes: Array, what: str) -> None:
        if (outcomes < 0).any():
            raise InvalidRequest(
                f"{what} holds a negative value, which PoissonRegressor cannot fit"
            )

    @staticmethod
    def check_has_optimum(study: Study, totals: Totals) -> None:
        if not ValueCounts(*totals.sums[VALUE_COUNTS]).nonzero[-1]:
            raise InvalidRequest("y is 0 in every row, so PoissonRegressor has no optimum")

    def in_outcome_units(self, coefficients: Array) -> Array:
        result = coefficients.copy()
        result[:, -1] += np.log(self.unit)
        return result

    def derivatives(self, z: Array, y: Array) -> RowDerivatives:
        z = np.minimum(z, _LARGEST_EXPONENT)
        rates = np.exp(z)
        return rates[:, 0] - y * z[:, 0], rates - y[:, None], lambda j, k: rates[:, 0]

    def evaluation(self, z: Array, y: Array) -> Evaluation:
        exponent = np.minimum(z[:, 0], _LARGEST_EXPONENT)
        rates = np.exp(exponent)
        deviances = 2 * self.unit * (xlogy(y, y) - y * exponent - y + rates)
        return self._with_absolute_error(deviances, y - rates)


class Logistic(Family):
    def __init__(self, study: Study, totals: Totals, mean: float, scale: float) -> None:
        counts = totals.sums[CLASS_COUNTS]
        if study.class_weights == "balanced":
            weights = counts.sum() / (len(counts) * counts)
        else:
            weights = np.array(study.class_weights or np.ones(len(counts)))
        self._class_weights: Array = weights * totals.examples / (weights @ counts)
        self.strength = 1 / ((study.inverse_penalty or np.inf) * (weights @ counts))

    @staticmethod
    def new_estimator(study: Study) -> Any:
        weights: Any = study.class_weights
        if isinstance(weights, list):
            weights = dict(zip(study.classes, weights, strict=True))
        return LogisticRegression(C=study.inverse_penalty or math.inf, class_weight=weights)

    @staticmethod
    def check_has_optimum(study: Study, totals: Totals) -> None:
        if not (counts := totals.sums[CLASS_COUNTS]).all():
            unseen = listed(np.array(study.classes, object)[counts == 0])
            raise InvalidRequest(
                f"no site has a training row of class {unseen}, so the model has no optimum; "
                "create the job with the classes that occur"
            )

    def standardised(self, outcomes: Array) -> Array:
        return outcomes

    def row_weights(self, y: Array) -> Array:
        return np.asarray(self._class_weights[y, None])

    def derivatives(self, z: Array, y: Array) -> RowDerivatives:
        outputs = z.shape[1]
        # With two classes, the first one's logit is fixed at zero.
        logits = np.vstack([np.zeros(len(z)), z.T]) if outputs == 1 else z.T
        logits = logits - logits.max(0)
        odds, is_own = np.exp(logits), y == np.arange(len(logits))[:, None]
        chances = (odds / (sums := odds.sum(0)))[-outputs:].T

        def curvature(j: int, k: int) -> Array:
            return np.asarray(chances[:, j] * (1 - chances[:, j] if j == k else -chances[:, k]))

        losses = np.log(sums) - logits[y, np.arange(len(y))]
        return losses, chances - is_own[-outputs:].T, curvature

    def evaluation(self, z: Array, y: Array) -> Evaluation:
        return Evaluation.from_scores(y, z, logits=True)


_FAMILIES: dict[str, type[Family]] = {
    "LinearRegression": LeastSquares,
    "Ridge": PenalisedLeastSquares,
    "PoissonRegressor": Poisson,
    "LogisticRegression": Logistic,
}


def family_of(study: Study) -> type[Family]:
    return _FAMILIES[study.estimator]
