"""The arithmetic that a site and the service must both do, with the same result to the bit.

Line numbers are those of Algorithm 1 in Karimireddy et al., 2020, arXiv:1910.06378. `x` are the
server's weights, `y` a member's, `c` the server's variate and `c_i` a member's. Each function works
element by element, in the variates' dtype, and leaves its arguments unchanged. Sums over members
need float64, and are in the service's mathematics.py.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fedscaffold._contract.manifest import Array, wide_dtype

_ROW = 256
# Squares in float32 whose sum lies in this range have lost nothing to underflow or overflow.
_SOUND_SQUARES = 1e-20, 1e30


def step_between(x: Array, y: Array) -> Array:
    """y − x, which is exact where they are within a factor of two."""
    return np.asarray(np.subtract(y, x, dtype=wide_dtype(x.dtype)))


def correction(c: Array, c_i: Array) -> Array:
    """c − c_i, which a member adds to each gradient (line 10)."""
    return np.asarray(c - c_i)


def variate_from_step(step: Array, lr_sum: float | Array, c: Array, c_i: Array) -> Array:
    """c_i⁺ = (x − y) / lr_sum − (c − c_i), for `step` = y − x (line 12, option II).

    Where lr_sum is zero the member has not trained, and takes c, so that it no longer pulls on x.
    """
    moved = lr_sum > 0
    all_moved = moved is True or np.all(moved)  # which is slow for one number
    divisor = lr_sum if all_moved else np.where(moved, lr_sum, 1.0)
    result = np.empty_like(step)
    # In float64, since lr_sum may lie outside the range of float32.
    np.divide(step, -divisor, out=result, dtype=np.float64)
    result -= correction(c, c_i)
    return result if all_moved else np.where(moved, result, c)


def after_step(x: Array, step: Array, dtype: np.dtype[Any]) -> Array:
    """x + step in their own dtype, kept within the range of the tensor's `dtype`."""
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    with np.errstate(over="ignore"):
        result: Array = x + step
    return result.clip(-largest, largest, out=result)


def mean_metric(terms: Iterable[tuple[int, float]]) -> float:
    """A weighted mean of numbers that cannot overflow."""
    pairs = list(terms)
    total_weight = sum(weight for weight, _ in pairs)
    values = [value for _, value in pairs]
    if not all(map(math.isfinite, values)):  # as a simulation's `evaluate` may give
        return sum(values)
    half = math.fsum(weight / total_weight * value / 2 for weight, value in pairs)
    return min(max(2 * half, min(values)), max(values))


def mean_metrics(reports: Iterable[tuple[int | None, Mapping[str, float]]]) -> dict[str, float]:
    """Each metric's mean, the commonest first: weighted, unless a report of it has no weight."""
    terms: defaultdict[str, list[tuple[int | None, float]]] = defaultdict(list)
    for weight, metrics in reports:
        for name, value in metrics.items():
            terms[name].append((weight, value))
    means = {}
    for name in sorted(terms, key=lambda name: (-len(terms[name]), name)):
        weights = [weight for weight, _ in terms[name]]
        is_weighted = None not in weights and any(weights)
        means[name] = mean_metric((n or 0 if is_weighted else 1, v) for n, v in terms[name])
    return means


def squared_norm(values: Array) -> float:
    """Σ values². Short rows of float32 are summed as they are, which costs about one rounding."""
    # Not np.dot, whose last bits depend on the number of BLAS threads.
    flat, in_rows = values.reshape(-1), 0.0
    if flat.dtype == np.float32 and flat.size >= _ROW:
        rows = flat[: flat.size - flat.size % _ROW].reshape(-1, _ROW)
        squares = float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))
        if _SOUND_SQUARES[0] < squares < _SOUND_SQUARES[1]:
            flat, in_rows = flat[rows.size :], squares
        elif squares == 0 and not flat.any():  # as for a layer that was not trained
            return 0.0
    flat = flat.astype(np.float64, copy=False)
    return in_rows + float(np.einsum("i,i->", flat, flat))


def magnitude(values: Array) -> float:
    """max |values|, which is NaN if any is."""
    return max(float(values.max()), -float(values.min())) if values.size else 0.0
