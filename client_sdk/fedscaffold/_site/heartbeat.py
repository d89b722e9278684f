"""Keeps a member present while its site trains."""

import logging
import threading
from collections.abc import Callable

from fedscaffold.errors import FedScaffoldError, ServiceUnavailable

_log = logging.getLogger("fedscaffold")


class Heartbeat:
    """A thread that calls `beat`, after each pause that `beat` last returned."""

    def __init__(self, beat: Callable[[], float], seconds: float) -> None:
        self._beat = beat
        self._seconds = seconds
        self.is_paused = False
        self._stopped = False
        self._woken = threading.Event()
        threading.Thread(target=self._run, name="fedscaffold-heartbeat", daemon=True).start()

    def shorten_pause(self, seconds: float) -> None:
        """Follows a `presence_timeout` that was shortened during a long pause."""
        if seconds < self._seconds:
            self._seconds = seconds
            self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def _run(self) -> None:
        while True:
            self._woken.wait(self._seconds)
            self._woken.clear()
            if self._stopped:
                return
            if self.is_paused:
                continue
            try:
                self._seconds = self._beat()
            except FedScaffoldError as error:
                # The site's next call meets the same error, where the user can handle it.
                _log.debug("heartbeat failed: %s", error)
                if not isinstance(error, ServiceUnavailable):
                    self._seconds = max(self._seconds, 1.0)
