"""The algorithm that a job's options choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fedscaffold._contract.compression import compress
from fedscaffold._contract.manifest import FLOATS, Array
from fedscaffold._contract.options import JobOptions
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.algorithms.arrays import Kept, KeptArray
from fedscaffold_service.algorithms.optimizers import ServerOptimizer, optimizer_of

AVERAGE = KeptArray("average", "model", "the average of the models")
LARGEST_ROUNDED = float(np.finfo(np.float32).max) / 4
"""Scales are float32. The margin keeps the difference of two such values finite."""

_STEP, _VARIATE = 0, 1


@dataclass(frozen=True)
class Rounding:
    """How one round of a job with `download_compression` rounds its downloads to int8.

    It is stochastic, so that small values count on average, and seeded, so that every process gets
    the same bits. `position` tells a block from others, and `sizes` are its tensors'.
    """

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


@dataclass(frozen=True)
class Algorithm:
    keeps_variates: bool
    """FedAvg is SCAFFOLD with no variates, and so with no correction."""
    optimizer: ServerOptimizer
    averaging: float | None
    rounding_seed: int | None
    """Set in a job with `download_compression`."""

    @property
    def keeps(self) -> tuple[KeptArray, ...]:
        """What each round makes anew, besides the model and the variates."""
        return (*self.optimizer.keeps, *([AVERAGE] if self.averaging else []))

    def rounding(self, round: int) -> Rounding | None:
        return None if self.rounding_seed is None else Rounding(self.rounding_seed, round)

    def follow(self, x: Array, new_x: Array, kept: Kept) -> Kept:
        """The arrays that follow the model, for a block of trainable tensors or of buffers."""
        if not self.averaging:
            return {}
        if new_x.dtype not in FLOATS:
            return {AVERAGE.name: new_x}
        before = kept.get(AVERAGE.name, x)
        return {AVERAGE.name: mathematics.running_average(before, new_x, self.averaging)}


def algorithm_of(options: JobOptions) -> Algorithm:
    return Algorithm(
        keeps_variates=options.algorithm == "scaffold",
        optimizer=optimizer_of(options),
        averaging=options.averaging,
        rounding_seed=options.seed if options.download_compression else None,
    )
