"""Who joined, left, changed a credential or downloaded a model: one JSON object a line."""

import asyncio
import json
import logging
import os
import stat
from collections.abc import Awaitable
from concurrent.futures import Executor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from fedscaffold._contract.files import sync_directory, sync_file
from fedscaffold.errors import StorageError
from fedscaffold_service.jobs.tasks import uncancellable

T = TypeVar("T")

_FORMAT_VERSION = 1

_log = logging.getLogger("fedscaffold.service")
_audit_log = logging.getLogger("fedscaffold.audit")


class AuditTrail:
    """The audit trail. It opens its file for each write, so that renaming the file rotates it.

    Without a file, the entries go to the log, whatever its level.
    """

    def __init__(self, path: Path | None, threads: Executor | None = None) -> None:
        self._threads = threads
        self._path = path and path.expanduser().absolute()
        self._unwritten: list[str] = []
        self._writing = asyncio.Lock()
        self._next_write: asyncio.Task[None] | None = None
        if self._path is None:
            _audit_log.setLevel(logging.INFO)
            return
        try:
            _append(self._path, [])
        except OSError as error:
            raise StorageError(
                f"cannot write the audit log {str(self._path)!r}: {error.strerror}"
            ) from None

    async def after(self, change: Awaitable[T], event: str, **details: Any) -> T:
        """Makes the change and records it. Both happen even if the caller hangs up."""

        async def both() -> T:
            result = await change
            await self.record(event, **details)
            return result

        return await uncancellable(asyncio.create_task(both()))

    async def record(self, event: str, **details: Any) -> None:
        """Writes an entry to disk. Entries that arrive during a sync share the next one."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"version": _FORMAT_VERSION, "time": time, "event": event, **details}
        line = json.dumps(entry)
        if self._path is None:
            _audit_log.info("audit %s", line, extra={"event": "audit", "audit": entry})
            return
        self._unwritten.append(line)
        self._next_write = self._next_write or asyncio.create_task(self._write(self._path))
        await uncancellable(self._next_write)

    async def _write(self, path: Path) -> None:
        async with self._writing:
            lines, self._unwritten, self._next_write = self._unwritten, [], None
            try:
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._threads, _append, path, lines)
            except OSError as error:
                # A change has been made, so failing the call would only hide it from the caller.
                for line in lines:
                    _log.error(
                        "cannot write the audit log (%s), which lacks: %s", error.strerror, line
                    )


def _append(path: Path, lines: list[str]) -> None:
    data = "".join(f"{line}\n" for line in lines).encode()
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):  # a pipe cannot be synced
            file.write(data)
            return
        if not found.st_size:
            sync_directory(path.resolve().parent)
        if data:
            file.write(b"\n" + data if _ends_mid_line(path, found.st_size) else data)
            file.flush()
            sync_file(file.fileno())


def _ends_mid_line(path: Path, size: int) -> bool:
    """Whether a crash or a full disk cut the last line, which the next must not be joined to."""
    with suppress(OSError), path.open("rb") as file:  # it may be write-only, or just renamed
        file.seek(max(size - 1, 0))
        return file.read(1) not in (b"\n", b"")
    return False
