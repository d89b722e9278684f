"""Finds the few rows that a sum of products gives away although no column's count is small.

A weighted sum of columns that is zero, or nearly, in all rows but one picks that row out of a
Hessian or a Gram matrix. An outlying value makes one. So does a relation among flags that one row
breaks, such as that the 0/1 columns of a category add up to one, or one among measurements.
"""

from typing import Any

import numpy as np

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.moments import Moments
from fedscaffold._site.summed_rows import columns_of

# How many times the squared deviation of all the other rows an outlier has. Its row is then read to
# within 1 / sqrt(16), a quarter, of each other column's standard deviation.
_DOMINANCE = 16
_ROUNDING = 1e-6
OUTLIER_SUMS = 7
_LARGEST_FLAG = 9
# Counts for more rows than any policy asks.
_MANY = 1e4
_RIDGE, _INDEPENDENT = 1e-6, 1e-2
_SPARE_ROWS, _SMALLEST_RESIDUAL = 10, 1e-5


def are_dominated(rows: Array, moments: Moments, min_cell: int) -> Array:
    """Whether fewer than `min_cell` of `rows` hold nearly all of each column's spread.

    The moments are of a table that includes `rows`.
    """
    count, mean, variance = moments.count, moments.mean, moments.variance
    result = np.zeros(rows.shape[1], bool)
    furthest = np.fmax(np.fmax.reduce(rows) - mean, mean - np.fmin.reduce(rows))
    may_be = 2 * min_cell * furthest**2 > variance * count / 2  # a quick bound on the test below
    for number in np.flatnonzero(may_be & (variance > (_ROUNDING * mean) ** 2)):
        far = rows[~np.isnan(rows[:, number]), number] - mean[number]
        # The rest must be enough rows to have a spread of their own.
        far = far[np.argsort(-np.abs(far))[: max(min(min_cell - 1, int(count[number]) // 2), 0)]]
        taken = np.arange(1, len(far) + 1)
        spread = (far**2).cumsum() + far.cumsum() ** 2 / (count[number] - taken)
        result[number] = (
            spread / taken > _DOMINANCE * (variance[number] * count[number] - spread)
        ).any()
    return result


def outlier_sums(rows: Array, min_cell: int) -> Array:
    """Each column's powers 0 to 2, the same without its few outliers, and 1 if it has any."""
    sums = np.zeros((OUTLIER_SUMS, rows.shape[1]))
    for number, column in enumerate(columns_of(rows)):
        known = core = column[~np.isnan(column)].astype(np.float64)
        if len(known) < min_cell:
            core = known[:0]
        elif _may_have_outliers(known, min_cell):
            squares = (known - np.median(known)) ** 2
            order = np.argsort(-squares)
            spread = squares[order].cumsum()
            few = 1 + (spread <= _DOMINANCE * (spread[-1] - spread)).sum()
            core = known[order[few:]] if few < min_cell else known
        powers = [(len(each), each.sum(), each @ each) for each in (known, core)]
        sums[:, number] = *powers[0], *powers[1], len(core) < len(known)
    return sums


def scaled_outlier_sums(sums: Array, factors: Array) -> Array:
    """The `outlier_sums` of the same columns times `factors`."""
    return np.asarray(sums * factors ** np.array([0, 1, 2, 0, 1, 2, 0])[:, None])


def have_outliers(sums: Array, min_cell: int) -> Array:
    """Whether few rows make nearly all of a column's spread, once a site subtracts its own."""
    count, plain_sums, squares = sums[:6].reshape(2, 3, -1).transpose(1, 0, 2)
    whole, core = squares - plain_sums**2 / np.maximum(count, 1)
    taken = np.rint(count[0] - count[1])
    is_dominated = (whole - core > _DOMINANCE * taken * core) & (whole > _ROUNDING**2 * squares[0])
    are_few = (taken > 0) & ((taken < min_cell) | (np.rint(sums[6]) <= 2))
    return np.asarray(is_dominated & are_few & (count[1] >= min_cell) & (min_cell > 1))


def residuals(rows: Array, min_cell: int) -> Array:
    """What the other columns leave unexplained of each, for rows in standard units.

    A row that breaks a relation, such as that one column is the sum of two, is an outlier here.
    They are NaN if the rows are too few to show a relation.
    """
    count, size = rows.shape
    if count < 2 * size + _SPARE_ROWS:
        return np.full(rows.shape, np.nan)
    x = np.column_stack([np.nan_to_num(rows), np.ones(count)])
    ridge = 1e-10 * count * np.eye(size + 1)
    inverse = np.linalg.inv(x.T @ x + ridge)
    leverages = ((found := x @ inverse) * x).sum(1)
    # Such rows pull a fit to themselves, so it is made again without them.
    rare = np.argsort(-leverages)[: min((leverages > 1 / min_cell).sum(), (count - size) // 2)]
    if len(rare):
        common = np.delete(x, rare, 0)
        found = x @ (inverse := np.linalg.inv(common.T @ common + ridge))
    # Where a relation is exact, the largest rounding error must not pass for an outlier.
    floor = _SMALLEST_RESIDUAL * (-1) ** np.arange(count)[:, None]
    return np.asarray((found / inverse.diagonal())[:, :-1] + floor)


def are_flags(rows: Array) -> Array:
    """Whether each column has at most two values, which are small whole numbers."""
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    result: Any = np.isin([low, high], np.arange(-_LARGEST_FLAG, _LARGEST_FLAG + 1)).all(0)
    small = rows[:, result]
    result[result] = ~((small > low[result]) & (small < high[result])).any(0)
    return np.asarray(result)


def own_relations(rows: Array, min_cell: int) -> tuple[Array, Array]:
    """Whether each column is in one of the `rare_relations` of these rows alone, and its count."""
    is_flag, breaches = are_flags(rows), np.full(rows.shape[1], _MANY)
    masks, breaches[is_flag] = rare_relations(
        exceptions_matrix(rows[:, is_flag], min_cell), min_cell
    )
    is_flag[is_flag] = masks.any(0)
    return is_flag, breaches


def exceptions_matrix(rows: Array, min_cell: int) -> Array:
    """A matrix M that adds up over sites, and counts the rows that break a relation among flags.

    M's first column is the intercept.
    For whole numbers v, v'Mv is the sum of (v·row)² if that is below `min_cell`, and otherwise at
    least as much. Unlike the Gram matrix, it lacks the part of a row that the common rows span.
    """
    is_flag = np.append(True, are_flags(rows))
    flags = np.column_stack([np.ones(len(rows)), rows[:, is_flag[1:]]])
    # Flags that are missing together keep their relations, as their imputed means do.
    typical = flags[np.nan_to_num(np.abs(flags - np.nanmean(flags, 0)), nan=_MANY).sum(1).argmin()]
    flags = np.nan_to_num(np.where(np.isnan(flags), typical, flags))
    # Each of k rows that alone break a relation has a leverage of at least 1 / k.
    sizes, directions = _span(flags)
    is_rare = ((flags @ directions) ** 2 / sizes).sum(1) > 1 / min_cell
    _, common = _span(flags[~is_rare])
    beyond = flags[is_rare] - flags[is_rare] @ common @ common.T
    many = _MANY * len(is_flag)
    matrix = many * np.eye(len(is_flag))
    matrix[np.ix_(is_flag, is_flag)] = many * common @ common.T + beyond.T @ beyond
    return matrix


def rare_relations(matrix: Array, min_cell: int) -> tuple[Array, Array]:
    """From an `exceptions_matrix`, a mask of the columns of each relation that few rows break.

    Also, for each column, how many rows break a relation of it with earlier ones, if few do.
    """
    pivots = np.linalg.cholesky(matrix + _RIDGE * np.eye(len(matrix))).diagonal()
    is_kept = pivots**2 > _INDEPENDENT
    matrix = matrix[np.ix_(is_kept, is_kept)]
    # Each column's regression on the others, in whole numbers.
    inverse = np.linalg.inv(matrix)
    relations = np.rint(inverse / inverse.diagonal()[:, None])
    breaches = np.rint(((relations @ matrix) * relations).sum(1))
    masks = np.zeros((len(matrix), len(pivots)), bool)
    masks[:, is_kept] = relations != 0
    is_rare = (breaches < min_cell) & masks[:, 1:].any(1)
    masks, by_column = masks[is_rare, 1:], is_kept[1:] * _MANY
    for mask, count in zip(masks, breaches[is_rare], strict=True):
        # A column on its own is for `ValueCounts` to judge.
        by_column[np.flatnonzero(mask)[-1]] = count * (mask.sum() > 1)
    return masks, by_column


def _may_have_outliers(values: Array, min_cell: int) -> bool:
    """Whether so few values could have half of all the spread. It spares most columns a sort."""
    centred = values - values.mean()
    return bool(2 * min_cell * np.ptp(values) ** 2 > centred @ centred)


def _span(rows: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of the rows' Gram matrix, without those of zero."""
    sizes, directions = np.linalg.eigh(rows.T @ rows)
    is_spanned = sizes > 1e-11 * sizes[-1]
    return sizes[is_spanned], directions[:, is_spanned]
