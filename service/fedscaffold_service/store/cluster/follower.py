"""Learns which jobs other processes have changed."""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import psycopg
from psycopg import sql

from fedscaffold.errors import StorageError
from fedscaffold_service.store.cluster import timing
from fedscaffold_service.store.cluster.postgres import Connection, PostgresDatabase


class Follower:
    """Reports changed jobs: by notification if a call may be waiting, and otherwise by a poll."""

    def __init__(
        self, database: PostgresDatabase, channel: str, on_change: Callable[[str], None]
    ) -> None:
        self._database, self._channel, self._on_change = database, channel, on_change
        self._revisions: dict[str, tuple[str, int] | None] = {}
        self._stop, self._stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="fedscaffold-follower", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.close()
        self._thread.join()
        self._stopped.close()

    def _run(self) -> None:
        while True:
            # The session reports the outage.
            with suppress(psycopg.Error, StorageError), closing(self._database.connect()) as link:
                link.execute(sql.SQL("LISTEN {}").format(sql.Identifier(self._channel)))
                self._revisions = dict.fromkeys(self._revisions)
                self._listen(link)
            if not self._wait(timing.BEAT):
                return

    def _listen(self, link: Connection) -> None:
        next_poll = 0.0
        while self._wait(next_poll - time.monotonic(), link):
            if time.monotonic() >= next_poll:
                self._poll(link)
                next_poll = time.monotonic() + timing.POLL
            senders_and_jobs = {each.payload for each in link.notifies(timeout=0)}
            for sender, _, job in (payload.partition(":") for payload in senders_and_jobs):
                if sender != self._database.application:
                    self._on_change(job)

    def _poll(self, link: Connection) -> None:
        rows = link.execute("SELECT name, instance, revision FROM jobs")
        before, self._revisions = self._revisions, {name: (i, r) for name, i, r in rows}
        for name in before.keys() | self._revisions.keys():
            if name not in self._revisions or before.get(name) != self._revisions[name]:
                self._on_change(name)

    def _wait(self, seconds: float, link: Connection | None = None) -> bool:
        """Waits that long, or for `link` to have news. False once the follower is closed."""
        with selectors.DefaultSelector() as selector:
            for each in (self._stopped, *([link] if link else ())):
                selector.register(each.fileno(), selectors.EVENT_READ)
            return all(key.fd != self._stopped.fileno() for key, _ in selector.select(seconds))
