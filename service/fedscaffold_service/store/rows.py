"""Reads a job's state from the database, and writes what has changed."""

from typing import Any

import sqlalchemy as sa

from fedscaffold.errors import JobNotFound
from fedscaffold_service.rules.records import JobRecord, KeptModel, Member, Seat
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.rules.table import Table
from fedscaffold_service.store import schema
from fedscaffold_service.store.database import Database, decode, encode


class _Rows:
    """The statements for one of `JobState.tables`, built once."""

    def __init__(self, table: sa.Table, kind: type[Any]) -> None:
        self._kind = kind
        of_job = table.c.job == sa.bindparam("of_job")
        this_row = of_job & (table.c.key == sa.bindparam("of_key"))
        self._select = sa.select(table.c.record).where(of_job)
        self._insert = table.insert()
        self._update = table.update().where(this_row)
        self._delete = table.delete().where(this_row)

    def load(self, connection: sa.Connection, instance: str) -> list[Any]:
        texts = connection.scalars(self._select, {"of_job": instance})
        return [decode(text, self._kind) for text in texts]

    def save(self, connection: sa.Connection, instance: str, table: Table[Any, Any]) -> None:
        new, changed, gone = [], [], []
        for key, stored in table.stored.items():
            row, address = table.get(key), {"of_job": instance, "of_key": key}
            if row is None:
                gone.append(address)
            elif stored is None:
                new.append({"job": instance, "key": key, "record": encode(row)})
            else:
                changed.append(address | {"record": encode(row)})
        for statement, rows in ((self._delete, gone), (self._update, changed), (self._insert, new)):
            if rows:
                connection.execute(statement, rows)


_TABLES = (
    _Rows(schema.members, Member),
    _Rows(schema.seats, Seat),
    _Rows(schema.models, KeptModel),
)
_THIS_JOB = schema.jobs.c.instance == sa.bindparam("of_job")
_UPDATE_JOB = schema.jobs.update().where(_THIS_JOB).values(revision=schema.jobs.c.revision + 1)
_ADD_HISTORY = schema.history.insert()


def load_state(connection: sa.Connection, instance: str) -> JobState | None:
    text = connection.scalar(sa.select(schema.jobs.c.record).where(_THIS_JOB), {"of_job": instance})
    if text is None:
        return None
    return JobState(decode(text, JobRecord), *(rows.load(connection, instance) for rows in _TABLES))


def save_changes(connection: sa.Connection, state: JobState) -> None:
    instance = state.record.instance
    if state.deleted:
        connection.execute(schema.jobs.delete().where(_THIS_JOB), {"of_job": instance})
        return
    connection.execute(_UPDATE_JOB, {"of_job": instance, "record": encode(state.record)})
    for rows, table in zip(_TABLES, state.tables, strict=True):
        rows.save(connection, instance, table)
    save_history(connection, state)


def save_history(connection: sa.Connection, state: JobState) -> None:
    instance = state.record.instance
    for each in state.new_history:
        keys = {"key": each.sequence, "number": each.number, "attempt": each.attempt}
        connection.execute(_ADD_HISTORY, {"job": instance, "record": encode(each), **keys})


def read_state(database: Database, name: str, instance: str) -> JobState:
    with database.reading() as connection:
        state = load_state(connection, instance)
    if state is None:
        raise JobNotFound(f"job {name!r} was deleted")
    return state
