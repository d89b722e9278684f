"""Gradient clipping, which must come after the correction or the job misses its optimum.

`clip_to_norm` clips at the right time. `ClippingCalls` refuses a loop's own call of PyTorch's
clipping, and `EarlyClipping` notices a loop that clips by its own arithmetic.
"""

import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils import clip_grad

from fedscaffold._contract.checks import positive_number
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._block.optimizers import parameters_of

Clip = Callable[[torch.optim.Optimizer], object]

REMEDY = (
    "remove the clipping and pass max_grad_norm= to train, which clips after the correction, "
    "or use your trainer's own setting for it"
)

_HELPER = "_group_tensors_by_device_and_dtype"
_group: Callable[..., Any] = getattr(clip_grad, _HELPER)
_watched: list["ClippingCalls"] = []

_FIRST_STEPS = 8  # of each optimizer in a round; after them, only the powers of two are looked at
_SAME_SIZE, _OTHER_VALUES = 1e-4, 1e-2
_REPEATS = 3


def clip_to_norm(max_grad_norm: float) -> Clip:
    bound = positive_number(max_grad_norm, "max_grad_norm")
    return lambda optimizer: torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), bound)


class ClippingCalls:
    """A guard against calls of PyTorch's clipping on the gradients that one block corrects.

    A script may have imported those functions by name, so replacing them would miss it. Each of
    them looks up one helper in its module when it runs, and this stands in for the helper.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters = list(parameters)
        self._thread = threading.get_ident()
        self._is_allowed = False

    @contextmanager
    def refused(self) -> Iterator[None]:
        # It stays in place afterwards, since other threads may be in blocks of their own.
        setattr(clip_grad, _HELPER, _checked_group)
        _watched.append(self)
        try:
            yield
        finally:
            _watched.remove(self)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False

    def check(self, clipped: set[int]) -> None:
        # Reading a gradient that another thread is replacing can crash the process.
        if self._is_allowed or threading.get_ident() != self._thread:
            return
        if any(id(p.grad) in clipped for p in self._parameters):
            raise InvalidRequest(
                "this call clips the gradients before the correction is added, "
                f"which keeps the job from its optimum; {REMEDY}"
            )


def _checked_group(lists: list[list[torch.Tensor]], *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and _watched:
        given = sys._getframe(1).f_locals
        # An infinite bound, or none, only measures the norm.
        if given.get("max_norm", given.get("clip_value", math.inf)) < math.inf:
            for calls in tuple(_watched):
                calls.check({id(gradient) for gradient in lists[0]})
    return _group(lists, *args, **kwargs)


@dataclass(frozen=True)
class _Sample:
    sizes: tuple[float, ...]
    """The norm of one optimizer's gradients, their largest element, and the norm of everyone's."""
    values: torch.Tensor
    """A few of the elements."""


class EarlyClipping:
    """A detector of clipping's mark: gradients that differ, but whose size is the same."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._steps: dict[int, int] = defaultdict(int)
        self._samples: dict[int, list[_Sample]] = defaultdict(list)

    def sample(self, optimizer: torch.optim.Optimizer) -> None:
        """Measures the optimizer's gradients, before the correction is added."""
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
        values = torch.cat([piece.cpu().double() for piece in picked])  # MPS has no float64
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
