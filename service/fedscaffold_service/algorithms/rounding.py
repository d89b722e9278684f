"""How a job with `download_compression` rounds what every site downloads to int8.

The rounding is stochastic, so that small values still count on average. It is seeded, so that every
replica, worker and restart gets the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fedscaffold._contract.compression import compress
from fedscaffold._contract.manifest import Array

LARGEST_ROUNDED = float(np.finfo(np.float32).max) / 4
"""Scales are float32. The margin keeps the difference of two such values finite."""

_STEP, _VARIATE = 0, 1


@dataclass(frozen=True)
class Rounding:
    """One round's rounding. `position` tells a block from others, and `sizes` are its tensors'."""

    seed: int
    round: int

    def step(self, values: Array, position: int, sizes: Sequence[int]) -> Array:
        return self._packed(_STEP, values, position, sizes)

    def variate(self, values: Array, position: int, sizes: Sequence[int]) -> Array:
        return self._packed(_VARIATE, values, position, sizes)

    def _packed(self, what: int, values: Array, position: int, sizes: Sequence[int]) -> Array:
        seeds = np.random.SeedSequence(self.seed, spawn_key=(self.round, what, position))
        random = np.random.Generator(np.random.PCG64(seeds))
        parts = np.split(values, list(accumulate(sizes[:-1])))
        return np.concatenate([compress("int8", part, random) for part in parts])
