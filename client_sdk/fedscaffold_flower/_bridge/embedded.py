"""The service that runs inside the Flower server when a strategy has no address."""

import os
import threading
import weakref
from collections import Counter
from pathlib import Path

import fedscaffold_service
from fedscaffold import Coordinator

StateDir = str | os.PathLike[str]

# A state directory admits one service, so the strategies of a process share it.
_services: dict[object, "fedscaffold_service.LocalService"] = {}
_users: Counter[object] = Counter()
_lock = threading.Lock()


class EmbeddedCoordinator(Coordinator):
    """A coordinator whose own service runs until it is closed or collected.

    Flower makes no call at the end of a run.
    """

    def __init__(self, state_dir: StateDir | None) -> None:
        path = None if state_dir is None else Path(state_dir).expanduser().resolve()
        self._key = path or object()
        with _lock:
            if self._key not in _services:
                _services[self._key] = fedscaffold_service.LocalService(state_dir=path)
            _users[self._key] += 1
            address = _services[self._key].address
        super().__init__(address)
        # The connection is the owner, since a `Job` on it may outlive its strategy.
        self._when_collected = weakref.finalize(self._connection, _release_soon, self._key)
        self._when_collected.atexit = False  # all that was acknowledged is on disk already

    def close(self) -> None:
        super().close()
        if self._when_collected.detach():
            _release(self._key)


def _release(key: object) -> None:
    with _lock:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            _services.pop(key).close()


def _release_soon(key: object) -> None:
    """Releases on a new thread: the collector may run on one of the service's own."""
    threading.Thread(target=_release, args=[key], name="fedscaffold-close", daemon=True).start()
