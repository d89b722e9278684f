"""Writes down the defaults that each job was created with, and counts its rounds.

It also stores each participant, of the history and of an open round, as the SDK shows it.
"""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op

from fedscaffold.errors import CorruptData
from fedscaffold_service.store.database import decode, encode

revision = "3"
down_revision = "2"

Json = dict[str, Any]

_OLD_DEFAULTS = {"weighting": "uniform", "min_clients": 2, "secure_aggregation": False}
_TABLES = ("members", "invitations")
_HISTORY = sa.text("SELECT record FROM history WHERE job = :job").execution_options(yield_per=16)
_PAGE = sa.text(
    "SELECT key, record FROM history WHERE job = :job AND key > :key ORDER BY key LIMIT 16"
)


class _Participant(msgspec.Struct):
    name: str
    outcome: str


class _Attempt(msgspec.Struct):
    number: int
    discarded: str | None
    participants: list[_Participant]
    rolled_back_to: int | None = None


def upgrade() -> None:
    connection = op.get_bind()
    for job, name, text in connection.execute(
        sa.text("SELECT instance, name, record FROM jobs")
    ).all():
        of_job: Json = {"job": job}
        try:
            record = decode(text, Json)
            members, seats = (_records(connection, table, job) for table in _TABLES)
            history = connection.scalars(_HISTORY, of_job)
            upgrade_job(record, [*members.values()], [*seats.values()], history)
        except (CorruptData, LookupError, TypeError, ValueError) as error:
            raise CorruptData(
                f"the store was not upgraded, since job {name!r} is damaged: {error}"
            ) from None
        update = sa.text("UPDATE jobs SET record = :record WHERE instance = :job")
        connection.execute(update, of_job | {"record": encode(record)})
        for table, records in zip(_TABLES, (members, seats), strict=True):
            _update(connection, table, job, {key: encode(each) for key, each in records.items()})
        last = 0
        while page := connection.execute(_PAGE, of_job | {"key": last}).all():
            _update(connection, "history", job, {key: upgraded_attempt(each) for key, each in page})
            last = page[-1].key


def _records(connection: sa.Connection, table: str, job: str) -> dict[str, Json]:
    query = sa.text(f"SELECT key, record FROM {table} WHERE job = :job")
    return {key: decode(text, Json) for key, text in connection.execute(query, {"job": job})}


def _update(connection: sa.Connection, table: str, job: str, texts: dict[Any, str]) -> None:
    update = sa.text(f"UPDATE {table} SET record = :record WHERE job = :job AND key = :key")
    if rows := [{"job": job, "key": key, "record": text} for key, text in texts.items()]:
        connection.execute(update, rows)


def upgraded_attempt(text: str) -> str:
    """An entry of the history. A damaged one stays as it is, for `check` to report."""
    with suppress(CorruptData, LookupError, TypeError, AttributeError):
        attempt = decode(text, Json)
        attempt["enrollments"] = {}
        for each in attempt["participants"]:
            if (enrollment := each.pop("enrolment", 1)) > 1:
                attempt["enrollments"][each["name"]] = enrollment
            each |= each.pop("report", {})
        text = encode(attempt)
    return text


def upgrade_job(
    record: Json, members: list[Json], seats: list[Json], history: Iterable[str]
) -> None:
    """Changes the records of one job in place, be they from a store or from a backup."""
    options = record["options"] = _OLD_DEFAULTS | record["options"]
    if options.get("quorum") is None:
        asked = math.floor(Fraction(repr(options.get("fraction", 1))) * options["min_clients"])
        options["quorum"] = asked // 2 + 1

    record["answered"] = {}
    if (rollback := record.pop("last_rollback", None)) and rollback["request_id"]:
        record["answered"][rollback["request_id"]] = [rollback["copy"]]
    if (opened := record.get("round")) and (request_id := opened.pop("request_id", "")):
        record["answered"][request_id] = [opened["number"], opened["attempt"]]

    record["closed_rounds"], counted = 0, Counter[str]()
    for text in history:
        with suppress(CorruptData):  # `check` reports it, and the job has never needed it
            each = decode(text, _Attempt)
            if each.number > 0 and each.discarded is None and each.rolled_back_to is None:
                record["closed_rounds"] += 1
                counted.update(one.name for one in each.participants if one.outcome == "counted")
    for member in members:
        member["counted_rounds"] = counted[member["name"]]
    for seat in seats:
        shown: Json = {key: seat.pop(key) for key in ("reason", "bytes_down") if key in seat}
        if update := seat.get("update"):
            shown |= {"update_norm": update["norm"], "bytes_up": update["bytes_up"]}
        seat["participant"] = {"name": seat.pop("member"), **seat.pop("report", {}), **shown}
