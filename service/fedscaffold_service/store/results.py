"""A job's history and evaluations, which grow without bound and so stay out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import sqlalchemy as sa

from fedscaffold._contract.records import Evaluation
from fedscaffold.errors import JobNotFound
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.records import StoredCoverage, StoredRoundSummary
from fedscaffold_service.store.database import Database, decode, encode
from fedscaffold_service.store.evaluation_sums import EvaluationSums, MakeTotal, PackedSums
from fedscaffold_service.store.schema import evaluations, history, jobs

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
            totals = EvaluationSums(connection, self._instance).coverage(list(keys))
        found = []
        for key, group in groupby(rows, key=lambda row: row[0]):
            texts = {member: text for _, member, text in group}
            recorded = decode(texts.pop(_COORDINATOR, "{}"), dict[str, float])
            sites = {member: decode(text, Evaluation) for member, text in texts.items()}
            found.append(ModelResults(keys[key], sites, recorded, totals.get(key)))
        return found

    def has_evaluation(self, model: int, member: str, average: bool) -> bool:
        query = sa.select(evaluations.c.key).where(self._row(_key(model, average), member))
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
            if sums:
                EvaluationSums(connection, self._instance).add(key, member, result.examples, sums)
            self._put(connection, key, member, result)
        return True

    def pending_sums(self, before_model: int) -> PendingSums | None:
        """The first sums of an earlier model that have no total yet."""
        with self._database.reading() as connection:
            sums = EvaluationSums(connection, self._instance)
            for key in sums.unpublished():
                model, average = _model(key)
                if model < before_model:
                    return PendingSums(model, average, sums.given(key))
        return None

    @contextmanager
    def arrays_of(self, pending: PendingSums) -> Iterator[Iterator[bytes]]:
        with self._database.reading() as connection:
            key = _key(pending.model, pending.average)
            yield EvaluationSums(connection, self._instance).arrays(key, pending.members)

    def publish(self, pending: PendingSums, make_total: MakeTotal) -> None:
        """Replaces the members' sums by their total, unless they have changed meanwhile."""
        key = _key(pending.model, pending.average)
        with self._database.writing() as connection:
            self._lock(connection)
            sums = EvaluationSums(connection, self._instance)
            if sums.given(key) != pending.given:
                return
            sums.publish(key, make_total)
            self._database.erase_deleted()
            # Its pooled metrics are new to whoever follows the serials.
            of_model = (evaluations.c.job == self._instance) & (evaluations.c.key == key)
            serial = self._last_serial(connection) + 1
            connection.execute(evaluations.update().where(of_model).values(serial=serial))

    def total(self, model: int, average: bool) -> tuple[StoredCoverage, bytes] | None:
        with self._database.reading() as connection:
            return EvaluationSums(connection, self._instance).total(_key(model, average))

    def record_metrics(self, model: int, metrics: dict[str, float], limits: Limits) -> None:
        with self._database.writing() as connection:
            earlier = self._lock_and_find(connection, model, _COORDINATOR)
            merged = decode(earlier or "{}", dict[str, float]) | metrics
            limits.check_metrics(merged)
            self._put(connection, model, _COORDINATOR, merged)

    def _row(self, key: int, member: str) -> sa.ColumnElement[bool]:
        row = evaluations.c
        return (row.job == self._instance) & (row.key == key) & (row.member == member)

    def _lock(self, connection: sa.Connection) -> None:
        job = sa.select(jobs.c.name).where(jobs.c.instance == self._instance).with_for_update()
        if connection.scalar(job) is None:
            raise JobNotFound("the job was deleted")

    def _lock_and_find(self, connection: sa.Connection, key: int, member: str) -> str | None:
        self._lock(connection)
        query = sa.select(evaluations.c.record).where(self._row(key, member))
        text: str | None = connection.scalar(query)
        return text

    def _put(self, connection: sa.Connection, key: int, member: str, record: object) -> None:
        row = {"job": self._instance, "key": key, "member": member, "record": encode(record)}
        serial = self._last_serial(connection) + 1
        connection.execute(evaluations.delete().where(self._row(key, member)))
        connection.execute(evaluations.insert(), row | {"serial": serial})

    def _last_serial(self, connection: sa.Connection) -> int:
        query = sa.select(sa.func.max(evaluations.c.serial))
        return connection.scalar(query.where(evaluations.c.job == self._instance)) or 0
