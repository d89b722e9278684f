"""Transactions, and the format version."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.store.schema import FORMAT_VERSION

T = TypeVar("T")


def encode(record: object) -> str:
    return msgspec.json.encode(record).decode()


def decode(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise CorruptData(f"a stored {kind.__name__} cannot be read: {error}") from None


class Database:
    """`write_lock` is held around each writing transaction."""

    def __init__(self, engine: sa.Engine, write_lock: AbstractContextManager[Any]) -> None:
        self.engine = engine
        self._write_lock = write_lock

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with _as_storage_error("read"), self.engine.begin() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A clean exit means that the transaction is on disk."""
        with _as_storage_error("write to"), self._write_lock, self.engine.begin() as connection:
            yield connection

    def format_version(self) -> int:
        """0 for an empty database. A version newer than this code is refused."""
        with self.reading() as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return 0
            revision = str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))
        if not revision.isdecimal():
            raise StorageError("the database is another program's; give fedscaffold an empty one")
        if int(revision) > FORMAT_VERSION:
            raise StorageError(
                f"the store has format version {revision}, and this fedscaffold reads up to "
                f"{FORMAT_VERSION}; upgrade fedscaffold"
            )
        return int(revision)

    def migrate(self) -> None:
        """Brings the store to the latest format, in one transaction."""
        if self.format_version() == FORMAT_VERSION:
            return
        from alembic import command, config  # slow to import, and seldom needed

        settings = config.Config()
        settings.set_main_option("script_location", "fedscaffold_service.store:migrations")
        with _alembic_lock, self.writing() as connection:
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")

    def close(self) -> None:
        self.engine.dispose()


# Alembic keeps the running migration in module globals.
_alembic_lock = threading.Lock()


def open_sqlite(path: Path) -> Database:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": 30},
        max_overflow=-1,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    # Left to itself, the driver would run reads and DDL outside any transaction.
    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    # SQLite has one writer at a time, and would make the others sleep and poll.
    return Database(engine, threading.Lock())


@contextmanager
def _as_storage_error(verb: str) -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise StorageError(f"the service cannot {verb} its database: {error.orig}") from error
