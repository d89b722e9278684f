"""The SDK of fedscaffold: `Client` for sites, and `Coordinator` for whoever runs the job."""

from importlib import import_module
from typing import TYPE_CHECKING

from fedscaffold._contract.credentials import TLS
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.options import JobOptions
from fedscaffold._contract.records import (
    Evaluation,
    JobStatus,
    MemberStatus,
    ModelEvaluation,
    Participant,
    PrivacySpent,
    Receipt,
    RoundSummary,
    SiteIdentity,
    Totals,
)
from fedscaffold._site.policy import Policy
from fedscaffold.errors import (
    CorruptData,
    FedScaffoldError,
    InvalidOption,
    InvalidRequest,
    InvalidUpdate,
    JobExists,
    JobFailed,
    JobNotFound,
    LimitExceeded,
    MemberDisplaced,
    MemberEvicted,
    MemberNotFound,
    MissingExtra,
    ModelNotFound,
    PermissionDenied,
    PolicyRefusal,
    ServiceUnavailable,
    StorageError,
    TLSError,
    Unauthenticated,
    WrongState,
)

if TYPE_CHECKING:
    from fedscaffold._coordinator.coordinator import Coordinator
    from fedscaffold._coordinator.job import Job
    from fedscaffold._site.client import Client
    from fedscaffold._site.round import Round

__version__ = "0.1.0"

__all__ = [
    "TLS",
    "Client",
    "Coordinator",
    "CorruptData",
    "Evaluation",
    "FedScaffoldError",
    "InvalidOption",
    "InvalidRequest",
    "InvalidUpdate",
    "Job",
    "JobExists",
    "JobFailed",
    "JobNotFound",
    "JobOptions",
    "JobStatus",
    "LimitExceeded",
    "MemberDisplaced",
    "MemberEvicted",
    "MemberNotFound",
    "MemberStatus",
    "MissingExtra",
    "ModelEvaluation",
    "ModelNotFound",
    "Moments",
    "Participant",
    "PermissionDenied",
    "Policy",
    "PolicyRefusal",
    "PrivacySpent",
    "Receipt",
    "Round",
    "RoundSummary",
    "ServiceUnavailable",
    "SiteIdentity",
    "StorageError",
    "TLSError",
    "Totals",
    "Unauthenticated",
    "WrongState",
    "__version__",
]

_NEED_GRPC = {
    "Client": "_site.client",
    "Round": "_site.round",
    "Coordinator": "_coordinator.coordinator",
    "Job": "_coordinator.job",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        """Imports gRPC on first use, so that `_contract` and the service's rules load without."""
        if name not in _NEED_GRPC:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_NEED_GRPC[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
