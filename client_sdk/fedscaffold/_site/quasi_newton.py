"""L-BFGS on the pooled rows, with one step in each round (Nocedal and Wright, 2006, chapter 7).

Every site works out the same next point, and submits it with its own gradient there. The job holds
no earlier step, so each site remembers them itself. One that has lost them fails the round, which
the service then runs again, and in any attempt but the first all the sites start afresh.
"""

import math
from collections import deque
from typing import Any, Protocol

from fedscaffold._site.round import Round

Matrix = Any
"""NumPy's or PyTorch's. A step or a gradient is in float64."""

# A failure must discard the attempt. The sites leave the weights exactly as they are once they have
# converged, and that ends the job.
JOB_OPTIONS = {"accept_failures": False, "max_attempts": 1000, "tolerance": 1e-38}
MOST_ROUNDS = 2000

# A site remembers this many steps, and fewer of a model so large that they would pass 512 MiB.
_MOST_PAIRS, _FEWEST_PAIRS, _MOST_VALUES = 100, 5, 2**25
# The share of a step by which sites may differ through rounding alone.
_AGREEMENT = 0.2
# A step is taken back if the slope at its end is uphill by this share of that at its start.
_OVERSHOOT = 0.5
_LONGEST_GROWTH = 10.0


class Problem(Protocol):
    """A convex function. Its steps and gradients are in coordinates of its own choice."""

    def moved(self, weights: Matrix, step: Matrix) -> Matrix: ...

    def step_between(self, start: Matrix, end: Matrix) -> Matrix: ...

    def nudged(self, weights: Matrix) -> Matrix:
        """The weights, moved a little: the service would take a round with no move for the end."""

    def rounding(self, weights: Matrix) -> float:
        """The length of a step that is lost in the dtype of `weights`."""

    def is_solved(self, weights: Matrix, gradient: Matrix, step: Matrix) -> bool: ...


class QuasiNewton:
    """One site's part in the search. It leaves the weights unchanged only at the optimum."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._pairs: deque[tuple[Matrix, Matrix, float]] = deque()
        """Steps, the changes of the gradient over them, and the products of the two."""
        self._origin: tuple[Matrix, Matrix] | None = None
        """Where the last step began, and the pooled gradient there."""
        self._answered, self._proposed = (-1, 0), None
        self.has_converged = False

    def propose(self, round: Round, weights: Matrix, gradient: Matrix | None) -> Matrix | None:
        """The weights to submit, or None if it has failed the round instead.

        Args:
            gradient: The pooled one at `weights`; None in the job's first round of the search.
        """
        if (round.number, round.attempt) == self._answered:
            return self._proposed
        if gradient is None or round.attempt > 1:
            self._pairs.clear()
            self._origin, self.has_converged = None, False
            self._proposed = weights if gradient is None else self._problem.nudged(weights)
        elif round.number == self._answered[0] + 1 and self._agrees(self._proposed, weights):
            self._proposed = self._next_point(weights, gradient)
            self.has_converged = bool((self._proposed == weights).all())
        else:
            round.fail("it lacks the earlier steps, so all sites go on without them")
            return None
        self._answered = round.number, round.attempt
        return self._proposed

    def _agrees(self, proposed: Matrix, weights: Matrix) -> bool:
        """Whether the others measured their gradients where this site did."""
        if (proposed == weights).all():
            return True
        between, origin = self._problem.step_between, self._origin[0] if self._origin else weights
        allowed = _AGREEMENT * _norm(between(origin, proposed)) + self._problem.rounding(weights)
        return _norm(between(proposed, weights)) <= allowed

    def _next_point(self, weights: Matrix, gradient: Matrix) -> Matrix:
        problem, longest = self._problem, math.inf
        origin, origin_gradient = self._origin or (weights, gradient)
        taken, change = problem.step_between(origin, weights), gradient - origin_gradient
        has_overshot = dot(gradient, taken) > -_OVERSHOOT * dot(origin_gradient, taken)
        if (curvature := dot(taken, change)) > 0:
            self._pairs.append((taken, change, curvature))
            room = _MOST_VALUES // math.prod(taken.shape)
            if len(self._pairs) > max(min(room, _MOST_PAIRS), _FEWEST_PAIRS):
                self._pairs.popleft()
            longest = _norm(taken) * (0.5 if has_overshot else _LONGEST_GROWTH)
        step = self._step(gradient)
        if problem.is_solved(weights, gradient, step):
            step *= 0
        elif has_overshot:
            weights, gradient, step = origin, origin_gradient, self._step(origin_gradient)
        self._origin = weights, gradient
        if (length := _norm(step)) > longest:
            step *= longest / length
        return problem.moved(weights, step)

    def _step(self, gradient: Matrix) -> Matrix:
        """The step to the minimum of the quadratic that the remembered pairs describe."""
        step, shares = -gradient, []
        for taken, change, curvature in reversed(self._pairs):
            shares.append(dot(taken, step) / curvature)
            step -= shares[-1] * change
        if self._pairs:
            _, change, curvature = self._pairs[-1]
            step *= curvature / dot(change, change)
        for taken, change, curvature in self._pairs:
            step += (shares.pop() - dot(change, step) / curvature) * taken
        return step


def dot(first: Matrix, second: Matrix) -> float:
    return float(first.ravel() @ second.ravel())


def _norm(matrix: Matrix) -> float:
    return math.sqrt(dot(matrix, matrix))
