"""How one service process is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from fedscaffold._contract.address import Address
from fedscaffold_service.jobs.capacity import Capacity
from fedscaffold_service.limits import Limits
from fedscaffold_service.security.protection import Protection


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Address
    state_dir: Path
    database: str | None = field(default=None, repr=False)
    """With `blobs`, it takes the place of `state_dir`. It may hold a password."""
    blobs: str | None = None
    dask: str | None = None
    protection: Protection = field(default_factory=Protection)
    insecure: bool = False
    audit_log: Path | None = None
    """By default, a file in `state_dir`, or the log where there is a `database`."""
    metrics_listen: Address | None = None
    limits: Limits = field(default_factory=Limits)
    capacity: Capacity = field(default_factory=Capacity)

    @property
    def is_personal(self) -> bool:
        """Whether it answers only the user who started it."""
        return self.protection.admin_token is None and not self.insecure
