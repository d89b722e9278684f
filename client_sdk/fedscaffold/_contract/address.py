"""A service's address, HOST:PORT, as users type it."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedscaffold.errors import InvalidRequest

DEFAULT_ADDRESS = "127.0.0.1:50051"
_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, listening: bool = False) -> "Address":
        """Reads HOST:PORT. Port 0, for the system to choose, is valid only for `listening`."""
        match = _HOST_AND_PORT.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            hint = "; leave out the scheme" if "://" in str(text) else ""
            raise InvalidRequest(
                f"the address {text!r} is not HOST:PORT, such as {DEFAULT_ADDRESS} "
                f"or [::1]:50051{hint}"
            )
        port = int(match[3])
        if not (0 if listening else 1) <= port <= 65535:
            raise InvalidRequest(f"the port in {text!r} is not between 1 and 65535")
        return cls((match[1] or match[2]).lower(), port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_replicas(addresses: str | Sequence[str]) -> list[Address]:
    """Reads one address, or several as a list or separated by commas."""
    if isinstance(addresses, str):
        addresses = [part for part in addresses.split(",") if part.strip()] or [addresses]
    elif not isinstance(addresses, list | tuple) or not addresses:
        raise InvalidRequest(f"the address must be HOST:PORT or a list of them, not {addresses!r}")
    return list(dict.fromkeys(map(Address.parse, addresses)))
