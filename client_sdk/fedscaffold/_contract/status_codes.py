"""The one mapping between our errors and gRPC statuses, used by both ends."""

from fedscaffold import errors

ERROR_TRAILER = "fedscaffold-error"

CODES: dict[type[errors.FedScaffoldError], str] = {
    errors.InvalidRequest: "INVALID_ARGUMENT",
    errors.InvalidOption: "INVALID_ARGUMENT",
    errors.InvalidUpdate: "INVALID_ARGUMENT",
    errors.LimitExceeded: "RESOURCE_EXHAUSTED",
    errors.JobNotFound: "NOT_FOUND",
    errors.MemberNotFound: "NOT_FOUND",
    errors.ModelNotFound: "NOT_FOUND",
    errors.JobExists: "ALREADY_EXISTS",
    errors.JobFailed: "FAILED_PRECONDITION",
    errors.WrongState: "FAILED_PRECONDITION",
    errors.MemberDisplaced: "FAILED_PRECONDITION",
    errors.Unauthenticated: "UNAUTHENTICATED",
    errors.PermissionDenied: "PERMISSION_DENIED",
    errors.MemberEvicted: "PERMISSION_DENIED",
    errors.ServiceUnavailable: "UNAVAILABLE",
    errors.StorageError: "UNAVAILABLE",
    errors.CorruptData: "DATA_LOSS",
}
