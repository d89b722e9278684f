"""What the machine gives this process: cores, memory and its allocator, open files and threads."""

import ctypes
import math
import os
import platform
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedscaffold.errors import FedScaffoldError, ServiceUnavailable

_ROOT = Path("/")
_MOST_OPEN_FILES = 1 << 20
_KEPT_BYTES = 8 << 20
_M_ARENA_MAX, _ARENAS = -8, 2


def require_unix() -> None:
    """The store needs to sync directories, and to read files that have been deleted."""
    try:
        import resource  # noqa: F401
    except ImportError:
        raise FedScaffoldError(
            "the service and its store need Linux or macOS; on Windows, run them in Docker or WSL"
        ) from None


def usable_cores(root: Path = _ROOT) -> int:
    """A container sees all of its host's cores, but may be held to a few, or to a share of time."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = [len(allowed) if allowed else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        words = _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            cores.append(math.ceil(int(words[0]) / int(words[1])))
    return min(cores)


def memory_limit(root: Path = _ROOT) -> float:
    """The bytes past which Linux kills this process's container, or its systemd unit."""
    groups = _control_groups(root, "memory")
    limits = (word for g in groups for word in _words(g, "memory.max", "memory.limit_in_bytes"))
    return min((int(word) for word in limits if word.isdigit()), default=math.inf)


def memory_in_use() -> int:
    """This process's resident bytes, without pages of files, which Linux can take back."""
    _, resident, of_files, *_ = _words(_ROOT, "proc/self/statm") or ["0"] * 3
    return (int(resident) - int(of_files)) * os.sysconf("SC_PAGE_SIZE")


def raise_open_files_limit() -> int:
    """Raises the limit on open files as far as an ordinary user may, and returns it."""
    import resource  # not on Windows

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    while wanted > soft >= 0:
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        wanted //= 2
    return soft if soft >= 0 else wanted


def open_sockets() -> int:
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # it has been closed since
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def started_threads(count: int, name: str) -> ThreadPoolExecutor:
    """A pool whose threads all start now. One that later got none would raise, yet do the work."""
    pool, all_started = ThreadPoolExecutor(count, name), threading.Event()
    try:
        for _ in range(count):
            pool.submit(all_started.wait)
    except RuntimeError as error:
        raise ServiceUnavailable(
            f"the service cannot start its threads ({error}); raise the limit on processes, "
            "which is `ulimit -u`, Docker's pids_limit or systemd's TasksMax"
        ) from None
    finally:
        all_started.set()
    return pool


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups and those above, whose limits all hold. Version 2 names none."""
    for line in _words(root, "proc/self/cgroup", separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _words(directory: Path, *names: str, separator: str | None = None) -> list[str]:
    words: list[str] = []
    for name in names:
        with suppress(OSError):
            words += os.fsdecode((directory / name).read_bytes()).strip().split(separator)
    return [word for word in words if word]


def keep_freed_blocks() -> None:
    """Has glibc keep the memory of freed blocks for the next ones.

    glibc keeps twice as much freed memory as the largest allocation that it has seen freed.

    With blocks of 1 MiB that is less than one block's arithmetic needs, and faulting the pages in
    again takes longer than the arithmetic. See M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(_KEPT_BYTES, np.uint8)


def share_arenas() -> None:
    """Has threads share glibc's arenas, since each arena keeps freed blocks that no other can use.

    It is for a process that is the service's alone, before its threads start.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)
