"""How one service process is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from fedscaffold._contract.address import Address
from fedscaffold._contract.credentials import Token
from fedscaffold_service.jobs.capacity import Capacity
from fedscaffold_service.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Protection:
    """What guards one service. Without an admin token, a caller needs no credentials."""

    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    admin_token: Token | None = field(default=None, repr=False)
    viewer_token: Token | None = field(default=None, repr=False)
    viewer_is_optional: bool = False
    """A credentials directory need not hold a viewer token."""

    def __str__(self) -> str:
        tls = "mutual TLS" if self.client_ca else "TLS" if self.certificate else "no TLS"
        return f"{tls} and {'no tokens' if self.admin_token is None else 'tokens'}"

    def exposure_at(self, listen: Address) -> str | None:
        """Which of TLS and credentials it lacks, if other machines can reach `listen`."""
        needs = {"TLS": self.certificate, "credentials": self.admin_token}
        lacking = [name for name, given in needs.items() if given is None]
        return None if listen.is_loopback or not lacking else " and ".join(lacking)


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
