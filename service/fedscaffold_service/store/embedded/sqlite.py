"""Connections to SQLite, whose commits survive a power cut."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from fedscaffold.errors import StorageError
from fedscaffold_service.store.database import Database

_TIMEOUT_MS, _CHECKPOINT_TIMEOUT_MS = 30_000, 50


class SqliteDatabase(Database):
    def __init__(self, path: Path) -> None:
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            connect_args={"isolation_level": None, "timeout": _TIMEOUT_MS / 1000},
            max_overflow=-1,
            hide_parameters=True,  # they hold sites' results, and a traceback would log them
        )
        sa.event.listen(self.engine, "connect", _configure)
        # Left to itself, the driver would run reads and DDL outside any transaction.
        sa.event.listen(self.engine, "begin", lambda link: link.exec_driver_sql("BEGIN"))
        # SQLite has one writer at a time, and would make the others sleep and poll.
        self._write_lock = threading.Lock()
        self._must_erase = True  # a crash may have come just before that

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with _as_storage_error("read"), self.engine.begin() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with _as_storage_error("write to"), self._write_lock:
            with self.engine.begin() as connection:
                yield connection
            if self._must_erase:
                with suppress(sqlite3.Error, sa.exc.DBAPIError):  # the commit stands
                    self._must_erase = not self._truncate_log()

    def erase_deleted(self) -> None:
        self._must_erase = True

    def faults(self) -> list[str]:
        with self.reading() as connection:
            lines = connection.exec_driver_sql("PRAGMA integrity_check(10)").scalars()
            return [line for line in lines if line != "ok"]

    def _truncate_log(self) -> bool:
        """Truncates the log, which has pages as they were. False if a reader still needs it."""
        with closing(self.engine.raw_connection()) as connection:
            cursor = connection.cursor()
            cursor.execute(f"PRAGMA busy_timeout={_CHECKPOINT_TIMEOUT_MS}")
            try:
                cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                return not cursor.fetchall()[0][0]
            finally:
                cursor.execute(f"PRAGMA busy_timeout={_TIMEOUT_MS}")


def _configure(connection: Any, _: object) -> None:
    # Without fullfsync, a sync on macOS stops at the drive's cache.
    durability = ("fullfsync=ON", "journal_mode=WAL", "synchronous=FULL")
    for pragma in (*durability, "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


@contextmanager
def _as_storage_error(verb: str) -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise StorageError(f"the service cannot {verb} its database: {error.orig}") from error
