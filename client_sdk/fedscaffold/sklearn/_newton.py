"""Newton's method on the pooled rows, with one step in each round.

Beside the coefficients, the model holds the loss, gradient and Hessian at that point. They are
buffers, so the service's mean makes them those of the pooled rows. Every site works out the same
next point from them, and submits it with the loss, gradient and Hessian of its own rows there.
"""

import math
from collections.abc import Callable

import numpy as np

from fedscaffold._contract.manifest import Array, Tensors

COEFFICIENTS = "coefficients"
Derivatives = Callable[[Array], tuple[float, Array, Array]]

# A shorter step is never taken back, or a loss that rose only because the members changed would
# shrink it until the model seemed to have stopped moving.
_SHORTEST_RETREAT = 1e-3
_LOSS_ROUNDING = 1e-12
# Curvatures, as shares of the largest. The gap keeps rounding from moving one across both.
_FLAT, _CURVED = 1e-12, 1e-10
_CONVERGED = 1e-5


def initial_weights(shape: tuple[int, int]) -> Tensors:
    """The model at zero. With no gradient yet, the next round stays there and measures."""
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


def has_begun(weights: Tensors) -> bool:
    return bool(weights["hessian"].any())


def next_weights(weights: Tensors, penalty: Array, derivatives: Derivatives) -> Tensors:
    moved, _ = _move(weights, penalty)
    loss, gradient, hessian = derivatives(moved[COEFFICIENTS])
    return moved | {"loss": np.array(loss), "gradient": gradient, "hessian": hessian}


def why_not_converged(weights: Tensors, penalty: Array) -> str | None:
    if not has_begun(weights):
        return "it has taken no step"
    moved, has_flattened = _move(weights, penalty)
    if has_flattened:
        return (
            "some coefficients grow without end, as when a column separates the outcomes; "
            "use a stronger penalty"
        )
    if (step := np.abs(moved[COEFFICIENTS] - weights[COEFFICIENTS]).max()) > _CONVERGED:
        return f"its next round would change a coefficient by {step:.2g}; give it more rounds"
    return None


def _move(weights: Tensors, penalty: Array) -> tuple[Tensors, bool]:
    """The next point, and whether the objective has gone flat where it was curved at first."""
    point, origin = weights[COEFFICIENTS], weights["origin"]
    objective = weights["loss"] + (penalty * point**2).sum() / 2
    moved = {name: weights[name] for name in (COEFFICIENTS, "origin", "origin_objective", "rank")}
    has_risen = objective - weights["origin_objective"] > _LOSS_ROUNDING
    if has_risen and np.abs(point - origin).max() > _SHORTEST_RETREAT:
        return moved | {COEFFICIENTS: (point + origin) / 2}, False
    if not has_begun(weights):
        return moved, False
    curvatures, directions = np.linalg.eigh(weights["hessian"] + np.diag(penalty.ravel()))
    shares = curvatures / max(curvatures[-1], 1)
    # Leaving out the flat directions picks the smallest of equally good models, as lstsq does.
    curvatures, directions = curvatures[shares > _FLAT], directions[:, shares > _FLAT]
    slopes = (weights["gradient"] + penalty * point).ravel() @ directions
    rank = int(weights["rank"] or (shares > _CURVED).sum())
    return {
        COEFFICIENTS: point - (directions @ (slopes / curvatures)).reshape(point.shape),
        "origin": point,
        "origin_objective": np.array(objective),
        "rank": np.array(rank, np.int64),
    }, len(curvatures) < rank
