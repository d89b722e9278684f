"""The one mapping between our errors and gRPC statuses, used by both ends."""

import grpc

from fedscaffold import errors
from fedscaffold._values import printable

ERROR_TRAILER = "fedscaffold-error"

CODES: dict[type[errors.FedScaffoldError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidOption: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidUpdate: grpc.StatusCode.INVALID_ARGUMENT,
    errors.LimitExceeded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.JobNotFound: grpc.StatusCode.NOT_FOUND,
    errors.MemberNotFound: grpc.StatusCode.NOT_FOUND,
    errors.ModelNotFound: grpc.StatusCode.NOT_FOUND,
    errors.JobExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.JobFailed: grpc.StatusCode.FAILED_PRECONDITION,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    errors.MemberEvicted: grpc.StatusCode.PERMISSION_DENIED,
    errors.ServiceUnavailable: grpc.StatusCode.UNAVAILABLE,
    errors.StorageError: grpc.StatusCode.UNAVAILABLE,
    errors.CorruptData: grpc.StatusCode.DATA_LOSS,
}

_BY_NAME = {kind.__name__: kind for kind in CODES}
_RETRIED = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
}
# What an HTTP 401 or 403 becomes.
_FROM_PROXIES = {
    grpc.StatusCode.UNAUTHENTICATED: errors.Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: errors.PermissionDenied,
}


def to_error(failure: grpc.RpcError, address: str) -> errors.FedScaffoldError:
    """The typed error for a failed call. A `ServiceUnavailable` is worth retrying."""
    code, details = failure.code(), printable(failure.details() or "")
    trailers = dict(failure.trailing_metadata() or ())  # type: ignore[arg-type,var-annotated]
    if kind := _BY_NAME.get(trailers.get(ERROR_TRAILER, "")):
        refusal = kind(details)
        refusal._is_the_services = True
        return refusal
    # A proxy that resets a stream is reported as INTERNAL.
    if code in _RETRIED or (code == grpc.StatusCode.INTERNAL and "RST_STREAM" in details):
        return errors.ServiceUnavailable(f"cannot reach the service at {address}: {details}")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.LimitExceeded(details)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return errors.FedScaffoldError(
            f"the server at {address} is not a fedscaffold service, or is older than this SDK"
        )
    kind = _FROM_PROXIES.get(code, errors.FedScaffoldError)
    return kind(f"the service at {address} answered {code.name}: {details}")
