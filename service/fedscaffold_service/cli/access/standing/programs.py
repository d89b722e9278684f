"""A site's folder, and the processes of its programs."""

import hashlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from fedscaffold._contract.files import make_directory
from fedscaffold._contract.records import JobInstance
from fedscaffold.errors import WrongState

_STOP_SECONDS = 10.0
Process = subprocess.Popen[bytes]


class SiteFolder:
    """The folder that one `site run` owns. It ends any program that a killed one left behind."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().absolute()
        make_directory(path, 0o700)
        make_directory(path / "jobs", 0o700)
        self._lock = (path / "lock").open("a")
        if not _try_lock(self._lock):
            self._lock.close()
            raise WrongState(f"another `site run` is using {path}; give each its own --state-dir")
        for file in path.glob("jobs/*/lock"):
            with file.open() as lock:
                # Only a live program holds the lock, so the number is not some other process's.
                if not _try_lock(lock) and (group := lock.read()).isdecimal():
                    _signal(int(group), signal.SIGKILL)

    def of_job(self, name: str, instance: str, member: str) -> Path:
        """A job's own folder, which a restored job keeps. The service chooses the job's name."""
        digest = hashlib.sha256(f"{JobInstance.parse(instance).original} {member}".encode())
        letters = re.sub(r"[^A-Za-z0-9-]", "_", name)[:64]
        return self.path / "jobs" / f"{letters}-{digest.hexdigest()[:12]}"

    def close(self) -> None:
        self._lock.close()


def start(command: Sequence[str], folder: Path, variables: Mapping[str, str]) -> Process:
    """Starts a program in a process group of its own, with its output in the job's log."""
    with (folder / "lock").open("a") as lock, (folder / "log").open("ab") as log:
        if not _try_lock(lock):
            raise OSError("a process of its last run is still there")
        lock.truncate(0)
        process = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        with suppress(OSError):  # on a full disk, the program must still be supervised
            os.write(lock.fileno(), str(process.pid).encode())
    return process


def stop(processes: Collection[Process]) -> None:
    """Ends these programs and all that they started, by force if they take too long."""
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        for process in processes:
            _signal(process.pid, signal.SIGTERM)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            _signal(process.pid, signal.SIGKILL)
            process.wait()


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for zombies
        os.killpg(group, number)


def _try_lock(file: IO[str]) -> bool:
    import fcntl  # not on Windows

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
