"""The aggregation service. `LocalService` is its one public name; `fedscaffold serve` runs it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedscaffold_service.local import LocalService

__all__ = ["LocalService"]


def __getattr__(name: str) -> Any:
    """Imports the service on first use, so that the other commands start quickly."""
    if name != "LocalService":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedscaffold_service.local import LocalService

    return LocalService
