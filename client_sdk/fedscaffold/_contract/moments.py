"""Pooled means, variances and covariances, from sums that lose no digits.

In float64, Σx² of a column such as 1e9 ± 1 has no digits left for the variance. So a site works
out its sums as large fixed-point integers, and gives their 32-bit digits, which add up exactly.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fedscaffold._contract.checks import whole_number
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._contract.sums import Shapes
from fedscaffold.errors import InvalidRequest

LARGEST_NUMBER = 1e24
_COUNTS, _SUMS, _PRODUCTS = "moments.counts", "moments.sums", "moments.products"
_ONE = 1 << 128
# Room for 2**40 rows of the largest number, in units of 1 / _ONE and of its square.
_SUM_DIGITS, _PRODUCT_DIGITS = 8, 15
_DIGIT_BITS = 32

_as_integers: Any = np.frompyfunc(int, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Moments:
    """Of each column of the pooled rows. NaN is a missing value.

    Create the job with `Moments.shapes`, give `Moments.sums` at each site, and read the result
    with `Moments.from_totals`.
    """

    count: Array
    """The values that are not missing. Where there are none, the mean and variance are NaN."""
    mean: Array
    variance: Array
    """Divided by `count`, as `numpy.nanvar` is."""
    covariance: Array | None
    """Divided by the number of rows, with each missing value taken as its column's mean."""

    @staticmethod
    def shapes(columns: int, *, covariance: bool = False) -> Shapes:
        pairs = (whole_number(columns, "columns", 1),) * (2 if covariance else 1)
        return {_COUNTS: pairs, _PRODUCTS: (*pairs, _PRODUCT_DIGITS), _SUMS: (*pairs, _SUM_DIGITS)}

    @staticmethod
    def sums(rows: ArrayLike, *, covariance: bool = False) -> Tensors:
        """For columns j and k, over the rows that have both: the count, Σ x_j and Σ x_j · x_k."""
        values = _checked_rows(rows)
        known = (~np.isnan(values)).astype(np.float64)
        centre = _as_integers(np.nansum(values, 0) / np.maximum(known.sum(0), 1) * float(_ONE))
        centred = np.nan_to_num(values - (centre / _ONE).astype(np.float64), copy=False)

        def over_rows(a: Array, b: Array, unit: int) -> Any:
            products = a.T @ b if covariance else np.einsum("ij,ij->j", a, b)
            return _as_integers(products * float(unit))

        counts = over_rows(known, known, 1)
        sums, products = _shifted(
            counts, over_rows(centred, known, _ONE), over_rows(centred, centred, _ONE**2), centre
        )
        return {
            _COUNTS: counts.astype(np.float64),
            _PRODUCTS: _to_digits(products, _PRODUCT_DIGITS),
            _SUMS: _to_digits(sums, _SUM_DIGITS),
        }

    @classmethod
    def from_totals(cls, totals: Totals) -> Self:
        if _COUNTS not in totals.sums:
            raise InvalidRequest("these totals hold no moments; create the job with Moments.shapes")
        counts = _as_integers(totals.sums[_COUNTS])
        sums, products = _from_digits(totals.sums[_SUMS]), _from_digits(totals.sums[_PRODUCTS])
        has_pairs = counts.ndim == 2
        own = np.diagonal if has_pairs else np.asarray
        count = own(counts).astype(np.int64)
        mean = own(sums) // np.maximum(own(counts), 1)
        scatter = (_shifted(counts, sums, products, -mean)[1] / _ONE**2).astype(np.float64)
        return cls(
            count=count,
            mean=np.where(count, (mean / _ONE).astype(np.float64), np.nan),
            variance=np.maximum(own(scatter), 0) / np.where(count, count, np.nan),
            covariance=scatter / totals.examples if has_pairs else None,
        )


def _shifted(counts: Array, sums: Array, products: Array, shift: Array) -> tuple[Array, Array]:
    """The sums and products of x + shift, from those of x."""
    of_j = shift[:, None] if counts.ndim == 2 else shift
    shifted = sums + counts * of_j
    return shifted, products + shifted * shift + sums.T * of_j


def _to_digits(integers: Array, digits: int) -> Array:
    """The integers' digits, least significant first. Only the last has a sign."""
    data = b"".join(each.to_bytes(4 * digits, "little", signed=True) for each in integers.flat)
    result = np.frombuffer(data, "<u4").reshape(*integers.shape, digits).astype(np.float64)
    result[..., -1] = np.frombuffer(data, "<i4").reshape(result.shape)[..., -1]
    return result


def _from_digits(digits: Array) -> Any:
    places = np.moveaxis(digits.astype(np.int64), -1, 0)
    return sum(each.astype(object) << (_DIGIT_BITS * place) for place, each in enumerate(places))


def _checked_rows(rows: ArrayLike) -> Array:
    try:
        values = np.asarray(rows, np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"rows must hold numbers: {error}") from None
    if values.ndim != 2:
        raise InvalidRequest(f"rows must have the shape (rows, columns), not {values.shape}")
    if (too_large := (np.abs(values) > LARGEST_NUMBER).any(0)).any():
        raise InvalidRequest(
            f"column {too_large.argmax()} holds infinity or a value beyond {LARGEST_NUMBER:g}"
        )
    return values
