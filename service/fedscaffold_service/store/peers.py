"""What a service needs when other processes serve the same store."""

from collections.abc import Callable
from typing import Protocol


class Peers(Protocol):
    def now(self) -> float:
        """The time that all replicas go by."""

    def is_reachable(self) -> bool:
        """Whether the database answered when it was last asked."""

    def follow(self, on_change: Callable[[str], None]) -> None:
        """Starts to serve. From a thread, it names each job that another process has changed."""

    def claim_close(self, instance: str) -> bool:
        """False while another replica is computing that job's close."""

    def release_close(self, instance: str) -> None:
        """It never raises, and may follow a claim that failed."""
