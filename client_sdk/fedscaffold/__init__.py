"""The SDK of fedscaffold: `Client` for sites, and `Coordinator` for whoever runs the job."""

from fedscaffold._client import Client
from fedscaffold._coordinator import Coordinator
from fedscaffold._job import Job
from fedscaffold._options import JobOptions
from fedscaffold._records import (
    Evaluation,
    JobStatus,
    MemberStatus,
    ModelEvaluation,
    Participant,
    PrivacySpent,
    Receipt,
    RoundSummary,
)
from fedscaffold._round import Round
from fedscaffold._tls import TLS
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
    MemberEvicted,
    MemberNotFound,
    MissingExtra,
    ModelNotFound,
    PermissionDenied,
    ServiceUnavailable,
    StorageError,
    TLSError,
    Unauthenticated,
    WrongState,
)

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
    "MemberEvicted",
    "MemberNotFound",
    "MemberStatus",
    "MissingExtra",
    "ModelEvaluation",
    "ModelNotFound",
    "Participant",
    "PermissionDenied",
    "PrivacySpent",
    "Receipt",
    "Round",
    "RoundSummary",
    "ServiceUnavailable",
    "StorageError",
    "TLSError",
    "Unauthenticated",
    "WrongState",
    "__version__",
]
