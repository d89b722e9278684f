"""How an update travels in the clear, and which equation gives the member's new variate from it.

A site that keeps its own variate must reach the service's bits, so both sides use this module.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.compression import COMPRESSIONS, Compression
from fedscaffold._contract.manifest import Array, Manifest
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2


@dataclass(frozen=True)
class Encoding:
    """What an update's header says about its chunks."""

    form: Literal["lr_sum", "variate", "variate_delta"] | None
    lr_sums: tuple[float, ...]
    """One, or one for each trainable tensor. That of an untrained tensor is zero."""
    compression: Compression | None
    untrained: frozenset[int]
    """Places among the trainable tensors."""

    @classmethod
    def of(cls, header: aggregation_pb2.UpdateHeader, manifest: Manifest) -> Self:
        lr_sums, trainable = tuple(header.lr_sum.values), len(manifest.trainable)
        form: Any = header.WhichOneof("form")
        if form == "lr_sum" and len(lr_sums) not in (1, trainable):
            raise InvalidUpdate(
                f"lr_sum has {len(lr_sums)} values; give one, or one for each of the {trainable} "
                "trainable tensors"
            )
        if not all(0 <= value < math.inf for value in lr_sums):
            raise InvalidUpdate("lr_sum must be finite and at least 0")
        if header.compression not in COMPRESSIONS:
            raise InvalidUpdate(f"this service knows no compression {header.compression}")
        untrained = frozenset(header.untrained)
        if max(untrained, default=-1) >= trainable:
            raise InvalidUpdate(
                f"untrained holds {max(untrained)}, but {trainable} tensors are trainable"
            )
        if untrained and lr_sums:
            each = enumerate(lr_sums * (trainable // len(lr_sums)))
            lr_sums = tuple(0.0 if place in untrained else value for place, value in each)
        lr_sums = lr_sums[:1] if len(set(lr_sums)) == 1 else lr_sums
        return cls(form, lr_sums, COMPRESSIONS[header.compression], untrained)

    @property
    def sends_variate(self) -> bool:
        """Whether a section of variates follows the weights."""
        return self.form in ("variate", "variate_delta")

    def step(self, sent: Array, x: Array) -> Array:
        """y − x, from the values that were sent for trainable weights."""
        if self.compression:
            return sent
        return equations.step_between(x.astype(sent.dtype.newbyteorder("="), copy=False), sent)

    def next_variate(
        self,
        values: Array,
        c: Callable[[], Array],
        c_i: Callable[[], Array],
        *,
        lr_sum: float | Array = 0.0,
        untrained: Array | bool | None = None,
    ) -> Array:
        """c_i⁺, from the `step` in the lr_sum form, and otherwise from the section of variates.

        `c` and `c_i` are called only if the equation needs them.
        """
        if self.form == "lr_sum":
            return equations.variate_from_step(values, lr_sum, c(), c_i())
        if self.form == "variate_delta":
            values = np.asarray(c_i() + values)
        elif self.compression:  # it travels as c_i⁺ + (c − c_i)
            values = np.asarray(values - equations.correction(c(), c_i()))
        return values if untrained is None else np.where(untrained, c(), values)
