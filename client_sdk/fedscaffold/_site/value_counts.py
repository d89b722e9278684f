"""Counts that add up over sites, and show whether a column singles out a few pooled rows.

If all but one of a column's values are equal, any sum weighted by it gives that one row away.
The counts are not capped: a total of capped ones would show a single site's small count.
"""

from typing import NamedTuple, Self

import numpy as np

from fedscaffold._contract.manifest import Array

SUM = "value_counts"


class ValueCounts(NamedTuple):
    """Of the rows in each column. NaN is a missing value, which none of them counts."""

    zero: Array
    nonzero: Array
    beyond_one: Array
    """Those without their site's commonest value."""
    beyond_two: Array
    """Those with neither of its two commonest."""

    @classmethod
    def shape(cls, columns: int) -> tuple[int, int]:
        return len(cls._fields), columns

    @classmethod
    def of(cls, rows: Array) -> Self:
        counts = np.zeros(cls.shape(rows.shape[1]))
        for number, column in enumerate(rows.T):
            known = column[~np.isnan(column)]
            repeats = np.sort(np.unique(known, return_counts=True)[1])
            nonzero = np.count_nonzero(known)
            counts[:, number] = (
                len(known) - nonzero,
                nonzero,
                repeats[:-1].sum(),
                repeats[:-2].sum(),
            )
        return cls(*counts)

    @property
    def present(self) -> Array:
        return np.asarray(self.zero + self.nonzero)

    @property
    def unusual(self) -> Array:
        """At least this many of the pooled rows lack the commonest value."""
        return np.asarray(np.maximum(self.beyond_one, np.minimum(self.zero, self.nonzero)))


def are_few(counts: Array, min_cell: int) -> Array:
    return np.asarray((counts > 0) & (counts < min_cell))
