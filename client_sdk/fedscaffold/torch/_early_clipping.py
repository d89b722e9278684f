"""Notices a loop whose own arithmetic clips its gradients before the correction is added.

Clipping leaves a mark: gradients that differ from each other, but whose size is the same.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedscaffold.torch._optimizers import parameters_of

_FIRST_STEPS = 8  # of each optimizer in a round; after them, only the powers of two are looked at
_SAME_SIZE, _OTHER_VALUES = 1e-4, 1e-2
_REPEATS = 3


@dataclass(frozen=True)
class _Sample:
    sizes: tuple[float, ...]
    """The norm of one optimizer's gradients, their largest element, and the norm of everyone's."""
    values: torch.Tensor
    """A few of the elements."""


class EarlyClipping:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._steps: dict[int, int] = defaultdict(int)
        self._samples: dict[int, list[_Sample]] = defaultdict(list)

    def look(self, optimizer: torch.optim.Optimizer) -> None:
        """Runs before the correction is added."""
        step = self._steps[id(optimizer)] = self._steps[id(optimizer)] + 1
        if step > _FIRST_STEPS and step.bit_count() > 1:
            return
        own = _gradients(optimizer)
        if not any(gradient._version for gradient in own):  # nothing has written to them
            return
        others = [
            g for other in self._optimizers if other is not optimizer for g in _gradients(other)
        ]
        norm = _norm(own, 2)
        sizes = norm, _norm(own, torch.inf), (norm**2 + _norm(others, 2) ** 2) ** 0.5
        picked = [g.reshape(-1)[:: g.numel() // 64 + 1] for g in own[:: len(own) // 8 + 1]]
        values = torch.cat([piece.to("cpu", torch.float64) for piece in picked])
        self._samples[id(optimizer)].append(_Sample(sizes, values))

    def was_seen(self) -> bool:
        return any(
            _has_ceiling(samples, measure)
            for samples in self._samples.values()
            for measure in range(len(samples[0].sizes))
        )


def _has_ceiling(samples: list[_Sample], measure: int) -> bool:
    ceiling = max(sample.sizes[measure] for sample in samples)
    distinct: list[torch.Tensor] = []
    for sample in samples:
        if sample.sizes[measure] >= (1 - _SAME_SIZE) * ceiling and all(
            seen.shape == sample.values.shape
            and seen.dist(sample.values) > _OTHER_VALUES * seen.square().sum().sqrt()
            for seen in distinct
        ):
            distinct.append(sample.values)
    return len(distinct) >= _REPEATS


def _gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    gradients = (parameter.grad for parameter in parameters_of(optimizer))
    return [g for g in gradients if g is not None and g.numel() and not g.is_sparse]


def _norm(gradients: list[torch.Tensor], order: float) -> float:
    if not gradients:
        return 0.0
    norms = [norm.to(gradients[0].device) for norm in torch._foreach_norm(gradients, order)]
    return float(torch.linalg.vector_norm(torch.stack(norms), order))
