"""The sums that come with evaluations: each member's until the total is published, and then that.

Each function runs in a transaction of its caller's, which holds the job's lock if it writes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from fedscaffold._contract.sums import Shapes, check_same_shapes
from fedscaffold_service.rules.records import StoredCoverage
from fedscaffold_service.store.database import decode, encode
from fedscaffold_service.store.schema import evaluation_sums, evaluation_totals

MakeTotal = Callable[[Iterable[StoredCoverage]], tuple[StoredCoverage, bytes]]
"""Gives a total's row, from the coverage of the job's other totals, the latest model's first."""


@dataclass(frozen=True)
class PackedSums:
    """Sums as bytes, which the store keeps and does not read."""

    shapes: Shapes
    arrays: bytes


@dataclass(frozen=True)
class EvaluationSums:
    connection: sa.Connection
    instance: str

    def add(self, key: int, member: str, examples: int, sums: PackedSums) -> None:
        """Drops sums that come after the total, which would otherwise reveal them."""
        if self.coverage([key]):
            return
        rows = sa.select(evaluation_sums.c.record).where(self._of(evaluation_sums, key))
        if (text := self.connection.scalar(rows.limit(1))) is not None:
            whose = "those of the site that evaluated this model first"
            check_same_shapes(sums.shapes, decode(text, StoredCoverage).shapes, whose)
        own = self._of(evaluation_sums, key) & (evaluation_sums.c.member == member)
        self.connection.execute(evaluation_sums.delete().where(own))  # a restore can leave one
        coverage = StoredCoverage([member], examples, sums.shapes)
        self._insert(evaluation_sums, key, member, coverage, sums.arrays)

    def unpublished(self) -> list[int]:
        query = sa.select(evaluation_sums.c.key).where(evaluation_sums.c.job == self.instance)
        return sorted(self.connection.scalars(query.distinct()))

    def given(self, key: int) -> list[StoredCoverage]:
        """The coverage of each member's sums, in the order of their names."""
        query = sa.select(evaluation_sums.c.record).where(self._of(evaluation_sums, key))
        texts = self.connection.scalars(query)
        return sorted((decode(text, StoredCoverage) for text in texts), key=lambda c: c.members)

    def arrays(self, key: int, members: Iterable[str]) -> Iterator[bytes]:
        """Those members' sums, one at a time, less any that another process has published."""
        query = sa.select(evaluation_sums.c.arrays).where(self._of(evaluation_sums, key))
        for member in members:
            yield from self.connection.scalars(
                query.where(evaluation_sums.c.member == member)
            ).all()

    def publish(self, key: int, make_total: MakeTotal) -> None:
        """Replaces the members' sums by their total."""
        self.connection.execute(evaluation_sums.delete().where(self._of(evaluation_sums, key)))
        if self.coverage([key]):  # a backup can hold both the sums and their total
            return
        row = evaluation_totals.c
        query = sa.select(row.record).where(row.job == self.instance).order_by(row.key.desc())
        with self.connection.scalars(query) as texts:
            total = make_total(decode(text, StoredCoverage) for text in texts)
        self._insert(evaluation_totals, key, "", *total)

    def coverage(self, keys: list[int]) -> dict[int, StoredCoverage]:
        """The coverage of the totals under those keys that have them."""
        row = evaluation_totals.c
        query = sa.select(row.key, row.record).where(row.job == self.instance, row.key.in_(keys))
        return {key: decode(text, StoredCoverage) for key, text in self.connection.execute(query)}

    def total(self, key: int) -> tuple[StoredCoverage, bytes] | None:
        row = evaluation_totals.c
        query = sa.select(row.record, row.arrays).where(self._of(evaluation_totals, key))
        found = self.connection.execute(query).first()
        return None if found is None else (decode(found.record, StoredCoverage), found.arrays)

    def _of(self, table: sa.Table, key: int) -> sa.ColumnElement[bool]:
        return (table.c.job == self.instance) & (table.c.key == key)

    def _insert(
        self, table: sa.Table, key: int, member: str, coverage: StoredCoverage, arrays: bytes
    ) -> None:
        row = {"job": self.instance, "key": key, "member": member, "record": encode(coverage)}
        self.connection.execute(table.insert(), row | {"arrays": arrays})
