"""The start of a study or a refit, which fits the rows in its totals and no others."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.evaluator import Evaluate
from fedscaffold._site.round import Round

VALUE_COUNTS = "value_counts"


def join_totals(client: Client, sums: Tensors, examples: int, rows_hash: int) -> Totals:
    """Gives the site's sums, and waits for the totals. A site that is too late is told so.

    Args:
        rows_hash: The sum of each row's hash, by which a restart with other rows is refused.
    """
    client.submit_sums(sums, examples=examples, rows_digest=f"{rows_hash % 2**64:x}")
    totals = client.totals()
    if client.name not in totals.members:
        warnings.warn(
            f"this site's rows are not in the result of job {client.job!r}, which started with "
            f"{listed(totals.members)} before it joined; only a new job can include them",
            stacklevel=3,
        )
    return totals


def rounds_in_totals(client: Client, totals: Totals, evaluate: Evaluate | None) -> Iterator[Round]:
    """The site's rounds. One outside the totals declines all, or two would differ by its rows."""
    parts_of(client).calls.compression = None  # the sites must agree to the last digit
    parts_of(client).calls.aggregation.keep_to(totals.members)
    for round in client.rounds(evaluate=evaluate):
        if client.name in totals.members:
            yield round
        else:
            round.fail("its rows are not in the totals")


class ValueCounts(NamedTuple):
    """Counts that add up over sites, and show whether a column singles out a few pooled rows.

    If all but one of a column's values are equal, any sum weighted by it gives that one row away.
    The counts are not capped: a total of capped ones would show a single site's small count.
    NaN is a missing value, which none of them counts.
    """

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
        for number, column in enumerate(columns_of(rows)):
            known = np.sort(column[~np.isnan(column)])
            ends = np.flatnonzero(known[1:] != known[:-1])
            repeats = np.sort(np.diff(np.concatenate([[-1], ends, [len(known) - 1]])))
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


def columns_of(rows: Array) -> Iterator[Array]:
    """Each column, in memory of its own: one that is spread over the rows is slow to read."""
    for start in range(0, rows.shape[1], 16):
        yield from np.ascontiguousarray(rows[:, start : start + 16].T)


def are_few(counts: Array, min_cell: int) -> Array:
    return np.asarray((counts > 0) & (counts < min_cell))
