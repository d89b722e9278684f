"""SCAFFOLD's arithmetic (Karimireddy et al., 2020, arXiv:1910.06378, Algorithm 1).

Each function works on one block of elements. Sums over members are in float64.
`x` are the server's weights, `y` a member's, `c` the server's variate and `c_i` a member's.
Sums take their terms in the order given, so the same order gives the same bits.
The equations that a site needs too are in `fedscaffold._contract.equations`.
"""

from collections.abc import Iterable
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fedscaffold._contract.equations import correction
from fedscaffold._contract.manifest import Array

Terms = Iterable[tuple[int, Array]]
"""Pairs of a member's weight and its values. Unweighted jobs give every member weight 1."""

_RECOMPUTE_BELOW = 1e-4
_LOSSY_RECOVERY = 100


def difference(a: Array, b: Array) -> Array:
    return np.asarray(np.subtract(a, b, dtype=np.float64))


def step_from_variate(new_c_i: Array, lr_sum: float | Array, c: Array, c_i: Array) -> Array:
    """y − x = −lr_sum · (c_i⁺ + (c − c_i)), which spares storing y."""
    corrected = correction(c, c_i)
    corrected += new_c_i
    result = corrected.astype(np.float64, copy=False)
    result *= -lr_sum
    return result


def step_is_recoverable(
    lr_sum: float | Array, max_c_i: Array, max_c: Array, max_x: Array, variate_dtype: np.dtype[Any]
) -> bool:
    """Whether the rounding of c_i⁺ costs `step_from_variate` under 100 roundings of x.

    The arguments hold one value for each tensor. The smallest normal number stands for underflow.
    """
    limits = np.finfo(variate_dtype)
    scale = max_c_i + max_c + float(limits.tiny)
    cannot_overflow = scale <= float(limits.max) / 4
    return bool((cannot_overflow & (lr_sum * scale <= _LOSSY_RECOVERY * max_x)).all())


def add_weighted(result: Array, weight: int, values: Array, at: Array | EllipsisType = ...) -> None:
    """result[at] += weight · values: the one function that writes to an argument."""
    result[at] += values if weight == 1 else weight * values.astype(np.float64, copy=False)


def weighted_sum(terms: Terms, shape: int | tuple[int, ...]) -> Array:
    result = np.zeros(shape)
    for weight, values in terms:
        add_weighted(result, weight, values)
    return result


def server_step(x: Array, mean_step: Array, server_learning_rate: float) -> Array:
    """x ← x + server_learning_rate · mean over S of (y − x) (lines 16 and 17)."""
    return np.asarray(server_learning_rate * mean_step + x)


def running_average(a: Array, x: Array, share: float) -> Array:
    """a ← a + share · (x − a), in halves, since x − a could overflow."""
    half_a, half_x = (np.multiply(each, 0.5, dtype=np.float64) for each in (a, x))
    return np.asarray(2 * (half_a + share * (half_x - half_a)))


def server_variate(variate_sum: Array, total_weight: int) -> Array:
    """c = Σ weight_i · c_i / Σ weight_i, over all N members.

    The service stores the sum and adds Σ over S of weight_i · (c_i⁺ − c_i) to it. Divided by N,
    that is line 17's c ← c + |S| / N · mean over S of (c_i⁺ − c_i), and a join only changes N.
    """
    return variate_sum / float(total_weight)


def needs_recomputing(largest: float, peak: float) -> bool:
    """Whether a sum kept by differences may hold rounding from a term that has since shrunk."""
    return largest < _RECOMPUTE_BELOW * peak


def bounded_mean(terms: Terms, total_weight: int, size: int) -> Array:
    """The weighted mean of a floating buffer, which never leaves the range of its terms."""
    scale = 2.0 ** -total_weight.bit_length()  # exact, and keeps the sum from overflowing
    result, least, most = np.zeros(size), np.full(size, np.inf), np.full(size, -np.inf)
    for weight, values in terms:
        wide = values.astype(np.float64)
        result += weight * scale * wide
        least, most = np.minimum(least, wide), np.maximum(most, wide)
    return np.clip(result / (total_weight * scale), least, most)


def exact_mean(terms: Terms, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """The weighted mean of integers or booleans, exact and with ties to even."""
    result: Array = np.zeros(shape, np.int64)
    total_weight = bound = 0
    for weight, values in terms:
        total_weight += weight
        bound += weight * max(int(values.max(initial=0)), -int(values.min(initial=0)), 1)
        if bound >= 2**61:  # Python's integers are slow, but cannot overflow
            result = result.astype(object, copy=False)
        result += weight * values.astype(result.dtype)
    floor, twice_rest = result // total_weight, 2 * (result % total_weight)
    up = (twice_rest > total_weight) | ((twice_rest == total_weight) & (floor % 2 == 1))
    return np.where(up, floor + 1, floor).astype(dtype)
