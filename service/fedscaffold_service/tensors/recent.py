"""Keeps the blocks that every site of a round needs, so that they are worked out once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from fedscaffold._contract.manifest import Array

# Sites that transfer a larger model at the same time still share its blocks.
_MOST_BYTES = 16 << 20
_LEAST_SLOT_BYTES = 16 << 10  # bounds the number of slots too


@dataclass
class _Slot:
    nbytes: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    values: Array | None = None


class RecentBlocks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable, nbytes: int, make: Callable[[], Array]) -> Array:
        """A thread that asks while another is making the block waits for it."""
        slot = self._slot(key, max(nbytes, _LEAST_SLOT_BYTES))
        with slot.lock:
            if slot.values is None:
                slot.values = make()
                slot.values.flags.writeable = False
            return slot.values

    def _slot(self, key: Hashable, nbytes: int) -> _Slot:
        with self._lock:
            if (slot := self._slots.get(key)) is not None:
                self._slots.move_to_end(key)
                return slot
            slot = self._slots[key] = _Slot(nbytes)
            self._nbytes += nbytes
            while self._nbytes > _MOST_BYTES:
                self._nbytes -= self._slots.popitem(last=False)[1].nbytes
            return slot

    def __reduce__(self) -> tuple[type["RecentBlocks"], tuple[()]]:
        """A worker starts with none."""
        return RecentBlocks, ()
