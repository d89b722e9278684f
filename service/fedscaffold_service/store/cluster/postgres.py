"""Connections to PostgreSQL, and transactions that mean there what they mean in SQLite."""

import hashlib
import os
import re
import socket
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

from fedscaffold.errors import InvalidRequest, StorageError
from fedscaffold_service.store.database import Database

Connection = psycopg.Connection[tuple[Any, ...]]

_OLDEST_SERVER = 14
# Either end gives up on a silent peer within half a minute. The URL may override this end's.
_CLIENT_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "target_session_attrs": "read-write",
}
_SESSION_SETTINGS = """
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000; SET lock_timeout = '30s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""

required_replicas: ContextVar[Set[str]] = ContextVar("required_replicas", default=frozenset())
"""The `replicas` rows under which the blobs that this thread is committing were written."""


def lock_key(*names: str) -> int:
    """The key of an advisory lock."""
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:8], signed=True)


@contextmanager
def database_errors(verb: str = "use") -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = " ".join(str(getattr(error, "orig", error)).split())
        raise StorageError(f"the service cannot {verb} its database: {cause}") from error


class PostgresDatabase(Database):
    def __init__(self, url: str) -> None:
        self.application = f"fedscaffold {uuid.uuid4().hex}"
        """Names this process's connections, so that other replicas can end them."""
        fixed = {"application_name": self.application, "client_encoding": "utf8"}
        self._parameters: dict[str, Any] = _CLIENT_DEFAULTS | _parsed(url) | fixed
        self._connections: WeakSet[Connection] = WeakSet()
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: self.connect(autocommit=False),
            pool_size=8,
            max_overflow=10,
            pool_use_lifo=True,
            use_native_hstore=False,
            hide_parameters=True,
        )
        self._snapshots = self.engine.execution_options(isolation_level="REPEATABLE READ")

    def connect(self, *, autocommit: bool = True) -> Connection:
        """A connection outside the pool."""
        connection = psycopg.connect(autocommit=True, **self._parameters)
        self._connections.add(connection)
        try:
            _check_server(connection)
            connection.execute(_SESSION_SETTINGS)
            connection.autocommit = autocommit
        except BaseException:
            connection.close()
            raise
        return connection

    def hang_up(self) -> None:
        """Fails every query under way. libpq would wait for ever for a server that is frozen."""
        for connection in list(self._connections):
            with (
                suppress(psycopg.Error, OSError),
                socket.socket(fileno=os.dup(connection.fileno())) as link,
            ):
                link.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with database_errors("read"), self._snapshots.begin() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with database_errors("write to"), self.engine.begin() as connection:
            yield connection
            self.fence(connection)

    def faults(self) -> list[str]:
        return []  # PostgreSQL has tools of its own

    def fence(self, connection: sa.Connection) -> None:
        """Refuses to name blobs that a sweep may have taken. No sweep passes until the commit."""
        if required := required_replicas.get():
            query = "SELECT id FROM replicas WHERE id = ANY(%s) FOR KEY SHARE"
            if len(connection.exec_driver_sql(query, ([*required],)).all()) < len(required):
                raise StorageError(
                    "this replica was out of touch with its database for so long that the others "
                    "gave up on its uploads"
                )


def _parsed(url: str) -> dict[str, Any]:
    """The URL's parameters. No message quotes the URL, as libpq's own would."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower().partition("+")[0] not in ("postgresql", "postgres"):  # SQLAlchemy's +driver
        raise InvalidRequest("--database must be a URL such as postgresql://USER@HOST:5432/NAME")
    advice = "percent-encode any @, /, ?, % or space in it (@ is %40), or use PGPASSWORD"
    # libpq would take part of such a password for the host or the name, and quote that.
    if rest.count("@") > 1 or ("@" in rest and {"/", "?"} & set(rest.partition("@")[0])):
        raise InvalidRequest(f"--database does not show where its password ends: {advice}")
    try:
        parameters = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        raise InvalidRequest(
            f"--database is malformed, or has an unknown parameter. If it has a password, {advice}"
        ) from None
    if not re.fullmatch("[0-9,]*", str(parameters.get("port", ""))):
        raise InvalidRequest("--database has a port that is not a number, or lacks its @HOST")
    return parameters


def _check_server(connection: Connection) -> None:
    if (version := connection.info.server_version // 10_000) < _OLDEST_SERVER:
        raise StorageError(f"replicas need PostgreSQL {_OLDEST_SERVER} or later, not {version}")
    if (encoding := connection.info.parameter_status("server_encoding")) not in (
        "UTF8",
        "SQL_ASCII",
    ):
        raise StorageError(f"the database's encoding is {encoding}; create it with ENCODING 'UTF8'")
