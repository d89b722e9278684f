"""The interface to blob storage."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import ClassVar, Protocol

from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.rules.records import Blob


class CorruptBlob(CorruptData):
    def __init__(self, message: str, blob: Blob = "") -> None:
        super().__init__(message)
        self.blob = blob


@contextmanager
def as_storage_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the service cannot {action}: {error.strerror or error}") from error


class BlobWriter(Protocol):
    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Appends the pieces."""

    def commit(self) -> None:
        """Returns once the blob would survive a power cut."""

    def abandon(self) -> None:
        """Frees what an uncommitted writer holds. It never raises, and may follow `commit`."""


class BlobStore(Protocol):
    """Where blobs are kept. A passing fault raises StorageError. A remote one is picklable."""

    is_remote: ClassVar[bool]
    """Whether even a small read waits for a network."""

    def create(self, key: Blob) -> BlobWriter: ...

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        """Gives fewer bytes past the blob's end, and raises CorruptBlob if it is missing."""

    def prefetch(self, keys: Set[Blob], most_bytes: int) -> None:
        """A hint that all of these will be read, and that none is larger. It never raises."""

    def delete(self, key: Blob) -> None:
        """Deletes a blob, if it is there."""

    def keys(self) -> Iterable[Blob]: ...
