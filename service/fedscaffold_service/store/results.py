"""A job's history and evaluations, which grow without bound and so stay out of memory."""

from collections.abc import Mapping
from itertools import groupby

import sqlalchemy as sa

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.sums import SparseSum
from fedscaffold.errors import JobNotFound
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.records import StoredCoverage, StoredEvaluation, StoredRoundSummary
from fedscaffold_service.store.database import Database, decode, encode
from fedscaffold_service.store.evaluation_sums import EvaluationSums
from fedscaffold_service.store.schema import evaluations, history, jobs

_COORDINATOR = ""
_PAGE_BYTES = 1 << 20
_HISTORY = sa.select(history.c.record).where(history.c.job == sa.bindparam("of_job"))
_HISTORY_PAGE = (
    _HISTORY.where(history.c.key > sa.bindparam("after")).order_by(history.c.key).limit(256)
)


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
        """The keys from that model on. Those of the average are negative."""
        row = evaluations.c
        wanted = row.key <= -max(first, 1) if average else row.key >= first
        query = sa.select(row.key).where(row.job == self._instance, wanted).distinct()
        with self._database.reading() as connection:
            return sorted(connection.scalars(query))

    def last_serial(self) -> int:
        with self._database.reading() as connection:
            return self._last_serial(connection)

    def since(self, serial: int) -> tuple[int, list[int]]:
        """The last serial, and the models whose results have changed after the given one."""
        row = evaluations.c
        query = sa.select(row.serial, row.key).where(row.job == self._instance, row.serial > serial)
        with self._database.reading() as connection:
            rows = connection.execute(query).all()
        return max((each for each, _ in rows), default=serial), sorted({key for _, key in rows})

    def of_models(self, models: list[int]) -> list[ModelResults]:
        """Those of `models` that have results, in order."""
        query = sa.select(evaluations.c.key, evaluations.c.member, evaluations.c.record).where(
            evaluations.c.job == self._instance, evaluations.c.key.in_(models)
        )
        with self._database.reading() as connection:
            rows = sorted(map(tuple, connection.execute(query)), key=lambda row: (abs(row[0]), row))
            totals = EvaluationSums(connection, self._instance).coverage(models)
        found = []
        for model, group in groupby(rows, key=lambda row: row[0]):
            texts = {member: text for _, member, text in group}
            recorded = decode(texts.pop(_COORDINATOR, "{}"), dict[str, float])
            sites = [decode(text, StoredEvaluation) for text in texts.values()]
            found.append(ModelResults(model, sites, recorded, totals.get(model)))
        return found

    def has_evaluation(self, model: int, member: str) -> bool:
        query = sa.select(evaluations.c.key).where(self._row(model, member))
        with self._database.reading() as connection:
            return connection.scalar(query) is not None

    def add_evaluation(
        self, model: int, result: StoredEvaluation, sums: Mapping[str, SparseSum] | None = None
    ) -> bool:
        """Stores a result. False if the member's first result for that model stands."""
        with self._database.writing() as connection:
            if self._lock_and_find(connection, model, result.member) is not None:
                return False
            if sums:
                EvaluationSums(connection, self._instance).add(model, result, sums)
            self._put(connection, model, result.member, result)
        return True

    def publish_totals(self, before_model: int, least_members: int) -> None:
        with self._database.reading() as connection:
            keys = EvaluationSums(connection, self._instance).unpublished()
        for key in (key for key in keys if abs(key) < before_model):
            with self._database.writing() as connection:
                self._lock(connection)
                EvaluationSums(connection, self._instance).publish(key, least_members)
                self._database.erase_deleted()
                # Its pooled metrics are new to whoever follows the serials.
                of_model = (evaluations.c.job == self._instance) & (evaluations.c.key == key)
                serial = self._last_serial(connection) + 1
                connection.execute(evaluations.update().where(of_model).values(serial=serial))

    def totals(self, model: int) -> tuple[StoredCoverage, Tensors] | None:
        with self._database.reading() as connection:
            sums = EvaluationSums(connection, self._instance)
            if (coverage := sums.coverage([model]).get(model)) is None:
                return None
            return coverage, sums.totals(model, coverage.shapes)

    def record_metrics(self, model: int, metrics: dict[str, float], limits: Limits) -> None:
        with self._database.writing() as connection:
            earlier = self._lock_and_find(connection, model, _COORDINATOR)
            merged = decode(earlier or "{}", dict[str, float]) | metrics
            limits.check_metrics(merged)
            self._put(connection, model, _COORDINATOR, merged)

    def _row(self, model: int, member: str) -> sa.ColumnElement[bool]:
        row = evaluations.c
        return (row.job == self._instance) & (row.key == model) & (row.member == member)

    def _lock(self, connection: sa.Connection) -> None:
        job = sa.select(jobs.c.name).where(jobs.c.instance == self._instance).with_for_update()
        if connection.scalar(job) is None:
            raise JobNotFound("the job was deleted")

    def _lock_and_find(self, connection: sa.Connection, model: int, member: str) -> str | None:
        self._lock(connection)
        query = sa.select(evaluations.c.record).where(self._row(model, member))
        text: str | None = connection.scalar(query)
        return text

    def _put(self, connection: sa.Connection, model: int, member: str, record: object) -> None:
        row = {"job": self._instance, "key": model, "member": member, "record": encode(record)}
        serial = self._last_serial(connection) + 1
        connection.execute(evaluations.delete().where(self._row(model, member)))
        connection.execute(evaluations.insert(), row | {"serial": serial})

    def _last_serial(self, connection: sa.Connection) -> int:
        query = sa.select(sa.func.max(evaluations.c.serial))
        return connection.scalar(query.where(evaluations.c.job == self._instance)) or 0
