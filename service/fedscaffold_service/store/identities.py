"""The sites' identities, which belong to the service and to no one job."""

import uuid
from collections.abc import Callable, Iterable

import sqlalchemy as sa
from msgspec.structs import replace

from fedscaffold._contract.checks import quoted
from fedscaffold.errors import MemberNotFound
from fedscaffold_service.rules.records import Identity
from fedscaffold_service.store.database import Database, decode, encode
from fedscaffold_service.store.schema import identities

_ALL = sa.select(identities.c.record)
_NAMED = _ALL.where(identities.c.name == sa.bindparam("name"))


class Identities:
    """The table of identities. `lock` keeps other writers out until its transaction ends."""

    def __init__(self, database: Database, lock: Callable[[sa.Connection], None]) -> None:
        self._database, self._lock = database, lock

    def all(self) -> dict[str, Identity]:
        """Every identity, in the order of their names."""
        with self._database.reading() as connection:
            found = [decode(text, Identity) for text in connection.scalars(_ALL)]
        return {each.name: each for each in sorted(found, key=lambda each: each.name)}

    def find(self, name: str) -> Identity | None:
        with self._database.reading() as connection:
            return _find(connection, name)

    def named(self, name: str) -> Identity:
        if (identity := self.find(name)) is None:
            raise _unknown(name)
        return identity

    def issue(self, name: str, token_hash: str, now: float) -> Identity:
        with self._database.writing() as connection:
            self._lock(connection)
            before = _find(connection, name) or Identity(name, uuid.uuid4().hex, now, None)
            return _replace_token(connection, replace(before, issued_at=now), token_hash)

    def revoke(self, name: str) -> Identity:
        with self._database.writing() as connection:
            self._lock(connection)
            if (before := _find(connection, name)) is None:
                raise _unknown(name)
            return _replace_token(connection, before, None)

    def add_missing(self, connection: sa.Connection, saved: Iterable[Identity]) -> None:
        """Adds a backup's identities. One that is here stands, so that no revocation is undone."""
        self._lock(connection)
        for each in saved:
            if _find(connection, each.name) is None:
                _insert(connection, each)


def _find(connection: sa.Connection, name: str) -> Identity | None:
    text = connection.scalar(_NAMED, {"name": name})
    return None if text is None else decode(text, Identity)


def _replace_token(connection: sa.Connection, before: Identity, token_hash: str | None) -> Identity:
    after = replace(
        before, token_hash=token_hash, ended_hash=before.token_hash or before.ended_hash
    )
    connection.execute(identities.delete().where(identities.c.name == after.name))
    _insert(connection, after)
    return after


def _insert(connection: sa.Connection, identity: Identity) -> None:
    connection.execute(identities.insert(), {"name": identity.name, "record": encode(identity)})


def _unknown(name: str) -> MemberNotFound:
    return MemberNotFound(
        f"no site named {quoted(name)} has an identity; `fedscaffold site invite` or "
        "Coordinator.issue_token gives it one"
    )
