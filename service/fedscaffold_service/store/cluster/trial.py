"""Tries at start-up each kind of request that a replica will make of its bucket."""

import io
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fedscaffold.errors import StorageError
from fedscaffold_service.store.cluster.bucket import Bucket

_TEXT = "a replica is starting"

_log = logging.getLogger("fedscaffold.service")


def checked_bucket(bucket: Bucket) -> Bucket:
    """The bucket, `versioned` if need be. Raises a StorageError that names all that is missing."""
    failures: dict[str, StorageError] = {}
    # No blob's names, so no sweep takes them. New ones, since R2 takes one write a second to each.
    whole, in_parts, aborted = (f"trial-{uuid.uuid4().hex}" for _ in range(3))

    @contextmanager
    def needing(permission: str) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            failures.setdefault(permission, error)

    bucket.check_exists()  # SeaweedFS would create a mistyped one at the first write
    bucket.write_text(whole, _TEXT)  # where nothing works, its own error says most
    with needing("s3:GetObject"):
        bucket.read_text(whole)
    with needing("s3:ListBucket"):
        bucket.under(whole).keys()  # of nothing, since a store may hold many
    with needing("s3:ListBucketMultipartUploads"):
        bucket.unfinished()
    with needing("multipart uploads"):
        upload = bucket.begin(in_parts)
        bucket.complete(upload, [bucket.put_part(upload, 1, io.BytesIO(_TEXT.encode()))])
        with needing("s3:AbortMultipartUpload"):
            bucket.abort(bucket.begin(aborted))
    with needing("s3:DeleteObject"):
        if bucket.delete([whole, in_parts]):
            bucket = deleting_versions(bucket, [whole, in_parts])
    if failures:
        first, *_ = failures.values()
        raise StorageError(f"a replica needs {' and '.join(failures)} of its bucket: {first}")
    return bucket


def deleting_versions(bucket: Bucket, names: Sequence[str]) -> Bucket:
    """The bucket as `versioned`, or as it is if that is refused: a lifecycle rule may do it."""
    versioned = replace(bucket, versioned=True)
    try:
        versioned.delete(names)
    except StorageError as error:
        _log.warning(
            "the bucket keeps old versions, so every site's updates stay in it after they are "
            "deleted: %s. Allow s3:ListBucketVersions and s3:DeleteObjectVersion, and use no "
            "Object Lock retention, or have a lifecycle rule expire noncurrent versions",
            error,
        )
        return bucket
    return versioned
