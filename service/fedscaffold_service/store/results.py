"""A job's history and evaluations, which grow without bound and so stay out of memory.

The sums that come with an evaluation are each member's until their total is published.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import sqlalchemy as sa

from fedscaffold._contract.records import Evaluation
from fedscaffold._contract.sums import Shapes, check_same_shapes
from fedscaffold.errors import JobNotFound
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.records import StoredCoverage, StoredRoundSummary
from fedscaffold_service.store.database import Database, decode, encode
from fedscaffold_service.store.schema import (
    evaluation_sums,
    evaluation_totals,
    evaluations,
    history,
    jobs,
)

MakeTotal = Callable[[Iterable[StoredCoverage]], tuple[StoredCoverage, bytes]]
"""Gives a total's row, from the coverage of the job's other totals, the latest model's first."""

_COORDINATOR = ""
_PAGE_BYTES = 1 << 20
_HISTORY = sa.select(history.c.record).where(history.c.job == sa.bindparam("of_job"))
_HISTORY_PAGE = (
    _HISTORY.where(history.c.key > sa.bindparam("after")).order_by(history.c.key).limit(256)
)


def _key(model: int, average: bool) -> int:
    """The key of the rows of a model, or of the average after it. Model 0 is its own average."""
    return -model if average else model


def _model(key: int) -> tuple[int, bool]:
    """The arguments of `_key`."""
    return abs(key), key < 0


@dataclass(frozen=True)
class PackedSums:
    """Sums as bytes, which the store keeps and does not read."""

    shapes: Shapes
    arrays: bytes


@dataclass(frozen=True)
class PendingSums:
    """The sums of one model's evaluations, which wait to be added up."""

    model: int
    average: bool
    given: list[StoredCoverage]
    """Each member's, in the order of their names."""

    @property
    def members(self) -> list[str]:
        return [each.members[0] for each in self.given]


class Results:
    def __init__(self, database: Database, instance: str) -> None:
        self._database = database
        self._instance = instance

    def history_page(self, after_sequence: int) -> list[StoredRoundSummary]:
        """The next few attempts, or none at the end."""
        page, size, wanted = [], 0, {"of_job": self._instance, "after": after_sequence}
        with self._database.reading() as link, link.scalars(_HISTORY_PAGE, wanted) as texts:
            for text in texts:
                page.append(decode(text, StoredRoundSummary))
                if (size := size + len(text)) > _PAGE_BYTES:
                    break
        return page

    def attempt(self, number: int, attempt: int) -> StoredRoundSummary | None:
        query = _HISTORY.where(history.c.number == number, history.c.attempt == attempt)
        with self._database.reading() as connection:
            text = connection.scalar(query, {"of_job": self._instance})
        return None if text is None else decode(text, StoredRoundSummary)

    def evaluated_models(self, first: int = 0, average: bool = False) -> list[int]:
        """The models from that one on that have results, or whose averages have."""
        row = evaluations.c
        wanted = row.key <= _key(max(first, 1), average) if average else row.key >= first
        query = sa.select(row.key).where(row.job == self._instance, wanted).distinct()
        with self._database.reading() as connection:
            return sorted(_model(key)[0] for key in connection.scalars(query))

    def last_serial(self) -> int:
        with self._database.reading() as connection:
            return self._last_serial(connection)

    def since(self, serial: int) -> tuple[int, list[int]]:
        """The last serial, and the models whose results have changed after the given one."""
        row = evaluations.c
        query = sa.select(row.serial, row.key).where(row.job == self._instance, row.serial > serial)
        with self._database.reading() as connection:
            rows = connection.execute(query).all()
        changed = {_model(key) for _, key in rows}
        models = sorted(model for model, average in changed if not average)
        return max((each for each, _ in rows), default=serial), models

    def of_models(self, models: list[int], average: bool = False) -> list[ModelResults]:
        """Those of `models` that have results, in order."""
        keys = {_key(model, average): model for model in models}
        query = sa.select(evaluations.c.key, evaluations.c.member, evaluations.c.record).where(
            evaluations.c.job == self._instance, evaluations.c.key.in_(keys)
        )
        with self._database.reading() as connection:
            rows = sorted(
                map(tuple, connection.execute(query)), key=lambda row: (keys[row[0]], row)
            )
            totals = self._coverage(connection, list(keys))
        found = []
        for key, group in groupby(rows, key=lambda row: row[0]):
            texts = {member: text for _, member, text in group}
            recorded = decode(texts.pop(_COORDINATOR, "{}"), dict[str, float])
            sites = {member: decode(text, Evaluation) for member, text in texts.items()}
            found.append(ModelResults(keys[key], sites, recorded, totals.get(key)))
        return found

    def has_evaluation(self, model: int, member: str, average: bool) -> bool:
        query = sa.select(evaluations.c.key).where(
            self._of(evaluations, _key(model, average), member)
        )
        with self._database.reading() as connection:
            return connection.scalar(query) is not None

    def add_evaluation(
        self,
        model: int,
        member: str,
        result: Evaluation,
        sums: PackedSums | None = None,
        average: bool = False,
    ) -> bool:
        """Stores a result. False if the member's first result for that model stands."""
        key = _key(model, average)
        with self._database.writing() as connection:
            if self._lock_and_find(connection, key, member) is not None:
                return False
            if sums and not self._coverage(connection, [key]):  # a total would reveal later sums
                self._add_sums(connection, key, member, result.examples, sums)
            self._put(connection, key, member, result)
        return True

    def pending_sums(self, before_model: int) -> PendingSums | None:
        """The first sums of an earlier model that have no total yet."""
        query = sa.select(evaluation_sums.c.key).where(evaluation_sums.c.job == self._instance)
        with self._database.reading() as connection:
            for key in sorted(connection.scalars(query.distinct())):
                model, average = _model(key)
                if model < before_model:
                    return PendingSums(model, average, self._given(connection, key))
        return None

    @contextmanager
    def arrays_of(self, pending: PendingSums) -> Iterator[Iterator[bytes]]:
        """The members' sums, one at a time, less any that another process has published."""
        key, query = _key(pending.model, pending.average), sa.select(evaluation_sums.c.arrays)
        queries = (query.where(self._of(evaluation_sums, key, name)) for name in pending.members)
        with self._database.reading() as connection:
            yield (arrays for each in queries for arrays in connection.scalars(each).all())

    def publish(self, pending: PendingSums, make_total: MakeTotal) -> None:
        """Replaces the members' sums by their total, unless they have changed meanwhile."""
        key, row = _key(pending.model, pending.average), evaluation_totals.c
        others = sa.select(row.record).where(row.job == self._instance).order_by(row.key.desc())
        with self._database.writing() as connection:
            self._lock(connection)
            if self._given(connection, key) != pending.given:
                return
            connection.execute(evaluation_sums.delete().where(self._of(evaluation_sums, key)))
            if not self._coverage(connection, [key]):  # a backup can hold the sums and their total
                with connection.scalars(others) as texts:
                    total, arrays = make_total(decode(text, StoredCoverage) for text in texts)
                self._insert(connection, evaluation_totals, key, "", total, arrays=arrays)
            self._database.erase_deleted()
            # Its pooled metrics are new to whoever follows the serials.
            of_model = evaluations.update().where(self._of(evaluations, key))
            connection.execute(of_model.values(serial=self._last_serial(connection) + 1))

    def total(self, model: int, average: bool) -> tuple[StoredCoverage, bytes] | None:
        query = evaluation_totals.select().where(self._of(evaluation_totals, _key(model, average)))
        with self._database.reading() as connection:
            found = connection.execute(query).first()
        return None if found is None else (decode(found.record, StoredCoverage), found.arrays)

    def record_metrics(self, model: int, metrics: dict[str, float], limits: Limits) -> None:
        with self._database.writing() as connection:
            earlier = self._lock_and_find(connection, model, _COORDINATOR)
            merged = decode(earlier or "{}", dict[str, float]) | metrics
            limits.check_metrics(merged)
            self._put(connection, model, _COORDINATOR, merged)

    def _add_sums(
        self, connection: sa.Connection, key: int, member: str, examples: int, sums: PackedSums
    ) -> None:
        rows = sa.select(evaluation_sums.c.record).where(self._of(evaluation_sums, key))
        if (text := connection.scalar(rows.limit(1))) is not None:
            whose = "those of the site that evaluated this model first"
            check_same_shapes(sums.shapes, decode(text, StoredCoverage).shapes, whose)
        own = self._of(evaluation_sums, key, member)
        connection.execute(evaluation_sums.delete().where(own))  # a restore can leave one
        coverage = StoredCoverage([member], examples, sums.shapes)
        self._insert(connection, evaluation_sums, key, member, coverage, arrays=sums.arrays)

    def _given(self, connection: sa.Connection, key: int) -> list[StoredCoverage]:
        query = sa.select(evaluation_sums.c.record).where(self._of(evaluation_sums, key))
        given = (decode(text, StoredCoverage) for text in connection.scalars(query))
        return sorted(given, key=lambda each: each.members)

    def _coverage(self, connection: sa.Connection, keys: list[int]) -> dict[int, StoredCoverage]:
        """The coverage of the totals under those keys that have them."""
        row = evaluation_totals.c
        query = sa.select(row.key, row.record).where(row.job == self._instance, row.key.in_(keys))
        return {key: decode(text, StoredCoverage) for key, text in connection.execute(query)}

    def _of(self, table: sa.Table, key: int, member: str | None = None) -> sa.ColumnElement[bool]:
        of_model = (table.c.job == self._instance) & (table.c.key == key)
        return of_model if member is None else of_model & (table.c.member == member)

    def _lock(self, connection: sa.Connection) -> None:
        job = sa.select(jobs.c.name).where(jobs.c.instance == self._instance).with_for_update()
        if connection.scalar(job) is None:
            raise JobNotFound("the job was deleted")

    def _lock_and_find(self, connection: sa.Connection, key: int, member: str) -> str | None:
        self._lock(connection)
        query = sa.select(evaluations.c.record).where(self._of(evaluations, key, member))
        text: str | None = connection.scalar(query)
        return text

    def _put(self, connection: sa.Connection, key: int, member: str, record: object) -> None:
        serial = self._last_serial(connection) + 1
        connection.execute(evaluations.delete().where(self._of(evaluations, key, member)))
        self._insert(connection, evaluations, key, member, record, serial=serial)

    def _insert(
        self,
        connection: sa.Connection,
        table: sa.Table,
        key: int,
        member: str,
        record: object,
        **more: object,
    ) -> None:
        row = {"job": self._instance, "key": key, "member": member, "record": encode(record)}
        connection.execute(table.insert(), row | more)

    def _last_serial(self, connection: sa.Connection) -> int:
        query = sa.select(sa.func.max(evaluations.c.serial))
        return connection.scalar(query.where(evaluations.c.job == self._instance)) or 0
