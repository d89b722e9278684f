"""L-BFGS on the pooled rows, with one step in each round (Nocedal and Wright, 2006, chapter 7).

Every site works out the same next point, and submits it with its own gradient there as its variate.
The service's `c` is then the pooled gradient. The job holds nothing but the model and the variates,
so each site remembers the earlier steps itself, and all forget them if one has.
"""

from collections import deque

import torch

from fedscaffold.torch._refit.objective import LayerObjective

# A site remembers this many steps, and fewer of a layer so large that they would pass 512 MiB.
_MOST_PAIRS, _FEWEST_PAIRS, _MOST_VALUES = 100, 5, 2**25
# A variate that no gradient comes near, even after the mean: "I am out of step with you".
_ALARM, _ALARM_IN_MEAN = 1e30, 1e20
# The share of a step by which sites may differ through rounding alone.
_AGREEMENT = 0.2
# A step is taken back if the slope at its end is uphill by this share of that at its start.
_OVERSHOOT = 0.5
_LONGEST_GROWTH = 10.0
# What rounding the weights adds to the objective, for a `rounding` of 1. It stops a 16-bit layer.
_ROUNDING_COST = 0.005


class QuasiNewton:
    """One site's part in the search. It leaves the weights unchanged only at the optimum."""

    def __init__(self, problem: LayerObjective) -> None:
        self._problem = problem
        self._pairs: deque[tuple[torch.Tensor, torch.Tensor, float]] = deque()
        """Steps, the changes of the gradient over them, and the products of the two."""
        self._origin: tuple[torch.Tensor, torch.Tensor] | None = None
        """Where the last step began, and the pooled gradient there."""
        self._submitted: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self.has_converged = False

    def answer(
        self, number: int, weights: torch.Tensor, correction: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the variate to submit in round `number`."""
        last, proposed, variate = self._submitted or (0, weights, torch.zeros_like(correction))
        if last == number:  # another attempt at the same round
            return proposed, variate
        gradient = correction.double() + variate
        starts = number == 1 or (last == number - 1 and gradient[0, 0] > _ALARM_IN_MEAN)
        if starts or last != number - 1 or not self._agrees(proposed, weights):
            self._pairs.clear()
            self._origin, self.has_converged = None, False
            proposed = weights if number == 1 else self._nudged(weights)
            variate = self._problem.own_gradient(proposed).to(correction.dtype)
            if not starts:
                variate[0, 0] = _ALARM
        else:
            proposed = self._next_point(weights, gradient)
            self.has_converged = torch.equal(proposed, weights)
            variate = self._problem.own_gradient(proposed).to(correction.dtype)
        self._submitted = number, proposed, variate
        return proposed, variate

    def _agrees(self, proposed: torch.Tensor, weights: torch.Tensor) -> bool:
        """Whether the others measured their gradients where this site did."""
        between, origin = self._problem.step_between, self._origin[0] if self._origin else weights
        allowed = _AGREEMENT * between(origin, proposed).norm() + self._problem.rounding(weights)
        return bool(between(proposed, weights).norm() <= allowed)

    def _nudged(self, weights: torch.Tensor) -> torch.Tensor:
        """The weights, moved a little: the service would take a round with no move for the end."""
        if weights.any():
            return weights * (1 - 2 * torch.finfo(weights.dtype).eps)
        return self._problem.moved(weights, 0.1 * torch.eye(*weights.shape, dtype=torch.float64))

    def _next_point(self, weights: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        problem, longest = self._problem, torch.inf
        origin, origin_gradient = self._origin or (weights, gradient)
        taken, change = problem.step_between(origin, weights), gradient - origin_gradient
        has_overshot = _dot(gradient, taken) > -_OVERSHOOT * _dot(origin_gradient, taken)
        if (curvature := _dot(taken, change)) > 0:
            self._pairs.append((taken, change, curvature))
            if len(self._pairs) > max(
                min(_MOST_VALUES // taken.numel(), _MOST_PAIRS), _FEWEST_PAIRS
            ):
                self._pairs.popleft()
            longest = float(taken.norm()) * (0.5 if has_overshot else _LONGEST_GROWTH)
        step = self._step(gradient)
        negligible = problem.tolerance(weights) + _ROUNDING_COST * problem.rounding(weights) ** 2
        if -_dot(gradient, step) / 2 <= negligible:
            step.zero_()
        elif has_overshot:
            weights, gradient, step = origin, origin_gradient, self._step(origin_gradient)
        self._origin = weights, gradient
        if (length := float(step.norm())) > longest:
            step *= longest / length
        return problem.moved(weights, step)

    def _step(self, gradient: torch.Tensor) -> torch.Tensor:
        """The step to the minimum of the quadratic that the remembered pairs describe."""
        step, shares = -gradient, []
        for taken, change, curvature in reversed(self._pairs):
            shares.append(_dot(taken, step) / curvature)
            step.sub_(change, alpha=shares[-1])
        if self._pairs:
            _, change, curvature = self._pairs[-1]
            step *= curvature / _dot(change, change)
        for taken, change, curvature in self._pairs:
            step.add_(taken, alpha=shares.pop() - _dot(change, step) / curvature)
        return step


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(first.flatten() @ second.flatten())
