"""Turns newcomers away before the process runs out, so that jobs and the operator carry on."""

import logging
import math
import time
from dataclasses import dataclass, field

from fedscaffold.errors import LimitExceeded
from fedscaffold_service import machine

_FILES_PER_UPLOAD = 2
_MEMORY_SHARE = 0.9
_WARNING_PAUSE = 60.0

_log = logging.getLogger("fedscaffold.service")


@dataclass
class Capacity:
    """What the process may use. The defaults admit all, since a `LocalService` shares its own."""

    open_files: int | None = None
    memory: float = math.inf
    _uncounted: int = field(default=0, init=False)
    _warned_at: float = field(default=-math.inf, init=False)

    @property
    def uploads(self) -> int | None:
        """How many may have their blobs open at once."""
        return self.open_files and max(self.open_files // 8 // _FILES_PER_UPLOAD, 1)

    @property
    def connections(self) -> int | None:
        """What is left by the uploads, and by the store's own files and connections."""
        if (limit := self.open_files) is None:
            return None
        return limit - limit // 8 - min(limit // 6, 512)

    def check_room_for_site(self, *, is_member: bool = False) -> None:
        """Refuses a site, to keep the last connections for returning members and operators."""
        if not is_member:
            self.check_memory("site")
        if (connections := self.connections) is None:
            return
        if self._uncounted > 0:
            self._uncounted -= 1
            return
        spare = spare_connections(connections) * (1 if is_member else 2)
        room = connections - spare - machine.open_sockets()
        self._uncounted = (room - spare) // 4  # counting takes long where there are many
        if room < 0:
            self._refuse(
                f"the service has no room for another site within its limit of {self.open_files} "
                "open files; its operator can raise the hard limit (`ulimit -Hn`), or add a replica"
            )

    def check_memory(self, newcomer: str) -> None:
        if self.memory < math.inf and machine.memory_in_use() > _MEMORY_SHARE * self.memory:
            self._refuse(
                f"the service has no room for another {newcomer} within its limit of "
                f"{self.memory / 2**20:.0f} MiB of memory; its operator can raise the limit"
            )

    def _refuse(self, why: str) -> None:
        # Not as an outage, which a site would sit out while it holds its connection.
        if (now := time.monotonic()) - self._warned_at >= _WARNING_PAUSE:
            self._warned_at = now
            _log.warning("%s", why, extra={"event": "full"})
        raise LimitExceeded(why)


def spare_connections(connections: int) -> int:
    """How many connections are kept for returning members, and as many again for operators."""
    return min(connections // 16, 128)
