"""How a study searches for the pooled optimum, with one step in each round.

Beside the coefficients, the model holds the derivatives at that point. They are buffers, so the
service's mean makes them those of the pooled rows. Every site works out the same next point from
them, and submits it with the derivatives of its own rows there.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import block_diag, cholesky, solve_triangular

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._site.quasi_newton import JOB_OPTIONS, MOST_ROUNDS, QuasiNewton
from fedscaffold._site.round import Round
from fedscaffold.sklearn._objective import Objective
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import Study

COEFFICIENTS = "coefficients"

# A shorter step is never taken back, or a loss that rose only because the members changed would
# shrink it until the model seemed to have stopped moving.
_SHORTEST_RETREAT = 1e-3
_LOSS_ROUNDING = 1e-12
# Curvatures, as shares of the largest. The gap keeps rounding from moving one across both.
_FLAT, _CURVED = 1e-12, 1e-10
_CONVERGED = 1e-5
# A step needs only a rough Hessian, and standard errors a fine one.
_BLUR, _FINAL_BLUR = 0.25, 1e-7
_SMALLEST_GRADIENT, _USUAL_CURVATURE = 1e-12, 0.1
_ENDLESS = (
    "some coefficients grow without end, as when a column separates the outcomes; "
    "use a stronger penalty"
)


class Solver(ABC):
    options: ClassVar[dict[str, Any]]
    """The job's defaults."""

    def __init__(self, objective: Objective, rows: Rows) -> None:
        self.objective, self._rows = objective, rows

    @staticmethod
    @abstractmethod
    def initial_weights(shape: tuple[int, int]) -> Tensors:
        """The model at zero. With no gradient yet, the next step stays there and measures."""

    @staticmethod
    @abstractmethod
    def has_begun(weights: Tensors) -> bool: ...

    @staticmethod
    @abstractmethod
    def why_not_converged(weights: Tensors, penalty: Array) -> str | None: ...

    @abstractmethod
    def step(self, round: Round, weights: Tensors) -> Tensors | None:
        """The tensors that it changes, or None if it has failed the round."""


class Newton(Solver):
    """Newton's method. It takes few rounds, and its last Hessian gives the standard errors."""

    options: ClassVar = {"rounds": 200, "tolerance": 1e-6}

    @staticmethod
    def initial_weights(shape: tuple[int, int]) -> Tensors:
        size = math.prod(shape)
        return {
            COEFFICIENTS: np.zeros(shape),
            "loss": np.zeros(()),
            "gradient": np.zeros(shape),
            "hessian": np.zeros((size, size)),
            # Where the last step began, and the objective there.
            "origin": np.zeros(shape),
            "origin_objective": np.zeros(()),
            # In how many directions the first step's objective was curved.
            "rank": np.zeros((), np.int64),
        }

    @staticmethod
    def has_begun(weights: Tensors) -> bool:
        return bool(weights["hessian"].any())

    @staticmethod
    def why_not_converged(weights: Tensors, penalty: Array) -> str | None:
        moved, has_flattened = _newton_move(weights, penalty)
        if has_flattened:
            return _ENDLESS
        if (step := np.abs(moved[COEFFICIENTS] - weights[COEFFICIENTS]).max()) > _CONVERGED:
            return f"its next round would change a coefficient by {step:.2g}; give it more rounds"
        return None

    def step(self, round: Round, weights: Tensors) -> Tensors:
        moved, _ = _newton_move(weights, self.objective.penalty)
        is_needed = self.objective.study.has_likelihood and has_settled(moved)
        point, blur = moved[COEFFICIENTS], _FINAL_BLUR if is_needed else _BLUR
        hessian = {"hessian": self.objective.hessian(point, self._rows, blur)}
        return moved | hessian | self.objective.derivatives(point, self._rows)


class GradientsOnly(Solver):
    """L-BFGS, for a classifier whose Hessian would cost more than the rounds that it saves.

    It steps in coordinates where the terms are nearly uncorrelated, which sets only its speed.
    """

    options: ClassVar = {"rounds": MOST_ROUNDS, **JOB_OPTIONS}

    def __init__(self, objective: Objective, rows: Rows) -> None:
        super().__init__(objective, rows)
        self._search = QuasiNewton(self)
        curvature = block_diag(objective.correlations(), 1) * _USUAL_CURVATURE
        curvature[np.diag_indices_from(curvature)] += objective.penalty[0] + _CURVED
        try:
            self._factor = cholesky(curvature, lower=True, check_finite=False)
        except np.linalg.LinAlgError:  # masks have rounded away a column of a far smaller unit
            self._factor = np.eye(len(curvature))
        self._is_solved = False

    @staticmethod
    def initial_weights(shape: tuple[int, int]) -> Tensors:
        return {COEFFICIENTS: np.zeros(shape), "loss": np.zeros(()), "gradient": np.zeros(shape)}

    @staticmethod
    def has_begun(weights: Tensors) -> bool:
        return bool(weights["loss"])

    @staticmethod
    def why_not_converged(weights: Tensors, penalty: Array) -> str | None:
        if not penalty.any() and weights["loss"] < 1e-6:
            return _ENDLESS
        gradient = weights["gradient"] + penalty * weights[COEFFICIENTS]
        if (size := np.abs(gradient).max()) > 2 * _small_gradient(penalty):
            return f"its gradient is still {size:.2g}; give it more rounds"
        return None

    def step(self, round: Round, weights: Tensors) -> Tensors | None:
        point = weights[COEFFICIENTS]
        gradient = weights["gradient"] + self.objective.penalty * point
        self._is_solved = bool(np.abs(gradient).max() <= _small_gradient(self.objective.penalty))
        whitened = self._solved(gradient, "N") if self.has_begun(weights) else None
        moved = self._search.propose(round, point, whitened)
        if moved is None:
            return None
        return {COEFFICIENTS: moved} | self.objective.derivatives(moved, self._rows)

    def moved(self, weights: Array, step: Array) -> Array:
        return np.asarray(weights + self._solved(step, "T"))

    def step_between(self, start: Array, end: Array) -> Array:
        return np.asarray((end - start) @ self._factor)

    def nudged(self, weights: Array) -> Array:
        return weights * (1 - 1e-15) if weights.any() else np.full_like(weights, 1e-15)

    def rounding(self, weights: Array) -> float:
        return 1e-13 * float(np.linalg.norm(weights))

    def is_solved(self, weights: Array, gradient: Array, step: Array) -> bool:
        return self._is_solved

    def _solved(self, rows: Array, transposed: str) -> Array:
        found = solve_triangular(self._factor, rows.T, transposed, lower=True, check_finite=False)
        return np.ascontiguousarray(found.T)


def solver_of(study: Study) -> type[Solver]:
    return GradientsOnly if study.gradients_only else Newton


def has_settled(weights: Tensors) -> bool:
    """Whether Newton's last step was so short that its Hessian serves for standard errors."""
    return bool(np.abs(weights[COEFFICIENTS] - weights["origin"]).max() <= _CONVERGED)


def curved_directions(hessian: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors, without the flat ones."""
    curvatures, directions = np.linalg.eigh(hessian)
    is_curved = curvatures / max(curvatures[-1], 1) > _FLAT
    return curvatures[is_curved], directions[:, is_curved]


def _small_gradient(penalty: Array) -> float:
    """The penalty is the least curvature, so such a gradient bounds each coefficient's error."""
    return max(_CONVERGED / 2 * float(penalty.max()), _SMALLEST_GRADIENT)


def _newton_move(weights: Tensors, penalty: Array) -> tuple[Tensors, bool]:
    """The next point, and whether the objective has gone flat where it was curved at first."""
    point, origin = weights[COEFFICIENTS], weights["origin"]
    objective = weights["loss"] + (penalty * point**2).sum() / 2
    moved = {name: weights[name] for name in (COEFFICIENTS, "origin", "origin_objective", "rank")}
    has_risen = objective - weights["origin_objective"] > _LOSS_ROUNDING
    if has_risen and np.abs(point - origin).max() > _SHORTEST_RETREAT:
        return moved | {COEFFICIENTS: (point + origin) / 2}, False
    if not Newton.has_begun(weights):
        return moved, False
    # Leaving out the flat directions picks the smallest of equally good models, as lstsq does.
    curvatures, directions = curved_directions(weights["hessian"] + np.diag(penalty.ravel()))
    slopes = (weights["gradient"] + penalty * point).ravel() @ directions
    rank = int(weights["rank"] or (curvatures / curvatures.max(initial=1) > _CURVED).sum())
    if len(curvatures) < rank:  # there is no optimum, and blurred steps would never end
        return moved, True
    return {
        COEFFICIENTS: point - (directions @ (slopes / curvatures)).reshape(point.shape),
        "origin": point,
        "origin_objective": np.array(objective),
        "rank": np.array(rank, np.int64),
    }, False
