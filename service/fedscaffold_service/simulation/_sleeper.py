"""Wakes a thread on the core of the thread that wakes it.

Linux would choose an idle core, which must first wake up and then fill its caches. When threads
only take turns, that gains nothing, and costs a small round about a sixth of its time.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress

if sys.platform == "linux":
    _libc = ctypes.PyDLL(None)  # whose calls keep the GIL


class Sleeper:
    """Each `wake` ends one `sleep`, also if it comes first. One thread alone may sleep."""

    def __init__(self) -> None:
        self._woken = threading.Lock()
        self._woken.acquire()
        self._thread: int | None = None
        self._own_cores: set[int] | None = None

    def sleep(self) -> None:
        self._thread = threading.get_native_id()
        self._woken.acquire()
        # At once, since the threads that it starts to train with would inherit the one core.
        if sys.platform == "linux" and (cores := self._own_cores):
            self._own_cores = None
            with suppress(OSError):  # the container has lost them meanwhile
                os.sched_setaffinity(0, cores)

    def wake(self) -> None:
        if sys.platform == "linux" and (thread := self._thread) is not None:
            # A sandbox may forbid these calls, and sched_getcpu then gives -1.
            with suppress(OSError, ValueError):
                cores = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, [_libc.sched_getcpu()])
                self._own_cores = cores
        self._woken.release()
