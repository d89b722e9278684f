"""Follows the rows that a DPOptimizer adds up, and refuses a gradient that is not clipped."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.adaptive_clipping.adaptive_clipping_utils import (
    DPTensorFastGradientAdaptiveClipping,
)
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

from fedscaffold.errors import InvalidRequest


class ClippedSum:
    """The sum that the next dose of noise is for.

    Attributes:
        rows: How many it has.
        bound: The largest norm to which one of them was clipped.
    """

    def __init__(self, optimizer: Any) -> None:
        self.rows, self.bound = 0, 0.0
        self._optimizer = optimizer
        self._ghost: tuple[int, float, list[tuple[Any, int]]] | None = None

    @contextmanager
    def followed(self) -> Iterator[None]:
        optimizer = self._optimizer
        is_ghost = isinstance(optimizer, DPOptimizerFastGradientClipping)
        method = "accumulate" if is_ghost else "clip_and_accumulate"
        accumulate = getattr(optimizer, method)

        def accumulate_and_count() -> None:
            rows, bound = self._ghost_batch() if is_ghost else self._batch()
            accumulate()
            self.rows, self.bound = self.rows + rows, max(self.bound, bound)

        setattr(optimizer, method, accumulate_and_count)
        optimizer._fedscaffold_sum = self
        try:
            yield
        finally:
            delattr(optimizer, method)
            del optimizer._fedscaffold_sum

    def take(self) -> tuple[int, float]:
        """Its rows and bound, as a new sum starts."""
        taken, self.rows, self.bound = (self.rows, self.bound), 0, 0.0
        return taken

    def ghost_backward(self, loss: Any, backward: Callable[[Any], None]) -> None:
        """Runs and notes ghost clipping's backward pass. Its optimizer would noise any gradient."""
        self._ghost, parameters = None, self._optimizer.params
        is_measured = not _bypasses_layers(loss.loss_per_sample, parameters)
        backward(loss)
        if is_measured:
            gradients = [(p.grad, getattr(p.grad, "_version", 0)) for p in parameters]
            self._ghost = len(loss.loss_per_sample), loss.module.max_grad_norm, gradients

    def _ghost_batch(self) -> tuple[int, float]:
        ghost, self._ghost = self._ghost, None
        if ghost is None or any(
            p.grad is not gradient or getattr(gradient, "_version", 0) != version
            for p, (gradient, version) in zip(self._optimizer.params, ghost[2], strict=True)
        ):
            raise InvalidRequest(
                "this gradient is not clipped: with ghost clipping, it must come from one backward "
                "pass of the criterion that make_private returned, with no penalty on the weights "
                "(use the optimizer's weight_decay)"
            )
        return ghost[0], ghost[1]

    def _batch(self) -> tuple[int, float]:
        optimizer = self._optimizer
        by_layer = getattr(optimizer, "max_grad_norms", [optimizer.max_grad_norm])
        return max(map(len, optimizer.grad_samples)), math.hypot(*by_layer)


def _bypasses_layers(loss: torch.Tensor, parameters: list[torch.Tensor]) -> bool:
    """Whether the loss uses a parameter after the last layer whose hook measures the norms."""
    trained, seen = set(map(id, parameters)), set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or node.name() == "BackwardHookFunctionBackward":
            continue
        if id(getattr(node, "variable", None)) in trained:
            return True
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
    return False


def _reporting(backward: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(backward)
    def reporting_backward(loss: Any) -> None:
        if (clipped := getattr(loss.optimizer, "_fedscaffold_sum", None)) is None:
            backward(loss)
        else:
            clipped.ghost_backward(loss, backward)

    return reporting_backward


# The block is not given the criterion, so it hears of each loss through the loss's class.
for _kind in (DPTensorFastGradientClipping, DPTensorFastGradientAdaptiveClipping):
    _kind.backward = _reporting(_kind.backward)
