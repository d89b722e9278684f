"""The sums that come with evaluations: each member's until the total is published, and then that.

Each function runs in a transaction of its caller's, which holds the job's lock if it writes.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.scores import without_scores
from fedscaffold._contract.sums import Shapes, SparseSum, check_same_shapes, shapes_of
from fedscaffold.errors import CorruptData
from fedscaffold_service.rules.records import StoredCoverage, StoredEvaluation
from fedscaffold_service.store.database import decode, encode
from fedscaffold_service.store.schema import evaluation_sums, evaluation_totals


@dataclass(frozen=True)
class EvaluationSums:
    connection: sa.Connection
    instance: str

    def add(self, model: int, result: StoredEvaluation, sums: Mapping[str, SparseSum]) -> None:
        """Drops sums that come after the total, which would otherwise reveal them."""
        if self.coverage([model]):
            return
        shapes = {name: each.shape for name, each in sums.items()}
        rows = sa.select(evaluation_sums.c.record).where(self._of(evaluation_sums, model))
        if (text := self.connection.scalar(rows.limit(1))) is not None:
            whose = "those of the site that evaluated this model first"
            check_same_shapes(shapes, decode(text, StoredCoverage).shapes, whose)
        own = self._of(evaluation_sums, model) & (evaluation_sums.c.member == result.member)
        self.connection.execute(evaluation_sums.delete().where(own))  # a restore can leave one
        coverage = StoredCoverage([result.member], result.examples, shapes)
        self._insert(evaluation_sums, model, result.member, coverage, sums.values())

    def unpublished(self) -> list[int]:
        query = sa.select(evaluation_sums.c.key).where(evaluation_sums.c.job == self.instance)
        return list(self.connection.scalars(query.distinct()))

    def publish(self, model: int, least_members: int) -> None:
        """Adds them up in the order of the members' names, and deletes them."""
        table, of_model = evaluation_sums, self._of(evaluation_sums, model)
        texts = self.connection.scalars(sa.select(table.c.record).where(of_model))
        given = sorted((decode(text, StoredCoverage) for text in texts), key=lambda c: c.members)
        if not given or self.coverage([model]):  # a backup can hold both the sums and their total
            self.connection.execute(table.delete().where(of_model))
            return
        members = [each.members[0] for each in given]
        shapes = given[0].shapes if len(given) >= least_members else {}
        totals = {name: np.zeros(shape) for name, shape in shapes.items()}
        for member in members if totals else ():
            query = sa.select(table.c.arrays).where(of_model, table.c.member == member)
            add_into(totals, self.connection.execute(query).scalar_one())
        totals, metrics = without_scores(totals)
        would_reveal = self._revealed_by(members, least_members) if totals else []
        totals = {} if would_reveal else totals
        examples = sum(each.examples for each in given)
        coverage = StoredCoverage(members, examples, shapes_of(totals), metrics, would_reveal)
        self.connection.execute(table.delete().where(of_model))
        self._insert(evaluation_totals, model, "", coverage, map(SparseSum.of, totals.values()))

    def coverage(self, models: list[int]) -> dict[int, StoredCoverage]:
        """The coverage of the totals of those models that have them."""
        row = evaluation_totals.c
        query = sa.select(row.key, row.record).where(row.job == self.instance, row.key.in_(models))
        return {key: decode(text, StoredCoverage) for key, text in self.connection.execute(query)}

    def totals(self, model: int, shapes: Shapes) -> Tensors:
        totals = {name: np.zeros(shape) for name, shape in shapes.items()}
        query = sa.select(evaluation_totals.c.arrays).where(self._of(evaluation_totals, model))
        add_into(totals, self.connection.execute(query).scalar_one())
        return without_scores(totals)[0]  # a total from before format 3 may hold them

    def _revealed_by(self, members: list[str], least_members: int) -> list[str]:
        """The few whose sums would follow from a total of `members` and one that is shown."""
        row = evaluation_totals.c
        query = sa.select(row.record).where(row.job == self.instance).order_by(row.key.desc())
        with self.connection.scalars(query) as texts:
            for earlier in (decode(text, StoredCoverage) for text in texts):
                differing = set(members).symmetric_difference(earlier.members)
                if not differing and (earlier.shapes or earlier.would_reveal):
                    return earlier.would_reveal  # it has been compared with all the others
                if earlier.shapes and len(differing) < least_members:
                    return sorted(differing)
        return []

    def _of(self, table: sa.Table, model: int) -> sa.ColumnElement[bool]:
        return (table.c.job == self.instance) & (table.c.key == model)

    def _insert(
        self,
        table: sa.Table,
        model: int,
        member: str,
        coverage: StoredCoverage,
        sums: Iterable[SparseSum],
    ) -> None:
        row = {"job": self.instance, "key": model, "member": member, "record": encode(coverage)}
        self.connection.execute(table.insert(), row | {"arrays": _packed(sums)})


def _packed(sums: Iterable[SparseSum]) -> bytes:
    """zlib over float64s. For each sum: its count, the gaps between its positions, its values."""
    parts = [
        part
        for each in sums
        for part in ([len(each.values)], np.diff(each.positions, prepend=0), each.values)
    ]
    return zlib.compress(np.concatenate([[], *parts]).astype("<f8").tobytes(), 1)


def add_into(totals: Tensors, packed: bytes) -> None:
    try:
        rest = np.frombuffer(zlib.decompress(packed), "<f8")
    except zlib.error as error:
        raise CorruptData(f"the sums of an evaluation cannot be read: {error}") from None
    for total in totals.values():
        count = int(rest[0])
        _, gaps, values, rest = np.split(rest, [1, 1 + count, 1 + 2 * count])
        total.reshape(-1)[np.cumsum(gaps).astype(np.int64)] += values
