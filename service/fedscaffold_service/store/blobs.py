"""The interface to blob storage."""

from collections.abc import Iterable, Sequence, Set
from typing import Protocol

from fedscaffold_service.rules.records import Blob


class BlobWriter(Protocol):
    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Appends the pieces."""

    def commit(self) -> None:
        """Returns once the blob would survive a power cut."""

    def abandon(self) -> None:
        """Frees what an uncommitted writer holds. It never raises, and may follow `commit`."""


class BlobStore(Protocol):
    """Its methods raise StorageError for a fault that may pass. It is picklable."""

    def create(self, key: Blob) -> BlobWriter: ...

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        """Gives fewer bytes past the blob's end, and raises CorruptData if it is missing."""

    def prefetch(self, keys: Set[Blob], most_bytes: int) -> None:
        """A hint that all of these will be read, and that none is larger. It never raises."""

    def delete(self, key: Blob) -> None:
        """A missing blob is no error."""

    def keys(self) -> Iterable[Blob]: ...
