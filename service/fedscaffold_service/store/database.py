"""Transactions, and the format version."""

import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TypeVar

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


class Database(ABC):
    engine: sa.Engine

    @abstractmethod
    def reading(self) -> AbstractContextManager[sa.Connection]:
        """A transaction whose queries all see one state."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[sa.Connection]:
        """A clean exit means that the transaction is on disk."""

    @abstractmethod
    def faults(self) -> list[str]:
        """What the database's own check of its files finds."""

    def erase_deleted(self) -> None:  # noqa: B027 (only an operator can do this to PostgreSQL)
        """Within `writing`: has what it deletes taken out of the database's files too."""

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

    def check_is_current(self) -> None:
        """Refuses an older format, for a command that reads a store and so must not migrate it."""
        if (version := self.format_version()) < FORMAT_VERSION:
            raise StorageError(
                f"the store has format version {version}; use the fedscaffold that wrote it, "
                "or start this one's service to upgrade it"
                if version
                else "the store's database is empty"
            )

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
