"""What the service accepts. Each limit is checked before memory or disk is spent on the request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from fedscaffold._contract.checks import MAX_NAME_LENGTH, checked_name, quoted
from fedscaffold.errors import LimitExceeded
from fedscaffold_service.machine import usable_cores

CORES = min(usable_cores(), 16)


@dataclass(frozen=True)
class Limit:
    """How `serve` offers a limit as a flag. `least` and `most` bound a count."""

    unit: Literal["N", "SIZE", "SECONDS"]
    help: str
    least: int = 1
    most: int | None = None


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_model_bytes: Annotated[int, Limit("SIZE", "The size of a job's tensors.")] = 64 << 30
    max_tensors: Annotated[int, Limit("N", "Tensors in a job.")] = 50_000
    max_name_length: Annotated[int, Limit("N", "Characters in any name.", most=MAX_NAME_LENGTH)] = (
        256
    )
    max_metrics_bytes: Annotated[int, Limit("SIZE", "The size of one set of metrics.")] = 8192
    max_members: Annotated[int, Limit("N", "Members in a job.")] = 100_000
    max_jobs: Annotated[int, Limit("N", "Jobs, including finished ones.")] = 1000
    max_streams: Annotated[int, Limit("N", "Calls open at once.")] = 10_000
    max_site_streams: Annotated[int, Limit("N", "Calls that one site has open.", least=2)] = 16
    max_lanes: Annotated[int, Limit("N", "Extra connections for far sites' uploads.", least=0)] = 32
    stall_timeout: Annotated[float, Limit("SECONDS", "The wait for one message of a transfer.")] = (
        120.0
    )

    def check(self, limit: str, amount: int, what: str) -> None:
        if amount > (most := getattr(self, limit)):
            flag = limit.replace("_", "-")
            raise LimitExceeded(f"{what} would be {amount}; the service's --{flag} is {most}")

    def name(self, name: str, what: str) -> str:
        if (length := len(name)) > self.max_name_length:  # the message takes longer than the check
            self.check("max_name_length", length, f"the length of the {what} name {quoted(name)}")
        return checked_name(name, what)

    def check_metrics(self, metrics: Mapping[str, float]) -> None:
        size = sum(len(name.encode()) + 8 for name in metrics)
        self.check("max_metrics_bytes", size, "the size of the metrics")
