"""The penalised loss of a last layer: what scikit-learn would minimise on the pooled rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fedscaffold._contract.records import Totals
from fedscaffold._site.quasi_newton import dot
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._refit.rare_rows import pooled_gram

# In the mean log loss, or as a share of the variance that a regression explains.
_TOLERANCE = 1e-7
# What rounding the weights adds to the objective, for a `rounding` of 1. It stops a 16-bit layer.
_ROUNDING_COST = 0.005
_BLOCK_VALUES = 2**17


@dataclass(frozen=True)
class Loss:
    predict: Callable[[torch.Tensor], torch.Tensor]
    """From the layer's outputs. The loss's gradient there is the prediction less the target."""
    curvature: float
    """A usual value of its second derivative."""


LOSSES = {
    "cross_entropy": Loss(lambda outputs: outputs.softmax(1), 0.1),
    "binary_cross_entropy": Loss(torch.sigmoid, 0.1),
    "squared_error": Loss(lambda outputs: outputs, 1.0),
}


class LayerObjective:
    """A convex function of one matrix, whose last column is the bias if there is one.

    Gradients and steps are in coordinates where its curvature is near 1. The pooled Gram matrix
    gives those, and so sets the search's speed and not its result.
    """

    def __init__(
        self,
        features: torch.Tensor,
        targets: torch.Tensor,
        totals: Totals,
        layer: torch.nn.Linear,
        *,
        loss: str,
        penalty: float,
    ) -> None:
        _check_targets(targets, loss, layer.out_features)
        self._features, self._targets, self._loss = features, targets, LOSSES[loss]
        self._is_regression = loss == "squared_error"
        size, count = layer.in_features, totals.examples
        if loss == "cross_entropy" and layer.out_features == 2:
            penalty *= 2  # scikit-learn penalises the two outputs' difference
        self._penalty = features.new_zeros(size + (layer.bias is not None), dtype=torch.float64)
        self._penalty[:size] = penalty / count
        products, is_whole = pooled_gram(totals)
        # Without all the correlations, the next step understates the fall that is left.
        self._tolerance = _TOLERANCE if is_whole or not self._is_regression else _TOLERANCE / 1e4
        gram = torch.from_numpy(products)
        curvature = gram[: len(self._penalty), : len(self._penalty)] * self._loss.curvature / count
        own = curvature.diagonal()
        # Collinear features, and those that the sums lack, must have some curvature too.
        own += self._penalty + torch.where(own > 0, own * 1e-11, own.median().clamp(min=1e-6))
        # With the bias first, the factor's other columns are those of the centred features.
        self._factor = torch.linalg.cholesky(curvature.flip(0, 1)).flip(0, 1)
        self._sizes = own.sqrt()

    def own_gradient(self, weights: torch.Tensor) -> torch.Tensor:
        """The gradient of this site's mean loss, with the penalty."""
        weights, size = weights.double(), self._features.shape[1]
        gradient, block = torch.zeros_like(weights), max(_BLOCK_VALUES // size, 256)
        for rows, targets in zip(
            torch.split(self._features, block), torch.split(self._targets, block), strict=True
        ):
            inputs = rows.double()
            errors = self._loss.predict(inputs @ weights[:, :size].T + weights[:, size:].sum(1))
            if targets.shape == errors.shape:
                errors -= targets.double()
            else:
                errors[torch.arange(len(errors), device="cpu"), targets[:, 0].long()] -= 1
            gradient[:, :size] += errors.T @ inputs
            gradient[:, size:] += errors.sum(0)[:, None]
        gradient = gradient / len(self._features) + self._penalty * weights
        whitened = torch.linalg.solve_triangular(self._factor, gradient.T, upper=True)
        return torch.Tensor.contiguous(whitened.T)

    def moved(self, weights: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        change = torch.linalg.solve_triangular(self._factor, step, upper=True, left=False)
        return torch.add(weights, change).to(weights.dtype)

    def step_between(self, start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
        return torch.matmul(end.double() - start.double(), self._factor)

    def nudged(self, weights: torch.Tensor) -> torch.Tensor:
        if weights.any():
            return weights * (1 - 2 * torch.finfo(weights.dtype).eps)
        step = 0.1 * torch.eye(*weights.shape, dtype=torch.float64, device="cpu")
        return self.moved(weights, step)

    def rounding(self, weights: torch.Tensor) -> float:
        return torch.finfo(weights.dtype).eps * float((weights.double() * self._sizes).norm())

    def is_solved(self, weights: torch.Tensor, gradient: torch.Tensor, step: torch.Tensor) -> bool:
        """Whether the fall in the objective is not worth another step."""
        tolerance = self._tolerance
        if self._is_regression:
            explained = weights.double() @ self._factor[:, : self._features.shape[1]]
            tolerance *= dot(explained, explained)
        return -dot(gradient, step) / 2 <= tolerance + _ROUNDING_COST * self.rounding(weights) ** 2


def _check_targets(targets: torch.Tensor, loss: str, outputs: int) -> None:
    if targets.shape[1] == outputs:
        fits = loss == "squared_error" or bool(((targets >= 0) & (targets <= 1)).all())
        wanted = "targets from 0 to 1"
    elif loss == "cross_entropy" and targets.shape[1] == 1:
        fits = bool(((targets >= 0) & (targets < outputs) & (targets == targets.long())).all())
        wanted = f"class numbers from 0 to {outputs - 1}"
    else:
        fits, wanted = False, f"{outputs} targets in each row, not {targets.shape[1]}"
    if not fits:
        raise InvalidRequest(f"refitting with {loss} needs {wanted}")
