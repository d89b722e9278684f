"""How one service process is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from fedscaffold._address import Address
from fedscaffold_service.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Address
    state_dir: Path
    insecure: bool = False
    limits: Limits = field(default_factory=Limits)
