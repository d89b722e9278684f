"""Refuses a call of PyTorch's clipping on gradients that do not have their correction yet.

A script may have imported those functions by name, so replacing them would miss it. Each of them
looks up one helper in its module when it runs, and this stands in for the helper.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils import clip_grad

from fedscaffold.errors import InvalidRequest

REMEDY = (
    "remove the clipping and pass max_grad_norm= to train, which clips after the correction, "
    "or use your trainer's own setting for it"
)

_HELPER = "_group_tensors_by_device_and_dtype"
_group: Callable[..., Any] = getattr(clip_grad, _HELPER)
_watched: list["ClippingCalls"] = []


class ClippingCalls:
    """Watches the gradients of the parameters that one train block corrects."""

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
