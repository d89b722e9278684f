"""Fits the C allocator to blocks that many threads make and free."""

import ctypes
import platform

import numpy as np

_KEPT_BYTES = 8 << 20
_M_ARENA_MAX, _ARENAS = -8, 2


def keep_freed_blocks() -> None:
    """glibc keeps twice as much freed memory as the largest allocation that it has seen freed.

    With blocks of 1 MiB that is less than one block's arithmetic needs, and faulting the pages in
    again takes longer than the arithmetic. See M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(_KEPT_BYTES, np.uint8)


def share_arenas() -> None:
    """glibc would give each thread an arena, which keeps freed blocks that no other can use.

    It is for a process that is the service's alone, before its threads start.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)
