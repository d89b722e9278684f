"""The blob interface over a bucket."""

import threading
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any, ClassVar

from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import as_storage_error
from fedscaffold_service.store.cluster.bucket import SMALLEST_PART, Bucket, Multipart
from fedscaffold_service.store.cluster.read_ahead import BUDGET, ReadAhead
from fedscaffold_service.store.cluster.trial import deleting_versions

_SPOOLED_IN_MEMORY = 256 << 10
_EQUAL_PARTS, _PARTS_PER_DOUBLING = 5000, 500
_PREFETCHES_AT_ONCE = 16


def part_bytes(parts_so_far: int) -> int:
    """The size of a blob's next part. By doubling, S3's 10,000 parts hold over 4 TiB.

    A writer is not told the blob's size. The doubling starts late, as some stores want equal parts.
    """
    return SMALLEST_PART << max((parts_so_far - _EQUAL_PARTS) // _PARTS_PER_DOUBLING + 1, 0)


class PartWriter:
    """Sends bytes as consecutive parts of exactly `size(part)`, from part `first`, counted from 0.

    A part waits on disk, or each of a thousand slow uploads would keep one in memory.
    """

    def __init__(
        self,
        bucket: Bucket,
        upload: Callable[[], Multipart],
        size: Callable[[int], int],
        first: int = 0,
    ) -> None:
        self._bucket, self._get_upload, self._size, self._part = bucket, upload, size, first
        self._body: IO[bytes] = SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
        self._tags: list[str] = []

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        for piece in pieces:
            rest = memoryview(piece).cast("B")
            while rest:
                if self._body.tell() == self._size(self._part):
                    self._send()
                room = self._size(self._part) - self._body.tell()
                with as_storage_error("write to its temporary directory"):
                    self._body.write(rest[:room])
                    self._body.flush()
                rest = rest[room:]

    def finish(self) -> list[str]:
        """Sends the last part, and returns all the parts' tags."""
        self._send()
        return self._tags

    def close(self) -> None:
        with suppress(OSError):
            self._body.close()

    def _send(self) -> None:
        self._body.seek(0)
        self._part += 1
        self._tags.append(self._bucket.put_part(self._get_upload(), self._part, self._body))
        self._body.seek(0)
        self._body.truncate()


class BucketWriter(PartWriter):
    def __init__(self, bucket: Bucket, key: Blob) -> None:
        super().__init__(bucket, self._begun, part_bytes)
        self._key = key
        self._upload: Multipart | None = None

    def commit(self) -> None:
        with closing(self):
            if self._upload is None:
                self._body.seek(0)
                self._bucket.put(self._key, self._body)
            else:
                self._bucket.complete(self._upload, self.finish())
                self._upload = None

    def abandon(self) -> None:
        self.close()
        upload, self._upload = self._upload, None
        if upload is not None:  # the caller may be the event loop
            with suppress(RuntimeError):  # without a thread to spare, a sweep will
                threading.Thread(
                    target=try_to_abort, args=(self._bucket, upload), daemon=True
                ).start()

    def _begun(self) -> Multipart:
        self._upload = self._upload or self._bucket.begin(self._key)
        return self._upload


def try_to_abort(bucket: Bucket, upload: Multipart) -> None:
    with suppress(StorageError):  # a sweep will
        bucket.abort(upload)


class BucketBlobs:
    is_remote: ClassVar[bool] = True

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._read_ahead = ReadAhead(bucket.read)
        self._has_seen_versions = False
        self.may_have_lost: Callable[[Blob], bool] = lambda key: False

    def create(self, key: Blob) -> BucketWriter:
        return BucketWriter(self.bucket, key)

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        try:
            return self._read_ahead.read(key, offset, size)
        except CorruptData as missing:
            if self.may_have_lost(key):  # no damage, and so no reason to fail the job
                raise StorageError(f"{missing}, and this replica has been out of touch") from None
            raise

    def prefetch(self, keys: Set[Blob], most_bytes: int) -> None:
        """Fetches small blobs together, or a close would wait for S3 once for each, in turn."""
        if 0 < len(keys) * most_bytes <= BUDGET // 2:
            threads = ThreadPoolExecutor(_PREFETCHES_AT_ONCE, "fedscaffold-prefetch")
            with suppress(RuntimeError), threads:  # there may be no thread to spare
                fetches = [threads.submit(self._read_ahead.load, key, most_bytes) for key in keys]
                if any(each.exception() for each in fetches):  # the read proper will report it
                    threads.shutdown(cancel_futures=True)

    def delete(self, key: Blob) -> None:
        self.delete_all([key])

    def delete_all(self, keys: Sequence[Blob]) -> None:
        # Versioning may have been turned on since the replica started.
        if self.bucket.delete(keys) and not self._has_seen_versions:
            self._has_seen_versions = True
            self.bucket = deleting_versions(self.bucket, keys)
        self._read_ahead.forget(keys)

    def keys(self) -> list[Blob]:
        return self.bucket.keys()

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketBlobs, (self.bucket,)
