"""Regroups an upload's chunks into blocks, and checks their values."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.checks import Refusal, quoted
from fedscaffold._contract.manifest import FLOATS, Array
from fedscaffold.errors import InvalidUpdate
from fedscaffold_service.algorithms.algorithm import LARGEST_ROUNDED
from fedscaffold_service.tensors.layout import Block

Stored = TypeVar("Stored")
Data = bytes | memoryview
Part = tuple[int, Callable[[Data], None]]
"""A number of bytes, and what takes them."""

# Squares of these, times any weight and count, still fit float64.
_LARGEST_VARIATE = 1e100


class Diverged(InvalidUpdate):
    """Raised for values that are not finite, or too large. A site sees an `InvalidUpdate`."""


class Upload(ABC, Generic[Stored]):
    """An upload under way. `add` is quick, while `process` and `finish` need a thread."""

    refusal: Refusal

    def __init__(self, nbytes: int, parts: Iterator[Part]) -> None:
        self.nbytes = nbytes
        self.received = 0
        self.waiting = 0
        """The bytes that have been added and not processed."""
        self._parts = parts
        self._part = next(parts, None)
        self._chunks: deque[Data] = deque()

    def add(self, chunk: Data) -> None:
        self.received += len(chunk)
        if self.received > self.nbytes:
            raise self.refusal(f"the upload is longer than the {self.nbytes} bytes of its tensors")
        # A view of a few bytes would cost a hundred times their memory.
        if len(chunk) < 1024 and self._chunks and len(self._chunks[-1]) < 4096:
            self._chunks[-1] = b"".join([self._chunks[-1], chunk])
        else:
            self._chunks.append(chunk)
        self.waiting += len(chunk)

    def process(self) -> None:
        with np.errstate(all="ignore"):
            while self._part is not None and self._part[0] <= self.waiting:
                size, take = self._part
                take(self._take(size))
                self._part = next(self._parts, None)

    def finish(self) -> Stored:
        """Processes the rest, and returns once everything is on disk."""
        if self.received < self.nbytes:
            raise self.refusal(
                f"the upload has {self.received} bytes, and its tensors need {self.nbytes}"
            )
        self.process()
        return self._commit()

    @abstractmethod
    def _commit(self) -> Stored: ...

    def _check_values(self, values: Array, block: Block, what: str = "tensor") -> None:
        if values.dtype in FLOATS:
            self._refuse_if(~np.isfinite(values), block, what, "holds NaN or infinity")
        elif values.dtype == np.bool_:
            self._refuse_if(
                values.view(np.uint8) > 1, block, what, "holds a bool that is not 0 or 1"
            )

    def _checked_magnitude(self, variate: Array, block: Block, is_rounded: bool) -> float:
        """A variate's magnitude, which past half the dtype's range could overflow a difference."""
        magnitude = equations.magnitude(variate)
        bound = min(float(np.finfo(variate.dtype).max) / 2, _LARGEST_VARIATE)
        if is_rounded:
            bound = LARGEST_ROUNDED
        if not magnitude <= bound:
            problem = f"is NaN, infinite or beyond {bound:.2g}"
            self._refuse_if(~(np.abs(variate) <= bound), block, "the variate of tensor", problem)
        return magnitude

    def _refuse_if(self, wrong: Array, block: Block, what: str, problem: str) -> None:
        if wrong.any():
            raise self._bad_values(f"{what} {quoted(block.name_at(wrong))} {problem}")

    def _bad_values(self, message: str) -> Exception:
        return self.refusal(message)

    def _take(self, size: int) -> Data:
        self.waiting -= size
        pieces = []
        while size:
            chunk = self._chunks.popleft()
            if len(chunk) > size:
                view = memoryview(chunk)
                chunk = view[:size]
                self._chunks.appendleft(view[size:])
            pieces.append(chunk)
            size -= len(chunk)
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)
