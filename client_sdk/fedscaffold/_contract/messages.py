"""How records and errors travel: as the messages with their fields' names, and as gRPC statuses."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from fedscaffold import errors
from fedscaffold._contract.records import PrivacySpent

Record = TypeVar("Record")
AnyMessage = TypeVar("AnyMessage", bound=Message)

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


def to_message(kind: type[AnyMessage], record: object, **given: Any) -> AnyMessage:
    """Fills the fields not `given` from the record's of the same name, where it has them."""
    for name in _names(kind):  # type: ignore[arg-type]
        if name not in given and (value := getattr(record, name, None)) != {}:  # it would be slow
            given[name] = vars(value) if isinstance(value, PrivacySpent) else value
    return kind(**given)


def from_message(kind: type[Record], message: Any, **given: Any) -> Record:
    """Fills the fields not `given` from the message's of the same name. An unset one is None."""
    for name, may_be_unset, plain in _readers(kind, type(message)):  # type: ignore[arg-type]
        if name not in given:
            value = None if may_be_unset and not message.HasField(name) else getattr(message, name)
            given[name] = plain(value) if plain and value is not None else value
    return kind(**given)


@functools.cache
def _names(message_type: Any) -> list[str]:
    return [field.name for field in message_type.DESCRIPTOR.fields]


@functools.cache
def _readers(kind: Any, message_type: Any) -> list[tuple[str, bool, Callable[[Any], Any] | None]]:
    """Each shared field, whether it may be unset, and what makes its value a plain one."""
    empty, names = message_type(), {field.name for field in dataclasses.fields(kind)}
    shared = (field for field in message_type.DESCRIPTOR.fields if field.name in names)
    return [(f.name, f.has_presence, _plain(getattr(empty, f.name))) for f in shared]


def _plain(empty: object) -> Callable[[Any], Any] | None:
    if isinstance(empty, Mapping):  # whose items() is slow
        return lambda values: {key: values[key] for key in sorted(values)}
    if isinstance(empty, Message):
        return functools.partial(from_message, PrivacySpent)
    return tuple if isinstance(empty, MutableSequence) else None
